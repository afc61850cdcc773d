"""The checkpoint of a streaming packer: dumping, loading and verifying it.

`docs/architecture.md` describes the format. Every released state must keep restoring:
to change the format, increment `VERSION` and add a migration to `migrations`.
"""

import json
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

from grain_packing._src.checkpoint import migrations
from grain_packing._src.checkpoint.replay_log import ReplayLog
from grain_packing._src.core.feature_spec import FeatureSpec
from grain_packing._src.core.fingerprints import is_same_order
from grain_packing._src.core.interfaces import StreamPlanner, StreamPosition
from grain_packing._src.core.schema import Schema
from grain_packing._src.grain_adapter.nodes import Operation
from grain_packing._src.grain_adapter.parent import MISMATCH_CAUSES, ParentIterator

VERSION = 3
# The saved order of a parent that has no pipeline signature.
_UNKNOWN_ORDER = "?"


class StreamState(NamedTuple):
    """A parsed checkpoint. It holds no tokens, so a restore replays some elements.

    Attributes:
        parent_checkpoint: The parent's pickled state before element `replay_start`.
        replay_start: The index of the first element to replay.
        skip_checkpoints: Those of the `ReplayLog`, from `replay_start` on.
        digests: Per packed feature, a digest of the elements from `replay_start` to
            `position.stop_index`, or "" if there is nothing to verify.
        order: The parent's `PipelineSignature.format_order()`, or None if unknown.
        mixture: The state of the `MixtureResumer`, or None.
        spec_texts: Each feature's spec as text, or "" until it is inferred.
        position: What the planner has emitted.
        has_format_2_hashes: Whether `digests` come from `hash_elements_format_2`.
    """

    parent_checkpoint: bytes
    replay_start: int
    skip_checkpoints: Mapping[int, bytes]
    digests: Mapping[str, str]
    order: str | None
    mixture: dict[str, Any] | None
    spec_texts: Mapping[str, str]
    position: StreamPosition
    has_format_2_hashes: bool = False

    def parse_specs(self) -> dict[str, FeatureSpec]:
        texts = self.spec_texts.items()
        return {name: FeatureSpec.from_text(text) for name, text in texts if text != ""}


def dump_state(state: StreamState, planner: StreamPlanner) -> dict[str, Any]:
    """Returns a new, plain JSON object that has the same structure at every step."""
    skips = [(i, pickle.loads(data)) for i, data in state.skip_checkpoints.items()]
    return {
        "version": VERSION,
        "packer": planner.name,
        "settings": planner.settings,
        "parent": pickle.loads(state.parent_checkpoint),
        "anchor": state.replay_start,
        "element": state.position.element_index,
        "stop": state.position.stop_index,
        "digests": dict(state.digests),
        "order": _UNKNOWN_ORDER if state.order is None else state.order,
        "jumps": json.dumps(skips) if skips else "[]",
        "mixture": state.mixture,
        "layouts": dict(state.spec_texts),
        "planner": state.position.to_state(),
    }


def load_state(saved: Any, planner: StreamPlanner) -> StreamState:
    """Validates and parses `saved`, and adapts its position to `planner.settings`."""
    if not isinstance(saved, Mapping):
        problem = f"state must be a dict, got {type(saved).__name__}"
        raise migrations.make_malformed_state_error(problem)
    saved = migrations.convert_grain_state(dict(saved), planner)
    version = saved.get("version")
    if type(version) is not int or version < 1:
        problem = f"expected version >= 1, got {version!r} and the keys {list(saved)}"
        raise migrations.make_malformed_state_error(problem)
    if version > VERSION:
        raise ValueError(
            f"The state has format version {version}, which is newer than {VERSION}, "
            "the latest that this grain_packing supports. Upgrade grain_packing."
        )
    if saved.get("packer") != planner.name:
        raise ValueError(
            f"The state was saved by the packer {saved.get('packer')!r}, but this "
            f"packer is {planner.name!r}. Restore it into the class that saved it."
        )
    if version == 1:
        saved = migrations.migrate_format_1(saved)
    if version <= 2:
        saved = migrations.migrate_format_2(saved, _UNKNOWN_ORDER)
    if version > 1:
        start = planner.make_start_position(0)
        empty_state = StreamState(pickle.dumps(None), 0, {}, {}, None, None, {}, start)
        template = dump_state(empty_state, planner)
        migrations.check_structure(saved, template, "state")
        path = "state['planner']"
        migrations.check_structure(saved["planner"], template["planner"], path)
    return _parse_state(saved, planner)


def _parse_state(saved: dict[str, Any], planner: StreamPlanner) -> StreamState:
    first, element_index, stop_index = saved["anchor"], saved["element"], saved["stop"]
    if not 0 <= first <= element_index <= stop_index:
        raise migrations.make_malformed_state_error(
            f"expected 0 <= anchor <= element <= stop, got anchor={first}, "
            f"element={element_index} and stop={stop_index}"
        )
    try:
        skips = json.loads(saved["jumps"])
        position = planner.parse_position(element_index, stop_index, saved["planner"])
        state = StreamState(
            parent_checkpoint=pickle.dumps(saved["parent"]),
            replay_start=first,
            skip_checkpoints={int(i): pickle.dumps(skip) for i, skip in skips},
            digests=saved["digests"],
            order=None if saved["order"] == _UNKNOWN_ORDER else saved["order"],
            mixture=saved["mixture"],
            spec_texts=saved["layouts"],
            position=position,
            has_format_2_hashes=saved["version"] == 2,
        )
        state.parse_specs()
    except (AttributeError, SyntaxError, TypeError, ValueError) as error:
        problem = f"a value cannot be parsed ({error})"
        raise migrations.make_malformed_state_error(problem) from error
    return state._replace(position=planner.adapt_position(position, saved["settings"]))


def verify_replay(
    state: StreamState, replay_log: ReplayLog, schema: Schema, parent: ParentIterator
) -> None:
    """Raises unless `parent` and `replay_log` have the data that `state` recorded."""
    stop = state.position.stop_index
    problem: str | None
    if stop and not is_same_order(state.order, parent.order):
        problem = (
            f"it was saved with order={state.order or 'as stored'!r:.200}, but the "
            f"parent has order={parent.order or 'as stored'!r:.200}"
        )
    elif replay_log.stop < stop:
        problem = (
            f"it was saved after {stop:,} elements, but the parent has only "
            f"{replay_log.stop:,}"
        )
    else:
        problem = _find_digest_mismatch(state, replay_log, schema)
    if problem is None:
        return
    mixture_remedy = ""
    if parent.node.contains(Operation.STREAM_MIX):
        mixture_remedy = (
            " To change the weights or corpora of this mixture at a restart, pack each "
            "corpus before mixing."
        )
    raise ValueError(
        f"Checkpoint mismatch in the input data: {problem}. Resuming would lose or "
        f"repeat tokens. {MISMATCH_CAUSES}{mixture_remedy} If the data was changed on "
        "purpose, pass verify_resume=False."
    )


def _find_digest_mismatch(
    state: StreamState, replay_log: ReplayLog, schema: Schema
) -> str | None:
    """Describes how the replayed elements differ from the saved ones, if they do."""
    first, stop = state.replay_start, state.position.stop_index
    digests = replay_log.compute_digests(first, stop)
    if state.has_format_2_hashes:
        # The format 2 hashers follow the current ones.
        digests = digests[len(schema.packed_indices) :]
    saved = {name: digest for name, digest in state.digests.items() if digest}
    current = dict(zip(schema.packed_names, digests))
    common_names = saved.keys() & current.keys()
    if common_names or not saved:
        is_match = all(saved[name] == current[name] for name in common_names)
    else:
        # The features have been renamed.
        is_match = not set(digests).isdisjoint(saved.values())
    if is_match:
        return None
    return (
        f"elements {first:,} to {stop - 1:,} were saved with digests={saved}, but have "
        f"digests={current}"
    )
