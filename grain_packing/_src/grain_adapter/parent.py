"""The input iterator of a streaming packer, with its checkpoints and columnar view.

It also fixes the state of Grain's `HFIterDataset`. Until its first read, such an
iterator reports the position of the last iterator over the same Hugging Face dataset,
not its own start.
"""

import pickle
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import grain

from grain_packing._src.core import arguments
from grain_packing._src.core.interfaces import ColumnStream
from grain_packing._src.grain_adapter import compat, nodes, parser
from grain_packing._src.grain_adapter.nodes import DatasetNode, Operation
from grain_packing._src.grain_adapter.threaded_iterator import ThreadedIterator

MISMATCH_CAUSES = (
    "Likely causes: a different shuffle seed, host count or worker count; changed "
    "files, filters or tokenizer; or a parent that cannot resume, such as a shuffled "
    "HFIterDataset or an interleave under RepeatIterDataset. Restore the state over "
    "the same data and pipeline. A run that must change its host count needs a packer "
    "per shard: see 'Resume a stream on another host count' in docs/multi-host.md."
)
_HF_POSITION_KEY = "hf_state_dict"
_HF_COUNT_KEY = "count_elements_read"


def to_iter_dataset(parent: Any) -> grain.IterDataset:
    if isinstance(parent, grain.MapDataset):
        return parent.to_iter_dataset()
    if isinstance(parent, grain.IterDataset):
        return parent
    arguments.reject_unindexable("parent", parent)
    remedy = "Wrap it in `grain.MapDataset.source`."
    if isinstance(parent, Iterable) and not hasattr(parent, "__len__"):
        remedy = (
            "It has no random access, so wrap it in `grain.experimental.HFIterDataset` "
            "(Grain 0.2.19 or later). Read Parquet files with "
            "`grain_packing.ParquetIterDataset`, which is faster and shuffles exactly."
        )
    raise ValueError(
        f"parent is {type(parent).__name__}, not a Grain dataset. {remedy}"
    )


def format_order(node: DatasetNode) -> str | None:
    signature = node.try_get_signature()
    return None if signature is None else signature.format_order()


class ColumnarView(NamedTuple):
    """Random access to the elements of an iterator whose state is `{"next_index": n}`.

    Attributes:
        node: Locates the elements in columns.
        length: The number of elements.
        count_available: Returns how many elements from an index on one call may locate.
    """

    node: DatasetNode
    length: int
    count_available: Callable[[int], int]


class ParentIterator:
    """An iterator over the parent dataset that is recreated at each restore.

    Several of Grain's iterators keep stale data after `set_state`: interleave then
    saves wrong states, and flat-map repeats elements.

    Attributes:
        node: The user's pipeline, parsed.
        order: Its `PipelineSignature.format_order()`, or None if unknown.
        uses_fast_path: Whether new iterators read a fast copy of the pipeline.
        iterator: The current iterator.
        columnar_view: The same elements in columns, or None if that is unsupported.
        initial_checkpoint: The pickled state before the first element.
        can_skip_errors: Whether a failed read loses no element but its own.
    """

    def __init__(self, dataset: grain.IterDataset) -> None:
        # Parsed only now, after `mp_prefetch` has sliced the parent for this worker.
        self.node = parser.parse_pipeline(dataset)
        self.order = format_order(self.node)
        self.uses_fast_path = parser.is_fast_path_usable()
        self._dataset = (
            self.node.make_fast_dataset() if self.uses_fast_path else dataset
        )
        self._root = root = self.node.skip(nodes.UNBUFFERED_OPERATIONS)
        self._owner: Any = None
        self._restored_state: Any = None
        self._set_iterator(self._dataset.__iter__())
        self._has_hf_stream = _contains_hf_state(self.iterator.get_state())
        self.initial_checkpoint = self.get_checkpoint()
        is_custom_source = root.operation is Operation.CUSTOM and not root.parents
        self.can_skip_errors = not isinstance(root.dataset, ColumnStream) and (
            is_custom_source or root.operation is Operation.TO_ITER
        )

    def set_owner(self, owner: grain.DatasetIterator) -> None:
        # A reference cycle would keep the threads of an abandoned iterator alive.
        self._owner = weakref.proxy(owner)

    def get_checkpoint(self) -> bytes:
        state = self.iterator.get_state()
        if self._has_hf_stream:
            state = _fix_hf_state(state, self._restored_state)
        return pickle.dumps(state)

    def restore_checkpoint(self, checkpoint: bytes) -> None:
        """Replaces `iterator` with one at `checkpoint`, unless that raises."""
        state = pickle.loads(checkpoint)
        if self._has_hf_stream:
            state = _fix_hf_state(state, None)
        new_iterator = self._dataset.__iter__()
        compat.inherit_context(new_iterator, self._owner)
        state_copy = pickle.loads(pickle.dumps(state))
        if self._has_hf_stream:
            state_copy = _drop_start_positions(state_copy)
        try:
            new_iterator.set_state(state_copy)
        except (LookupError, TypeError) as error:
            raise ValueError(
                "Checkpoint mismatch: the parent cannot restore its saved state "
                f"{state!r} ({error!r}). {MISMATCH_CAUSES}"
            ) from error
        old_iterator = self.iterator
        compat.replace_parent(new_iterator, self._owner)
        self._restored_state = state
        self._set_iterator(new_iterator)
        if parser.is_fast_path_usable():
            compat.add_to_statistics(self._owner, new_iterator)
        if old_iterator is not new_iterator:
            old_iterator.close()

    def disable_fast_path(self) -> None:
        """Makes each later `restore_checkpoint` iterate the user's own pipeline."""
        self._dataset = self.node.dataset
        self.uses_fast_path = False

    def will_retry(self, error: Exception) -> bool:
        """Returns whether the next read is certain to retry the one that raised."""
        root = compat.get_root_iterator(self.iterator)
        is_threaded = isinstance(root, ThreadedIterator)
        return self.can_skip_errors and is_threaded and root.last_error_id == id(error)

    def _set_iterator(self, iterator: grain.DatasetIterator) -> None:
        self.iterator = iterator
        self.columnar_view: ColumnarView | None = None
        if (
            not self.uses_fast_path
            or self.node.capabilities.fallback_reason is not None
        ):
            return
        if isinstance(self._root, nodes.ColumnSourceNode):
            source = self._root.source = compat.get_root_iterator(iterator).source
            view = ColumnarView(self.node, len(source), source.count_available)
        else:
            length = len(self._root.parents[0].dataset)
            view = ColumnarView(self.node, length, lambda index: length - index)
        self.columnar_view = view


def _contains_hf_state(state: Any) -> bool:
    if isinstance(state, Mapping):
        return _HF_POSITION_KEY in state or any(map(_contains_hf_state, state.values()))
    return isinstance(state, list | tuple) and any(map(_contains_hf_state, state))


def _fix_hf_state(state: Any, restored: Any) -> Any:
    """Fixes unread streams in `state`. `restored` is the last state set, or None."""
    if isinstance(state, list):
        if not isinstance(restored, list) or len(restored) != len(state):
            restored = [None] * len(state)
        return list(map(_fix_hf_state, state, restored))
    if not isinstance(state, dict):
        return state
    if not isinstance(restored, dict):
        restored = {}
    if "examples_iterable" not in (state.get(_HF_POSITION_KEY) or ()):
        return {key: _fix_hf_state(state[key], restored.get(key)) for key in state}
    if state[_HF_COUNT_KEY] == 0:
        # In a checkpoint, None denotes the start of the stream.
        return state | {_HF_POSITION_KEY: None}
    return restored if state[_HF_COUNT_KEY] == restored.get(_HF_COUNT_KEY) else state


def _drop_start_positions(state: Any) -> Any:
    """Removes each position that is None, which `load_state_dict` rejects.

    Without the key, Grain opens the stream at its start.
    """
    if isinstance(state, list):
        return list(map(_drop_start_positions, state))
    if not isinstance(state, dict):
        return state
    return {
        key: _drop_start_positions(value)
        for key, value in state.items()
        if key != _HF_POSITION_KEY or value is not None
    }
