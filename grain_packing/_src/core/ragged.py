"""Variable-length values as spans of flat buffers.

A `Ragged` is one feature of many elements, and a `Block` has one for each feature.
An entry is one index along the first axis of a value, usually a token.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from grain_packing._src.core.feature_spec import Array, FeatureSpec
from grain_packing._src.core.plan import compute_offsets
from grain_packing._src.core.spans import OutputLayout, Spans, gather_spans

# A value with more entries stays a view, so that it is copied once, into its rows.
MAX_COPIED_LENGTH = 2**15
_OBJECT_DTYPE = np.dtype(object)
_get_dtype = operator.attrgetter("dtype")


@dataclasses.dataclass(slots=True)
class Ragged:
    """One feature of n elements. Only `gather_*` and `compact` read the entries.

    Value i is `buffers[buffer[i]][start[i]:][:size[i]]`, followed by value i of
    `last`. That lets a target column be a view of the tokens that ends in an EOS.

    Attributes:
        buffers: Flat arrays or `LazyBuffer`s. Their dtypes may differ.
        buffer: `[n]`, the buffer index of each value, or None if there is one buffer.
        start: `[n]`, the offset of each value in its buffer, in entries.
        size: `[n]`, the number of entries that each value has in its buffer.
        last: Zero or one trailing entry per value, or None if no value has one.
    """

    buffers: Sequence[Any]
    buffer: Array | None
    start: Array
    size: Array
    last: "Ragged | None" = None

    @classmethod
    def from_sizes(cls, flat_values: Array, sizes: Array) -> Self:
        return cls([flat_values], None, compute_offsets(sizes)[:-1], sizes)

    @classmethod
    def join(cls, columns: Sequence["Ragged"]) -> "Ragged":
        """Returns the values of all `columns`, and releases the unused buffers."""
        columns = [column.prune_buffers() for column in columns]
        buffers = {id(flat): flat for column in columns for flat in column.buffers}
        buffer_indices = None
        if len(buffers) > 1:
            index_by_id = dict(zip(buffers, itertools.count()))
            parts = []
            for column in columns:
                index_map = np.array([index_by_id[id(flat)] for flat in column.buffers])
                parts.append(index_map[column.get_buffer_indices()])
            buffer_indices = np.concatenate(parts)
        last = None
        if any(column.last is not None for column in columns):
            last = cls.join([column.last or column[:0] for column in columns])
        start = np.concatenate([column.start for column in columns])
        size = np.concatenate([column.size for column in columns])
        return cls(list(buffers.values()), buffer_indices, start, size, last)

    @property
    def lengths(self) -> Array:
        return self.size if self.last is None else self.size + self.last.size

    @property
    def spans(self) -> Spans:
        """The spans of the values, excluding `last`."""
        return Spans(self.buffer, self.start, self.size)

    @property
    def has_objects(self) -> bool:
        return _OBJECT_DTYPE in map(_get_dtype, self.buffers)

    def get_buffer_indices(self) -> Array:
        return np.zeros(len(self.size), int) if self.buffer is None else self.buffer

    def is_in_buffer_type(self, buffer_type: type) -> Array:
        """Returns a mask of the values whose buffer is exactly a `buffer_type`."""
        has_type = np.array([type(buffer) is buffer_type for buffer in self.buffers])
        return has_type[self.get_buffer_indices()]

    def list_buffers(self) -> list[Array]:
        return [*self.buffers, *(self.last.buffers if self.last else ())]

    def get_spec(self, value_index: int) -> FeatureSpec:
        buffer_index = 0 if self.buffer is None else self.buffer[value_index]
        return FeatureSpec.from_array(self.buffers[buffer_index])

    def take(self, indices: Array | slice) -> "Ragged":
        buffer = None if self.buffer is None else self.buffer[indices]
        start, size = self.start[indices], self.size[indices]
        last = self.last and self.last.take(indices)
        return Ragged(self.buffers, buffer, start, size, last)

    def slice_values(self, start: Array | int, stop: Array) -> "Ragged":
        """Returns entries `start[i]` to `stop[i]` of each value i. They must exist."""
        size = stop - start
        last = self.last
        if last is not None:
            last_size = np.where(size > 0, np.maximum(stop - self.size, 0), 0)
            last = Ragged(last.buffers, last.buffer, last.start, last_size)
            size -= last_size
        return Ragged(self.buffers, self.buffer, self.start + start, size, last)

    def __getitem__(self, key: slice) -> "Ragged":
        """Slices each value as Python would. `key.start` and `.stop` may be `[n]`."""
        lengths = self.lengths
        start = 0 if key.start is None else _clip_offset(key.start, lengths)
        stop = lengths if key.stop is None else _clip_offset(key.stop, lengths)
        return self.slice_values(start, stop)

    def prune_buffers(self) -> "Ragged":
        """Returns the same values, without the buffers that no value refers to."""
        if self.buffer is None or not len(self.buffer):
            return self
        if not np.count_nonzero(self.buffer != self.buffer[0]):
            used_indices, new_indices = self.buffer[:1], self.buffer
        elif len(self.buffers) > len(self.buffer):
            used_indices, new_indices = np.unique(self.buffer, return_inverse=True)
        else:
            is_used = np.bincount(self.buffer) > 0
            used_indices = is_used.nonzero()[0]
            new_indices = (is_used.cumsum() - 1)[self.buffer]
        buffers = list(map(self.buffers.__getitem__, used_indices.tolist()))
        buffer = None if len(buffers) == 1 else new_indices
        return dataclasses.replace(self, buffers=buffers, buffer=buffer)

    def compact(self) -> "Ragged":
        """Returns the same values, in buffers that hold nothing else."""
        is_long = self.size > MAX_COPIED_LENGTH
        buffer_indices = self.get_buffer_indices()
        spec_ids: dict[FeatureSpec, int] = {}
        specs = map(FeatureSpec.from_array, self.buffers)
        buffer_spec_ids = np.array(
            [spec_ids.setdefault(spec, len(spec_ids)) for spec in specs]
        )
        parts = []
        index_groups = []
        for spec, spec_id in spec_ids.items():
            is_copied = (buffer_spec_ids[buffer_indices] == spec_id) & ~is_long
            index_groups.append(is_copied.nonzero()[0])
            part = self.take(index_groups[-1])
            parts.append(Ragged.from_sizes(part.gather_values(spec), part.lengths))
        for index in is_long.nonzero()[0]:
            index_groups.append(np.array([index]))
            part = self.take(index_groups[-1])
            view = self.buffers[buffer_indices[index]][part.start[0] :][: part.size[0]]
            parts.append(Ragged([view], None, np.zeros(1, int), part.size, part.last))
        return interleave_columns(parts, index_groups)

    def gather_values(
        self, spec: FeatureSpec, layout: OutputLayout | None = None
    ) -> Array:
        """Returns the values in a new array of `spec`: at `layout`, or concatenated."""
        if self.last is None:
            return gather_spans(self.buffers, self.spans, spec, layout)
        layout = layout or OutputLayout.from_sizes(self.lengths)
        values = gather_spans(self.buffers, self.spans, spec, layout)
        last_offsets = (layout.offsets + self.size)[self.last.size > 0]
        values[last_offsets] = self.last.gather_values(spec)
        return values

    def gather_entries(self, offsets: Array, spec: FeatureSpec) -> Array:
        """Returns entry `offsets[i, k]` of each value i, undefined if out of range."""
        indices = self.start[:, None] + offsets
        shape = (*indices.shape, *spec.shape)
        if self.buffer is None and len(self.buffers[0]):
            entries = _take_clipped(self.buffers[0], indices).astype(spec.storage_dtype)
        else:
            entries = np.zeros(shape, spec.storage_dtype)
            for buffer_index, buffer in enumerate(self.buffers):
                if len(buffer):
                    group = (self.get_buffer_indices() == buffer_index).nonzero()[0]
                    entries[group] = _take_clipped(buffer, indices.take(group, axis=0))
        if self.last is not None:
            last = self.last.gather_entries(np.zeros((len(indices), 1), int), spec)
            is_last = offsets >= self.size[:, None]
            np.copyto(entries, last, where=is_last[..., *(None,) * len(spec.shape)])
        return entries

    def shares_buffers_with(self, other: "Ragged") -> bool:
        """Returns whether each value is in the same buffer as that of `other`."""
        if self.buffers is other.buffers and self.buffer is other.buffer:
            return True
        return (
            len(self.buffers) == len(other.buffers)
            and all(map(operator.is_, self.buffers, other.buffers))
            and (self.buffer is None or _is_equal(self.buffer, other.buffer))
        )

    def is_shift_of(self, other: "Ragged") -> bool:
        """Returns whether each `value[:-1]` is a view of `other_value[1:]`."""
        return (
            other.last is None
            and self.shares_buffers_with(other)
            and _is_equal(self.start, other.start + np.sign(other.size))
            and _is_equal(self.lengths, other.size)
        )


def interleave_columns(columns: Sequence[Ragged], indices: Sequence[Array]) -> Ragged:
    """Returns one column, with the values of `columns[k]` at `indices[k]`."""
    if len(columns) == 1:
        return columns[0]
    output_indices = np.concatenate(indices)
    order = np.empty_like(output_indices)
    order[output_indices] = np.arange(len(order))
    return Ragged.join(columns).take(order)


def _take_clipped(buffer: Array, indices: Array) -> Array:
    return buffer[np.minimum(indices, len(buffer) - 1)]


def _clip_offset(offset: Array | int, lengths: Array) -> Array:
    if isinstance(offset, int) and offset < 0:
        return np.maximum(lengths + offset, 0)
    return np.minimum(offset, lengths)


def _is_equal(left: Array, right: Array | None) -> bool:
    return right is not None and not np.count_nonzero(left != right)


Columns = dict[str, Ragged]


class Block(NamedTuple):
    """Elements in columns, with no Python object per element.

    Attributes:
        columns: The values of each feature.
        element_indices: The index of each element in the parent dataset.
    """

    columns: Columns
    element_indices: Array

    @classmethod
    def join(cls, blocks: Sequence["Block"]) -> "Block":
        blocks = [block for block in blocks if block.size] or blocks[:1]
        if len(blocks) == 1:
            return blocks[0]
        columns = {
            name: Ragged.join([block.columns[name] for block in blocks])
            for name in blocks[0].columns
        }
        return cls(columns, np.concatenate([block.element_indices for block in blocks]))

    @property
    def size(self) -> int:
        return len(self.element_indices)

    def take(self, indices: Array | slice) -> "Block":
        columns = {name: column.take(indices) for name, column in self.columns.items()}
        return Block(columns, self.element_indices[indices])

    def get_lengths(self, names: Iterable[str]) -> list[Array]:
        return [self.columns[name].lengths for name in names]

    def compact(self) -> "Block":
        """Returns the same elements, and releases the rest of their buffers."""
        columns = {name: column.compact() for name, column in self.columns.items()}
        return Block(columns, self.element_indices)

    def count_scalars(self) -> Array:
        """Returns the number of scalars in each element, to estimate its memory."""
        counts = np.ones(self.size, np.int64)
        for column in self.columns.values():
            max_width = max(math.prod(buffer.shape[1:]) for buffer in column.buffers)
            counts += column.lengths * max_width
        return counts
