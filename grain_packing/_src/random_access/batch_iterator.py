"""Lets `rows.to_iter_dataset().batch(n)` read whole batches, with Grain's states.

Grain would pass each row through a thread pool and stack it, which takes several times
as long as reading it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import grain
import numpy as np

from grain_packing._src.core import arguments, nesting
from grain_packing._src.grain_adapter import compat
from grain_packing._src.random_access.batch_reader import BatchLayout, BatchReader
from grain_packing._src.random_access.row_source import BaseRowSource
from grain_packing._src.random_access.skipped_rows import SkippedRows


class RowIterDataset(compat.ToIterDataset):
    """Grain's `to_iter_dataset()` over a `RowMapDataset`."""

    def batch(
        self,
        batch_size: int,
        *,
        drop_remainder: bool = False,
        batch_fn: Callable[[Sequence[Any]], Any] | None = None,
    ) -> grain.IterDataset:
        if batch_fn is None:
            size = arguments.check_integer("batch_size", batch_size)
            return _BatchIterDataset(self, size, drop_remainder)
        return super().batch(
            batch_size, drop_remainder=drop_remainder, batch_fn=batch_fn
        )


class _BatchIterDataset(compat.HasSpec, grain.IterDataset):
    def __init__(self, rows: RowIterDataset, size: int, drop_remainder: bool) -> None:
        super().__init__(rows)
        self._size = size
        self._drops_remainder = drop_remainder

    def __iter__(self) -> grain.DatasetIterator:
        (rows,) = self.parents
        # Slicing for workers replaces the dataset that `rows` reads.
        source = rows.parents[0].row_view
        return _BatchIterator(
            rows.__iter__(), source, self._size, self._drops_remainder
        )

    def __str__(self) -> str:
        return str(self._make_grain_dataset())

    def make_element_spec(self) -> Any:
        return grain.experimental.get_element_spec(self._make_grain_dataset())

    def _make_grain_dataset(self) -> grain.IterDataset:
        return grain.IterDataset.batch(
            self.parents[0], self._size, drop_remainder=self._drops_remainder
        )


class _BatchIterator(compat.PassThroughIterator, compat.ClosableIterator):
    """Grain's iterator over the rows holds the position, and never reads."""

    _MUTATES_ELEMENT_SPEC = True

    def __init__(
        self,
        rows: grain.DatasetIterator,
        source: BaseRowSource,
        size: int,
        drop_remainder: bool,
    ) -> None:
        super().__init__(rows)
        self._size = size
        self._min_size = size if drop_remainder else 1
        self._row_count = source.row_count
        layout = BatchLayout(size, np.arange(size), SkippedRows((), self._row_count))
        self._reader = BatchReader(source, layout)

    def __next__(self) -> Any:
        self.check_open()
        row = self.get_state()["next_index"]
        if self._row_count - row < self._min_size:
            self.set_state({"next_index": self._row_count})
            raise StopIteration
        with compat.get_statistics(self).record_self_time():
            batch, next_row = self._reader.read_step(row)
        if next_row - row < self._size:
            batch = nesting.map_leaves(lambda array: array[: next_row - row], batch)
        self.set_state({"next_index": next_row})
        return compat.get_statistics(self).record_output_spec(batch)

    def __str__(self) -> str:
        return f"BatchDatasetIterator(batch_size={self._size})"

    def start_prefetch(self) -> None:
        """The first `next` starts it. Grain's iterator would read the rows again."""

    def close(self) -> None:
        self._reader.clear()
        super().close()
