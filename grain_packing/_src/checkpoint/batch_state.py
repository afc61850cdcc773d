"""The checkpoint of global batches: a row index, and a fingerprint of earlier rows."""

import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any

from grain_packing._src.checkpoint.migrations import (
    check_structure,
    make_malformed_state_error,
)
from grain_packing._src.checkpoint.row_fingerprint import (
    RowFingerprint,
    iterate_differences,
)
from grain_packing._src.core.fingerprints import RowDigests
from grain_packing._src.core.interfaces import RowSource

_VERSION = 2
# Templates for `check_structure`, by version.
_FORMATS: dict[int, dict[str, Any]] = {
    1: {"version": 1, "next_row": 0, "stages": "", "rows": ""},
    2: {"version": 2, "next_row": 0, "fingerprint": ""},
}
_MAX_REPORTED_DIFFERENCES = 3


def dump_batch_state(next_row: int, fingerprint: RowFingerprint) -> dict[str, Any]:
    # The fingerprint is text, since Grain needs the same structure at every step.
    return {"version": _VERSION, "next_row": next_row, "fingerprint": fingerprint.text}


def load_batch_state(
    state: Any, source: RowSource, compute_fingerprint: Callable[[int], RowFingerprint]
) -> int:
    """Returns the state's next row, if `source` has the same rows before it."""
    _check_format(state)
    next_row = state["next_row"]
    if next_row > source.row_count:
        problem = f"the dataset has only {source.row_count:,} rows"
        raise _make_mismatch_error(next_row, problem)
    if state["version"] == 1:
        _verify_format_1(state, source)
        return next_row
    differences = iterate_differences(
        _parse_fingerprint(state["fingerprint"]), compute_fingerprint(next_row)
    )
    if reported := list(itertools.islice(differences, _MAX_REPORTED_DIFFERENCES)):
        raise _make_mismatch_error(next_row, "; ".join(reported))
    return next_row


def _check_format(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise make_malformed_state_error(f"it is {type(state).__name__}, not a dict")
    version = state.get("version")
    if type(version) is not int:
        version = _VERSION
    if version not in _FORMATS:
        raise ValueError(
            f"The state has format version {version}, but this grain_packing reads "
            f"{list(_FORMATS)}. Upgrade grain_packing."
        )
    check_structure(dict(state), _FORMATS[version], "state")


def _parse_fingerprint(text: str) -> RowFingerprint:
    try:
        return RowFingerprint.from_json_value(json.loads(text))
    except (AttributeError, TypeError, ValueError) as error:
        problem = f"state['fingerprint'] must be [fields, corpora], got {text!r:.200}"
        raise make_malformed_state_error(problem) from error


def _verify_format_1(state: Mapping[str, Any], source: RowSource) -> None:
    next_row = state["next_row"]
    current = source.compute_row_digests(next_row) if next_row else RowDigests()
    for key, digest in current._asdict().items():
        if state[key] != digest:
            raise ValueError(
                f"Checkpoint mismatch at next_row={next_row}: the dataset was saved "
                f"with {key}={state[key]!r}, but has {key}={digest!r}. The state has "
                "format 1, whose digests name no cause and also cover some later rows. "
                "Restore it over the unchanged dataset, and save it again before you "
                "make a change."
            )


def _make_mismatch_error(next_row: int, problem: str) -> ValueError:
    return ValueError(
        f"Checkpoint mismatch at next_row={next_row}: {problem}. Resuming would lose "
        "or repeat tokens, so restore it over the rows that saved it. To add data, "
        f"make those rows the first {next_row:,} of a MixtureMapDataset, and start a "
        "new stage there. To drop a file, pass exclude= to TokenRowsMapDataset. For "
        "shorter rows, pass row_length= to GlobalBatchIterDataset."
    )
