"""Feature operations on one element (`ElementOps`) or on columns (`ColumnOps`).

A transform implements its logic once, with these operations and slicing.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from grain.experimental import ShapeDtypeStruct

from grain_packing._src.core.errors import (
    ColumnarReadUnsupportedError,
    InvalidDataError,
)
from grain_packing._src.core.feature_spec import (
    Array,
    FeatureSpec,
    FeatureValueError,
    get_feature,
    make_length_mismatch_error,
    to_array,
)
from grain_packing._src.core.lazy_buffer import ElementwiseFunction, map_lazily
from grain_packing._src.core.ragged import Ragged


def get_array(element: Any, name: str) -> Array:
    value = get_feature(element, name)
    if type(value) is np.ndarray and value.ndim and value.dtype.kind in "biuf":
        return value
    try:
        return to_array(value)
    except FeatureValueError as error:
        raise error.with_context(name) from None


def check_names_unused(element: Mapping[str, Any], names: Iterable[str]) -> None:
    for name in names:
        if name in element:
            raise InvalidDataError(
                f"The element already has a feature {name!r}, which this transform's "
                "output would overwrite. Rename that feature first."
            )


def make_cast_error(
    name: Any, values: Array, target_name: str, target: Array
) -> InvalidDataError:
    return InvalidDataError(
        f"Feature {name!r} is {FeatureSpec.from_array(values)}, with values that "
        f"{target_name!r} ({FeatureSpec.from_array(target)}) cannot hold. Give both "
        f"the same shape, and {target_name!r} a wider dtype."
    )


def make_variable_length(spec: Any) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((None, *spec.shape[1:]), spec.dtype)


class Constant:
    """A constant argument, such as `eos_id`, to concatenate with feature values."""

    def __init__(self, argument_name: str, value: Any) -> None:
        self.value = value
        self._argument_name = argument_name
        self._cache: dict[tuple[Any, ...], Array] = {}

    def __getstate__(self) -> dict[str, Any]:
        # Hugging Face fingerprints a function by its pickle, so omit the cache.
        return vars(self) | {"_cache": {}}

    def repeat_like(self, values: Array, count: int) -> Array:
        """Returns `count` read-only entries with the feature spec of `values`."""
        key = (values.dtype, values.shape[1:])
        entries = self._cache.get(key)
        if entries is None or len(entries) < count:
            entry = FeatureSpec(*key).make_constant(self._argument_name, self.value)
            entries = self._cache[key] = np.broadcast_to(entry, (2 * count, *key[1]))
        return entries[:count]


class ElementOps:
    """Operations on one element: values are arrays, and lengths are integers."""

    get_array = staticmethod(get_array)
    get_length = staticmethod(len)
    minimum = staticmethod(min)
    maximum = staticmethod(max)
    any = staticmethod(bool)

    def get_sliceable(self, element: Any, name: str) -> Any:
        """Returns feature `name`, leaving a list unconverted to avoid an O(n) copy."""
        value = get_feature(element, name)
        if type(value) in (list, tuple) and not (value and isinstance(value[0], str)):
            return value
        return get_array(element, name)

    def has_length(self, value: Any, length: int) -> bool:
        is_scalar = getattr(value, "ndim", 1) == 0 or not hasattr(value, "__len__")
        return not is_scalar and not isinstance(value, str) and len(value) == length

    def check_length(self, value: Any, name: str, primary: str, length: int) -> None:
        if len(value) != length:
            raise make_length_mismatch_error(len(value), primary, length).with_context(
                name
            )

    def make_entry(self, constant: Constant, values: Array) -> Array:
        """Returns `constant` as one entry, or no entry if `values` is empty."""
        return constant.repeat_like(values, 1)[: len(values)]

    def append_entry(self, values: Array, entry: Array) -> Array:
        return np.concatenate((values, entry))

    def map_entries(
        self, function: ElementwiseFunction, *arrays: Array
    ) -> tuple[Array, ...]:
        """Applies an elementwise `function` to `arrays` of equal length."""
        return function(*arrays)

    def is_signed(self, values: Array) -> bool:
        return values.dtype.kind not in "bu"

    def get_entry_shape(self, values: Array) -> tuple[int, ...]:
        return values.shape[1:]


class ColumnOps:
    """Operations on many elements: values are `Ragged`, and lengths are arrays."""

    minimum = staticmethod(np.minimum)
    maximum = staticmethod(np.maximum)
    any = staticmethod(np.any)
    map_entries = staticmethod(map_lazily)

    def get_array(self, table: Mapping[str, Ragged | None], name: str) -> Ragged:
        column = table.get(name)
        if column is None or column.has_objects:
            raise ColumnarReadUnsupportedError(
                f"the feature {name!r}, which is not a numeric array"
            )
        return column

    get_sliceable = get_array

    def get_length(self, column: Ragged) -> Array:
        return column.lengths

    def has_length(self, column: Ragged, lengths: Array) -> bool:
        return bool((column.lengths == lengths).any())

    def check_length(
        self, column: Ragged, name: str, primary: str, lengths: Array
    ) -> None:
        # The fallback to elements raises the detailed error.
        if np.count_nonzero(column.lengths != lengths):
            raise ColumnarReadUnsupportedError(
                f"the unequal lengths of {name!r} and {primary!r}"
            )

    def make_entry(self, constant: Constant, column: Ragged) -> Ragged:
        by_dtype = {buffer.dtype: buffer for buffer in column.buffers}
        entries = [constant.repeat_like(buffer, 1) for buffer in by_dtype.values()]
        lengths = column.lengths
        return Ragged(entries[:1], None, np.zeros(len(lengths), int), np.sign(lengths))

    def append_entry(self, column: Ragged, entry: Ragged) -> Ragged:
        if column.last is not None:
            raise ColumnarReadUnsupportedError("a second appended token")
        return Ragged(column.buffers, column.buffer, column.start, column.size, entry)

    def is_signed(self, column: Ragged) -> bool:
        return any(buffer.dtype.kind not in "bu" for buffer in column.buffers)

    def get_entry_shape(self, column: Ragged) -> tuple[int, ...]:
        return max(buffer.shape[1:] for buffer in column.buffers)


ELEMENT_OPS = ElementOps()
COLUMN_OPS = ColumnOps()
