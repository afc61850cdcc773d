"""Bin packing of items whose lengths are all known in advance.

`build_bin_pack_index` plans a dataset once, on a histogram of sizes if possible.
`pack_items` plans items in a given order, and `pack_balanced_rows` fills a given
number of rows evenly. `bin_packing` defines items, limits, sizes and `loads`.

Indexed checkpoints count the rows of these plans, so their choices must never change.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.plan import (
    Plan,
    compute_offsets,
    expand_ranges,
    make_permutation,
)
from grain_packing._src.core.schema import Schema
from grain_packing._src.planning.bin_packing import (
    ItemsByRow,
    PackingItems,
    RowLimits,
    encode_bit_fields,
    flatten_rows,
    pack_in_rounds,
    select_primary_limit,
)

# Window sizes of `pack_in_rounds`, in rows.
_INDEX_BIN_COUNT = 1024
_DEFAULT_BIN_COUNT = 128
# Ratios of a row count to its lower bound, above which a second algorithm is tried.
_EXACT_FILL_THRESHOLD = 1.001
_WORST_FIT_THRESHOLD = 1.002
_WORST_FIT_CHUNK_ROWS = 512
_MAX_WORST_FIT_ATTEMPTS = 8
# The items that are planned individually at each scale of a histogram.
_MIN_SAMPLE_SIZE = 4096
# Two rows are balanced if their sizes differ by at most this fraction.
_BALANCE_TOLERANCE = 0.008
_MAX_BALANCE_PASSES = 8
_MAX_SWAP_CANDIDATES = 64


class ItemListIndex(NamedTuple):
    """A `PlanIndex`. Row r is `item_indices[row_starts[r] : row_starts[r + 1]]`."""

    items: PackingItems
    item_indices: Array
    row_starts: Array

    @property
    def row_count(self) -> int:
        return len(self.row_starts) - 1

    def plan_rows(self, row_indices: Array) -> Plan:
        starts = self.row_starts[row_indices]
        counts = self.row_starts[row_indices + 1] - starts
        offsets, row_starts = expand_ranges(starts, counts)
        return self.items.make_plan(self.item_indices[offsets], row_starts)


class PatternIndex(NamedTuple):
    """A `PlanIndex` of patterns. A slot is one entry in the sizes of a `_Pattern`.

    Attributes:
        items: The items that `item_indices` refers to.
        item_indices: Sorted by size. Each slot owns a run, with one item per row.
        run_starts: `[slots]`, the offset of each slot's run in `item_indices`.
        first_slots: `[patterns + 1]`, the first slot of each pattern.
        first_rows: `[patterns + 1]`, the first row of each pattern.
    """

    items: PackingItems
    item_indices: Array
    run_starts: Array
    first_slots: Array
    first_rows: Array

    @property
    def row_count(self) -> int:
        return int(self.first_rows[-1])

    def plan_rows(self, row_indices: Array) -> Plan:
        patterns = self.first_rows[1:].searchsorted(row_indices, "right")
        first_slots = self.first_slots[patterns]
        slot_counts = self.first_slots[1:][patterns] - first_slots
        slots, row_starts = expand_ranges(first_slots, slot_counts)
        run_offsets = (row_indices - self.first_rows[patterns]).repeat(slot_counts)
        item_indices = self.item_indices[self.run_starts[slots] + run_offsets]
        return self.items.make_plan(item_indices, row_starts)


class _Pattern(NamedTuple):
    """The item sizes in a row, and the number of rows that have those sizes."""

    sizes: list[int]
    row_count: int


def build_bin_pack_index(
    lengths: Sequence[Array], schema: Schema, seed: int
) -> ItemListIndex | PatternIndex:
    """Packs non-empty elements into few rows. The result references `lengths`."""
    items = PackingItems.from_lengths(lengths, schema, split=schema.overlong == "split")
    loads, limits = items.compute_loads(schema)
    capacity = limits.capacities[0]
    secondary = list(zip(loads, limits.capacities))[1:]
    if (
        items.item_count
        and limits.token_limit_count == 1
        and all(load.min() == load.max() > 0 for load, _ in secondary)
    ):
        # A limit on which all items have the same load only caps the items in a row.
        max_items = min([capacity, *(cap // int(load[0]) for load, cap in secondary)])
        return _build_pattern_index(items, loads[0], capacity, max_items, seed)
    order = make_permutation(items.item_count, [seed, 0])
    shuffled_loads = np.array([load[order] for load in loads], np.int64)
    rounds = pack_in_rounds(shuffled_loads, limits, _INDEX_BIN_COUNT)
    shuffled_indices, row_starts = _flatten_rounds(rounds)
    return ItemListIndex(items, order[shuffled_indices], row_starts)


def _build_pattern_index(
    items: PackingItems, item_sizes: Array, capacity: int, max_items: int, seed: int
) -> PatternIndex:
    """Packs the histogram of `item_sizes`. `seed` orders the items of equal size."""
    histogram = np.bincount(item_sizes)
    sizes = histogram.nonzero()[0]
    patterns = _pack_histogram(sizes, histogram[sizes], capacity, max_items)
    slot_sizes, first_slots = flatten_rows([pattern.sizes for pattern in patterns])
    row_counts = np.array([pattern.row_count for pattern in patterns])
    slots_by_size = slot_sizes.argsort(kind="stable")
    run_lengths = row_counts.repeat(np.diff(first_slots))[slots_by_size]
    run_starts = np.empty_like(run_lengths)
    run_starts[slots_by_size] = run_lengths.cumsum() - run_lengths
    order = make_permutation(len(item_sizes), [seed, 0], rank=item_sizes)
    first_rows = compute_offsets(row_counts)
    return PatternIndex(items, order, run_starts, first_slots, first_rows)


def _pack_histogram(
    sizes: Array, counts: Array, capacity: int, max_items: int
) -> list[_Pattern]:
    """Returns the better of two plans, in time that grows with the distinct sizes.

    Exact fill pads far less on items of similar sizes. Best-fit-decreasing is nearly
    optimal on widely spread sizes, but ignores `max_items`.

    Args:
        sizes: `[distinct sizes]`, ascending, in the unit of `capacity`.
        counts: `[distinct sizes]`, the number of items of each size.
        capacity: The maximum sum of the sizes in a row.
        max_items: The maximum number of items in a row.
    """
    best_fit = _pack_best_fit_decreasing(sizes.tolist(), counts.tolist(), capacity)
    plans = []
    if all(len(pattern.sizes) <= max_items for pattern in best_fit):
        plans.append(best_fit)
    min_rows = -(-int(sizes @ counts) // capacity)
    if not plans or _count_rows(best_fit) > min_rows * _EXACT_FILL_THRESHOLD:
        plans.append(_pack_samples(sizes, counts, RowLimits([capacity, max_items], 1)))
    return min(plans, key=_count_rows)


def _count_rows(patterns: list[_Pattern]) -> int:
    return sum(pattern.row_count for pattern in patterns)


def _pack_samples(sizes: Array, counts: Array, limits: RowLimits) -> list[_Pattern]:
    """Packs `counts // scale` by exact fill, repeats the rows, and lowers `scale`."""
    capacity = limits.capacities[0]
    patterns = []
    counts = counts.copy()
    scale = item_count = int(counts.sum())
    while item_count:
        # A sample must fill 8 rows, however many items a row holds.
        min_items = 8 * capacity * item_count // max(int(sizes @ counts), 1)
        scale = max(1, min(item_count // max(_MIN_SAMPLE_SIZE, min_items), scale // 4))
        sample = sizes.repeat(counts // scale)
        sample = sample[make_permutation(len(sample), [0])]
        loads = np.array([sample, np.ones_like(sample)])
        rows = itertools.chain.from_iterable(pack_in_rounds(loads, limits, item_count))
        get_size = sample.tolist().__getitem__
        counts %= scale
        new_patterns = [_Pattern(list(map(get_size, row)), scale) for row in rows]
        if scale > 1 and new_patterns:
            # The emptiest row holds leftovers, which are packed at the next scale.
            new_patterns.sort(key=lambda pattern: -sum(pattern.sizes))
            np.add.at(counts, sizes.searchsorted(new_patterns.pop().sizes), scale)
        patterns += new_patterns
        item_count = int(counts.sum())
    return patterns


def _pack_best_fit_decreasing(
    sizes: list[int], counts: list[int], capacity: int
) -> list[_Pattern]:
    """Puts each item, largest first, into the fullest row in which it fits."""
    # A gap is the free space of a row. `gaps` is the sorted keys of `patterns_by_gap`.
    patterns_by_gap: dict[int, list[_Pattern]] = {}
    gaps: list[int] = []

    def add_pattern(item_sizes: list[int], row_count: int, gap: int) -> None:
        if not row_count:
            return
        if gap not in patterns_by_gap:
            bisect.insort(gaps, gap)
        patterns_by_gap.setdefault(gap, []).append(_Pattern(item_sizes, row_count))

    for size, count in zip(reversed(sizes), reversed(counts)):
        while count:
            gap_index = bisect.bisect_left(gaps, size)
            if gap_index == len(gaps):
                gap, pattern = capacity, _Pattern([], count)
            else:
                gap = gaps[gap_index]
                pattern = patterns_by_gap[gap].pop()
                if not patterns_by_gap[gap]:
                    del patterns_by_gap[gap], gaps[gap_index]
            # A row that takes one item is then the best fit for the next.
            copies = min(gap // size, count)
            row_count = min(pattern.row_count, count // copies)
            if pattern.sizes:
                add_pattern(pattern.sizes, pattern.row_count - row_count, gap)
            add_pattern(pattern.sizes + [size] * copies, row_count, gap - copies * size)
            count -= copies * row_count
    return list(itertools.chain.from_iterable(patterns_by_gap.values()))


def pack_items(
    loads: Array, limits: RowLimits, on_placed: Callable[[int], object] = int
) -> tuple[Array, Array]:
    """Packs items as a stream would, and returns rows as `flatten_rows` does.

    Each order of the items gives different rows, and small items do not cluster.
    `on_placed` receives the number of items that each round places.
    """
    rounds = pack_in_rounds(loads, limits, _DEFAULT_BIN_COUNT)
    exact_fill = _flatten_rounds(rounds, on_placed)
    row_count = len(exact_fill[1]) - 1
    min_rows = limits.compute_min_rows(loads)
    has_only_token_limits = len(limits.capacities) == limits.token_limit_count
    if has_only_token_limits or row_count <= min_rows * _WORST_FIT_THRESHOLD:
        return exact_fill
    # Exact fill wastes space if a limit on segments or meta values closes rows early.
    worst_fit = _flatten_rounds(_pack_worst_fit_chunks(loads, limits, min_rows))
    return worst_fit if len(worst_fit[1]) - 1 < row_count else exact_fill


def _flatten_rounds(
    rounds: Iterable[ItemsByRow], on_placed: Callable[[int], object] = int
) -> tuple[Array, Array]:
    """Applies `flatten_rows` to all rounds, holding the lists of one at a time."""
    item_indices = [np.zeros(0, np.int64)]
    item_counts = [np.zeros(0, np.int64)]
    for rows in rounds:
        round_items, row_starts = flatten_rows(rows)
        item_indices.append(round_items)
        item_counts.append(np.diff(row_starts))
        on_placed(len(round_items))
    return np.concatenate(item_indices), compute_offsets(np.concatenate(item_counts))


def _pack_worst_fit_chunks(
    loads: Array, limits: RowLimits, min_rows: int
) -> Iterator[ItemsByRow]:
    """Yields the rows of each chunk of items. Unplaced items join the next chunk."""
    unplaced = np.zeros(0, np.int64)
    item_count = loads.shape[1]
    chunk_size = math.ceil(item_count / math.ceil(min_rows / _WORST_FIT_CHUNK_ROWS))
    for start in range(0, item_count, chunk_size):
        stop = min(start + chunk_size, item_count)
        chunk = np.append(unplaced, np.arange(start, stop))
        chunk_loads = loads[:, chunk]
        row_count = limits.compute_min_rows(chunk_loads)
        # Weights by index make the order of sizes differ between epochs.
        weights = 16 + chunk % 4
        rows, rejected = _assign_worst_fit(chunk_loads, limits, row_count, weights)
        yield [chunk[row].tolist() for row in rows if row]
        unplaced = chunk[rejected]
    for rows in pack_in_rounds(loads[:, unplaced], limits, _DEFAULT_BIN_COUNT):
        yield [unplaced[row].tolist() for row in rows]


def _assign_worst_fit(
    loads: Array, limits: RowLimits, row_count: int, weights: Array | int = 1
) -> tuple[ItemsByRow, list[int]]:
    """Puts each item into the emptiest row in which it fits.

    Args:
        loads: `[limits, items]`.
        limits: The capacities of a row.
        row_count: The number of rows to fill.
        weights: `[items]`. Items go in descending order of size times weight.

    Returns:
        The rows, and the items that fit none of the rows that were tried.
    """
    loads, capacities = select_primary_limit(loads, limits)
    order = (-loads[0] * weights).argsort(kind="stable")
    columns = np.column_stack([loads[:, order], loads.min(axis=1), capacities])
    encoded, guard = encode_bit_fields(columns, capacities)
    *item_bits, min_bits, capacity_bits = encoded
    free_bits = [capacity_bits | guard] * row_count
    rows: ItemsByRow = [[] for _ in range(row_count)]
    rejected = []
    # The key of a row is `size * row_count + row_index`, so the emptiest is on top.
    heap = list(range(row_count))
    key_steps = (loads[0, order] * row_count).tolist()
    for item, load_bits, key_step in zip(order.tolist(), item_bits, key_steps):
        skipped_keys: list[int] = []
        while heap and len(skipped_keys) < _MAX_WORST_FIT_ATTEMPTS:
            key = heap[0]
            row_index = key % row_count
            if (free_bits[row_index] - load_bits) & guard == guard:
                free_bits[row_index] -= load_bits
                rows[row_index].append(item)
                heapq.heapreplace(heap, key + key_step)
                break
            heapq.heappop(heap)
            if (free_bits[row_index] - min_bits) & guard == guard:
                skipped_keys.append(key)
        else:
            rejected.append(item)
        for key in skipped_keys:
            heapq.heappush(heap, key)
    return rows, rejected


def pack_balanced_rows(
    loads: Array, limits: RowLimits, row_count: int
) -> tuple[Array, Array]:
    """Returns `row_count` rows of about equal size, as `flatten_rows` does."""
    if not loads.shape[1]:
        return flatten_rows([[] for _ in range(row_count)])
    rows, rejected = _assign_worst_fit(loads, limits, row_count)
    if rejected:
        item_indices, row_starts = pack_items(loads, limits)
        rows = [item_indices[a:b].tolist() for a, b in itertools.pairwise(row_starts)]
        if len(rows) > row_count:
            raise ValueError(
                f"num_rows is {row_count:,}, but these examples need {len(rows):,} "
                "rows. Increase num_rows or the row length, or pass fewer examples."
            )
        rows += [[] for _ in range(row_count - len(rows))]
    if row_count > 1:
        _RowBalancer(rows, loads, limits).balance_rows()
    return flatten_rows(rows)


class _RowBalancer:
    """Moves and swaps items between `rows`, in place and within the limits."""

    def __init__(self, rows: ItemsByRow, loads: Array, limits: RowLimits) -> None:
        loads, capacities = select_primary_limit(loads, limits)
        self._rows = rows
        # A move is a swap with this extra item, whose loads are 0.
        self._null_item = loads.shape[1]
        zeros = np.zeros((len(loads), 1), np.int64)
        self._loads = np.hstack([loads, zeros])
        self._capacities = np.array(capacities)[:, None, None]
        item_indices, row_starts = flatten_rows(rows)
        totals = np.hstack([zeros, loads[:, item_indices].cumsum(axis=1)])
        self._row_loads = np.diff(totals[:, row_starts]).T  # [rows, limits]

    def balance_rows(self) -> None:
        """Repeatedly pairs the emptiest rows (`low`) with the fullest (`high`)."""
        for _ in range(_MAX_BALANCE_PASSES):
            by_size = self._row_loads[:, 0].argsort(kind="stable").tolist()
            has_improved = False
            for low, high in zip(by_size[: len(by_size) // 2], reversed(by_size)):
                if self._is_balanced(low, high):
                    break
                while not self._is_balanced(low, high) and self._swap_items(low, high):
                    has_improved = True
            if not has_improved:
                return

    def _is_balanced(self, low: int, high: int) -> bool:
        low_size, high_size = self._row_loads[low, 0], self._row_loads[high, 0]
        return high_size - low_size <= max(1, _BALANCE_TOLERANCE * high_size)

    def _swap_items(self, low: int, high: int) -> bool:
        """Makes the swap that most reduces the size gap. Returns False if none does."""
        low_row, high_row = self._rows[low], self._rows[high]
        low_loads, high_loads = self._row_loads[low], self._row_loads[high]
        gap = high_loads[0] - low_loads[0]
        high_items = high_row[:: len(high_row) // _MAX_SWAP_CANDIDATES + 1]
        low_items = low_row[:: len(low_row) // _MAX_SWAP_CANDIDATES + 1]
        low_items.append(self._null_item)
        # [limits, high items, low items]: the load that each swap moves to `low`.
        deltas = self._loads[:, high_items, None] - self._loads[:, None, low_items]
        fits = (low_loads[:, None, None] + deltas <= self._capacities).all(axis=0)
        fits &= (high_loads[:, None, None] - deltas <= self._capacities).all(axis=0)
        new_gaps = np.where(fits, np.abs(gap - 2 * deltas[0]), gap)
        high_index, low_index = np.unravel_index(new_gaps.argmin(), new_gaps.shape)
        if new_gaps[high_index, low_index] >= gap:
            return False
        high_row.remove(high_items[high_index])
        low_row.append(high_items[high_index])
        if low_items[low_index] != self._null_item:
            low_row.remove(low_items[low_index])
            high_row.append(low_items[low_index])
        high_loads -= deltas[:, high_index, low_index]
        low_loads += deltas[:, high_index, low_index]
        return True
