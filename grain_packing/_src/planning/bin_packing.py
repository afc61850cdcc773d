"""Bin packing of whole examples: the parts that streams and indexes share.

An item is an example, or a chunk of an overlong one. A limit is a resource of a row:
the tokens of a feature, the values of a meta feature, or segments. In the bin packing
modules, `loads` is `[limits, items]`, how much of each limit each item uses. The size
of an item is its load on the primary limit (see `select_primary_limit`).

Indexed checkpoints count the rows of these plans, so their choices must never change.
"""

import collections
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.plan import (
    Extent,
    Plan,
    expand_ranges,
    find_equivalent_features,
)
from grain_packing._src.core.schema import Schema

# Features that need at least this fraction of the highest row count are all primary.
_PRIMARY_DEMAND_THRESHOLD = 0.9
# Bounds the pairs of sizes that one search for closing items examines.
_CLOSING_SEARCH_STEPS = range(48)
# The item indices of each row.
ItemsByRow = list[list[int]]


class RowLimits(NamedTuple):
    """The capacity of a row per limit. The first `token_limit_count` count tokens."""

    capacities: list[int]
    token_limit_count: int

    def compute_min_rows(self, loads: Array) -> int:
        """Returns a lower bound on the row count of any plan for `loads`."""
        return int((-(-loads.sum(axis=1) // self.capacities)).max())


class PackingItems(NamedTuple):
    """The items of some elements. An overlong element is split, or else truncated.

    Attributes:
        lengths: Per feature, the length of each element.
        row_lengths: Per feature, the length of a row.
        meta_indices: The feature indices of the meta features.
        groups: Per feature, the index of the first feature with identical placement.
        element_indices: The element of each item, or None if no element is split.
        chunk_indices: The index of each item in its element, or None likewise.
    """

    lengths: Sequence[Array]
    row_lengths: Sequence[int]
    meta_indices: Sequence[int]
    groups: Sequence[int]
    element_indices: Array | None = None
    chunk_indices: Array | None = None

    @classmethod
    def from_lengths(
        cls, lengths: Sequence[Array], schema: Schema, *, split: bool
    ) -> Self:
        limits = schema.lengths
        is_meta = [index in schema.meta_indices for index in range(len(limits))]
        settings = list(zip(limits, schema.alignments, is_meta))
        groups = find_equivalent_features(lengths, settings)
        is_overlong = (
            lengths[i].max(initial=0) > limits[i] for i in schema.packed_indices
        )
        if not (split and any(is_overlong)):
            return cls(lengths, limits, schema.meta_indices, groups)
        counts = [
            -(-lengths[i].astype(np.int64) // limits[i]) for i in schema.packed_indices
        ]
        chunk_counts = np.max(counts, axis=0)
        chunk_indices, _ = expand_ranges(np.zeros_like(chunk_counts), chunk_counts)
        element_indices = np.arange(len(chunk_counts)).repeat(chunk_counts)
        return cls(
            lengths, limits, schema.meta_indices, groups, element_indices, chunk_indices
        )

    @property
    def item_count(self) -> int:
        indices = self.element_indices
        return len(self.lengths[0] if indices is None else indices)

    def compute_loads(self, schema: Schema) -> tuple[list[Array], RowLimits]:
        """Returns `loads`, as one array per limit, and the limits of a row.

        The limits are tokens and meta values, in units of alignment, then segments.
        """
        elements, chunks = self.element_indices, self.chunk_indices
        token_features = list(
            dict.fromkeys(self.groups[i] for i in schema.packed_indices)
        )
        loads = []
        capacities = []
        for feature_index in (*token_features, *schema.meta_indices):
            load = self.lengths[feature_index]
            row_length = schema.lengths[feature_index]
            if elements is not None or load.max(initial=0) > row_length:
                extent = self._compute_extent(feature_index, elements, chunks)
                load = extent.stop - extent.start
            unit = schema.alignments[feature_index]
            capacities.append(max(1, row_length // unit))
            if unit > 1:
                # An item that extends into a last, partial unit fills the row.
                load = np.minimum(-(-load.astype(np.int64) // unit), capacities[-1])
            loads.append(load)
        if schema.max_segments is not None:
            loads.append(np.broadcast_to(1, self.item_count))
            capacities.append(min(schema.max_segments, sum(schema.lengths)))
        return loads, RowLimits(capacities, len(token_features))

    def make_plan(self, item_indices: Array, row_starts: Array) -> Plan:
        """Returns the plan of rows that are in the form that `flatten_rows` returns."""
        elements, chunks = item_indices, None
        if self.element_indices is not None and self.chunk_indices is not None:
            elements = self.element_indices[item_indices]
            chunks = self.chunk_indices[item_indices]
        extent = {i: self._compute_extent(i, elements, chunks) for i in {*self.groups}}
        return Plan(row_starts, elements, [extent[group] for group in self.groups])

    def _compute_extent(
        self, feature_index: int, elements: Array | None, chunks: Array | None
    ) -> Extent:
        """Returns the extent of items, given each one's element and chunk index."""
        lengths = self.lengths[feature_index]
        if elements is not None:
            lengths = lengths[elements]
        lengths = lengths.astype(np.int64, copy=False)
        row_length = self.row_lengths[feature_index]
        if chunks is None or feature_index in self.meta_indices:
            starts = np.zeros(len(lengths), np.int64)
            return Extent(starts, np.minimum(lengths, row_length), lengths)
        starts = np.minimum(chunks * row_length, lengths)
        return Extent(starts, np.minimum(starts + row_length, lengths), lengths)


def pack_in_rounds(
    loads: Array, limits: RowLimits, bin_count: int, *, is_final: bool = True
) -> Iterator[ItemsByRow]:
    """Yields the rows of each round, which depend only on the items still unplaced.

    A round's window is the first unplaced items, enough for `bin_count` rows. It fills
    half that many rows, so each has many candidates. Unless `is_final`, more items may
    follow, so a round whose window is incomplete is omitted.
    """
    item_count = loads.shape[1]
    is_placed = np.zeros(item_count, bool)
    totals = loads.cumsum(axis=1)
    # The window ends where the running total of any limit reaches its threshold.
    thresholds = bin_count * np.array(limits.capacities)
    first = 0
    while True:
        last = min(bisect_left(t.data, n) for t, n in zip(totals, thresholds.tolist()))
        is_last_round = last == item_count
        window = (~is_placed[first : last + 1]).nonzero()[0] + first
        if not len(window) or (is_last_round and not is_final):
            return
        first = window.item(0)
        max_rows = item_count if is_last_round else -(-bin_count // 2)
        rows = _pack_window(loads, window, limits, max_rows)
        placed, _ = flatten_rows(rows)
        is_placed[placed] = True
        thresholds += loads[:, placed].sum(axis=1)
        yield rows


def flatten_rows(rows: ItemsByRow) -> tuple[Array, Array]:
    """Returns the concatenated item indices, and their `[rows + 1]` row offsets."""
    item_indices = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
    row_starts = np.fromiter(itertools.accumulate(map(len, rows), initial=0), np.int64)
    return item_indices, row_starts


def select_primary_limit(loads: Array, limits: RowLimits) -> tuple[Array, list[int]]:
    """Returns the loads and capacities with the limit to fill exactly at index 0.

    That is the feature that needs the most rows. If several need about as many, it is
    a new limit: the sum of their fractions of a row.
    """
    capacities, token_limit_count = limits
    if token_limit_count == 1:
        return loads, capacities
    groups = find_equivalent_features(list(loads[:token_limit_count]), capacities)
    # Duplicate limits are dropped, so that they cannot affect a choice.
    distinct = list({group: i for i, group in enumerate(groups)}.values())
    kept = [*distinct, *range(token_limit_count, len(capacities))]
    demand = {i: int(loads[i].sum()) / capacities[i] for i in distinct}
    threshold = _PRIMARY_DEMAND_THRESHOLD * max(demand.values())
    primary = [i for i in distinct if demand[i] >= threshold]
    if len(primary) == 1:
        order = primary + [i for i in kept if i not in primary]
        return loads[order], [capacities[i] for i in order]
    scale = max(capacities[i] for i in primary)
    sizes = sum(loads[i] * scale // capacities[i] for i in primary)
    new_capacities = [scale * len(primary), *(capacities[i] for i in kept)]
    return np.vstack([sizes, loads[kept]]), new_capacities


def encode_bit_fields(loads: Array, capacities: Sequence[int]) -> tuple[list[int], int]:
    """Returns one integer per column of `loads`, and the mask of their guard bits.

    Each limit has a bit field, topped by a guard bit that an underflow borrows. So if
    `free` has the guard bits set, `(free - load) & guard == guard` checks all limits.
    """
    # A field holds two loads, so that no borrow reaches the next field.
    widths = [capacity.bit_length() + 2 for capacity in capacities]
    encoded = np.zeros(loads.shape[1], np.int64 if sum(widths) < 64 else object)
    guard = shift = 0
    for load, width in zip(loads, widths):
        encoded += load.astype(encoded.dtype) << shift
        shift += width
        guard |= 1 << (shift - 1)
    return encoded.tolist(), guard


def _pack_window(
    loads: Array, window: Array, limits: RowLimits, max_rows: int
) -> ItemsByRow:
    """Returns up to `max_rows` rows of the items whose indices are in `window`."""

    def pack_queue(queue: Array) -> ItemsByRow:
        get_item_index = queue.tolist().__getitem__
        rows = _pack_exact_fill(loads[:, queue], limits, max_rows)
        return [list(map(get_item_index, row)) for row in rows]

    rows = pack_queue(window)
    has_unplaced = sum(map(len, rows)) < len(window)
    if has_unplaced or len(rows) == limits.compute_min_rows(loads[:, window]):
        return rows
    # No item is postponed, so the largest may go first, which often saves rows.
    fractions = (loads[:, window] / np.array(limits.capacities)[:, None]).max(axis=0)
    return min(rows, pack_queue(window[(-fractions).argsort(kind="stable")]), key=len)


def _pack_exact_fill(loads: Array, limits: RowLimits, max_rows: int) -> ItemsByRow:
    """Returns up to `max_rows` rows from a queue of items, the columns of `loads`.

    A row takes items in queue order while they leave space for an average item, and is
    then closed with the one or two items that fill it best. Every row takes the head of
    the queue, so no item starves. The cost per item is independent of the window size.
    """
    loads, capacities = select_primary_limit(loads, limits)
    item_count = loads.shape[1]
    # The space that a row reserves for its closing items.
    mean_loads = -(-loads.sum(axis=1) // item_count)
    reserves = np.minimum(mean_loads, np.array(capacities) // 2)
    capacity, reserve = capacities[0], reserves.item(0)
    item_sizes: list[int] = loads[0].tolist()
    # A name that ends in `_bits` holds all limits but the primary one, as bit fields.
    columns = np.column_stack([loads, loads.min(axis=1), reserves, capacities])
    encoded, guard = encode_bit_fields(columns[1:], capacities[1:])
    *item_bits, min_bits, reserve_bits, capacity_bits = encoded

    # A stack of the unplaced items of each size, with the earliest on top.
    stacks = collections.defaultdict(list)
    for item in range(item_count - 1, -1, -1):
        stacks[item_sizes[item]].append(item)
    sizes = sorted(stacks)

    def find_closing_size(free: int, free_bits: int) -> int | None:
        """Returns the larger size of the item or pair that leaves the smallest gap."""
        high = bisect_right(sizes, free)
        best_size, best_gap = None, free + 1
        for _ in _CLOSING_SEARCH_STEPS:
            if (high := high - 1) < 0:
                break
            large = sizes[high]
            stack = stacks[large]
            gap_bits = free_bits - item_bits[stack[-1]]
            if gap_bits & guard != guard:
                continue
            gap = free - large
            if not gap or (gap_bits - min_bits) & guard != guard:
                return large if gap < best_gap else best_size
            if gap < sizes[0]:
                # Smaller sizes leave larger gaps, until a second item fits the gap.
                high = bisect_right(sizes, free - sizes[0])
            elif low := bisect_right(sizes, gap, 0, high + (len(stack) > 1)):
                small = sizes[low - 1]
                second_item = stacks[small][-2 if small == large else -1]
                if (gap_bits - item_bits[second_item]) & guard == guard:
                    gap -= small
            if gap < best_gap:
                best_size, best_gap = large, gap
            if not gap:
                break
        return best_size

    is_placed = [False] * item_count
    rows: ItemsByRow = []
    head = 0
    while sizes and len(rows) < max_rows:
        row: list[int] = []
        free, free_bits = capacity, capacity_bits | guard
        is_closing = False
        while sizes:
            if not is_closing:
                while is_placed[head]:
                    head += 1
                size = item_sizes[head]
                is_closing = bool(row) and (
                    size > free - reserve
                    or (free_bits - item_bits[head] - reserve_bits) & guard != guard
                )
            if is_closing:
                is_full = free < sizes[0] or (free_bits - min_bits) & guard != guard
                if is_full or (best_size := find_closing_size(free, free_bits)) is None:
                    break
                size = best_size
            stack = stacks[size]
            item = stack.pop()
            if not stack:
                del sizes[bisect_left(sizes, size)]
            is_placed[item] = True
            row.append(item)
            free -= size
            free_bits -= item_bits[item]
        rows.append(row)
    return rows
