"""A `to_iter_dataset()` with Grain's elements and states, at a fraction of its cost.

Grain creates a future for each element and scans its whole buffer on each `next`,
which costs far more than packing.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grain

from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.interfaces import (
    ColumnTransform,
    PipelineNode,
    parse_next_index,
)
from grain_packing._src.grain_adapter.compat import import_private_module
from grain_packing._src.grain_adapter.thread_pool import (
    AdaptiveThreadPool,
    ThreadedReader,
)


class ThreadedIterDataset(grain.IterDataset):
    """The first `length` elements of `node`, with `transforms` applied."""

    def __init__(
        self,
        node: PipelineNode,
        transforms: Sequence[ColumnTransform],
        length: int,
        options: grain.ReadOptions,
    ) -> None:
        super().__init__()
        self._arguments = (node, transforms, length, options)
        # Otherwise Grain treats it as the pipeline's output, and wraps each `next`.
        self.has_child = True

    def __iter__(self) -> "ThreadedIterator":
        return ThreadedIterator(*self._arguments)


class ThreadedIterator(grain.DatasetIterator):
    """Iterates over a `MapDataset`. The next call of `next` retries a failed read.

    Attributes:
        transforms: The dataset's trailing transforms that can be applied to columns.
        last_error_id: The `id` of the exception of the last read, or None.
    """

    def __init__(
        self,
        node: PipelineNode,
        transforms: Sequence[ColumnTransform],
        length: int,
        options: grain.ReadOptions,
    ) -> None:
        super().__init__()
        self.transforms = transforms
        self.last_error_id: int | None = None
        buffer_size = options.prefetch_buffer_size
        self._pool = AdaptiveThreadPool(
            min(options.num_threads, buffer_size),
            expects_waits=node.capabilities.fallback_reason is not None,
        )
        self._reader = ThreadedReader(
            self._pool, node.read_elements, length, buffer_size
        )
        self._length = length
        self._index = 0

    def __next__(self) -> Any:
        return self._read_next(self.transforms)

    def iterate_untransformed(self) -> Iterator[Any]:
        """Returns an iterator over the next elements, without `transforms`."""
        # Without deferring them to whole columns, throughput falls to 0.66x.
        return map(self._read_next, itertools.repeat(()))

    def _read_next(self, transforms: Sequence[ColumnTransform]) -> Any:
        while self._index < self._length:
            try:
                element = self._reader.read(self._index)
                self._filter_checker(element is not None)
                if element is not None:
                    for transform in transforms:
                        element = transform.map(element)
            except StopIteration as error:
                raise RuntimeError(
                    f"Reading element {self._index:,} raised StopIteration. A "
                    "MapDataset must return an element or None at every index."
                ) from error
            except Exception as error:
                self.last_error_id = id(error)
                raise
            self._index += 1
            if element is not None:
                self.last_error_id = None
                return element
        raise StopIteration

    def get_state(self) -> dict[str, Any]:
        return {"next_index": self._index}

    def set_state(self, state: dict[str, Any]) -> None:
        self._index = parse_next_index(state, self._length)
        self._reader.discard_buffer()

    def start_prefetch(self) -> None:
        self._reader.prefetch(self._index)

    def close(self) -> None:
        self._reader.close()

    def __str__(self) -> str:
        return "ThreadedIterator"

    @locked_cached_property
    def _filter_checker(self) -> Callable[[bool], None]:
        """Grain's check, which warns or raises if a filter drops too many elements."""
        options = self._ctx.dataset_options
        module = import_private_module("python.dataset.transformations.filter")
        checker = module.FilterThresholdChecker(
            "to_iter_dataset()",
            options.filter_warn_threshold_ratio,
            options.filter_raise_threshold_ratio,
        )
        return checker.check
