"""Converts one Arrow column to NumPy: row by row, or as a `Ragged` of many rows.

Numeric values are viewed in place. Booleans and text are copied when they are read.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from grain_packing._src.core import errors
from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.feature_spec import Array, FeatureSpec
from grain_packing._src.core.interfaces import Pending
from grain_packing._src.core.lazy_buffer import LazyBuffer, submit_per_buffer
from grain_packing._src.core.plan import compute_offsets, group_indices
from grain_packing._src.core.prefetch import Deferred, map_result
from grain_packing._src.core.ragged import Ragged, interleave_columns
from grain_packing._src.core.spans import Spans
from grain_packing._src.io import memory_map
from grain_packing._src.io.files import MappedFiles

# Values in more buffers are gathered when read, so that later steps see one buffer.
_MAX_VIEWED_BUFFERS = 8


class _FlatValues(NamedTuple):
    """Row i is `values[offsets[i] : offsets[i + 1]]`. A scalar is one value."""

    values: Array
    offsets: Array


class _ColumnViews(NamedTuple):
    """The location in memory of a numeric column's values.

    Attributes:
        buffers: The arrays that hold the values.
        buffer_indices: `[chunks]`, the buffer that holds each chunk.
        chunk_starts: `[chunks]`, the index of each chunk's first value in its buffer.
        offsets: `[rows + chunks]`, the concatenated offsets, from 0 in each chunk.
    """

    buffers: list["_ViewBuffer"]
    buffer_indices: Array
    chunk_starts: Array
    offsets: Array


class ArrowColumn:
    """A chunked column. Chunks of a narrower type than `field` are cast when read."""

    def __init__(
        self, field: Any, chunks: Sequence[Any], mapped_files: MappedFiles | None
    ) -> None:
        self._name = field.name
        self._declared_type = field.type
        self._type = _get_storage_type(field.type)
        self._is_list = _is_list(self._type)
        self._raw_chunks = chunks
        self._mapped_files = mapped_files
        is_extension = _has_extension(field.type)
        self.is_non_numeric_extension = is_extension and not _is_numeric(self._type)

    @property
    def spec(self) -> FeatureSpec | None:
        """The feature spec, if the values are numeric and have one trailing shape."""
        if self._views is None:
            return None
        buffer = self._views.buffers[0]
        return FeatureSpec(buffer.dtype, buffer.shape[1:])

    def has_null_in(self, row_indices: Array | int) -> bool:
        null_rows = self._null_rows
        if not len(null_rows):
            return False
        # They are sorted, so one row costs a binary search instead of a linear scan.
        first = null_rows.searchsorted(row_indices)
        return bool((first < null_rows.searchsorted(row_indices, "right")).any())

    def get_value(self, row_index: int) -> Any:
        chunk_index = int(self._row_offsets[1:].searchsorted(row_index, "right"))
        views = self._views
        if views is None:
            chunk = self._chunks[chunk_index]
            index_in_chunk = row_index - self._row_offsets.item(chunk_index)
            if not self._is_list and _is_text(self._type):
                return chunk[index_in_chunk].as_py()
            return _convert_row(self._promote_array(chunk.slice(index_in_chunk, 1)))
        buffer = views.buffers[views.buffer_indices[chunk_index]]
        offset_index = row_index + chunk_index
        start, stop = views.offsets[offset_index : offset_index + 2].tolist()
        values = buffer.array[views.chunk_starts[chunk_index] :][start:stop]
        values = values.astype(buffer.dtype, copy=False)
        return values if self._is_list else values[0]

    def locate_rows(self, row_indices: Array) -> Ragged:
        if not _has_primitive_values(self._type):
            reason = f"the type of the column {self._name!r}, {self._declared_type}"
            raise errors.ColumnarReadUnsupportedError(reason)
        if self.has_null_in(row_indices):
            reason = f"the nulls in the column {self._name!r}"
            raise errors.ColumnarReadUnsupportedError(reason)
        views = self._views
        if views is None:
            if self._is_list and _is_list(self._type.value_type):
                reason = f"the nested lists in the column {self._name!r}"
                raise errors.ColumnarReadUnsupportedError(reason)
            offsets = self._value_offsets
            starts = offsets[row_indices]
            sizes = offsets[row_indices + 1] - starts
            _, dtype = get_shape_and_dtype(self._type)
            return Ragged([_CopyBuffer(self, offsets, dtype)], None, starts, sizes)
        chunk_indices = self._row_offsets[1:].searchsorted(row_indices, "right")
        offset_indices = row_indices + chunk_indices
        starts = views.offsets[offset_indices].astype(np.int64)
        sizes = views.offsets[offset_indices + 1] - starts
        starts += views.chunk_starts[chunk_indices]
        has_one_buffer = len(views.buffers) == 1
        buffer_indices = None if has_one_buffer else views.buffer_indices[chunk_indices]
        return Ragged(views.buffers, buffer_indices, starts, sizes).prune_buffers()

    def copy_rows(self, row_indices: Array) -> Ragged:
        chunk_indices = self._row_offsets[1:].searchsorted(row_indices, "right")
        groups = group_indices(chunk_indices)
        columns = []
        for group in groups:
            chunk_index = chunk_indices[group[0]]
            indices_in_chunk = row_indices[group] - self._row_offsets[chunk_index]
            rows = self._chunks[chunk_index].take(indices_in_chunk)
            flat = _flatten_array(self._promote_array(rows))
            assert flat is not None
            sizes = np.diff(flat.offsets).astype(np.int64)
            columns.append(Ragged.from_sizes(flat.values, sizes))
        return interleave_columns(columns, groups)

    def _promote_array(self, array: Any) -> Any:
        return array if array.type == self._type else array.cast(self._type)

    @locked_cached_property
    def _chunks(self) -> list[Any]:
        chunks = [chunk for chunk in self._raw_chunks if len(chunk)]
        if not all(map(has_valid_offsets, chunks)):
            raise errors.InvalidDataError(
                f"Column {self._name!r} is corrupt: its offsets decrease, possibly due "
                "to a zeroed page in a file. Copy or write its files again."
            )
        return list(map(_strip_extensions, chunks))

    @locked_cached_property
    def _row_offsets(self) -> Array:
        return compute_offsets(np.array(list(map(len, self._chunks)), np.int64))

    @locked_cached_property
    def _null_rows(self) -> Array:
        rows_by_chunk = map(_find_null_rows, self._chunks)
        return np.concatenate(list(map(np.add, rows_by_chunk, self._row_offsets)))

    @locked_cached_property
    def _value_offsets(self) -> Array:
        lengths = np.broadcast_to(np.int64(1), self._row_offsets[-1])
        if self._is_list:
            by_chunk = [chunk.value_lengths().fill_null(0) for chunk in self._chunks]
            lengths = np.concatenate(by_chunk, dtype=np.int64)
        return compute_offsets(lengths)

    @locked_cached_property
    def _views(self) -> _ColumnViews | None:
        if not (_is_numeric(self._type) and self._chunks):
            return None
        flats = [flat for flat in map(_flatten_array, self._chunks) if flat]
        # A chunk without values does not show the length of its inner lists.
        shapes = {flat.values.shape[1:] for flat in flats if len(flat.values)}
        shapes = shapes or {flat.values.shape[1:] for flat in flats}
        if len(flats) < len(self._chunks) or len(shapes) != 1:
            return None
        shape = shapes.pop()
        _, dtype = get_shape_and_dtype(self._type)
        # The chunks of mapped files share one buffer, which is faster to read.
        index_by_key: dict[tuple[Any, ...], int] = {}
        buffers: list[_ViewBuffer] = []
        locations = []
        for chunk, (values, _) in zip(self._chunks, flats):
            array, start = _find_base_array(chunk, values.reshape(len(values), *shape))
            key = (array.ctypes.data, len(array), array.dtype)
            if key not in index_by_key:
                index_by_key[key] = len(buffers)
                buffers.append(_ViewBuffer(array, dtype, self._mapped_files))
            locations.append((index_by_key[key], start))
        buffer_indices, chunk_starts = map(np.array, zip(*locations))
        offsets = np.concatenate([flat.offsets for flat in flats])
        return _ColumnViews(buffers, buffer_indices, chunk_starts, offsets)


class _ViewBuffer(LazyBuffer):
    """Values that NumPy can view, in memory or in a mapped file."""

    def __init__(
        self, array: Array, dtype: np.dtype[Any], mapped_files: MappedFiles | None
    ) -> None:
        self.array = array
        self.dtype = dtype
        self.shape = array.shape
        self.region = memory_map.MemoryRegion(array)
        self.mapped_files = mapped_files

    @classmethod
    def submit_read(cls, spans: Ragged) -> Pending[Ragged]:
        buffers: Sequence[_ViewBuffer] = spans.buffers
        nonempty = spans.take(spans.size > 0)
        indices = nonempty.get_buffer_indices()
        strides = np.array([buffer.array.strides[0] for buffer in buffers])[indices]
        byte_spans = Spans(indices, nonempty.start * strides, nonempty.size * strides)
        regions = [buffer.region for buffer in buffers]
        memory_spans = memory_map.MemorySpans(regions, byte_spans.take(strides > 0))
        memory_spans.prefetch()
        owners = {buffer.mapped_files for buffer in buffers if buffer.mapped_files}

        def load_column() -> Ragged:
            for mapped_files in owners:
                mapped_files.load_spans(memory_spans)
            column = Ragged([buffer.array for buffer in buffers], *spans.spans)
            needs_cast = any(buffer.dtype != buffer.array.dtype for buffer in buffers)
            # A view of a file would cause SIGBUS if the file were truncated later.
            if not (owners or needs_cast or len(buffers) > _MAX_VIEWED_BUFFERS):
                return column
            specs = {FeatureSpec(buffer.dtype, buffer.shape[1:]) for buffer in buffers}
            if len(specs) == 1:
                return Ragged.from_sizes(column.gather_values(specs.pop()), spans.size)
            pending = submit_per_buffer(spans, lambda _, part: cls.submit_read(part))
            return pending.result()

        return Deferred(load_column)


class _CopyBuffer(LazyBuffer):
    """Bits and text, which NumPy cannot view. Row i starts at `offsets[i]`."""

    def __init__(
        self, column: ArrowColumn, offsets: Array, dtype: np.dtype[Any]
    ) -> None:
        self.offsets = offsets
        self.dtype = dtype
        self.shape = (offsets.item(-1),)
        self._column = column

    @classmethod
    def submit_read(cls, spans: Ragged) -> Pending[Ragged]:
        return submit_per_buffer(spans, cls._submit_copy)

    def _submit_copy(self, spans: Ragged) -> Pending[Ragged]:
        row_indices = self.offsets[1:-1].searchsorted(spans.start, "right")
        starts = spans.start - self.offsets[row_indices]
        pending = Deferred(self._column.copy_rows, row_indices)
        stops = starts + spans.size
        return map_result(lambda rows: rows.slice_values(starts, stops), pending)


def _is_list(arrow_type: Any) -> bool:
    list_types = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
    return isinstance(arrow_type, list_types) and not pa.types.is_map(arrow_type)


def _get_leaf_type(arrow_type: Any) -> Any:
    while _is_list(arrow_type):
        arrow_type = arrow_type.value_type
    return arrow_type


def _is_numeric(arrow_type: Any) -> bool:
    """Returns whether the values have NumPy's memory layout, and so can be viewed."""
    leaf_type = _get_leaf_type(arrow_type)
    return pa.types.is_integer(leaf_type) or pa.types.is_floating(leaf_type)


def _is_text(arrow_type: Any) -> bool:
    type_name = str(_get_leaf_type(arrow_type))
    return type_name.removeprefix("large_") in ("string", "binary")


def _has_primitive_values(arrow_type: Any) -> bool:
    leaf = _get_leaf_type(arrow_type)
    return _is_numeric(leaf) or _is_text(leaf) or pa.types.is_boolean(leaf)


def _has_extension(arrow_type: Any) -> bool:
    return isinstance(_get_leaf_type(arrow_type), pa.BaseExtensionType)


def _get_storage_type(arrow_type: Any) -> Any:
    if not _has_extension(arrow_type):
        return arrow_type
    return _strip_extensions(pa.nulls(0, arrow_type)).type


def get_shape_and_dtype(arrow_type: Any) -> tuple[tuple[Any, ...], np.dtype[Any]]:
    """Describes the value of one row. A variable-length dimension is None."""
    arrow_type = _get_storage_type(arrow_type)
    shape = []
    while _is_list(arrow_type):
        shape.append(getattr(arrow_type, "list_size", None))
        arrow_type = arrow_type.value_type
    has_dtype = _is_numeric(arrow_type) or pa.types.is_boolean(arrow_type)
    return tuple(shape), np.dtype(arrow_type.to_pandas_dtype() if has_dtype else object)


def _strip_extensions(array: Any) -> Any:
    """Returns `array` without extension types. Tensors become nested lists."""
    arrow_type = array.type
    if not _has_extension(arrow_type):
        return array
    null_mask = array.is_null() if array.null_count else None
    if _is_list(arrow_type):
        children, offsets = _get_children(array)
        offsets = pa.array(offsets, pa.int64())
        children = _strip_extensions(children)
        return pa.LargeListArray.from_arrays(offsets, children, mask=null_mask)
    if not isinstance(arrow_type, pa.FixedShapeTensorType) or not arrow_type.shape:
        return array.storage
    values, _ = _get_children(array.storage)
    shape = arrow_type.shape
    if arrow_type.permutation:
        # `shape` gives the physical order of the axes, and `permutation` the logical.
        indices = np.arange(len(values)).reshape(len(array), *shape)
        indices = indices.transpose(0, *np.add(arrow_type.permutation, 1))
        values, shape = values.take(indices.ravel()), indices.shape[1:]
    for size in reversed(shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return pa.FixedSizeListArray.from_arrays(values, shape[0], mask=null_mask)


def has_valid_offsets(array: Any, *, must_cover_values: bool = False) -> bool:
    """Returns whether the offsets are in range and non-decreasing at every depth.

    With `must_cover_values`, the outermost ones must also end at the last value.
    """
    array = getattr(array, "storage", array)
    if not len(array):
        return True
    if not _is_list(array.type):
        if not _is_text(array.type):
            return True
        dtype: Any = np.int64 if "large" in str(array.type) else np.int32
        offset_count = array.offset + len(array) + 1
        offsets = np.frombuffer(array.buffers()[1], dtype, offset_count)
        return not (offsets[1:] < offsets[:-1]).any()
    if not isinstance(array.type, pa.FixedSizeListType):
        offsets = array.offsets.to_numpy()
        unused_count = len(array.values) - offsets.item(-1)
        is_valid_stop = unused_count == 0 if must_cover_values else unused_count >= 0
        if offsets[0] < 0 or not is_valid_stop or (offsets[1:] < offsets[:-1]).any():
            return False
    return has_valid_offsets(_get_children(array)[0])


def _flatten_array(array: Any) -> _FlatValues | None:
    """Returns None if inner lists differ in length. Nulls give arbitrary values."""
    if not _is_list(array.type):
        return _FlatValues(_to_numpy(array), np.arange(len(array) + 1))
    children, offsets = _get_children(array)
    if not _is_list(children.type):
        return _FlatValues(_to_numpy(children), offsets)
    inner = _flatten_array(children)
    if inner is None:
        return None
    if len(children):
        inner_length = inner.offsets.item(1)
    else:
        inner_length = getattr(children.type, "list_size", 0)
    if (np.diff(inner.offsets) != inner_length).any():
        return None
    shape = (len(children), inner_length, *inner.values.shape[1:])
    return _FlatValues(inner.values.reshape(shape), offsets)


def _find_base_array(chunk: Any, values: Array) -> tuple[Array, int]:
    """Returns the largest array that holds `chunk`'s flat `values`, and their start."""
    buffer = chunk.buffers()[-1]
    while buffer is not None and buffer.parent is not None:
        buffer = buffer.parent
    if buffer is None or values.ndim > 1:
        return values, 0
    start, misalignment = divmod(values.ctypes.data - buffer.address, values.itemsize)
    size = buffer.size // values.itemsize
    if misalignment or not 0 <= start <= size - len(values):
        return values, 0
    base_array = np.frombuffer(buffer, values.dtype, size)
    base_array.flags.writeable = False
    return base_array, start


def _find_null_rows(array: Any) -> Array:
    """Returns the sorted indices of the rows that are or contain a null."""
    null_rows = np.zeros(0, np.int64)
    if array.null_count:
        null_rows = array.is_null().to_numpy(zero_copy_only=False).nonzero()[0]
    if not _is_list(array.type):
        return null_rows
    children, offsets = _get_children(array)
    null_children = _find_null_rows(children)
    if not len(null_children):
        return null_rows
    return np.union1d(null_rows, offsets.searchsorted(null_children, "right") - 1)


def _convert_row(row: Any) -> Any:
    """Returns the value in the one-row Arrow array `row`, copied only if necessary."""
    if not _has_primitive_values(row.type):
        return row[0].as_py()
    flat = _flatten_array(row)
    if flat is not None:
        return flat.values if _is_list(row.type) else flat.values[0]
    children, _ = _get_children(row)
    entries = (_convert_row(children.slice(i, 1)) for i in range(len(children)))
    return np.fromiter(entries, object, len(children))


def _get_children(array: Any) -> tuple[Any, Array]:
    """Returns the entries of a possibly sliced list array, and offsets from 0."""
    if isinstance(array.type, pa.FixedSizeListType):
        row_indices = np.arange(array.offset, array.offset + len(array) + 1)
        offsets = row_indices * array.type.list_size
    elif len(array):
        offsets = array.offsets.to_numpy()
    else:
        offsets = np.zeros(1, np.int32)
    start = offsets.item(0)
    children = array.values.slice(start, offsets.item(-1) - start)
    return children, offsets - start if start else offsets


def _to_numpy(array: Any) -> Array:
    if array.null_count and not _is_text(array.type):
        # Drop the null bitmap, which forces a copy as floats. Null rows are rejected.
        buffers = [None, array.buffers()[1]]
        array = pa.Array.from_buffers(array.type, len(array), buffers, 0, array.offset)
    return array.to_numpy(zero_copy_only=False)
