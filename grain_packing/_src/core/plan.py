"""`Plan`, the pieces of elements in each row, and the index arithmetic of planners."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from grain_packing._src.core.feature_spec import Array

# The limits within which `multiply_divmod` is exact.
MAX_COUNT = 2**53
MAX_WEIGHT = 2**60
_SUM_CHUNK_SIZE = 2**16


class Extent(NamedTuple):
    """The range of one feature in each piece, as offsets within its element."""

    start: Array
    stop: Array
    # The length of the feature in the whole element.
    length: Array

    def take(self, indices: Array) -> "Extent":
        return Extent(self.start[indices], self.stop[indices], self.length[indices])


class Plan(NamedTuple):
    """The pieces of some rows, in columns, ordered by row and then by segment.

    Attributes:
        row_starts: Row r has the pieces from `row_starts[r]` to `row_starts[r + 1]`.
        element_indices: The element of each piece.
        extents: One per feature of `length_struct`. Features that are split identically
            may share one object, so that `fill` computes their placement once.
    """

    row_starts: Array
    element_indices: Array
    extents: Sequence[Extent]

    @property
    def row_count(self) -> int:
        return len(self.row_starts) - 1


def compute_offsets(sizes: Array, spare_count: int = 0) -> Array:
    """Returns the exclusive prefix sums of `sizes`, and `1 + spare_count` totals."""
    offsets = np.zeros(len(sizes) + 1 + spare_count, np.int64)
    # In chunks, since NumPy would otherwise copy the entire input to int64.
    for start in range(0, len(sizes), _SUM_CHUNK_SIZE):
        chunk = sizes[start : start + _SUM_CHUNK_SIZE]
        sums = offsets[start + 1 : start + 1 + len(chunk)]
        np.add.accumulate(chunk, dtype=np.int64, out=sums)
        if start:
            sums += offsets[start]
    if spare_count:
        offsets[-spare_count:] = offsets[len(sizes)]
    return offsets


def expand_ranges(starts: Array, counts: Array) -> tuple[Array, Array]:
    """Returns `counts[i]` indices from each `starts[i]`, and the offset of each range.

    >>> expand_ranges(np.array([7, 2]), np.array([3, 1]))
    (array([7, 8, 9, 2]), array([0, 3, 4]))
    """
    offsets = compute_offsets(counts)
    indices = (starts - offsets[:-1]).repeat(counts)
    indices += np.arange(len(indices))
    return indices, offsets


def group_indices(values: Array) -> list[Array]:
    """Returns the indices of each distinct value, in ascending order of value.

    >>> group_indices(np.array([7, 2, 7]))
    [array([1]), array([0, 2])]
    """
    order = values.argsort(kind="stable")
    return np.split(order, np.diff(values[order]).nonzero()[0] + 1)


def join_plans(plans: Sequence[Plan]) -> Plan:
    """Concatenates the rows of `plans`. Shared extents stay shared."""
    piece_counts = np.concatenate([np.diff(plan.row_starts) for plan in plans])
    extents_by_ids: dict[tuple[int, ...], Extent] = {}
    extents = []
    for parts in zip(*(plan.extents for plan in plans)):
        part_ids = tuple(map(id, parts))
        if part_ids not in extents_by_ids:
            extents_by_ids[part_ids] = Extent(*map(np.concatenate, zip(*parts)))
        extents.append(extents_by_ids[part_ids])
    element_indices = np.concatenate([plan.element_indices for plan in plans])
    return Plan(compute_offsets(piece_counts), element_indices, extents)


def take_rows(plan: Plan, row_indices: Array) -> Plan:
    first_pieces = plan.row_starts[row_indices]
    piece_counts = plan.row_starts[row_indices + 1] - first_pieces
    piece_indices, row_starts = expand_ranges(first_pieces, piece_counts)
    extents_by_id = {id(extent): extent.take(piece_indices) for extent in plan.extents}
    extents = [extents_by_id[id(extent)] for extent in plan.extents]
    return Plan(row_starts, plan.element_indices[piece_indices], extents)


def make_padding_plan(row_count: int, feature_count: int) -> Plan:
    empty = np.zeros(0, np.int64)
    extents = [Extent(empty, empty, empty)] * feature_count
    return Plan(np.zeros(row_count + 1, np.int64), empty, extents)


def find_equivalent_features(
    lengths: Sequence[Array], settings: Sequence[Hashable]
) -> list[int]:
    """Returns, per feature, the index of the first with equal lengths and settings.

    Equivalent features are split identically, so they are planned only once.
    """
    first_indices: list[int] = []
    for index, feature_lengths in enumerate(lengths):
        candidates = [i for i in set(first_indices) if settings[i] == settings[index]]
        matches = (i for i in candidates if _is_equal(feature_lengths, lengths[i]))
        first_indices.append(next(matches, index))
    return first_indices


def _is_equal(left: Array, right: Array) -> bool:
    if left is right:
        return True
    return bool((left[:1] == right[:1]).all() and (left == right).all())


def multiply_divmod(
    counts: Array, weight: Array | int, divisor: Array | int, addend: Array | int = 0
) -> tuple[Array, Array]:
    """Returns `divmod(counts * weight + addend, divisor)`, for `weight <= divisor`.

    The result is exact even if the product overflows 64 bits.

    >>> multiply_divmod(np.array([10**15]), 10**17, 3 * 10**17)
    (array([333333333333333]), array([100000000000000000]))
    """
    estimate = (counts * (weight / divisor)).astype(np.int64)
    # Both products wrap around, but within the limits their difference is small.
    residual = counts * weight - estimate * divisor + addend
    correction, remainder = np.divmod(residual, divisor)
    return estimate + correction, remainder


def make_permutation(count: int, seed: list[int], rank: Array | None = None) -> Array:
    """Returns `range(count)` in random order, or sorted by `rank` with random ties.

    The order is the same on every machine and NumPy version. NumPy guarantees that
    only for a bit generator, not for `permutation`. Sorting keys made of rank, random
    bits and index is also faster.
    """
    index_bits = count.bit_length()
    keys = np.random.PCG64(seed).random_raw(count)
    rank_bits = 0 if rank is None else int(rank.max(initial=0)).bit_length()
    keys >>= np.uint64(index_bits + rank_bits)
    keys <<= np.uint64(index_bits)
    keys |= np.arange(count, dtype=np.uint64)
    if rank is not None and rank_bits:
        high_bits = rank.astype(np.uint64)
        high_bits <<= np.uint64(64 - rank_bits)
        keys |= high_bits
    keys.sort()
    keys &= np.uint64(2**index_bits - 1)
    return keys.view(np.int64)
