"""Splits rows into shorter ones, each with its own segment IDs and positions."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from grain_packing._src.core import arguments, nesting
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.interfaces import Batch
from grain_packing._src.core.schema import POSITIONS, SEGMENT_IDS
from grain_packing._src.random_access.row_source import BaseRowSource, get_row_shapes

# Names that trainers give to segment IDs and positions.
_ANNOTATION_NAME = re.compile("segment|position")


class RowSplitter(NamedTuple):
    """Splits each row into `part_count` rows of `row_length`."""

    row_length: int
    part_count: int

    @classmethod
    def from_source(cls, source: BaseRowSource, row_length: int) -> Self:
        row_length = arguments.check_integer("row_length", row_length)
        shapes = get_row_shapes(source.make_padding_rows(0))
        lengths = {name: shape[0] for name, shape in shapes.items() if shape}
        if len(set(lengths.values())) != 1:
            raise _make_split_error(
                row_length,
                f"their features have the lengths {lengths}",
                "Pack all features to one length",
            )
        (length,) = set(lengths.values())
        if length % row_length or not length:
            raise ValueError(
                f"row_length is {row_length:,}, which does not divide the rows' length "
                f"of {length:,}. Pass a divisor of it."
            )
        if length > row_length:
            _check_can_split(source, list(lengths), row_length)
        return cls(row_length, length // row_length)

    def count_long_rows(self, batch_size: int) -> int:
        if batch_size % self.part_count:
            length = self.row_length * self.part_count
            nearest = math.ceil(batch_size / self.part_count) * self.part_count
            raise ValueError(
                f"batch_size * row_length is {batch_size:,} * {self.row_length:,}, "
                f"which is not a multiple of the rows' length of {length:,}. Pass a "
                f"multiple of {self.part_count:,} as batch_size, such as {nearest:,}."
            )
        return batch_size // self.part_count

    def split_rows(self, batch: Batch) -> Batch:
        """Returns the short rows in order. It overwrites arrays of `batch`."""
        leaves = nesting.iterate_leaves(batch)
        arrays = {path: self._split_array(array) for path, array in leaves}
        segment_ids = {}
        for path, array in arrays.items():
            name = nesting.format_path(path)
            if array.ndim == 2 and name.endswith(SEGMENT_IDS):
                segment_ids[name] = array
            elif array.ndim == 2 and name.endswith(POSITIONS):
                # Only in a row's first segment can a position exceed its slot index.
                slots = np.arange(self.row_length, dtype=array.dtype)
                np.minimum(array, slots, out=array)
        self._check_same_segments(segment_ids)
        for array in segment_ids.values():
            _renumber_segments(array)
        return nesting.build_tree(batch, arrays.__getitem__)

    def _split_array(self, array: Array) -> Array:
        if array.ndim == 1:
            return array.repeat(self.part_count)
        row_count = len(array) * self.part_count
        return array.reshape(row_count, self.row_length, *array.shape[2:])

    def _check_same_segments(self, segment_ids: Mapping[str, Array]) -> None:
        """Segment k of one feature must stay in the same row as that of another."""
        names = list(segment_ids)
        for name in names[1:]:
            if not np.array_equal(segment_ids[names[0]], segment_ids[name]):
                raise _make_split_error(
                    self.row_length,
                    f"{names[0]!r} and {name!r} differ",
                    "Give the features of an element equal lengths",
                )


def _renumber_segments(segment_ids: Array) -> None:
    """Shifts the IDs of each row, `[rows, length]`, so that they start at 1."""
    first_columns = np.zeros(len(segment_ids), np.intp)
    padded = (segment_ids[:, 0] == 0).nonzero()[0]
    first_columns[padded] = (segment_ids[padded] != 0).argmax(axis=1)
    first_ids = np.take_along_axis(segment_ids, first_columns[:, None], axis=1)
    offsets = np.maximum(first_ids, 1) - 1
    # Padding is raised first, so that it ends at 0 in unsigned dtypes too.
    np.maximum(segment_ids, offsets, out=segment_ids)
    segment_ids -= offsets


def _check_can_split(source: BaseRowSource, names: list[str], row_length: int) -> None:
    for builtin_source in source.iterate_sources():
        if reason := builtin_source.unsplittable_reason:
            raise _make_split_error(
                row_length, reason, "Pack those rows at the shorter length instead"
            )
    for name in names:
        is_known = name.endswith((SEGMENT_IDS, POSITIONS))
        if _ANNOTATION_NAME.search(name) and not is_known:
            raise _make_split_error(
                row_length,
                f"{name!r} would not start again in each short row",
                f"Only keys that end in {SEGMENT_IDS!r} or {POSITIONS!r} do, so rename "
                "them in a map after GlobalBatchIterDataset",
            )


def _make_split_error(row_length: int, reason: str, remedy: str) -> ValueError:
    return ValueError(
        f"The rows cannot be split to row_length={row_length}, because {reason}. "
        f"{remedy}."
    )
