"""Reads the parent into blocks, in columns if possible, and returns errors in order.

Rewinding the parent discards its prefetched elements, so it is done only after an
error. It is needed then because Grain's mix, window shuffle and interleave, among
others, lose elements if `next` is simply called again.
"""

import pickle
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from grain_packing._src.checkpoint import replay_log
from grain_packing._src.checkpoint.replay_log import ElementHashes, ReplayLog
from grain_packing._src.core import conversion
from grain_packing._src.core.conversion import ElementError
from grain_packing._src.core.errors import StorageError, read_with_fallback
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.lazy_buffer import LazyBuffer, submit_columns
from grain_packing._src.core.plan import compute_offsets
from grain_packing._src.core.prefetch import Completed, Prefetcher, Submission
from grain_packing._src.core.ragged import Block, Columns
from grain_packing._src.core.schema import Schema
from grain_packing._src.grain_adapter.parent import ColumnarView, ParentIterator
from grain_packing._src.grain_adapter.threaded_iterator import ThreadedIterator
from grain_packing._src.streaming.element_collector import (
    MAX_READ_SECONDS,
    DeferredTransformCollector,
    ElementCollector,
)

MAX_BLOCK_ELEMENTS = 16384
# Blocks start small and grow by this factor, so that the first row has low latency.
_GROWTH_FACTOR = 8
# Limits on a block that is read element by element. They amortize the fixed cost of
# planning, and larger blocks would be read long before they are needed.
_MAX_COLLECTED_ELEMENTS = 3072
_MAX_COLLECTED_SCALARS = 2**20

_INITIAL_COLUMNAR_ELEMENTS = 8
# Limits on a columnar block of several elements. Lists are copied when located.
_MAX_FILE_SCALARS = 2**23
_MAX_MEMORY_SCALARS = 2**20
# Enough to saturate object storage. More would be requested long before it is needed.
_MAX_REMOTE_ELEMENTS = 1024
_PREFETCH_DEPTH = 2
# Locating has a fixed cost per source, so a large mixture is located further ahead
# than it is read.
_LOCATED_ELEMENTS_PER_SOURCE = 256
_MAX_LOCATED_ELEMENTS = 2**18
# An index of a tiny shuffled corpus takes thousands of cipher steps. This many per
# source take about 10 ms, which bounds the time that is spent locating ahead.
_MAX_SHUFFLE_STEPS_PER_SOURCE = 2**21


class _ReadResult(NamedTuple):
    """Consecutive elements, and the exception that the read after them raised."""

    items: list[Block | ElementError]
    hashes: ElementHashes
    checkpoints: dict[int, bytes]
    error: Exception | None = None

    @property
    def element_count(self) -> int:
        return self.hashes.stop - self.hashes.first


class BlockReader:
    """Reads the parent from the end of a replay log, and extends that log.

    Attributes:
        replay_log: Covers the elements that a checkpoint may still need.
        is_exhausted: Whether the parent has raised `StopIteration`.
        read_seconds: The total time spent reading.
    """

    def __init__(
        self, parent: ParentIterator, log: ReplayLog, checkpoint_each_element: bool
    ) -> None:
        self.replay_log = log
        self.is_exhausted = False
        self.read_seconds = 0.0
        self._parent = parent
        default_interval = replay_log.PARENT_CHECKPOINT_INTERVAL
        self._checkpoint_interval = 1 if checkpoint_each_element else default_interval
        self._block_size = 1
        self._columnar_reader: _ColumnarReader | None = None
        # After a fallback, elements before this index are not read in columns.
        self._fallback_stop = 0
        self._can_defer_transforms = True
        self._must_rewind = False

    def read_blocks(self, schema: Schema) -> list[Block | ElementError | Exception]:
        """Returns the next blocks and errors in element order, possibly none."""
        start_time = time.perf_counter()
        read = self._retry_read if self._must_rewind else self._read_block
        result = read(schema)
        seconds = time.perf_counter() - start_time
        self.read_seconds += seconds
        log = self.replay_log
        self.replay_log = log.append_hashes(result.hashes, result.checkpoints)
        self._block_size = _choose_block_size(result, seconds)
        self.is_exhausted = isinstance(result.error, StopIteration)
        if not _is_failure(result.error):
            return [*result.items]
        if self._parent.will_retry(result.error):
            self._must_rewind = False
        return [*result.items, result.error]

    def trim_replay_log(self, element_index: int) -> None:
        """Keeps only what a restore at or after `element_index` needs."""
        replay_start = self.replay_log.find_replay_start(element_index)
        self.replay_log = self.replay_log.drop_before(replay_start)

    def _can_use_columns(self, schema: Schema) -> bool:
        first = self.replay_log.stop
        has_skip_ahead = any(i >= first for i in self.replay_log.skip_checkpoints)
        return schema.is_flat and first >= self._fallback_stop and not has_skip_ahead

    def _read_block(self, schema: Schema) -> _ReadResult:
        view = self._parent.columnar_view
        if view is None or not self._can_use_columns(schema):
            return self._read_elementwise(schema)
        view_index = self._parent.iterator.get_state()["next_index"]
        # Dtypes must not be inferred from columns that are narrower than the elements.
        knows_dtypes = schema.has_all_specs or view.node.capabilities.has_exact_dtypes
        if view_index == view.length or not knows_dtypes:
            return self._read_elementwise(schema)
        reader, self._columnar_reader = self._columnar_reader, None
        if reader is None or reader.view is not view:
            reader = _ColumnarReader(view, schema)

        def fall_back(_: Exception) -> _ReadResult:
            located_count = reader.locator.located_stop - view_index
            self._fallback_stop = self.replay_log.stop + located_count
            return self._read_elementwise(schema)

        return read_with_fallback(
            lambda: self._read_columns(reader, view_index), fall_back
        )

    def _read_columns(self, reader: "_ColumnarReader", view_index: int) -> _ReadResult:
        first = self.replay_log.stop
        try:
            block = reader.read_block(view_index, first)
            hashes = self._make_hashes([block], first, first + block.size)
            if block.size == 1:
                # A very large element is still lazy, and `get_state` must do no I/O.
                hashes.get_range(first, first + 1)
        except OSError as error:
            # The parent has not advanced, so the next read retries this one.
            return _ReadResult([], self._make_hashes([], first, first), {}, error)
        self._columnar_reader = reader
        self._parent.iterator.set_state({"next_index": view_index + block.size})
        next_checkpoint = self._find_next_checkpoint(first)
        stop = first + block.size
        checkpoints = {
            index: pickle.dumps({"next_index": view_index + index - first})
            for index in range(next_checkpoint, stop + 1, self._checkpoint_interval)
        }
        return _ReadResult([block], hashes, checkpoints)

    def _read_elementwise(self, schema: Schema) -> _ReadResult:
        result = self._read_with_deferred_transforms(schema)
        if result is None:
            collector = ElementCollector(schema, self.replay_log.stop)
            result = self._collect_elements(collector, self._block_size)
        self._must_rewind = _is_failure(result.error)
        return result

    def _read_with_deferred_transforms(self, schema: Schema) -> _ReadResult | None:
        """Runs the last transforms in columns. Without it, throughput falls to 66%."""
        iterator = self._parent.iterator
        if not (isinstance(iterator, ThreadedIterator) and iterator.transforms):
            return None
        if not (self._can_defer_transforms and self._can_use_columns(schema)):
            return None
        initial_state = iterator.get_state()
        first = self.replay_log.stop
        collector = DeferredTransformCollector(schema, first, iterator.transforms)
        elements = iterator.iterate_untransformed()

        def read_columns() -> _ReadResult | None:
            return self._collect_elements(collector, self._block_size, elements)

        def undo_read(_: Exception) -> None:
            self._can_defer_transforms = False
            iterator.set_state(initial_state)

        return read_with_fallback(read_columns, undo_read)

    def _collect_elements(
        self,
        collector: ElementCollector,
        count: int,
        elements: Iterator[Any] | None = None,
    ) -> _ReadResult:
        """Reads up to `count` elements from `elements`, by default from the parent."""
        checkpoints = {}
        skips = self.replay_log.skip_checkpoints
        index = collector.first
        stop = index + count
        try:
            while index < stop and not collector.is_full:
                if index in skips:
                    self._parent.restore_checkpoint(skips[index])
                chunk_stop = min(stop, self._find_next_checkpoint(index))
                if skips:
                    chunk_stop = min([chunk_stop, *(i for i in skips if i > index)])
                iterator = elements or self._parent.iterator
                collector.collect_elements(iterator, chunk_stop - index)
                index = collector.stop
                if index % self._checkpoint_interval == 0:
                    checkpoints[index] = self._parent.get_checkpoint()
        except Exception as error:
            return self._make_result(collector, checkpoints, error)
        return self._make_result(collector, checkpoints, None)

    def _find_next_checkpoint(self, index: int) -> int:
        return (index // self._checkpoint_interval + 1) * self._checkpoint_interval

    def _make_result(
        self,
        collector: ElementCollector,
        checkpoints: dict[int, bytes],
        error: Exception | None,
    ) -> _ReadResult:
        items = collector.make_blocks()
        blocks = [item for item in items if isinstance(item, Block)]
        hashes = self._make_hashes(blocks, collector.first, collector.stop)
        return _ReadResult(items, hashes, checkpoints, error)

    def _make_hashes(self, blocks: list[Block], first: int, stop: int) -> ElementHashes:
        return ElementHashes(blocks, first, stop, self.replay_log.newest_hashes.hashers)

    def _retry_read(self, schema: Schema) -> _ReadResult:
        """Repeats the failed read on a new parent iterator."""
        index = self.replay_log.stop
        try:
            self._rewind_parent(schema)
            skip_checkpoint = self.replay_log.skip_checkpoints.get(index)
            checkpoint = skip_checkpoint or self._parent.get_checkpoint()
        except Exception as error:
            return self._make_result(ElementCollector(schema, index), {}, error)
        result = self._collect_elements(ElementCollector(schema, index), 1)
        if not _is_failure(result.error):
            self._must_rewind = False
        elif isinstance(result.error, StorageError):
            result.error.add_note("No data is lost: calling `next` retries the read.")
        elif not result.element_count and self._try_skip_element(index, checkpoint):
            self._must_rewind = False
            return result._replace(error=None)
        else:
            result.error.add_note(
                f"grain_packing retried element {index:,} and cannot skip it without "
                "losing other elements. Fix the element, or filter it out in the "
                "transform that raises."
            )
        return result

    def _rewind_parent(self, schema: Schema) -> None:
        """Restores a parent checkpoint, and replays and verifies the log from there."""
        stop = self.replay_log.stop
        first = self.replay_log.find_replay_start(stop - 1)
        self._parent.restore_checkpoint(self.replay_log.parent_checkpoints[first])
        while first < stop:
            collector = ElementCollector(schema, first)
            result = self._collect_elements(collector, stop - first)
            if _is_failure(result.error):
                raise result.error
            expected = self.replay_log.get_hashes(first, collector.stop)
            actual = result.hashes.get_range(first, collector.stop)
            if result.error is not None or not np.array_equal(actual, expected):
                raise ValueError(
                    f"After a failed read, the parent did not reproduce elements "
                    f"{first:,} to {stop - 1:,}. It cannot resume, so continuing could "
                    "lose or repeat tokens. Use a parent that restores exactly."
                )
            self.replay_log = self.replay_log.add_checkpoints(result.checkpoints)
            first = collector.stop

    def _try_skip_element(self, index: int, previous_checkpoint: bytes) -> bool:
        """Skips an element that failed twice, if the parent has advanced past it."""
        if not self._parent.can_skip_errors:
            return False
        checkpoint = self._parent.get_checkpoint()
        if pickle.loads(checkpoint) == pickle.loads(previous_checkpoint):
            return False
        skips = {**self.replay_log.skip_checkpoints, index: checkpoint}
        self.replay_log = self.replay_log._replace(skip_checkpoints=skips)
        return True


def _is_failure(error: Exception | None) -> TypeGuard[Exception]:
    return error is not None and not isinstance(error, StopIteration)


def _choose_block_size(previous: _ReadResult, seconds: float) -> int:
    """Returns the next element count, given that `previous` took `seconds` to read."""
    count = previous.element_count
    blocks = [item for item in previous.items if isinstance(item, Block)]
    scalar_count = sum(int(block.count_scalars().sum()) for block in blocks)
    memory_limit = count * _MAX_COLLECTED_SCALARS // max(scalar_count, 1)
    time_limit = int(count * MAX_READ_SECONDS / max(seconds, 1e-9))
    fixed_limit = min(_MAX_COLLECTED_ELEMENTS, MAX_BLOCK_ELEMENTS)
    return max(1, min(_GROWTH_FACTOR * count, memory_limit, time_limit, fixed_limit))


class _ColumnarReader:
    """Reads consecutive blocks in columns. After an error, create a new one."""

    def __init__(self, view: ColumnarView, schema: Schema) -> None:
        self.view = view
        # A separate object, so that the prefetcher's callback forms no reference cycle.
        self.locator = _BlockLocator(view, schema)
        self._schema = schema
        self._prefetcher = Prefetcher(self.locator.submit_block, _PREFETCH_DEPTH)

    def read_block(self, view_index: int, first_element_index: int) -> Block:
        """Returns the block at `view_index`, indexed from `first_element_index`."""
        columns = self._prefetcher.get_result(view_index)
        count = len(next(iter(columns.values())).size)
        element_indices = np.arange(count) + first_element_index
        return conversion.convert_columns(columns, element_indices, self._schema)


class _LocatedElements(NamedTuple):
    """The elements from view index `first`, and the scalar count before each."""

    first: int
    block: Block
    scalar_offsets: Array
    is_lazy: bool
    is_remote: bool


class _BlockLocator:
    """Locates elements, and submits their reads in blocks of growing size.

    Attributes:
        located_stop: One past the last view index that it has tried to locate.
    """

    def __init__(self, view: ColumnarView, schema: Schema) -> None:
        self.located_stop = 0
        self._view = view
        self._knows_lengths = view.node.capabilities.knows_lengths
        self._source_count = view.node.capabilities.source_count
        self._schema = schema
        max_steps = self._source_count * _MAX_SHUFFLE_STEPS_PER_SOURCE
        steps_per_element = max(view.node.estimate_shuffle_steps(), 1)
        shuffle_limit = max(1, int(max_steps / steps_per_element))
        self._max_located_count = min(shuffle_limit, _MAX_LOCATED_ELEMENTS)
        self._max_block_size = min(shuffle_limit, MAX_BLOCK_ELEMENTS)
        self._block_size = min(_INITIAL_COLUMNAR_ELEMENTS, self._max_block_size)
        self._located: _LocatedElements | None = None

    def submit_block(self, index: int) -> Submission[Columns]:
        located = self._located
        if located is None or not 0 <= index - located.first < located.block.size:
            located = self._located = self._locate_elements(index)
        first = index - located.first
        offsets = located.scalar_offsets
        max_scalars = _MAX_FILE_SCALARS if self._knows_lengths else _MAX_MEMORY_SCALARS
        max_offset = offsets[first] + max_scalars
        count = int(offsets.searchsorted(max_offset, "right")) - 1 - first
        max_count = _MAX_REMOTE_ELEMENTS if located.is_remote else self._max_block_size
        count = max(1, min(count, self._block_size, max_count))
        self._block_size = min(_GROWTH_FACTOR * self._block_size, self._max_block_size)
        if not self._knows_lengths:
            memory_limit = located.block.size * max_scalars // offsets.item(-1)
            self._block_size = max(1, min(self._block_size, memory_limit))
        block = located.block.take(slice(first, first + count))
        has_next = located.is_lazy and count < self._view.count_available(index)
        next_index = index + count if has_next else None
        # An element that may not fit in memory is read one page of rows at a time.
        if offsets[first + 1] > max_offset and self._can_stay_lazy(block):
            return Completed(block.columns), next_index
        return submit_columns(block.columns), next_index

    def _can_stay_lazy(self, block: Block) -> bool:
        has_mask = not self._schema.padding_masks.isdisjoint(block.columns)
        return not has_mask and not any(c.has_objects for c in block.columns.values())

    def _locate_elements(self, index: int) -> _LocatedElements:
        count = self._block_size
        if self._knows_lengths and count == self._max_block_size:
            target_count = self._source_count * _LOCATED_ELEMENTS_PER_SOURCE
            count *= max(1, min(target_count, self._max_located_count) // count)
        self.located_stop = index + count
        count = min(count, self._view.count_available(index))
        indices = np.arange(index, index + count)
        table = self._view.node.locate_columns(indices, self._schema.keys_to_read)
        block = Block(conversion.select_columns(table, self._schema), indices)
        buffers = [b for column in block.columns.values() for b in column.buffers]
        lazy_buffers = [buffer for buffer in buffers if isinstance(buffer, LazyBuffer)]
        is_remote = any(buffer.is_remote for buffer in lazy_buffers)
        offsets = compute_offsets(block.count_scalars())
        return _LocatedElements(index, block, offsets, bool(lazy_buffers), is_remote)
