"""Migrates states of older formats, and of Grain's packers, to the current format."""

import json
from typing import Any

from grain_packing._src.core.interfaces import StreamPlanner
from grain_packing._src.planning.concat_split import ConcatSplitPlanner

# Templates for `check_structure`.
_FORMAT_1: dict[str, Any] = {
    "version": 1,
    "packer": "",
    "settings": "",
    "parent": None,
    "skip": 0,
    "element": 0,
    "jumps": "[]",
    "layouts": {},
    "planner": {},
}
_FORMAT_1_PLANNERS: dict[str, dict[str, Any]] = {
    "concat_then_split": {"offsets": {}, "rows_done": 0, "wait_unbounded": False},
    "bin_pack": {"round": 0, "chunk": 0, "placed": "", "rows_done": 0},
}
_FORMAT_2_MIXTURE = {"name": "", "corpora": "", "parent": None}
_GRAIN_CONCAT_SPLIT_KEYS = {
    "parent_state",
    "remainder_slices",
    "elements_from_buffer_after_checkpoint",
}
_GRAIN_BIN_PACK_KEYS = {"parent", "next_row", "counter"}


def convert_grain_state(
    saved: dict[str, Any], planner: StreamPlanner
) -> dict[str, Any]:
    """Converts a state of Grain's to format 1, or rejects it. Ours pass through."""
    if "iterators_in_use_states" in saved:
        raise ValueError(
            f"The state was saved with {len(saved['iterators_in_use_states'])} workers "
            "of mp_prefetch, or by an interleave, but this pipeline has neither. "
            "Restore it with the same worker count."
        )
    if saved.keys() == _GRAIN_BIN_PACK_KEYS:
        raise ValueError(
            "The state was saved by Grain's FirstFitPackIterDataset or "
            "BestFitPackIterDataset, whose rows differ from this packer's. Restore it "
            "into Grain's class, and switch classes at the start of a run or an epoch."
        )
    if saved.keys() != _GRAIN_CONCAT_SPLIT_KEYS:
        return saved
    if not isinstance(planner, ConcatSplitPlanner):
        raise ValueError(
            "The state was saved by Grain's ConcatThenSplitIterDataset, but this "
            f"packer is {planner.name!r}. Restore it into Grain's class, or into "
            "grain_packing.ConcatThenSplitIterDataset."
        )
    # Grain saves the offsets at the start of a row, and the rows emitted since then.
    slices = saved["remainder_slices"]
    try:
        # Grain's slice is (-1, -1) if no token has been consumed.
        offsets = {name: max(bounds[0], 0) for name, bounds in slices.items()}
    except (AttributeError, LookupError, TypeError) as error:
        problem = f"state['remainder_slices'] must be a dict of pairs, got {slices!r}"
        raise make_malformed_state_error(problem) from error
    rows_done = saved["elements_from_buffer_after_checkpoint"]
    return _FORMAT_1 | {
        "packer": planner.name,
        "settings": planner.settings,
        "parent": saved["parent_state"],
        "planner": {
            "offsets": offsets,
            "rows_done": rows_done,
            "wait_unbounded": bool(rows_done),
        },
    }


def migrate_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Converts format 1 to 2. It has no digests, so its replay is not verified."""
    check_structure(saved, _FORMAT_1, "state")
    position = saved["planner"]
    check_structure(position, _FORMAT_1_PLANNERS[saved["packer"]], "state['planner']")
    counters = [position.get(key) for key in ("rows_done", "chunk", "placed")]
    has_emitted = any(counters) or any(position.get("offsets", {}).values())
    return saved | {
        "anchor": saved["element"] - saved["skip"],
        "stop": saved["element"] + 1 if has_emitted else saved["element"],
        "digests": {},
        "mixture": None,
    }


def migrate_format_2(saved: dict[str, Any], unknown_order: str) -> dict[str, Any]:
    """Converts format 2 to 3. It has no pipeline signatures."""
    mixture = saved.get("mixture")
    if mixture:
        check_structure(mixture, _FORMAT_2_MIXTURE, "state['mixture']")
        # Each corpus has a short digest, or "?" if it could not be read.
        digests = mixture["corpora"].split()
        corpora = [[digest.replace("?", ""), "", None] for digest in digests]
        mixture = mixture | {"corpora": json.dumps(corpora), "resting": "[]"}
    return saved | {"order": unknown_order, "mixture": mixture}


def check_structure(state: dict[str, Any], template: dict[str, Any], path: str) -> None:
    """Checks that `state`, named `path`, has the keys and value types of `template`."""
    if state.keys() != template.keys():
        problem = f"{path} must have the keys {list(template)}, got {list(state)}"
        raise make_malformed_state_error(problem)
    for key, example in template.items():
        value = state[key]
        value_path = f"{path}[{key!r}]"
        if example is not None and type(value) is not type(example):
            problem = f"{value_path} must be {type(example).__name__}, got {value!r}"
            raise make_malformed_state_error(problem)
        if type(example) is int and value < 0:
            raise make_malformed_state_error(f"{value_path} must be >= 0, got {value}")
        if key == "offsets":
            check_structure(value, dict.fromkeys(value, 0), value_path)


def make_malformed_state_error(problem: str) -> ValueError:
    return ValueError(
        f"The state is malformed: {problem}. Pass the result of `get_state`."
    )
