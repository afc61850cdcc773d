"""Columns whose values are located, but not yet read or computed.

Such a column has its lengths, and can be sliced, shifted and mixed like any other.
`submit_columns` then reads only the spans that remain.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from grain_packing._src.core.errors import ColumnarReadUnsupportedError
from grain_packing._src.core.feature_spec import Array, FeatureSpec
from grain_packing._src.core.interfaces import Pending
from grain_packing._src.core.plan import compute_offsets, group_indices
from grain_packing._src.core.prefetch import Completed, Deferred
from grain_packing._src.core.ragged import Columns, Ragged, interleave_columns

_MAX_OFFSET = np.iinfo(np.int64).max
# Entries gathered and computed at a time, so that they stay in the CPU cache.
_COMPUTE_CHUNK_SIZE = 2**17

ElementwiseFunction = Callable[..., tuple[Array, ...]]


class LazyBuffer(abc.ABC):
    """A buffer of a `Ragged` that is not in memory.

    Attributes:
        dtype: The dtype of the values.
        shape: The shape of the entire buffer.
        is_remote: Whether each read is a network request.
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_remote: bool = False

    def __len__(self) -> int:
        return self.shape[0]

    @classmethod
    @abc.abstractmethod
    def submit_read(cls, spans: Ragged) -> Pending[Ragged]:
        """Submits the read of `spans`, whose buffers are all of this class."""


def is_lazy(column: Ragged) -> bool:
    return any(isinstance(buffer, LazyBuffer) for buffer in column.buffers)


def read_column(column: Ragged) -> Ragged:
    return submit_columns({"": column}).result()[""]


def submit_columns(columns: Columns) -> Pending[Columns]:
    """Submits all reads. Entries of an element that columns share are read once."""
    groups: list[list[Ragged]] = []
    for column in columns.values():
        for part in (column,) if column.last is None else (column, column.last):
            if not is_lazy(part):
                continue
            for group in groups:
                if group[0].shares_buffers_with(part):
                    group.append(part)
                    break
            else:
                groups.append([part])
    covering_spans = list(map(_compute_covering_spans, groups))
    reads = list(map(_submit_by_buffer_type, covering_spans))

    def collect_columns() -> Columns:
        parts_by_id: dict[int, Ragged] = {}
        for group, spans, read in zip(groups, covering_spans, reads):
            data = read.result()
            shift = data.start - spans.start
            for part in group:
                start = np.where(part.size, part.start + shift, data.start)
                size = part.size
                parts_by_id[id(part)] = Ragged(data.buffers, data.buffer, start, size)
        result = {}
        for name, column in columns.items():
            result[name] = parts_by_id.get(id(column), column)
            if column.last is not None:
                last = parts_by_id.get(id(column.last), column.last)
                result[name] = dataclasses.replace(result[name], last=last)
        return result

    return Deferred(collect_columns)


def submit_groups(
    spans: Ragged, group_ids: Any, submit: Callable[[Ragged], Pending[Ragged]]
) -> Pending[Ragged]:
    """Calls `submit` on the spans of each group ID. The result has their old order."""
    if spans.buffer is None:
        return submit(spans)
    groups = group_indices(group_ids)
    reads = [submit(spans.take(indices).prune_buffers()) for indices in groups]
    return Deferred(
        lambda: interleave_columns([read.result() for read in reads], groups)
    )


def submit_per_buffer(
    spans: Ragged, submit: Callable[[Any, Ragged], Pending[Ragged]]
) -> Pending[Ragged]:
    """Calls `submit(buffer, its_spans)` for each buffer of `spans`."""
    buffer_ids = spans.get_buffer_indices()
    return submit_groups(spans, buffer_ids, lambda part: submit(part.buffers[0], part))


def _compute_covering_spans(parts: list[Ragged]) -> Ragged:
    """Returns, for each element, the smallest span that covers it in all `parts`."""
    starts = [np.where(part.size, part.start, _MAX_OFFSET) for part in parts]
    stops = [np.where(part.size, part.start + part.size, 0) for part in parts]
    stop = functools.reduce(np.maximum, stops)
    start = functools.reduce(np.minimum, starts, stop)
    spans = Ragged(parts[0].buffers, parts[0].buffer, start, stop - start)
    return spans.prune_buffers()


def _submit_by_buffer_type(spans: Ragged) -> Pending[Ragged]:
    types = list(dict.fromkeys(map(type, spans.buffers)))
    if len(types) > 1:
        type_indices = np.array([types.index(type(buffer)) for buffer in spans.buffers])
        return submit_groups(spans, type_indices[spans.buffer], _submit_by_buffer_type)
    if issubclass(types[0], LazyBuffer):
        return types[0].submit_read(spans)
    return Completed(spans)


def map_lazily(function: ElementwiseFunction, *columns: Ragged) -> tuple[Ragged, ...]:
    """Returns a column for each output of `function`, computed when it is read.

    All `columns` and outputs have equal lengths. Without this laziness, reading runs
    at 0.77 of the speed.
    """
    computation = _Computation(function, columns)
    starts, lengths = computation.offsets[:-1], columns[0].lengths
    output_count = len(computation.empty_outputs)
    buffers = (_OutputBuffer(computation, index) for index in range(output_count))
    return tuple(Ragged([buffer], None, starts, lengths) for buffer in buffers)


class _Computation:
    """A deferred call of `function`. Element i is at `offsets[i]` in each output."""

    def __init__(
        self, function: ElementwiseFunction, columns: tuple[Ragged, ...]
    ) -> None:
        self.offsets = compute_offsets(columns[0].lengths)
        self._function = function
        self._columns = columns
        self._specs = list(map(_get_common_spec, columns))
        empty_inputs = [np.empty((0, *shape), dtype) for dtype, shape in self._specs]
        self.empty_outputs = function(*empty_inputs)
        self._cached: tuple[bytes, Callable[[], list[Ragged]]] | None = None

    def submit_outputs(self, spans: Ragged) -> Callable[[], list[Ragged]]:
        """Returns a getter of all outputs. Calls with equal `spans` share its work."""
        key = spans.start.tobytes() + spans.size.tobytes()
        cached = self._cached
        if cached is None or cached[0] != key:
            cached = self._cached = (key, functools.cache(self._submit_inputs(spans)))
        return cached[1]

    def _submit_inputs(self, spans: Ragged) -> Callable[[], list[Ragged]]:
        element_indices = self.offsets[1:-1].searchsorted(spans.start, "right")
        starts = spans.start - self.offsets[element_indices]
        # A shift drops an element's first entry, which the function must still check.
        extra_counts = np.minimum(starts, 1)
        sizes = spans.size + extra_counts
        inputs = {
            str(index): column.take(element_indices).slice_values(
                starts - extra_counts, starts + spans.size
            )
            for index, column in enumerate(self._columns)
        }
        read = submit_columns(inputs)
        # The closure is stored on `self`, so capturing `self` would create a cycle.
        function, specs, empty_outputs = self._function, self._specs, self.empty_outputs

        def compute_outputs() -> list[Ragged]:
            columns = read.result().values()
            offsets = compute_offsets(sizes)
            outputs = [
                np.empty((offsets[-1], *empty.shape[1:]), empty.dtype)
                for empty in empty_outputs
            ]
            chunk_offsets = np.arange(0, offsets[-1], _COMPUTE_CHUNK_SIZE)
            split_points = np.unique(offsets.searchsorted(chunk_offsets))
            for first, stop in itertools.pairwise([*split_points.tolist(), len(sizes)]):
                chunk = [column.take(slice(first, stop)) for column in columns]
                results = function(*map(Ragged.gather_values, chunk, specs))
                for output, result in zip(outputs, results):
                    output[offsets[first] : offsets[stop]] = result
            return [
                Ragged([output], None, offsets[:-1] + extra_counts, spans.size)
                for output in outputs
            ]

        return compute_outputs


class _OutputBuffer(LazyBuffer):
    def __init__(self, computation: _Computation, output_index: int) -> None:
        self._computation = computation
        self._output_index = output_index
        empty_output = computation.empty_outputs[output_index]
        self.dtype = empty_output.dtype
        self.shape = (computation.offsets.item(-1), *empty_output.shape[1:])

    @classmethod
    def submit_read(cls, spans: Ragged) -> Pending[Ragged]:
        return submit_per_buffer(spans, cls._submit_spans)

    def _submit_spans(self, spans: Ragged) -> Pending[Ragged]:
        get_outputs = self._computation.submit_outputs(spans)
        return Deferred(lambda: get_outputs()[self._output_index])


def _get_common_spec(column: Ragged) -> FeatureSpec:
    buffers = column.list_buffers()
    specs = {FeatureSpec.from_array(buffer) for buffer in buffers if len(buffer)}
    if len(specs) > 1:
        raise ColumnarReadUnsupportedError(
            f"a feature with several dtypes or shapes: {sorted(map(str, specs))}"
        )
    return specs.pop() if specs else column.get_spec(0)
