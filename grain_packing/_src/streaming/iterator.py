"""The iterator of every streaming packer: reads, plans and fills pages of rows.

Rows are always planned from a position that could be checkpointed, so continuing and
restoring are the same code, and the block size never changes a row.

The iterator's cursor is one immutable value: a page, and the number of its items that
have been emitted. Any other state is discarded after an interruption and rebuilt from
the cursor, exactly as in a restore.
"""

import multiprocessing
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import jax

from grain_packing._src.checkpoint import replay_log, stream_state
from grain_packing._src.checkpoint.mixture_resume import MixtureResumer
from grain_packing._src.checkpoint.stream_state import StreamState
from grain_packing._src.core import fill, validation
from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.interfaces import PlannedRows, StreamPlanner
from grain_packing._src.core.lazy_buffer import is_lazy, submit_columns
from grain_packing._src.core.plan import Plan, join_plans
from grain_packing._src.core.ragged import Block
from grain_packing._src.core.schema import Schema
from grain_packing._src.grain_adapter.compat import ClosableIterator, get_statistics
from grain_packing._src.grain_adapter.parent import ParentIterator
from grain_packing._src.grain_adapter.parser import needs_each_element
from grain_packing._src.planning.concat_split import ConcatSplitPlanner
from grain_packing._src.streaming.block_reader import BlockReader
from grain_packing._src.streaming.element_buffer import ElementBuffer

# Limits on a page, unless one row or batch is larger.
_MAX_PAGE_BYTES = 6 * 2**20
_MAX_PAGE_ROWS = 1024
# Planning time is proportional to the buffer. Above this many elements, the buffer
# grows by a quarter before each attempt, which keeps the total time linear.
_GEOMETRIC_GROWTH_THRESHOLD = 2048
# Fewer elements are too small a sample to estimate how full rows will be.
_MIN_SAMPLE_ELEMENTS = 64

# Returns the iterator's state after some number of the items of a page.
type _StateGetter = Callable[[int], dict[str, Any]]


class BatchOptions(NamedTuple):
    """The arguments of `batch`."""

    size: int
    drop_remainder: bool
    batch_fn: Callable[[Sequence[Any]], Any] | None


class PackingOptions(NamedTuple):
    """The configuration of a streaming packer."""

    schema: Schema
    planner: StreamPlanner
    verify_resume: bool
    batching: BatchOptions | None = None


class _Page(NamedTuple):
    """Rows or batches that were filled together. It is never modified."""

    items: list[Any]
    get_state_after: _StateGetter


class _PagePart(NamedTuple):
    """Rows that are not yet filled. They end at `stop_row` of `planned_rows`."""

    pieces: Block
    plan: Plan
    planned_rows: PlannedRows
    stop_row: int
    log: replay_log.ReplayLog


class _PageProducer:
    """Produces the pages after `start`, to which the parent is already restored."""

    def __init__(
        self,
        packing: PackingOptions,
        parent: ParentIterator,
        mixture: MixtureResumer | None,
        start: StreamState,
    ) -> None:
        self._packing = packing
        self._batch_size = packing.batching.size if packing.batching else 1
        self._parent = parent
        self._mixture = mixture
        self._start = start
        schema = packing.schema.add_specs(start.parse_specs())
        names = schema.packed_names
        hashers: list[replay_log.FeatureHasher]
        hashers = [(name, replay_log.hash_elements) for name in names]
        if start.has_format_2_hashes:
            hashers += [(name, replay_log.hash_elements_format_2) for name in names]
        log = replay_log.ReplayLog.from_checkpoint(
            start.replay_start, start.parent_checkpoint, start.skip_checkpoints, hashers
        )
        self.reader = BlockReader(parent, log, checkpoint_each_element=bool(mixture))
        get_spec = parent.node.get_declared_spec
        self.buffer = ElementBuffer(self.reader, schema, start.position, get_spec)

    def generate_pages(self) -> Iterator[_Page | Exception]:
        """Yields pages and recoverable errors in order, and raises any other error."""
        batching, batch_size = self._packing.batching, self._batch_size
        parts: list[_PagePart] = []
        if self._mixture is not None:
            self._mixture.identify_corpora()
        for item in self._generate_planned_rows():
            if isinstance(item, Exception):
                yield item
                continue
            block, planned_rows = item
            max_rows = _MAX_PAGE_BYTES // self.buffer.schema.row_bytes
            max_rows = max(min(max_rows, _MAX_PAGE_ROWS), batch_size)
            first = 0
            while first < planned_rows.row_count:
                carried_rows = sum(part.plan.row_count for part in parts)
                page_rows = min(max_rows, carried_rows + planned_rows.row_count - first)
                if page_rows >= batch_size:
                    page_rows -= page_rows % batch_size
                stop = first + page_rows - carried_rows
                parts.append(self._make_part(block, planned_rows, first, stop))
                first = stop
                if page_rows >= batch_size:
                    yield self._fill_page(parts)
                    parts = []
        if parts and batching and not batching.drop_remainder:
            yield self._fill_page(parts)
        self.buffer.losses.log_losses()

    def _generate_planned_rows(self) -> Iterator[tuple[Block, PlannedRows] | Exception]:
        buffer, planner = self.buffer, self._packing.planner
        position = self._start.position
        is_replayed = False
        scalars_to_read = 1
        while not buffer.is_exhausted:
            error = buffer.read_scalars(scalars_to_read)
            is_replayed = is_replayed or self._check_replay()
            block = buffer.get_block() if is_replayed else None
            scalars_to_read = 1
            if block is not None:
                schema, is_final = buffer.schema, buffer.is_exhausted
                planned_rows = planner.plan_rows(block, schema, position, is_final)
                if is_final or block.size >= _MIN_SAMPLE_ELEMENTS:
                    lengths = block.get_lengths(schema.names)
                    validation.warn_if_meta_wastes_rows(lengths, schema)
                if planned_rows.row_count:
                    yield block, planned_rows
                    position = planned_rows.get_position(planned_rows.row_count)
                    buffer.release_elements(position)
                elif block.size > _GEOMETRIC_GROWTH_THRESHOLD:
                    scalars_to_read = int(block.count_scalars().sum()) // 4
            if error is not None:
                yield error

    def _check_replay(self) -> bool:
        """Returns whether the replay up to `start` is complete, and verifies it."""
        start, log = self._start, self.reader.replay_log
        is_complete = self.buffer.is_exhausted or log.stop >= start.position.stop_index
        if is_complete and self._packing.verify_resume:
            stream_state.verify_replay(start, log, self.buffer.schema, self._parent)
        return is_complete

    def _make_part(
        self, block: Block, planned_rows: PlannedRows, first_row: int, stop_row: int
    ) -> _PagePart:
        plan = planned_rows.get_plan(first_row, stop_row)
        elements = block.take(plan.element_indices)
        columns = fill.slice_pieces(elements.columns, plan.extents, self.buffer.schema)
        pieces = Block(columns, elements.element_indices)
        return _PagePart(pieces, plan, planned_rows, stop_row, self.reader.replay_log)

    def _fill_page(self, parts: list[_PagePart]) -> _Page:
        schema, batching = self.buffer.schema, self._packing.batching
        plan = parts[0].plan
        if len(parts) > 1:
            plan = join_plans([part.plan for part in parts])
        pieces = Block.join([part.pieces for part in parts])
        if any(map(is_lazy, pieces.columns.values())):
            columns = submit_columns(pieces.columns).result()
            pieces = validation.check_values(pieces._replace(columns=columns), schema)
        arrays = fill.fill_rows(pieces.columns, plan, schema)
        items: list[Any]
        if batching is None:
            items = fill.split_rows(arrays, schema, None)
        elif batching.batch_fn is None:
            items = fill.split_rows(arrays, schema, batching.size)
        else:
            rows, size = fill.split_rows(arrays, schema, None), batching.size
            items = [rows[i : i + size] for i in range(0, len(rows), size)]
        return _Page(items, self._make_state_getter(parts[-1], plan.row_count))

    def _make_state_getter(self, last_part: _PagePart, row_count: int) -> _StateGetter:
        # The closure must not capture `self`, or a page would keep the buffer alive.
        planner, schema = self._packing.planner, self.buffer.schema
        order, batch_size = self._parent.order, self._batch_size
        mixture, start_mixture = self._mixture, self._start.mixture
        log, skips = last_part.log, last_part.log.skip_checkpoints
        first_row = last_part.stop_row - row_count

        def get_state_after(item_count: int) -> dict[str, Any]:
            rows_done = min(first_row + item_count * batch_size, last_part.stop_row)
            position = last_part.planned_rows.get_position(rows_done)
            first = log.find_replay_start(position.element_index)
            digests = log.compute_digests(first, position.stop_index)
            mixture_state = None
            if mixture is not None:
                mixture_state = mixture.make_state(log, position, start_mixture)
            state = StreamState(
                parent_checkpoint=log.parent_checkpoints[first],
                replay_start=first,
                skip_checkpoints={i: skip for i, skip in skips.items() if i >= first},
                digests=dict(zip(schema.packed_names, digests)),
                order=order,
                mixture=mixture_state,
                spec_texts=schema.spec_texts,
                position=position,
            )
            return stream_state.dump_state(state, planner)

        return get_state_after


class PackingIterator(ClosableIterator):
    """Iterates over rows or batches of the parent's elements.

    Statements are ordered so that a `KeyboardInterrupt` at any line loses no row.
    """

    # Grain closes an iterator even if its constructor has failed.
    _producer: _PageProducer | None = None

    def __init__(
        self, parent: ParentIterator, packing: PackingOptions, name: str
    ) -> None:
        super().__init__(parent.iterator)
        parent.set_owner(self)
        self._parent_iterator = parent
        self._packing = packing
        self._name = name
        self._mixture = None
        if isinstance(packing.planner, ConcatSplitPlanner):
            self._mixture = MixtureResumer.from_parent(parent)
        start = StreamState(
            parent_checkpoint=parent.initial_checkpoint,
            replay_start=0,
            skip_checkpoints={},
            digests=dict.fromkeys(packing.schema.packed_names, ""),
            order=parent.order,
            mixture=self._mixture.make_initial_state() if self._mixture else None,
            spec_texts=dict.fromkeys(packing.schema.features, ""),
            position=packing.planner.make_start_position(0),
        )
        self._pages: Iterator[_Page | Exception] | None = self._start_producer(start)
        state = stream_state.dump_state(start, packing.planner)
        self._newest_page = _make_empty_page(state)
        self._cursor = (self._newest_page, 0)

    def __next__(self) -> Any:
        cursor = self._cursor
        page, item_index = cursor
        self.check_open()
        self_seconds = 0.0
        if item_index == len(page.items):
            self_seconds = self._produce_page_after(page)
            page, item_index = self._newest_page, 0
        item = page.items[item_index]
        batching = self._packing.batching
        if batching is not None and batching.batch_fn is not None:
            item = batching.batch_fn(item)
        if self._is_instrumented:
            statistics = get_statistics(self)
            with statistics.record_self_time(offset_ns=int(self_seconds * 1e9)):
                statistics.record_output_spec(item)
        try:
            self._cursor = (page, item_index + 1)
            return item
        except BaseException:
            self._cursor = cursor
            raise

    def get_state(self) -> dict[str, Any]:
        page, item_index = self._cursor
        return page.get_state_after(item_index)

    def set_state(self, state: dict[str, Any]) -> None:
        self.check_open()
        page = _make_empty_page(state)
        try:
            pages = self._restore_pages(page.get_state_after(0))
        except ValueError:
            # In a worker of `mp_prefetch`, Grain may lose an error of `set_state` and
            # hang, so `next` raises the same error instead.
            if not multiprocessing.current_process().daemon:
                raise
            pages = None
        self._newest_page = page
        self._cursor = (page, 0)
        self._pages = pages

    def get_shard_states(self) -> NoReturn:
        """Prevents `ElasticIterator` from saving only the source's position."""
        raise ValueError(
            "ElasticIterator cannot reshard a streaming packer, because the packer's "
            "buffered elements would be lost. Give each of a fixed number of shards "
            "its own packer, and pass ElasticIterator an InterleaveIterDataset of "
            "those packers: see 'Resume a stream on another host count' in "
            "docs/multi-host.md. Or use ConcatThenSplitMapDataset or "
            "BinPackMapDataset, which resume on any number of hosts."
        )

    def set_shard_states(self, shard_states: Any) -> NoReturn:
        self.get_shard_states()

    def close(self) -> None:
        if self._producer is not None:
            self._producer.buffer.losses.log_losses()
        super().close()

    def __str__(self) -> str:
        return self._name

    @locked_cached_property
    def _is_instrumented(self) -> bool:
        # Evaluated at the first row, since a downstream dataset may enable statistics.
        return needs_each_element(self)

    def _produce_page_after(self, page: _Page) -> float:
        """Sets `_newest_page`, and returns the seconds spent, excluding reads."""
        if self._newest_page is not page:
            return 0.0
        # If this method is interrupted, `_pages` stays None and forces a restore.
        pages, self._pages = self._pages, None
        if self._is_instrumented and self._parent_iterator.uses_fast_path:
            self._parent_iterator.disable_fast_path()
            pages = None
        if pages is None:
            pages = self._restore_pages(self.get_state())
        assert self._producer is not None
        start_time = time.perf_counter() - self._producer.reader.read_seconds
        with jax.profiler.TraceAnnotation(self._name):
            result = next(pages, StopIteration())
        if isinstance(result, _Page):
            self._newest_page = result
        self._pages = pages
        if isinstance(result, Exception):
            try:
                raise result
            finally:
                # The traceback holds this frame, and a cycle would keep threads alive.
                del result
        return time.perf_counter() - self._producer.reader.read_seconds - start_time

    def _restore_pages(self, state: dict[str, Any]) -> Iterator[_Page | Exception]:
        planner, mixture = self._packing.planner, self._mixture
        start = stream_state.load_state(state, planner)
        if mixture and start.mixture and mixture.has_changed(start.mixture):
            start = mixture.migrate_state(start, self._packing.verify_resume)
            position = planner.make_start_position(start.replay_start)
            start = start._replace(position=position)
        self._parent_iterator.restore_checkpoint(start.parent_checkpoint)
        return self._start_producer(start)

    def _start_producer(self, start: StreamState) -> Iterator[_Page | Exception]:
        parent = self._parent_iterator
        self._producer = _PageProducer(self._packing, parent, self._mixture, start)
        return self._producer.generate_pages()


def _make_empty_page(state: dict[str, Any]) -> _Page:
    """Returns a page with no rows, whose state is a copy of `state`."""
    pickled_state = pickle.dumps(state)
    return _Page([], lambda item_count: pickle.loads(pickled_state))
