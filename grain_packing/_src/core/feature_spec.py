"""Conversion of one value to an array, and the dtype and shape that a feature has."""

import ast
import contextlib
import functools
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from grain_packing._src.core.errors import InvalidDataError

Array = npt.NDArray[Any]

# Hugging Face's name for per-token targets, and its label for "no loss".
LABELS = "labels"
IGNORED_LABEL = -100
LOSS_MASK = "loss_mask"
# Large values are checked in chunks, so that a memory map is never copied whole.
_CHECK_CHUNK_SIZE = 2**17


class Filler(np.ndarray):
    """A repeated constant, which is later broadcast to its feature's trailing shape.

    It pads an empty list, from which that shape cannot be inferred.
    """


class FeatureValueError(InvalidDataError):
    """An invalid value. Its text completes "Feature 'x' of element 3 ..."."""

    def with_context(self, name: str, index: int | None = None) -> InvalidDataError:
        location = "" if index is None else f" of element {index:,}"
        return InvalidDataError(f"Feature {name!r}{location} {self}")


def to_array(value: Any, *, allow_text: bool = False) -> Array:
    """Returns `value` as an array of rank 1 or more. A numeric array is not copied."""
    if type(value) in (np.ndarray, Filler):
        array = value
    elif type(value) is list:
        array = _convert_list(value)
    else:
        array = _convert_with_numpy(_check_no_nulls(value))
    if array.dtype.kind in "OUST":
        array = _convert_objects(_check_no_nulls(value), allow_text)
    elif not array.size and isinstance(value, list | tuple):
        # NumPy infers float64, but an empty list of tokens is a list of integers.
        array = array.astype(np.int64)
    return array if array.ndim else array.reshape(1)


def get_feature(element: Any, name: str, element_index: int | None = None) -> Any:
    """Returns `element[name]`, or raises an error that describes `element`."""
    if (type(element) is dict or isinstance(element, Mapping)) and name in element:
        return element[name]
    actual = f"is {type(element).__name__}, not a dict"
    if isinstance(element, Mapping):
        actual = f"has only {list(element)}"
    error = FeatureValueError(f"is missing: the element {actual}. Add the feature.")
    raise error.with_context(name, element_index)


def make_length_mismatch_error(
    length: int, primary_name: str, primary_length: int
) -> FeatureValueError:
    return FeatureValueError(
        f"has {length:,} values, but {primary_name!r} has {primary_length:,}. "
        "Give aligned features equal lengths."
    )


def _convert_list(value: list[Any]) -> Array:
    if value and type(value[0]) is int:
        # Over twice as fast as NumPy, which first infers a dtype and a shape.
        with contextlib.suppress(struct.error, TypeError):
            return np.frombuffer(struct.pack(f"{len(value)}q", *value), np.int64)
    return _convert_with_numpy(value)


def _convert_with_numpy(value: Any) -> Array:
    try:
        return np.asarray(value)
    except Exception as error:
        if isinstance(error, ValueError) and isinstance(value, list | tuple):
            message = "is ragged. Give all its entries the same shape, or flatten it."
            raise FeatureValueError(message) from None
        raise FeatureValueError(
            f"is {type(value).__name__} and does not convert to an array ({error!r}). "
            "Convert it to a NumPy array in a `map`."
        ) from error


def _check_no_nulls(value: Any) -> Any:
    """Unwraps an Arrow scalar, and rejects nulls, which NumPy converts to numbers."""
    library = type(value).__module__.partition(".")[0]
    has_nulls = False
    if isinstance(value, np.ma.MaskedArray):
        has_nulls = np.ma.is_masked(value)
    elif library == "pandas" and not isinstance(getattr(value, "dtype", 0), np.dtype):
        has_nulls = hasattr(value, "isna") and bool(np.any(value.isna()))
    elif library == "pyarrow":
        if hasattr(value, "as_py"):
            value = getattr(value, "values", None) or value.as_py()
        has_nulls = _has_arrow_nulls(value)
    if has_nulls:
        raise FeatureValueError("has masked or null entries. Remove or fill them.")
    return value


def _has_arrow_nulls(value: Any) -> bool:
    if hasattr(value, "chunks"):
        return any(map(_has_arrow_nulls, value.chunks))
    if not hasattr(value, "null_count"):
        return False
    is_nested = hasattr(value, "value_lengths")
    return value.null_count > 0 or (is_nested and _has_arrow_nulls(value.flatten()))


def _convert_objects(value: Any, allow_text: bool) -> Array:
    objects = np.array(value, dtype=object)
    types = set(map(type, objects.flat))
    if any(issubclass(cls, str | bytes) for cls in types):
        if not allow_text:
            raise FeatureValueError("is text, not token IDs. Tokenize it first.")
        if any(all(issubclass(cls, base) for cls in types) for base in (str, bytes)):
            return objects
        raise FeatureValueError("mixes text with other types. Use a single type.")
    if type(None) in types:
        raise FeatureValueError("contains None. Filter the element out, or use [].")
    if any(issubclass(cls, Mapping) for cls in types):
        raise FeatureValueError("is nested. Flatten the element to a dict of arrays.")
    if objects.ndim:
        array = _convert_with_numpy(objects.tolist())
        if array.dtype != object:
            return array if array.size else array.astype(np.int64)
    raise FeatureValueError(
        f"has entries of types {sorted(cls.__name__ for cls in types)} that form no "
        "numeric array. Use numbers of up to 64 bits, in entries of the same shape."
    )


class FeatureSpec(NamedTuple):
    """The dtype and the trailing shape that all values of a feature share.

    Text has the dtype `str` or `bytes` here but is stored as objects, because a
    fixed width would truncate a later, longer string.
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()

    @classmethod
    def from_array(cls, array: Array) -> Self:
        if array.dtype.kind != "O":
            return cls(array.dtype, array.shape[1:])
        is_bytes = array.size and isinstance(array.flat[0], bytes)
        return cls(np.dtype(bytes if is_bytes else str), array.shape[1:])

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parses the output of `__str__`, which checkpoints store."""
        dtype_text, *dimensions = text.split(" x ")
        is_structured = dtype_text.startswith(("[", "{"))
        dtype = np.dtype(ast.literal_eval(dtype_text) if is_structured else dtype_text)
        return cls(dtype, tuple(map(int, dimensions)))

    def __str__(self) -> str:
        return " x ".join(map(str, (self.dtype, *self.shape)))

    @property
    def storage_dtype(self) -> np.dtype[Any]:
        return np.dtype(object) if self.dtype.kind in "US" else self.dtype

    def can_hold_type(self, array: Array) -> bool:
        """Returns whether the dtype and shape of `array` guarantee a lossless cast."""
        if not len(array):
            return True
        dtype, shape = FeatureSpec.from_array(array)
        return shape == self.shape and _is_widening(dtype, self.dtype)

    def can_hold_values(self, array: Array, *, may_round: bool = False) -> bool:
        """Returns whether a cast is lossless, or only rounds floats if `may_round`."""
        if self.can_hold_type(array):
            return True
        if array.shape[1:] != self.shape:
            return False
        if not (is_real(array.dtype) and is_real(self.dtype)):
            return False
        can_cast = _can_cast_exactly
        if may_round and _is_float(array.dtype) and _is_float(self.dtype):
            can_cast = _can_cast_without_overflow
        with np.errstate(all="ignore"):
            return all(
                can_cast(array[start : start + _CHECK_CHUNK_SIZE], self.dtype)
                for start in range(0, len(array), _CHECK_CHUNK_SIZE)
            )

    def make_constant(self, argument: str, value: Any) -> Array:
        """Returns the `value` of `argument` as an array of shape `[1, *shape]`."""
        with contextlib.suppress(ValueError):
            array = to_array(value, allow_text=True)
            entry = np.broadcast_to(array, (1, *self.shape))
            if self.can_hold_values(entry, may_round=True):
                return entry.astype(self.storage_dtype)
        raise InvalidDataError(
            f"{argument} is {value!r}, which the feature's dtype {self} cannot hold. "
            "Choose another value, or give the feature a wider dtype."
        )


def to_signed_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Widens an unsigned `dtype` to a signed one, which can hold negative labels."""
    return np.dtype(f"i{min(8, 2 * dtype.itemsize)}") if dtype.kind == "u" else dtype


def is_real(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu" or _is_float(dtype)


def _is_float(dtype: np.dtype[Any]) -> bool:
    # JAX's extension dtypes, such as bfloat16, have the kind "V".
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


@functools.cache
def _is_widening(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    # `np.can_cast` alone would accept int64 to float64, which rounds.
    kinds = {source.kind, target.kind}
    is_same_category = kinds <= set("biu") or (len(kinds) == 1 and "V" not in kinds)
    return source == target or (is_same_category and np.can_cast(source, target))


def _can_cast_exactly(array: Array, dtype: np.dtype[Any]) -> bool:
    if array.dtype.kind in "iu" and dtype.kind in "iu" and array.size:
        limits = np.iinfo(dtype)
        is_above_min = array.dtype.kind == "u" or limits.min <= int(array.min())
        return is_above_min and int(array.max()) <= limits.max
    cast = array.astype(dtype)
    # The first comparison misses a rounded integer, and the second a wrapped sign.
    is_equal = (cast == array) & (cast.astype(array.dtype) == array)
    return bool((is_equal | ((array != array) & (cast != cast))).all())


def _can_cast_without_overflow(array: Array, dtype: np.dtype[Any]) -> bool:
    return bool((np.isfinite(array.astype(dtype)) == np.isfinite(array)).all())
