"""Concat-then-split, computed from lengths.

    elements       a a a | b b b b b b | c c
    rows           a a a b | b b b b | b c c .
    split points  (a, 0)  (b, 1)    (b, 5)    (end, 0)

A split point is an element index and an absolute offset into each of its features. A
row lies between two split points. Unless `split_full_length` is set, a full-length
element waits until the open row is closed, and then forms a row of its own:

    elements       a a | F F F F | G G G G | b b b
    rows           a a b b | F F F F | G G G G | b . . .

`plan_concat_split` selects one of three `PlanIndex` classes, and `ConcatSplitPlanner`
applies it to a stream.
"""

import array
import functools
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from grain_packing._src.core import fingerprints
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.plan import (
    Extent,
    Plan,
    compute_offsets,
    expand_ranges,
    find_equivalent_features,
)
from grain_packing._src.core.ragged import Block
from grain_packing._src.core.schema import Schema

_LIST_SIZE_THRESHOLD = 2**16
# Bounds the full-length elements that are buffered behind an open row.
_MAX_WAITING_ELEMENTS = 1024


class SplitPoints(NamedTuple):
    """Split points: `[points]` element indices, and such an array per feature group."""

    element_indices: Array
    offsets: Sequence[Array]

    def take(self, indices: Array) -> "SplitPoints":
        offsets = [group_offsets[indices] for group_offsets in self.offsets]
        return SplitPoints(self.element_indices[indices], offsets)


class _Cursor(NamedTuple):
    """The split point from which planning resumes.

    Attributes:
        element_index: The element of the split point.
        offsets: Its offset in each packed feature.
        stop_index: One past the last element of which any part was emitted.
        skip_count: The number of rows after the split point that were emitted.
    """

    element_index: int
    offsets: tuple[int, ...]
    stop_index: int
    skip_count: int = 0


class FeatureGroups(NamedTuple):
    """Packed features, grouped by identical lengths, row length and start offset.

    Attributes:
        totals: Per group, `[elements + 2]`: the tokens before each element, then the
            sum twice. That adds an empty element, in which the last split point lies.
        row_lengths: Per group, the length of a row.
        start_offsets: Per group, the tokens of the first element that are consumed.
        group_indices: The group of each packed feature.
        meta_indices: The feature index of each meta feature.
        meta_lengths: Per meta feature, the length of each element.
    """

    totals: Sequence[Array]
    row_lengths: Sequence[int]
    start_offsets: Sequence[int]
    group_indices: Sequence[int]
    meta_indices: Sequence[int]
    meta_lengths: Sequence[Array]

    @classmethod
    def from_lengths(
        cls, lengths: Sequence[Array], schema: Schema, offsets: Sequence[int]
    ) -> Self:
        packed = [lengths[i] for i in schema.packed_indices]
        row_lengths = [schema.lengths[i] for i in schema.packed_indices]
        settings = list(zip(row_lengths, offsets))
        first_identical = find_equivalent_features(packed, settings)
        distinct = sorted(set(first_identical))
        return cls(
            totals=[compute_offsets(packed[i], spare_count=1) for i in distinct],
            row_lengths=[row_lengths[i] for i in distinct],
            start_offsets=[offsets[i] for i in distinct],
            group_indices=list(map(distinct.index, first_identical)),
            meta_indices=schema.meta_indices,
            meta_lengths=[np.array(lengths[i], np.int64) for i in schema.meta_indices],
        )

    @property
    def element_count(self) -> int:
        return len(self.totals[0]) - 2

    def has_tokens(self, start: int = 0) -> Array:
        """Returns the mask of non-empty elements, from the index `start` on."""
        masks = [total[start + 1 : -1] > total[start:-2] for total in self.totals]
        return functools.reduce(np.logical_or, masks)

    def make_cursor(self, element_index: int, group_offsets: Sequence[int]) -> _Cursor:
        offsets = tuple(group_offsets[group] for group in self.group_indices)
        stop_index = element_index + 1 if any(offsets) else element_index
        return _Cursor(element_index, offsets, stop_index)

    def get_cursor(self, points: SplitPoints, index: int) -> _Cursor:
        offsets = [offset.item(index) for offset in points.offsets]
        return self.make_cursor(points.element_indices.item(index), offsets)

    def make_plan(
        self, starts: SplitPoints, stops: SplitPoints, is_waiting: Array | None = None
    ) -> Plan:
        """Returns the rows between `starts` and `stops`, which have one point per row.

        A row of several elements omits those in the `[elements + 1]` mask `is_waiting`.
        """
        counts = stops.element_indices - starts.element_indices + 1
        elements, row_starts = expand_ranges(starts.element_indices, counts)
        extents = []
        for total, start, stop in zip(self.totals, starts.offsets, stops.offsets):
            lengths = total[1:][elements] - total[elements]
            piece_starts = np.zeros(len(elements), np.int64)
            piece_starts[row_starts[:-1]] = start
            piece_stops = lengths.copy()
            piece_stops[row_starts[1:] - 1] = stop
            extents.append(Extent(piece_starts, piece_stops, lengths))

        is_kept = functools.reduce(np.logical_or, [e.stop > e.start for e in extents])
        if is_waiting is not None:
            is_kept &= ~(is_waiting[elements] & (counts > 1).repeat(counts))
        if np.count_nonzero(is_kept) < len(is_kept):
            kept = is_kept.nonzero()[0]
            row_starts = kept.searchsorted(row_starts)
            elements = elements[kept]
            extents = [extent.take(kept) for extent in extents]

        feature_extents = [extents[group] for group in self.group_indices]
        for feature_index, meta_lengths in zip(self.meta_indices, self.meta_lengths):
            lengths = meta_lengths[elements]
            whole_extent = Extent(np.zeros_like(lengths), lengths, lengths)
            feature_extents.insert(feature_index, whole_extent)
        return Plan(row_starts, elements, feature_extents)


class UniformSplitIndex(NamedTuple):
    """Splits a single feature group at multiples of its row length."""

    groups: FeatureGroups
    row_count: int

    def compute_row_starts(self, row_indices: Array) -> SplitPoints:
        (total,) = self.groups.totals
        tokens = row_indices * self.groups.row_lengths[0] + self.groups.start_offsets[0]
        np.minimum(tokens, total.item(-1), out=tokens)
        element_indices = total[1:-1].searchsorted(tokens, "right")
        return SplitPoints(element_indices, [tokens - total[element_indices]])

    def plan_rows(self, row_indices: Array) -> Plan:
        starts = self.compute_row_starts(row_indices)
        return self.groups.make_plan(starts, self.compute_row_starts(row_indices + 1))

    def get_cursor(self, next_row: int) -> _Cursor:
        (total,) = self.groups.totals
        token = next_row * self.groups.row_lengths[0] + self.groups.start_offsets[0]
        token = min(token, total.item(-1))
        index = min(bisect_right(total.data, token) - 1, self.groups.element_count)
        return self.groups.make_cursor(index, [token - total.item(index)])


class ScannedSplitIndex(NamedTuple):
    """Stores `rows + 1` split points, for several groups or rows that close early."""

    groups: FeatureGroups
    points: SplitPoints

    @property
    def row_count(self) -> int:
        return len(self.points.element_indices) - 1

    def plan_rows(self, row_indices: Array) -> Plan:
        starts = self.points.take(row_indices)
        return self.groups.make_plan(starts, self.points.take(row_indices + 1))

    def get_cursor(self, next_row: int) -> _Cursor:
        return self.groups.get_cursor(self.points, next_row)


class FullLengthSplitIndex(NamedTuple):
    """Interleaves regular rows with the rows of full-length elements.

    Attributes:
        groups: The lengths of all elements.
        is_full: `[elements + 1]`, the mask of full-length elements.
        points: The split points between regular rows, some of which are empty.
        rows_before: `[points]`, the number of rows of both types before each point.
        starts: The split point at the start of each row of either type.
        stops: The split point at its end.
    """

    groups: FeatureGroups
    is_full: Array
    points: SplitPoints
    rows_before: Array
    starts: SplitPoints
    stops: SplitPoints

    @property
    def row_count(self) -> int:
        return int(self.rows_before[-1])

    def plan_rows(self, row_indices: Array) -> Plan:
        starts, stops = self.starts.take(row_indices), self.stops.take(row_indices)
        return self.groups.make_plan(starts, stops, self.is_full)

    def get_cursor(self, next_row: int) -> _Cursor:
        point_index = int(self.rows_before.searchsorted(next_row, "right")) - 1
        cursor = self.groups.get_cursor(self.points, point_index)
        first_row = self.rows_before.item(point_index)
        if first_row == next_row:
            return cursor
        # The regular row may end after the full-length rows that follow it.
        first_stop = self.groups.get_cursor(self.stops, first_row).stop_index
        last_stop = self.groups.get_cursor(self.stops, next_row - 1).stop_index
        stop_index = max(first_stop, last_stop)
        return cursor._replace(skip_count=next_row - first_row, stop_index=stop_index)


SplitIndex = UniformSplitIndex | ScannedSplitIndex | FullLengthSplitIndex


def plan_concat_split(
    lengths: Sequence[Array],
    schema: Schema,
    *,
    split_full_length: bool,
    offsets: Sequence[int] | None = None,
    is_final: bool = True,
    first_wait_unbounded: bool = False,
) -> SplitIndex:
    """Returns the rows of a sequence of elements.

    Args:
        lengths: Per feature, the length of each element.
        schema: The row lengths, meta features and segment limit.
        split_full_length: If False, a full-length element is a row of its own.
        offsets: Per packed feature, the tokens of the first element that are consumed.
        is_final: Whether the data ends here. If not, the open row is omitted.
        first_wait_unbounded: Lifts `_MAX_WAITING_ELEMENTS` for the first open row.
    """
    offsets = offsets or [0] * len(schema.packed_indices)
    groups = FeatureGroups.from_lengths(lengths, schema, offsets)
    if not split_full_length:
        has_tokens = groups.has_tokens()
        is_full = _is_full_length(lengths, schema) & has_tokens
        if any(groups.start_offsets):
            is_full[0] = False
        wait_cutoffs = _find_overflows(is_full, _MAX_WAITING_ELEMENTS - 1) + 1
        if first_wait_unbounded:
            wait_cutoffs[0] = groups.element_count + 1
        limit_cutoffs = _compute_cutoffs(groups, schema, has_tokens & ~is_full)
        row_cutoffs = np.minimum(wait_cutoffs, limit_cutoffs)
        return _build_full_length_index(groups, is_full, row_cutoffs, is_final)

    cutoffs = None
    if schema.meta_indices or schema.max_segments:
        cutoffs = _compute_cutoffs(groups, schema, groups.has_tokens())
    uniform_index = _build_uniform_index(groups, schema, cutoffs, is_final)
    if uniform_index is not None:
        return uniform_index
    points = _scan_split_points(groups, cutoffs)
    open_tokens = _count_open_row_tokens(groups, points)
    is_capped = _has_max_segments(groups, schema, points.element_indices[-1])
    is_closed = open_tokens == groups.row_lengths or is_capped
    if any(open_tokens) and (is_final or is_closed):
        points = _append_end_point(groups, points)
    return ScannedSplitIndex(groups, points)


def _build_uniform_index(
    groups: FeatureGroups, schema: Schema, cutoffs: Array | None, is_final: bool
) -> UniformSplitIndex | None:
    """Returns None if there are several groups, or if `cutoffs` closes a row early."""
    if len(groups.totals) > 1:
        return None
    token_count = groups.totals[0].item(-1) - groups.start_offsets[0]
    row_length = groups.row_lengths[0]
    all_rows = UniformSplitIndex(groups, -(-token_count // row_length))
    if cutoffs is not None and token_count:
        row_indices = np.arange(all_rows.row_count + 1)
        elements, (offsets,) = all_rows.compute_row_starts(row_indices)
        stop_indices = np.where(offsets > 0, elements + 1, elements)
        if (stop_indices[1:] > cutoffs[elements[:-1]]).any():
            return None
        if _has_max_segments(groups, schema, elements[-2]):
            return all_rows
    return (
        all_rows if is_final else UniformSplitIndex(groups, token_count // row_length)
    )


def _build_full_length_index(
    groups: FeatureGroups, is_full: Array, cutoffs: Array, is_final: bool
) -> FullLengthSplitIndex:
    """Splits as if the full-length elements were empty, then inserts their rows.

    Args:
        groups: The lengths of all elements.
        is_full: `[elements]`, the mask of full-length elements.
        cutoffs: `[elements + 1]`, in the form that `_compute_cutoffs` returns.
        is_final: Whether the data ends here.
    """
    totals = [
        compute_offsets(np.diff(t[:-1]) * ~is_full, spare_count=1)
        for t in groups.totals
    ]
    regular_groups = groups._replace(totals=totals)
    points = _scan_split_points(regular_groups, cutoffs)
    has_open_row = any(_count_open_row_tokens(regular_groups, points))
    if is_final and (has_open_row or is_full[points.element_indices[-1] :].any()):
        points = _append_end_point(regular_groups, points)

    elements = points.element_indices
    row_has_tokens = np.zeros(len(elements) - 1, bool)
    for total, offsets in zip(totals, points.offsets):
        row_has_tokens |= np.diff(total[elements] + offsets) > 0
    nonempty_rows = row_has_tokens.nonzero()[0]
    full_elements = is_full[: elements[-1]].nonzero()[0]
    rows_before = full_elements.searchsorted(elements) + compute_offsets(row_has_tokens)
    is_regular_row = np.zeros(rows_before[-1], bool)
    is_regular_row[rows_before[nonempty_rows]] = True

    def interleave_points(
        regular: SplitPoints, full_offsets: Sequence[Array | int]
    ) -> SplitPoints:
        columns = np.empty((1 + len(full_offsets), len(is_regular_row)), np.int64)
        columns[:, is_regular_row] = [regular.element_indices, *regular.offsets]
        for column, values in zip(columns, [full_elements, *full_offsets]):
            column[~is_regular_row] = values
        return SplitPoints(columns[0], list(columns[1:]))

    full_lengths = [t[full_elements + 1] - t[full_elements] for t in groups.totals]
    starts = interleave_points(points.take(nonempty_rows), [0] * len(totals))
    stops = interleave_points(points.take(nonempty_rows + 1), full_lengths)
    # A split point may lie in the empty element at the end of the data.
    is_full = np.append(is_full, False)
    return FullLengthSplitIndex(groups, is_full, points, rows_before, starts, stops)


def _scan_split_points(groups: FeatureGroups, cutoffs: Array | None) -> SplitPoints:
    """Returns the first split point, and one after each row that a later token closes.

    With row lengths (4, 2), an element of the lengths (3, 3) overflows only the second
    group, so the first row ends, and the next one starts, at the offsets (3, 2).

    Args:
        groups: The lengths of the elements.
        cutoffs: From `_compute_cutoffs`, or None if only tokens limit a row.
    """
    element_count = groups.element_count
    if cutoffs is None:
        cutoffs = np.broadcast_to(element_count + 1, element_count + 1)
    cutoff_sequence = _to_int_sequence(cutoffs)
    # Per group: its totals, its row length, and the tokens before each split point.
    scans = [
        (_to_int_sequence(total), row_length, array.array("q", [offset]))
        for total, row_length, offset in zip(
            groups.totals, groups.row_lengths, groups.start_offsets
        )
    ]
    element_index = 0
    elements = array.array("q", [element_index])
    while True:
        # The row ends before `cutoff`, or in an earlier element that overflows it.
        cutoff = cutoff_sequence[element_index]
        end = cutoff
        for total, row_length, tokens in scans:
            max_total = tokens[-1] + row_length
            if total[end] > max_total:
                end = bisect_right(total, max_total, element_index, end) - 1
        if end > element_count:
            break
        element_index = end
        elements.append(element_index)
        # An element that overflows one group still adds all that fits to the others.
        stop = end + 1 if end < cutoff else end
        for total, row_length, tokens in scans:
            max_total = tokens[-1] + row_length
            tokens.append(max_total if max_total < total[stop] else total[stop])
    element_indices = np.array(elements)
    offsets = [
        np.array(tokens) - total[element_indices]
        for (_, _, tokens), total in zip(scans, groups.totals)
    ]
    return SplitPoints(element_indices, offsets)


def _to_int_sequence(values: Array) -> Sequence[int]:
    """Returns a list, which is fast to index, or a memoryview if `values` is large."""
    return values.tolist() if len(values) < _LIST_SIZE_THRESHOLD else values.data


def _count_open_row_tokens(groups: FeatureGroups, points: SplitPoints) -> list[int]:
    """Returns, per group, the number of tokens after the last split point."""
    element_index = points.element_indices.item(-1)
    return [
        total.item(-1) - total.item(element_index) - offsets.item(-1)
        for total, offsets in zip(groups.totals, points.offsets)
    ]


def _append_end_point(groups: FeatureGroups, points: SplitPoints) -> SplitPoints:
    """Closes the open row with a split point at the end of the data."""
    offsets = [np.append(offset, 0) for offset in points.offsets]
    return SplitPoints(np.append(points.element_indices, groups.element_count), offsets)


def _compute_cutoffs(groups: FeatureGroups, schema: Schema, is_counted: Array) -> Array:
    """Returns, for a row that starts in each element, the first element it excludes.

    Only the limits on meta values and segments apply, over the elements in the mask
    `is_counted`. The result is `[elements + 1]`, and past the end if none is reached.
    """
    cutoffs = np.full(groups.element_count + 1, groups.element_count + 1)
    for lengths, feature_index in zip(groups.meta_lengths, groups.meta_indices):
        overflows = _find_overflows(lengths * is_counted, schema.lengths[feature_index])
        cutoffs = np.minimum(cutoffs, overflows)
    if schema.max_segments is not None:
        cutoffs = np.minimum(cutoffs, _find_overflows(is_counted, schema.max_segments))
    return cutoffs


def _find_overflows(amounts: Array, limit: int) -> Array:
    """Returns, for each start index, the index at which the sum exceeds `limit`."""
    count = len(amounts)
    if (amounts == 1).all():
        overflows = np.arange(limit, limit + count + 1)
        overflows[overflows >= count] = count + 1
        return overflows
    total = compute_offsets(amounts, spare_count=1)
    return total.searchsorted(total[:-1] + limit, "right") - 1


def _has_max_segments(groups: FeatureGroups, schema: Schema, start: int) -> bool:
    """Returns whether exactly `max_segments` elements from `start` on have tokens."""
    return bool(np.count_nonzero(groups.has_tokens(start)) == schema.max_segments)


def _is_full_length(lengths: Sequence[Array], schema: Schema) -> Array:
    """Masks the elements with a feature at exactly its row length, and none longer."""
    pairs = list(zip(lengths, schema.lengths))
    is_full: Array = np.any([length == limit for length, limit in pairs], axis=0)
    is_full &= np.all([length <= limit for length, limit in pairs], axis=0)
    return is_full


class _SplitPosition(NamedTuple):
    """A split point as a `StreamPosition`. The last three fields are state keys.

    Attributes:
        element_index: The first element that is not fully emitted.
        stop_index: One past the last element of which any part was emitted.
        offsets: Per packed feature, the tokens of the first element that are consumed.
        rows_done: The number of rows after the split point that were emitted.
        wait_unbounded: Whether any number of full-length elements may wait behind
            the first row, as they did in the Grain iterator that saved the state.
    """

    element_index: int
    stop_index: int
    offsets: Mapping[str, int]
    rows_done: int = 0
    wait_unbounded: bool = False

    def is_done(self, element_indices: Array) -> Array:
        return element_indices < self.element_index

    def is_split(self, element_indices: Array) -> Array:
        return np.zeros(len(element_indices), bool)

    def to_state(self) -> dict[str, Any]:
        return {
            "offsets": dict(self.offsets),
            "rows_done": self.rows_done,
            "wait_unbounded": self.wait_unbounded,
        }


class ConcatSplitPlanner:
    """The `StreamPlanner` of concat-then-split. `name` and `settings` are persisted."""

    name = "concat_then_split"

    def __init__(self, schema: Schema, split_full_length: bool, strict: bool) -> None:
        """If `strict`, a position that lies beyond the data is rejected."""
        self._packed_names = schema.packed_names
        self._split_full_length = split_full_length
        self._strict = strict
        self.settings = fingerprints.format_schema(schema)
        self.settings += fingerprints.CONCAT_SPLIT_SETTINGS.format(
            split_full_length=split_full_length
        )

    def make_start_position(self, element_index: int) -> _SplitPosition:
        offsets = dict.fromkeys(self._packed_names, 0)
        return _SplitPosition(element_index, element_index, offsets)

    def parse_position(
        self, element_index: int, stop_index: int, state: dict[str, Any]
    ) -> _SplitPosition:
        return _SplitPosition(element_index, stop_index, **state)

    def adapt_position(
        self, position: _SplitPosition, saved_settings: str
    ) -> _SplitPosition:
        if saved_settings != self.settings and position.rows_done:
            raise ValueError(
                "The state was saved among full-length rows buffered behind an open "
                f"row, so it requires the options it was saved with ({saved_settings}),"
                f" not these ({self.settings}). Restore it with the saved options."
            )
        names, saved_offsets = self._packed_names, position.offsets
        if any(saved_offsets.values()) and saved_offsets.keys() != set(names):
            raise ValueError(
                "The state was saved inside an element with the non-meta features "
                f"{list(saved_offsets)}, but length_struct has {names}. Restore it "
                "with the same non-meta features."
            )
        offsets = {name: saved_offsets.get(name, 0) for name in names}
        return position._replace(offsets=offsets)

    def plan_rows(
        self, block: Block, schema: Schema, position: _SplitPosition, is_final: bool
    ) -> "_PlannedSplits":
        split_index = plan_concat_split(
            block.get_lengths(schema.names),
            schema,
            split_full_length=self._split_full_length,
            offsets=self._compute_start_offsets(block, position),
            is_final=is_final,
            first_wait_unbounded=position.wait_unbounded,
        )
        if is_final and self._strict and split_index.row_count < position.rows_done:
            raise ValueError(
                f"The state resumes after {position.rows_done:,} rows from element "
                f"{position.element_index:,} on, but the parent ends after "
                f"{split_index.row_count:,}. Restore it over the same data."
            )
        return _PlannedSplits(split_index, block.element_indices, position)

    def _compute_start_offsets(self, block: Block, start: _SplitPosition) -> list[int]:
        names = self._packed_names
        if block.element_indices[0] != start.element_index:
            # The split element is now excluded; its offsets do not apply to the next.
            return [0] * len(names)
        offsets = list(start.offsets.values())
        first_lengths = [int(lengths[0]) for lengths in block.get_lengths(names)]
        clipped_offsets = list(map(min, offsets, first_lengths))
        if self._strict and clipped_offsets != offsets:
            raise ValueError(
                f"The state resumes at offsets {offsets} of {names}, but that element "
                f"has the lengths {first_lengths}. Restore it over the same data."
            )
        return clipped_offsets


class _PlannedSplits(NamedTuple):
    """`PlannedRows` for the rows of `split_index` that are unemitted at `start`."""

    split_index: SplitIndex
    # The index in the parent of each element of the block.
    element_indices: Array
    start: _SplitPosition

    @property
    def row_count(self) -> int:
        return max(0, self.split_index.row_count - self.start.rows_done)

    def get_plan(self, first_row: int, stop_row: int) -> Plan:
        row_indices = np.arange(first_row, stop_row) + self.start.rows_done
        return self.split_index.plan_rows(row_indices)

    def get_position(self, emitted_row_count: int) -> _SplitPosition:
        next_row = self.start.rows_done + emitted_row_count
        cursor = self.split_index.get_cursor(next_row)
        # Between two elements, the state must not depend on how many were read ahead.
        stop_index = self.element_indices.item(cursor.stop_index - 1) + 1
        element_index = stop_index
        if cursor.stop_index > cursor.element_index:
            element_index = self.element_indices.item(cursor.element_index)
        offsets = dict(zip(self.start.offsets, cursor.offsets))
        wait_unbounded = self.start.wait_unbounded and cursor.skip_count == next_row
        return _SplitPosition(
            element_index, stop_index, offsets, cursor.skip_count, wait_unbounded
        )
