"""Reads one process's rows of consecutive global batches, several steps at a time."""

import itertools
from typing import NamedTuple

import numpy as np

from grain_packing._src.core import fill, nesting
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.interfaces import Batch, Pending, RowSource
from grain_packing._src.core.prefetch import (
    Background,
    Deferred,
    Prefetcher,
    Submission,
)
from grain_packing._src.random_access import row_source
from grain_packing._src.random_access.row_splitting import RowSplitter
from grain_packing._src.random_access.skipped_rows import SkippedRows

# Batches are read and filled together up to this size. A page has a fixed cost, so
# rows of 8,192 tokens take up to twice as long in pages of 6 MiB. From 32 MiB on,
# glibc returns freed pages to the kernel, and each new one has page faults.
_MAX_PAGE_BYTES = 24 * 2**20
_MAX_PAGE_ROWS = 512
# The limits of prefetching, which always covers at least one page.
_MAX_PREFETCH_ROWS = 1024
_MAX_PREFETCH_BYTES = 2**27
# From this row size on, filling is mostly large copies, which release the GIL. Two
# pages at once are then 1.2 times as fast, but for shorter rows 0.8 times.
_MIN_THREADED_ROW_BYTES = 2**16


class BatchLayout(NamedTuple):
    """Which rows of a source make up this process's part of each step.

    Attributes:
        rows_per_step: The rows that all processes together take from the source.
        local_offsets: The ascending offsets, within those, of this process's rows.
        skipped: The rows of the source that no step takes.
        splitter: Splits the local rows into shorter ones, or None.
        kept_parts: The indices of the short rows to keep, or None for all.
    """

    rows_per_step: int
    local_offsets: Array
    skipped: SkippedRows
    splitter: RowSplitter | None = None
    kept_parts: Array | None = None

    def has_step_at(self, row: int) -> bool:
        return self.skipped.count_kept_before(row) < self.skipped.kept_count


class Step(NamedTuple):
    """This process's batch, and the index after the last row of the global batch."""

    batch: Batch
    next_row: int


class BatchReader:
    """Gives the step that starts at any row, and prefetches those after it."""

    def __init__(self, source: RowSource, layout: BatchLayout) -> None:
        self._row_count = len(layout.local_offsets)
        self._is_local = source.is_local
        self._steps: dict[int, Step] = {}
        self._page_reader = _PageReader(source, layout)
        self._prefetcher = Prefetcher(self._page_reader.submit_page, depth=0)

    def read_step(self, row: int) -> Step:
        if row not in self._steps:
            self._steps, page_bytes = self._prefetcher.get_result(row)
            self._resize_pages(max(1, page_bytes // len(self._steps)))
        return self._steps.pop(row)

    def clear(self) -> None:
        self._steps = {}
        self._prefetcher.clear()

    def _resize_pages(self, step_bytes: int) -> None:
        rows = self._row_count
        steps_per_page = min(_MAX_PAGE_BYTES // step_bytes, _MAX_PAGE_ROWS // rows)
        steps_per_page = max(1, steps_per_page)
        steps_ahead = min(_MAX_PREFETCH_BYTES // step_bytes, _MAX_PREFETCH_ROWS // rows)
        # One page fills a disk's queue, and more would not stay in the CPU cache.
        pages_ahead = 1 if self._is_local else max(1, steps_ahead // steps_per_page)
        # A thread would keep remote requests from being cancelled.
        has_long_rows = step_bytes >= _MIN_THREADED_ROW_BYTES * rows
        self._page_reader.is_threaded = self._is_local and has_long_rows
        self._page_reader.steps_per_page = steps_per_page
        self._prefetcher.depth = pages_ahead


class _Page(NamedTuple):
    """Steps by their first row, and the size of the rows that were read for them."""

    steps: dict[int, Step]
    byte_count: int


class _PageReader:
    """Submits pages: the local rows of several steps, read and filled together."""

    def __init__(self, source: RowSource, layout: BatchLayout) -> None:
        # Until a batch has shown its size, a page is one step.
        self.steps_per_page = 1
        self.is_threaded = False
        self._pool = row_source.make_row_thread_pool()
        self._source = source
        self._layout = layout

    def submit_page(self, first_row: int) -> Submission[_Page]:
        rows_per_step, local_offsets, skipped, *_ = self._layout
        first = skipped.count_kept_before(first_row)
        stop = min(first + self.steps_per_page * rows_per_step, skipped.kept_count)
        step_starts = np.arange(first, stop, rows_per_step)
        kept_indices = (step_starts[:, None] + local_offsets).ravel()
        step_stops = np.append(step_starts[1:], stop)
        next_rows = (skipped.get_row_indices(step_stops - 1) + 1).tolist()

        def collect_page(parts: list[Pending[Batch]]) -> _Page:
            rows = row_source.concatenate_batches([part.result() for part in parts])
            steps = map(Step, self._split_into_batches(rows), next_rows)
            first_rows = itertools.chain([first_row], next_rows)
            return _Page(dict(zip(first_rows, steps)), row_source.count_bytes(rows))

        page: Pending[_Page]
        if self.is_threaded:
            page = Background(lambda: collect_page(self._submit_rows(kept_indices)))
        else:
            page = Deferred(collect_page, self._submit_rows(kept_indices))
        has_next_page = stop < skipped.kept_count
        return page, next_rows[-1] if has_next_page else None

    def _submit_rows(self, kept_indices: Array) -> list[Pending[Batch]]:
        """Indices past the last row, which come last, give padding rows."""
        source, skipped = self._source, self._layout.skipped
        row_indices = skipped.get_row_indices(
            kept_indices[kept_indices < skipped.kept_count]
        )
        parts = []
        if len(row_indices):
            parts.append(
                row_source.submit_without_blocking(source, row_indices, self._pool)
            )
        if padding_count := len(kept_indices) - len(row_indices):
            parts.append(Deferred(source.make_padding_rows, padding_count))
        return parts

    def _split_into_batches(self, rows: Batch) -> list[Batch]:
        _, local_offsets, _, splitter, kept_parts = self._layout
        if splitter is None:
            return fill.split_into_batches(rows, len(local_offsets))
        part_count = len(local_offsets) * splitter.part_count
        batches = fill.split_into_batches(splitter.split_rows(rows), part_count)
        if kept_parts is None:
            return batches
        return [nesting.map_leaves(lambda a: a[kept_parts], batch) for batch in batches]
