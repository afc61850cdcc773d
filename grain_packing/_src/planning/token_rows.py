"""Maps row indices to spans of token files, in closed form.

The N tokens of a corpus's files form a circular sequence. An epoch has ceil(N / L)
rows, and row r covers L + 1 tokens from `offset + r * L`. So adjacent rows share a
token, and each pair of adjacent tokens lies in one row. The last row is shorter.

    tokens   a b c d e f g h      L = 3, offset = 1
    row 0      b c d e
    row 1            e f g h
    row 2    a b           h

A seed gives each epoch its own offset and permutation of rows, which is never stored.
Saved positions are row indices, so this mapping must never change. Excluded tokens
keep their indices, and are only removed from the spans of their rows.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.plan import compute_offsets, expand_ranges
from grain_packing._src.core.spans import Spans

_FEISTEL_ROUNDS = 10
# Smaller digits would need more rounds to make all permutations equally likely.
_MIN_DIGIT_BASE = 4
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_KEY_STEPS = np.arange(1, _FEISTEL_ROUNDS + 1, dtype=np.uint64)[:, None] * _GOLDEN_RATIO


class CircularTokenLayout(NamedTuple):
    """The tokens of one corpus.

    Attributes:
        file_lengths: The token count of each file, none of them 0.
        seed: The seed of the corpus.
        excluded_ranges: `[n, 2]` starts and stops in the corpus, which may overlap.
    """

    file_lengths: Array
    seed: int | None
    excluded_ranges: Array

    def count_epoch_rows(self, row_length: int) -> int:
        return -(-int(self.file_lengths.sum()) // row_length)


class _Regions(NamedTuple):
    """Ascending token ranges, each within one file, that cover all included tokens."""

    start: Array
    stop: Array
    file_index: Array


class TokenRowPlanner:
    """Plans rows of one length for many corpora. File indices span all corpora."""

    def __init__(self, layouts: Sequence[CircularTokenLayout], row_length: int) -> None:
        self._row_length = row_length
        file_lengths = [layout.file_lengths for layout in layouts]
        self._file_starts = compute_offsets(np.concatenate(file_lengths))
        self._token_counts = np.array([lengths.sum() for lengths in file_lengths])
        self._corpus_starts = compute_offsets(self._token_counts)[:-1]
        excluded_ranges = [
            layout.excluded_ranges + start
            for layout, start in zip(layouts, self._corpus_starts)
        ]
        self._regions = _find_regions(
            self._file_starts, np.concatenate(excluded_ranges)
        )
        row_counts = [layout.count_epoch_rows(row_length) for layout in layouts]
        self._row_counts = np.array(row_counts)
        self._bases = np.array(list(map(compute_digit_bases, row_counts)), np.uint64).T
        seeds = [layout.seed for layout in layouts]
        self._is_seeded = np.array([seed is not None for seed in seeds])
        keys = [xxhash.xxh3_64_intdigest(str(seed).encode()) for seed in seeds]
        self._keys = np.array(keys, np.uint64)
        # With a coprime step between epochs, no offset repeats in `row_length` epochs.
        steps = itertools.count(row_length * 5 // 13)
        self._offset_step = next(n for n in steps if math.gcd(n, row_length) == 1)

    def plan_spans(
        self, corpus_indices: Array, row_indices: Array
    ) -> tuple[Spans, Array]:
        """Returns the rows' tokens as file spans, and the `[rows + 1]` first spans.

        Args:
            corpus_indices: `[rows]`, the corpus of each row.
            row_indices: `[rows]`, the index of each row in its corpus, over all epochs.
        """
        length, token_counts = self._row_length, self._token_counts[corpus_indices]
        epochs, rows = np.divmod(row_indices, self._row_counts[corpus_indices])
        offsets = np.zeros(len(rows), np.int64)
        seeded = self._is_seeded[corpus_indices].nonzero()[0]
        if len(seeded):
            offsets[seeded], rows[seeded] = self._shuffle_rows(
                corpus_indices[seeded], epochs[seeded], rows[seeded]
            )
        starts = (offsets + rows * length) % token_counts
        stops = starts + np.minimum(length, token_counts - rows * length) + 1

        # A row is two token ranges, before and after it wraps around its corpus.
        range_starts = np.stack([starts, np.zeros_like(starts)], axis=1)
        wrapped_stops = stops - token_counts
        range_stops = np.stack([np.minimum(stops, token_counts), wrapped_stops], axis=1)
        is_nonempty = range_stops > range_starts
        corpus_starts = self._corpus_starts[corpus_indices, None]
        range_starts = (range_starts + corpus_starts)[is_nonempty]
        range_stops = (range_stops + corpus_starts)[is_nonempty]

        # A range is one span for each region that it overlaps.
        regions = self._regions
        first_regions = regions.stop.searchsorted(range_starts, "right")
        span_counts = regions.start.searchsorted(range_stops) - first_regions
        indices, first_spans = expand_ranges(first_regions, span_counts)
        starts = np.maximum(range_starts.repeat(span_counts), regions.start[indices])
        stops = np.minimum(range_stops.repeat(span_counts), regions.stop[indices])
        files = regions.file_index[indices]
        spans = Spans(files, starts - self._file_starts[files], stops - starts)
        span_offsets = compute_offsets(np.count_nonzero(is_nonempty, axis=1))
        return spans, first_spans[span_offsets]

    def _shuffle_rows(
        self, corpus_indices: Array, epochs: Array, rows: Array
    ) -> tuple[Array, Array]:
        """Returns, per row, its epoch's token offset and its permuted row index."""
        length, keys = self._row_length, self._keys[corpus_indices]
        first_offsets = (keys % np.uint64(length)).astype(np.int64)
        offsets = (first_offsets + epochs % length * self._offset_step) % length
        epoch_keys = hash_uint64(keys + epochs.astype(np.uint64))
        sizes, bases = self._row_counts[corpus_indices], self._bases[:, corpus_indices]
        return offsets, permute_indices(rows, sizes, bases, epoch_keys)


def _find_regions(file_starts: Array, excluded_ranges: Array) -> _Regions:
    # An empty range would otherwise split a region, and lose the pair across it.
    ranges = excluded_ranges[excluded_ranges[:, 0] < excluded_ranges[:, 1]]
    boundaries = np.union1d(file_starts, ranges)
    starts, stops = boundaries[:-1], boundaries[1:]
    started_counts = np.sort(ranges[:, 0]).searchsorted(starts, "right")
    stopped_counts = np.sort(ranges[:, 1]).searchsorted(starts, "right")
    is_included = started_counts == stopped_counts
    starts, stops = starts[is_included], stops[is_included]
    return _Regions(starts, stops, file_starts.searchsorted(starts, "right") - 1)


def permute_indices(indices: Array, sizes: Array, bases: Array, keys: Array) -> Array:
    """Applies a keyed pseudorandom permutation of `range(size)` to each index.

    An index is split into two digits with bases near `sqrt(size)`. A Feistel network
    mixes them, and repeats in the rare case of a result out of range (cycle walking).

    Args:
        indices: `[n]`, each less than its size.
        sizes: `[n]`, the size of each index's permutation.
        bases: `[2, n]` uint64, from `compute_digit_bases` for each size.
        keys: `[n]` uint64, which select the permutations.
    """
    result = np.empty(len(indices), np.int64)
    pending = np.arange(len(indices))
    values = indices.astype(np.uint64)
    round_keys = hash_uint64(keys + _KEY_STEPS)
    while len(pending):
        values = _apply_feistel(values, bases[:, pending], round_keys[:, pending])
        result[pending] = values
        is_out_of_range = result[pending] >= sizes[pending]
        pending, values = pending[is_out_of_range], values[is_out_of_range]
    return result


def compute_digit_bases(size: int) -> tuple[int, int]:
    """Returns the bases of the high and the low digit for a permutation of `size`."""
    low_base = max(_MIN_DIGIT_BASE, math.isqrt(size))
    return max(_MIN_DIGIT_BASE, -(-size // low_base)), low_base


def hash_uint64(values: Array) -> Array:
    """Returns a uint64 hash of each value: the finalizer of SplitMix64."""
    mixed = values ^ (values >> 30)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> 27
    mixed *= np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> 31)


def _apply_feistel(values: Array, bases: Array, round_keys: Array) -> Array:
    """Permutes `[n]` values, given `[2, n]` bases and `[rounds, n]` keys, in uint64."""
    high_base, low_base = bases
    high, low = np.divmod(values, low_base)
    for key in round_keys:
        mixed = (low + key) * _GOLDEN_RATIO
        mixed ^= mixed >> 32
        mixed *= _GOLDEN_RATIO
        high, low = low, (high + (mixed >> 24)) % high_base
        high_base, low_base = low_base, high_base
    return high * low_base + low
