"""Global batches of a dataset of rows, the same on any mesh and number of hosts."""

from typing import Any, NamedTuple, NoReturn

import grain
import jax
import numpy as np
from absl import logging

from grain_packing._src import meshes
from grain_packing._src.checkpoint import batch_state
from grain_packing._src.checkpoint.row_fingerprint import RowFingerprint
from grain_packing._src.core import arguments, nesting
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.fingerprints import PipelineSignature
from grain_packing._src.core.interfaces import HasSignature, RowSource
from grain_packing._src.core.prefetch import Completed, Prefetcher, Submission
from grain_packing._src.grain_adapter import compat
from grain_packing._src.random_access import row_source
from grain_packing._src.random_access.batch_reader import BatchLayout, BatchReader, Step
from grain_packing._src.random_access.fingerprinter import (
    Fingerprinter,
    make_fingerprinter,
)
from grain_packing._src.random_access.generic_rows import to_row_source
from grain_packing._src.random_access.row_splitting import RowSplitter
from grain_packing._src.random_access.skipped_rows import SkippedRows, SkipRows


class GlobalBatchIterDataset(compat.HasSpec, grain.IterDataset, HasSignature):
    """Takes the next `batch_size` rows at each step. A process reads only its part.

    The last batch is padded with empty rows. The state is the same on every host, and
    restores across a change of any argument but `rows`. It is rejected if the rows
    before it differ.

    >>> import grain, jax
    >>> rows = grain.MapDataset.source([{"x": [n, n]} for n in range(1, 6)])
    >>> mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
    >>> sharding = jax.NamedSharding(mesh, jax.P("data"))
    >>> batches = GlobalBatchIterDataset(rows, 3, sharding=sharding, skip_rows=[1])
    >>> [batch["x"].tolist() for batch in batches]
    [[[1, 1], [3, 3], [4, 4]], [[5, 5], [0, 0], [0, 0]]]

    Args:
        rows: Any `MapDataset` of rows with the same keys and shapes.
        batch_size: The rows of a step on all hosts together.
        sharding: If set, a batch holds global `jax.Array`s with this sharding, whose
            transfer starts one step ahead. A feature with fewer dimensions than the
            spec takes its leading entries.
        shard_options: In place of `sharding`, selects one of equal contiguous parts of
            each batch, as NumPy arrays. With neither, a batch has all rows.
        start_row: The first row, for a run that restores no state.
        row_length: If set, each row is split into rows of this length, whose segment
            IDs start at 1 and positions at 0. `batch_size` counts those short rows,
            and must cover whole rows. All other row indices count the long rows.
        skip_rows: Indices and `range`s of rows to leave out, in any order. Each batch
            takes the next rows that are not skipped.
    """

    def __init__(
        self,
        rows: grain.MapDataset,
        batch_size: int,
        *,
        sharding: jax.NamedSharding | None = None,
        shard_options: grain.sharding.ShardOptions | None = None,
        start_row: int = 0,
        row_length: int | None = None,
        skip_rows: SkipRows | None = None,
    ) -> None:
        if not isinstance(rows, grain.MapDataset):
            raise ValueError(
                f"rows is {type(rows).__name__}, but hosts take their rows by index. "
                "Pass a grain.MapDataset, such as a TokenRowsMapDataset."
            )
        super().__init__(rows)
        self._batch_size = arguments.check_integer("batch_size", batch_size)
        self._sharding = sharding
        self._local_rows = _select_local_rows(self._batch_size, sharding, shard_options)
        self._start_row = arguments.check_integer("start_row", start_row, 0, len(rows))
        skipped = SkippedRows(() if skip_rows is None else skip_rows, len(rows))
        self._source = to_row_source(rows, skipped)
        self._layout = BatchLayout(self._batch_size, self._local_rows, skipped)
        if row_length is not None:
            splitter = RowSplitter.from_source(self._source, row_length)
            self._layout = _split_layout(self._layout, splitter)

    def __iter__(self) -> grain.DatasetIterator:
        placer = None
        if self._sharding is not None:
            placer = meshes.BatchPlacer(self._sharding, self._batch_size)
        reader = _StepReader(self._source, self._layout, placer)
        skip_boundaries = self._layout.skipped.boundaries.tolist()
        fingerprinter = make_fingerprinter(self.parents[0], skip_boundaries)
        return _GlobalBatchIterator(reader, fingerprinter, self._start_row)

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> NoReturn:
        raise ValueError(
            "GlobalBatchIterDataset cannot be divided among workers, whose states "
            "would no longer be one row index. It prefetches by itself: leave "
            "mp_prefetch out."
        )

    def __str__(self) -> str:
        return f"GlobalBatchIterDataset(batch_size={self._batch_size})"

    def get_signature(self) -> PipelineSignature:
        # Its own state checks its rows.
        return PipelineSignature()

    def make_element_spec(self) -> Any:
        no_rows = self._source.make_padding_rows(0)
        if self._layout.splitter is not None:
            no_rows = self._layout.splitter.split_rows(no_rows)
        row_count = len(self._local_rows)
        if self._sharding is not None:
            row_count = self._batch_size
            no_rows = nesting.map_leaves(meshes.to_device_dtype, no_rows)
        row_spec = row_source.get_row_spec(no_rows)
        return row_source.add_batch_dimension(row_spec, row_count)


def _select_local_rows(
    batch_size: int,
    sharding: jax.NamedSharding | None,
    shard_options: grain.sharding.ShardOptions | None,
) -> Array:
    """Returns the ascending indices of this process's rows in each batch."""
    if sharding is not None:
        if shard_options is not None:
            raise ValueError(
                "Both sharding and shard_options are set, but each alone decides this "
                "process's rows. Pass only sharding."
            )
        return meshes.get_local_rows(sharding, batch_size)
    shard = shard_options or grain.sharding.NoSharding()
    if batch_size % shard.shard_count:
        raise ValueError(
            f"batch_size is {batch_size:,}, which {shard.shard_count:,} hosts cannot "
            "share equally. Pass a multiple of shard_options.shard_count."
        )
    size = batch_size // shard.shard_count
    return np.arange(size) + shard.shard_index * size


def _split_layout(layout: BatchLayout, splitter: RowSplitter) -> BatchLayout:
    """Converts a `layout` of short rows to one of the long rows that hold them."""
    part_count = splitter.part_count
    if part_count == 1:
        return layout
    rows_per_step = splitter.count_long_rows(layout.rows_per_step)
    long_rows, parts = np.divmod(layout.local_offsets, part_count)
    local_offsets, local_indices = np.unique(long_rows, return_inverse=True)
    keeps_all = len(parts) == len(local_offsets) * part_count
    kept_parts = None if keeps_all else local_indices * part_count + parts
    return BatchLayout(
        rows_per_step, local_offsets, layout.skipped, splitter, kept_parts
    )


class _StepReader:
    """Submits each step. With a `placer`, that starts its transfer to the devices."""

    def __init__(
        self, source: RowSource, layout: BatchLayout, placer: meshes.BatchPlacer | None
    ) -> None:
        self.source = source
        self.layout = layout
        self.batch_reader = BatchReader(source, layout)
        self.placer = placer

    def submit_step(self, row: int) -> Submission[Step]:
        step = self.batch_reader.read_step(row)
        if self.placer is None:
            return Completed(step), None
        step = step._replace(batch=self.placer.transfer_batch(step.batch))
        has_next_step = self.layout.has_step_at(step.next_row)
        return Completed(step), step.next_row if has_next_step else None


class _Position(NamedTuple):
    next_row: int
    fingerprint: RowFingerprint


class _GlobalBatchIterator(compat.ClosableIterator):
    """Its state is `_position` alone. All else is prefetched, and disposable."""

    def __init__(
        self, reader: _StepReader, fingerprinter: Fingerprinter, start_row: int
    ) -> None:
        super().__init__()
        self._reader = reader
        self._prefetcher = Prefetcher(reader.submit_step, depth=1)
        self._fingerprinter = fingerprinter
        self._start_row = start_row
        self._position = self._make_position(start_row)

    def __next__(self) -> Any:
        self.check_open()
        position = self._position
        if not self._reader.layout.has_step_at(position.next_row):
            raise StopIteration
        with compat.get_statistics(self).record_self_time():
            batch, next_row = self._prefetcher.get_result(position.next_row)
            next_position = self._make_position(next_row)
        batch = compat.get_statistics(self).record_output_spec(batch)
        try:
            self._position = next_position
            return batch
        except BaseException:
            self._position = position
            raise

    def __str__(self) -> str:
        return "GlobalBatchIterator"

    def get_state(self) -> dict[str, Any]:
        return batch_state.dump_batch_state(*self._position)

    def set_state(self, state: dict[str, Any]) -> None:
        self.check_open()
        next_row = batch_state.load_batch_state(
            state, self._reader.source, self._fingerprinter.compute_fingerprint
        )
        position = self._make_position(next_row)
        self._discard_prefetched()
        self._position = position
        if self._start_row:
            logging.warning(
                "The restored state wins: the run resumes at next_row=%d, and "
                "start_row=%d is ignored. To pass over rows, use skip_rows.",
                next_row,
                self._start_row,
            )

    def close(self) -> None:
        self._discard_prefetched()
        super().close()

    def _make_position(self, next_row: int) -> _Position:
        # A fingerprint may read rows, and `get_state` must work during an outage.
        return _Position(next_row, self._fingerprinter.compute_fingerprint(next_row))

    def _discard_prefetched(self) -> None:
        self._prefetcher.clear()
        self._reader.batch_reader.clear()
