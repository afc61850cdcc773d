"""Writes the rows of a plan: values, padding, BOS, segment IDs and positions."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from grain_packing._src.core import nesting
from grain_packing._src.core.feature_spec import Array, FeatureSpec
from grain_packing._src.core.interfaces import Batch
from grain_packing._src.core.plan import (
    Extent,
    Plan,
    compute_offsets,
    expand_ranges,
    make_padding_plan,
)
from grain_packing._src.core.ragged import Columns, Ragged
from grain_packing._src.core.schema import (
    EXAMPLE_IDS,
    EXAMPLE_OFFSETS,
    POSITIONS,
    SEGMENT_IDS,
    Role,
    Schema,
)
from grain_packing._src.core.spans import OutputLayout

# Up to this many pieces or gaps, a slice for each is faster than any array operation.
_SPAN_COUNT_THRESHOLD = 16
# Below this mean size of the gaps, an index per slot is faster than a slice per gap.
_SHORT_GAP_SIZE = 64
_ZERO_PADDING = np.zeros(1, np.int32)

# Maps each key of a row to `[rows, length, ...]`. Nested features have flat names.
FlatBatch = dict[str, Array]


def slice_pieces(
    columns: Columns, extents: Sequence[Extent], schema: Schema
) -> Columns:
    """Slices `columns`, which hold the whole element of each piece, to `extents`."""
    pieces = dict(columns)
    for name, feature in schema.features.items():
        if feature.role in (Role.PACKED, Role.ALIGNED):
            extent = extents[feature.feature_index]
            pieces[name] = columns[name].slice_values(extent.start, extent.stop)
    return pieces


def fill_rows(
    pieces: Columns, plan: Plan, schema: Schema, segment_limits: Array | None = None
) -> FlatBatch:
    """Writes the rows of `plan`. No array shares memory with another, or a source.

    With `segment_limits`, the pieces of row r from its `segment_limits[r]`-th on are
    one segment.
    """
    _raise_malloc_trim_threshold()
    # Most pages are within one block, and gathering from one buffer is faster.
    pieces = {name: column.prune_buffers() for name, column in pieces.items()}
    placements: dict[tuple[int, int, int], _Placement] = {}
    arrays = {}
    for feature_index, packed_name in enumerate(schema.names):
        extent = plan.extents[feature_index]
        length = schema.lengths[feature_index]
        alignment = schema.alignments[feature_index]
        key = (id(extent), length, alignment)
        if key not in placements:
            placements[key] = _Placement(plan, extent, length, alignment)
            if segment_limits is not None:
                placements[key].merge_segments(plan, segment_limits)
        placement = placements[key]
        for name, feature in schema.features.items():
            if feature.feature_index != feature_index:
                continue
            column, spec = pieces[name], schema.specs[name]
            padding = schema.paddings[name]
            if feature.role is Role.BROADCAST:
                values = column.gather_values(spec)
                arrays[name] = placement.broadcast_values(values, padding)
            elif feature.role is Role.LISTED:
                arrays[name] = _make_row_lists(column.gather_values(spec), plan)
            elif feature.role is not Role.EXAMPLE_ID:
                arrays[name] = placement.write_pieces(column, spec, padding)
                if feature.bos is not None:
                    placement.write_first_entries(arrays[name], schema.bos_tokens[name])
        if feature_index in schema.packed_indices:
            arrays |= _make_annotations(packed_name, placement, extent, pieces, schema)
    return arrays


def make_padding_rows(row_count: int, schema: Schema) -> FlatBatch:
    plan = make_padding_plan(row_count, len(schema.names))
    empty = plan.element_indices
    paddings = schema.paddings
    pieces = {name: Ragged([paddings[name]], None, empty, empty) for name in paddings}
    return fill_rows(pieces, plan, schema)


def split_rows(
    arrays: FlatBatch, schema: Schema, batch_size: int | None
) -> list[Batch]:
    """Returns views of `arrays`: each row, or each batch of `batch_size` rows."""
    batch = nesting.nest_features(arrays, schema.nested)
    if batch_size is None:
        return split_into_rows(batch)
    return split_into_batches(batch, batch_size)


def split_into_rows(batch: Batch) -> list[Batch]:
    """Returns a view of each row of `batch`."""
    if not _is_flat(batch):
        return _make_views(batch, range(_count_rows(batch)))
    rows: list[Batch] = [{} for _ in range(_count_rows(batch))]
    for key, array in batch.items():
        for row, values in zip(rows, array):
            row[key] = values
    return rows


def split_into_batches(batch: Batch, batch_size: int) -> list[Batch]:
    """Returns a view of each `batch_size` rows of `batch`."""
    starts = range(0, _count_rows(batch), batch_size)
    return _make_views(batch, [slice(start, start + batch_size) for start in starts])


def _make_views(batch: Batch, indices: Iterable[int | slice]) -> list[Batch]:
    if _is_flat(batch):
        return [{key: array[i] for key, array in batch.items()} for i in indices]
    return [nesting.map_leaves(operator.itemgetter(i), batch) for i in indices]


def _is_flat(batch: Batch) -> bool:
    return type(batch) is dict and all(type(v) is np.ndarray for v in batch.values())


def _count_rows(batch: Batch) -> int:
    _, first_leaf = next(nesting.iterate_leaves(batch))
    return len(first_leaf)


class _Placement:
    """The slots that the pieces of one feature occupy in the flattened rows.

        rows        a a a b b . | c c . . . .
        run sizes   0 3 0 2 1     2 4           padding and pieces alternate

    Attributes:
        segment_ids: The segment ID of each piece.
    """

    def __init__(self, plan: Plan, extent: Extent, length: int, alignment: int) -> None:
        self._shape = (plan.row_count, length)
        self._sizes = extent.stop - extent.start
        self._flat_offsets = compute_offsets(self._sizes)
        first_pieces = plan.row_starts[:-1]
        piece_counts = plan.row_starts[1:] - first_pieces
        self.segment_ids = np.arange(1, len(self._sizes) + 1, dtype=np.int32)
        self._row_offsets = self._flat_offsets[:-1]
        if alignment > 1:
            aligned_sizes = -(-self._sizes // alignment) * alignment
            self._row_offsets = compute_offsets(aligned_sizes)[:-1]
        if plan.row_count > 1:
            first_in_row = first_pieces.repeat(piece_counts)
            self.segment_ids -= first_in_row
            self._row_offsets = self._row_offsets - self._row_offsets[first_in_row]
        self._slot_starts = self._flat_offsets[:-1]
        self._run_sizes: Array | None = None
        self._padding_ranges: list[tuple[int, int]] = []
        self._padding_indices: Array | None = None
        self._written: list[tuple[Ragged, FeatureSpec, Array]] = []
        slot_count = plan.row_count * length
        padding_count = slot_count - self._flat_offsets.item(-1)
        if padding_count:
            edges = np.empty(2 * len(self._sizes) + 2, np.int64)
            edges[0], edges[-1] = 0, slot_count
            # An empty piece may be aligned to an offset past the end of its row.
            self._slot_starts = np.minimum(self._row_offsets, length)
            self._slot_starts += np.arange(0, slot_count, length).repeat(piece_counts)
            edges[1:-1:2] = self._slot_starts
            edges[2:-1:2] = self._slot_starts + self._sizes
            self._run_sizes = edges[1:] - edges[:-1]
            gaps = self._run_sizes[::2].nonzero()[0]
            starts, stops = edges[::2][gaps], edges[1::2][gaps]
            self._padding_ranges = list(zip(starts.tolist(), stops.tolist()))
            has_short_gaps = padding_count < _SHORT_GAP_SIZE * len(gaps)
            if has_short_gaps and len(gaps) > _SPAN_COUNT_THRESHOLD:
                self._padding_indices, _ = expand_ranges(starts, stops - starts)

    def merge_segments(self, plan: Plan, segment_limits: Array) -> None:
        """Appends the pieces beyond the limit of a row to its last segment."""
        limits = segment_limits.repeat(np.diff(plan.row_starts))
        excess_counts = np.maximum(self.segment_ids - limits, 0)
        first_pieces = np.arange(len(limits)) - excess_counts
        self.segment_ids = self.segment_ids[first_pieces]
        self._row_offsets = self._row_offsets[first_pieces]

    def write_pieces(self, column: Ragged, spec: FeatureSpec, padding: Array) -> Array:
        """Returns the rows of `column`. Targets are copied from their inputs' rows."""
        may_shift = len(self._sizes) > _SPAN_COUNT_THRESHOLD
        for inputs, input_spec, input_rows in self._written if may_shift else ():
            if input_spec == spec and column.is_shift_of(inputs):
                return self._shift_rows(input_rows, column, spec, padding)
        layout = None
        if self._run_sizes is not None:
            layout = OutputLayout(self._slot_starts, math.prod(self._shape))
        slots = column.gather_values(spec, layout)
        self._write_padding(slots, padding)
        rows = slots.reshape(*self._shape, *slots.shape[1:])
        self._written.append((column, spec, rows))
        return rows

    def write_first_entries(self, rows: Array, entry: Array) -> None:
        """Overwrites the first entry of each non-empty piece."""
        _get_slots(rows)[self._slot_starts[self._sizes > 0]] = entry

    def _shift_rows(
        self, input_rows: Array, targets: Ragged, spec: FeatureSpec, padding: Array
    ) -> Array:
        """Returns the rows of `targets`, reading only the end of each piece."""
        rows = np.empty_like(input_rows)
        slots = _get_slots(rows)
        slots[:-1] = _get_slots(input_rows)[1:]
        self._write_padding(slots, padding)
        last_offsets = self._sizes - 1
        last_entries = targets.gather_entries(last_offsets[:, None], spec)[:, 0]
        is_nonempty = last_offsets >= 0
        last_slots = self._slot_starts + last_offsets
        slots[last_slots[is_nonempty]] = last_entries[is_nonempty]
        return rows

    def _write_padding(self, slots: Array, padding: Array) -> None:
        if self._padding_indices is not None:
            slots[self._padding_indices] = padding
            return
        for start, stop in self._padding_ranges:
            slots[start:stop] = padding

    def broadcast_values(self, values: Array, padding: Array) -> Array:
        """Returns rows that repeat `values`, `[pieces, ...]`, over their pieces."""
        shape = (*self._shape, *values.shape[1:])
        if self._run_sizes is None:
            return values.repeat(self._sizes, axis=0).reshape(shape)
        run_values = np.empty((len(self._run_sizes), *values.shape[1:]), values.dtype)
        run_values[::2] = padding
        run_values[1::2] = values
        return run_values.repeat(self._run_sizes, axis=0).reshape(shape)

    def make_positions(self, starts: Array | None) -> Array:
        """Returns rows that count up in each piece i, from `starts[i]` or from 0."""
        origins = self._row_offsets if starts is None else self._row_offsets - starts
        positions = self.broadcast_values(origins.astype(np.int32), _ZERO_PADDING)
        np.subtract(_get_slot_indices(self._shape[1]), positions, out=positions)
        self._write_padding(_get_slots(positions), _ZERO_PADDING)
        return positions


def _get_slots(rows: Array) -> Array:
    """Returns a `[rows * length, ...]` view of `rows`."""
    return rows.reshape(rows.shape[0] * rows.shape[1], *rows.shape[2:])


def _make_annotations(
    name: str,
    placement: _Placement,
    extent: Extent,
    pieces: Columns,
    schema: Schema,
) -> FlatBatch:
    """Returns the segment IDs, positions, and example IDs and offsets of `name`."""
    starts = None
    if schema.continue_positions:
        starts = _get_checked_starts(extent, "continue_positions")
    segment_ids = placement.broadcast_values(placement.segment_ids, _ZERO_PADDING)
    positions = placement.make_positions(starts)
    arrays = {name + SEGMENT_IDS: segment_ids, name + POSITIONS: positions}
    if schema.example_id is not None:
        ids = pieces[schema.example_id].gather_values(schema.specs[schema.example_id])
        padding = schema.paddings[schema.example_id]
        arrays[name + EXAMPLE_IDS] = placement.broadcast_values(ids, padding)
        offsets = _get_checked_starts(extent, "example_id")
        if starts is not None or not offsets.any():
            arrays[name + EXAMPLE_OFFSETS] = positions.copy()
        else:
            arrays[name + EXAMPLE_OFFSETS] = placement.make_positions(offsets)
    return arrays


def _get_checked_starts(extent: Extent, argument_name: str) -> Array:
    max_stop = int(extent.stop.max(initial=0))
    if max_stop > 2**31:
        raise ValueError(
            f"{argument_name} needs int32 offsets, at most {2**31 - 1:,}, but an "
            f"element reaches offset {max_stop - 1:,}. Omit {argument_name}, or split "
            "the element."
        )
    return extent.start


def _make_row_lists(values: Array, plan: Plan) -> Array:
    piece_ranges = itertools.pairwise(plan.row_starts.tolist())
    lists = (list(values[start:stop]) for start, stop in piece_ranges)
    return np.fromiter(lists, object, plan.row_count)


@functools.lru_cache(maxsize=8)
def _get_slot_indices(length: int) -> Array:
    return np.arange(length, dtype=np.int32)


@functools.cache
def _raise_malloc_trim_threshold() -> None:
    # glibc returns freed memory to the kernel once it exceeds twice the largest mapping
    # freed so far. Unless that is well above a block, every block page-faults again,
    # and packing runs at 0.61 of the speed. This mapping is never touched, and is just
    # below the largest size that glibc takes into account.
    np.empty(31 * 2**20, np.uint8)
