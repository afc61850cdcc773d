"""Collects elements from an iterator, and copies their values before it advances.

The copy protects against a parent that reuses its output buffers. It also releases
shared memory and memory maps, each of which holds a file descriptor.
"""

import functools
import itertools
import operator
import time
from collections.abc import Iterator, Sequence, Set
from typing import Any

import numpy as np

from grain_packing._src.core import conversion, errors, nesting
from grain_packing._src.core.conversion import ElementError
from grain_packing._src.core.feature_spec import Array, FeatureValueError, to_array
from grain_packing._src.core.interfaces import ColumnTable, ColumnTransform
from grain_packing._src.core.lazy_buffer import submit_columns
from grain_packing._src.core.ragged import Block, Ragged
from grain_packing._src.core.schema import Schema

# Time limit per block read, in seconds. Bounds the latency of `next()`.
MAX_READ_SECONDS = 0.025
_MAX_READ_BYTES = 2**23
# A larger value gets its own buffer, and is not copied if it is mapped or read-only.
_MAX_INLINE_BYTES = 2**22
_SCALAR_TYPES = {int, float, bool, np.int32, np.int64, np.float32, np.float64}


class ElementCollector:
    """Accumulates consecutive elements, and keeps them if the parent raises.

    Attributes:
        first: The index of the first element.
        stop: The index of the next element.
        is_full: Whether it has reached the byte or time limit, or found invalid keys.
    """

    def __init__(self, schema: Schema, first: int) -> None:
        self.first = first
        self.stop = first
        self.is_full = False
        self._schema = schema
        self._builders = {k: _ValueBuilder(k in schema.array_keys) for k in schema.keys}
        # The keys of the last valid element.
        self._keys: Set[Any] | None = None
        self._mask_keys: list[str] = []
        self._key_errors: list[ElementError] = []
        self._nbytes = 0
        self._deadline = time.perf_counter() + MAX_READ_SECONDS

    def collect_elements(self, elements: Iterator[Any], count: int) -> None:
        """Adds `count` elements, or fewer if it fills. Raises whatever `next` does."""
        expected_stop = self.stop + count
        builders = self._builders.items()
        for element in itertools.islice(elements, count):
            is_valid = type(element) is dict and element.keys() == self._keys
            for key in self._mask_keys:
                is_valid = is_valid and not conversion.has_zeros(element[key])
            if not (is_valid or self._accept_keys(element)):
                return
            for key, builder in builders:
                self._nbytes += builder.add_value(element[key])
            self.stop += 1
            if self._nbytes > _MAX_READ_BYTES or time.perf_counter() > self._deadline:
                self.is_full = True
                return
        if self.stop < expected_stop:
            raise StopIteration

    def make_blocks(self) -> list[Block | ElementError]:
        indices = np.arange(self.first, self.stop - len(self._key_errors))
        values = {key: b.build_values() for key, b in self._builders.items()}
        convert_slice = functools.partial(
            conversion.convert_slice, values, indices, self._schema
        )
        return [*conversion.isolate_errors(convert_slice, indices), *self._key_errors]

    def _accept_keys(self, element: Any) -> bool:
        """Returns whether to add `element`, which failed the comparison of keys."""
        try:
            conversion.check_element(element, self.stop, self._schema)
        except ValueError as error:
            self._key_errors.append(ElementError(self.stop, error))
            self.stop += 1
            self.is_full = True
            return False
        self._keys = dict.fromkeys(element).keys()
        self._mask_keys = list(self._schema.padding_masks.intersection(element))
        return True


class DeferredTransformCollector(ElementCollector):
    """Collects untransformed elements, and then applies `transforms` in columns.

    If `make_blocks` raises, the same elements must be read again, already transformed.
    """

    def __init__(
        self, schema: Schema, first: int, transforms: Sequence[ColumnTransform]
    ) -> None:
        super().__init__(schema, first)
        self._transforms = transforms
        input_features = (transform.get_input_features() for transform in transforms)
        self._keys_to_read = schema.keys_to_read.union(*input_features)
        self._builders = {}
        self._has_uniform_keys = True

    def make_blocks(self) -> list[Block | ElementError]:
        if not self._has_uniform_keys:
            raise errors.ColumnarReadUnsupportedError("elements with different keys")
        if self.stop == self.first:
            return []
        table: ColumnTable = dict.fromkeys(self._keys or ())
        for key, builder in self._builders.items():
            values = builder.build_values()
            if not isinstance(values, Ragged):
                values = conversion.make_column(values, allow_text=True)
            table[key] = values
        for transform in self._transforms:
            table = transform.map_columns(table)
        indices = np.arange(self.first, self.stop)
        pending = submit_columns(conversion.select_columns(table, self._schema))
        return [conversion.convert_columns(pending.result(), indices, self._schema)]

    def _accept_keys(self, element: Any) -> bool:
        if self._keys is not None or type(element) is not dict:
            self._has_uniform_keys = False
            self.is_full = True
            return False
        self._keys = dict.fromkeys(element).keys()
        for key in self._keys & self._keys_to_read:
            self._builders[key] = _ValueBuilder(is_array=True)
        return True


class _ValueBuilder:
    """The values of one key: flat while they are 1-D with one dtype, else in a list."""

    def __init__(self, is_array: bool) -> None:
        self._is_array = is_array
        self._flat: Array = np.empty(0)
        # The dtype of `_flat` while values are appended to it, and otherwise None.
        self._dtype: np.dtype[Any] | None = None
        self._offsets = [0]
        self._value_list: list[Any] = []

    def add_value(self, value: Any) -> int:
        """Adds a copy of `value`, and returns its size in bytes."""
        if type(value) is np.ndarray and value.dtype is self._dtype and value.ndim == 1:
            byte_count = value.nbytes
            if byte_count <= _MAX_INLINE_BYTES:
                start = self._offsets[-1]
                stop = start + len(value)
                self._flat[start:stop] = value
                self._offsets.append(stop)
                return byte_count
        elif self._value_list and type(value) in _SCALAR_TYPES:
            self._value_list.append(value)
            return 0
        return self._convert_and_add(value)

    def build_values(self) -> Ragged | list[Any]:
        if self._dtype is None:
            return self._value_list
        self._flat.resize(self._offsets[-1], refcheck=False)
        offsets = np.array(self._offsets)
        return Ragged([self._flat], None, offsets[:-1], offsets[1:] - offsets[:-1])

    def _convert_and_add(self, value: Any) -> int:
        if not self._is_array:
            return self._add_to_list(*_copy_tree(value))
        if type(value) in _SCALAR_TYPES or isinstance(value, str | bytes):
            return self._add_to_list(value, operator.length_hint(value))
        try:
            array = to_array(value, allow_text=True)
        except FeatureValueError:
            # `conversion` raises it again, with the element index and feature name.
            return self._add_to_list(value, 0)
        is_plain = type(array) is np.ndarray and array.dtype.kind != "O"
        if is_plain and array.ndim == 1 and array.nbytes <= _MAX_INLINE_BYTES:
            if self._dtype is None and not self._value_list:
                capacity = (_MAX_READ_BYTES + _MAX_INLINE_BYTES) // array.itemsize
                self._flat, self._dtype = np.empty(capacity, array.dtype), array.dtype
            if self._dtype is not None and array.dtype == self._dtype:
                # `add_value` compares dtypes by identity.
                self._dtype = array.dtype
                return self.add_value(array)
        return self._add_to_list(_copy_array(array, value), array.nbytes)

    def _add_to_list(self, value: Any, byte_count: int) -> int:
        if self._dtype is not None:
            self._flat.resize(self._offsets[-1], refcheck=False)
            spans = itertools.pairwise(self._offsets)
            self._value_list = [self._flat[start:stop] for start, stop in spans]
            self._dtype = None
        self._value_list.append(value)
        return byte_count


def _copy_array(array: Array, original: Any) -> Array:
    is_stable = isinstance(original, np.memmap) or not array.flags.writeable
    return array if is_stable and array.nbytes > _MAX_INLINE_BYTES else array.copy()


def _copy_tree(tree: Any) -> tuple[Any, int]:
    """Returns a copy of a nested value, and its size in bytes."""
    leaves = dict(nesting.iterate_leaves(tree))
    byte_count = 0
    for path, leaf in leaves.items():
        if isinstance(leaf, np.ndarray) and not np.ma.isMaskedArray(leaf):
            leaves[path] = _copy_array(np.asarray(leaf), leaf)
            byte_count += leaf.nbytes
        elif isinstance(leaf, str | bytes):
            byte_count += len(leaf)
    return nesting.build_tree(tree, leaves.__getitem__), byte_count
