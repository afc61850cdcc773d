"""The rows that global batches leave out, as ranges of any size."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from grain_packing._src.core import arguments
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.plan import compute_offsets

# A range with a step is stored index by index.
_MAX_STRIDED_RANGE_LENGTH = 10**7

SkipRows = int | range | Iterable[int | range]


class SkippedRows:
    """Disjoint ascending ranges of rows. A kept index counts only the other rows.

    Attributes:
        boundaries: The start and the stop of each range.
        kept_count: The number of rows that are not skipped.
    """

    def __init__(self, skip_rows: Any, row_count: int) -> None:
        starts, stops = _merge_ranges(*_parse_ranges(skip_rows, row_count))
        self.boundaries = np.stack([starts, stops], axis=1).ravel()
        self._starts = starts
        self._stops = stops
        self._skipped_before = compute_offsets(stops - starts)
        self._kept_before = starts - self._skipped_before[:-1]
        self.kept_count = row_count - self._skipped_before.item(-1)

    def count_kept_before(self, row: int) -> int:
        index = self._stops.searchsorted(row, "right")
        if index < len(self._starts):
            row = min(row, self._starts.item(index))
        return row - self._skipped_before.item(index)

    def get_row_indices(self, kept_indices: Array) -> Array:
        range_counts = self._kept_before.searchsorted(kept_indices, "right")
        return kept_indices + self._skipped_before[range_counts]


def _parse_ranges(skip_rows: Any, row_count: int) -> tuple[Array, Array]:
    """Returns the start and the stop of each entry, in the order given."""
    if hasattr(skip_rows, "__array__"):
        skip_rows = np.asarray(skip_rows).tolist()
    is_single = isinstance(skip_rows, range) or not isinstance(skip_rows, Iterable)
    starts: list[int] = []
    stops: list[int] = []
    for entry in [skip_rows] if is_single else skip_rows:
        if not isinstance(entry, range):
            row = _check_row_index(entry, row_count)
            entry = range(row, row + 1)
        rows = entry if entry.step > 0 else entry[::-1]
        if not rows:
            continue
        _check_row_index(rows.start, row_count)
        rows = range(rows.start, min(rows.stop, row_count), rows.step)
        if rows.step == 1:
            starts.append(rows.start)
            stops.append(rows.stop)
            continue
        if len(rows) > _MAX_STRIDED_RANGE_LENGTH:
            raise ValueError(
                f"skip_rows has {entry}, but a range with a step may have at most "
                f"{_MAX_STRIDED_RANGE_LENGTH:,} rows. Skip consecutive rows instead."
            )
        starts += rows
        stops += range(rows.start + 1, rows.stop + 1, rows.step)
    return np.array(starts, np.int64), np.array(stops, np.int64)


def _check_row_index(value: Any, row_count: int) -> int:
    if isinstance(value, tuple | list | slice):
        raise ValueError(
            f"skip_rows has the entry {value!r:.200}. Pass a flat collection of row "
            "indices and ranges, such as [7, range(100, 200)]."
        )
    index = np.asarray(value)[()] if hasattr(value, "dtype") else value
    return arguments.check_integer("A row of skip_rows", index, 0, row_count - 1)


def _merge_ranges(starts: Array, stops: Array) -> tuple[Array, Array]:
    order = starts.argsort()
    starts = starts[order]
    stops = np.maximum.accumulate(stops[order])
    is_first = np.ones(len(starts), bool)
    is_first[1:] = starts[1:] > stops[:-1]
    return starts[is_first], stops[np.roll(is_first, -1)]
