"""Conversion of elements to a `Block`. Dtypes are neither cast nor validated here.

Values are converted a column at a time, so that valid input costs a few passes in C
and no Python call per element.
"""

import collections
import contextlib
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from absl import logging

from grain_packing._src.core import ragged
from grain_packing._src.core.errors import (
    ColumnarReadUnsupportedError,
    InvalidDataError,
)
from grain_packing._src.core.feature_spec import (
    Array,
    FeatureSpec,
    FeatureValueError,
    Filler,
    to_array,
)
from grain_packing._src.core.interfaces import ColumnTable
from grain_packing._src.core.ragged import MAX_COPIED_LENGTH, Block, Columns, Ragged
from grain_packing._src.core.schema import Feature, Role, Schema

# Maps each key of the elements to one value per element.
type _ValuesByKey = Mapping[str, Sequence[Any] | Ragged]


class ElementError(NamedTuple):
    element_index: int
    error: ValueError


def isolate_errors[T](
    convert: Callable[[slice], T], element_indices: Array, part: slice | None = None
) -> Iterator[T | ElementError]:
    """Yields `convert(part)` for runs of valid elements, and an error for each other.

    An error from `convert` names the first element of its slice, so it is accurate
    only for a slice of one element. Bisection finds those slices.
    """
    part = part or slice(0, len(element_indices))
    if part.start == part.stop:
        return
    try:
        result = convert(part)
    except InvalidDataError as error:
        if part.stop - part.start == 1:
            yield ElementError(element_indices.item(part.start), error)
            return
    else:
        yield result
        return
    middle = (part.start + part.stop) // 2
    yield from isolate_errors(convert, element_indices, slice(part.start, middle))
    yield from isolate_errors(convert, element_indices, slice(middle, part.stop))


def convert_or_raise(convert: Callable[[slice], Block], indices: Array) -> Block:
    """Returns the block of the elements at `indices`, or raises their first error."""
    blocks = []
    for result in isolate_errors(convert, indices):
        if isinstance(result, ElementError):
            raise result.error
        blocks.append(result)
    return Block.join(blocks)


def convert_elements(elements: Sequence[Any], indices: Array, schema: Schema) -> Block:
    """Returns the block of one or more `elements`. Short values are copied."""
    for element, element_index in zip(elements, indices.tolist()):
        check_element(element, element_index, schema)
    values = {key: [element[key] for element in elements] for key in schema.keys}
    return _convert_values(values, indices, schema)


def convert_slice(
    values: _ValuesByKey, element_indices: Array, schema: Schema, part: slice
) -> Block:
    """Returns the block of the elements in `part`, as `isolate_errors` requires."""
    sliced_values = {
        key: column.take(part) if isinstance(column, Ragged) else column[part]
        for key, column in values.items()
    }
    return _convert_values(sliced_values, element_indices[part], schema)


def _convert_values(values: _ValuesByKey, indices: Array, schema: Schema) -> Block:
    columns = {}
    for name, feature in schema.features.items():
        try:
            columns[name] = _make_feature_column(values[feature.path[0]], feature)
        except FeatureValueError as error:
            raise error.with_context(name, indices[0]) from error.__cause__
    return Block(columns, indices)


def select_columns(table: ColumnTable, schema: Schema) -> Columns:
    """Returns the columns of `table` to read: the features and any padding mask."""
    _check_keys(table, 0, schema)
    columns = {}
    for name in (*schema.features, *schema.padding_masks.intersection(table)):
        column = table[name]
        is_meta = name in schema.features and schema.features[name].role is Role.META
        if column is None or (column.has_objects and not is_meta):
            raise ColumnarReadUnsupportedError(f"the non-numeric feature {name!r}")
        columns[name] = column
    return columns


def convert_columns(columns: Columns, element_indices: Array, schema: Schema) -> Block:
    """Returns the block of the result of `select_columns`, after it has been read."""
    for key in schema.padding_masks.intersection(columns):
        mask_spec = FeatureSpec(np.dtype(bool), columns[key].get_spec(0).shape)
        if not columns[key].gather_values(mask_spec).all():
            raise ColumnarReadUnsupportedError(f"the zeros in {key!r}")
    return Block({name: columns[name] for name in schema.features}, element_indices)


def check_element(element: Any, element_index: int, schema: Schema) -> None:
    """Checks that `element` is a mapping with the expected keys and no padding."""
    if type(element) is not dict and not isinstance(element, Mapping):
        raise InvalidDataError(
            f"Element {element_index:,} is {type(element).__name__}, not a dict. "
            f"Map each element to a dict with the keys {list(schema.keys)}."
        )
    if element.keys() != schema.keys.keys():
        for key in schema.padding_masks.intersection(element):
            if has_zeros(element[key]):
                raise _make_padding_error(key, schema).with_context(key, element_index)
        _check_keys(element, element_index, schema)


def has_zeros(mask: Any) -> bool:
    if type(mask) is list and mask and type(mask[0]) is int:
        return 0 in mask
    mask = np.asarray(mask)
    return mask.dtype.kind in "biuf" and np.count_nonzero(mask) < mask.size


def _make_padding_error(key: str, schema: Schema) -> FeatureValueError:
    tokens = f"element[{schema.packed_names[0]!r}]"
    return FeatureValueError(
        "has zeros, so the example is padded, and its padding would be packed as text. "
        "Tokenize without padding, or strip each per-token feature in a `map`, as in "
        f"np.asarray({tokens})[np.asarray(element[{key!r}]) != 0], and remove the mask."
    )


def _check_keys(keys: Collection[Any], element_index: int, schema: Schema) -> None:
    missing_keys = [key for key in schema.keys if key not in keys]
    extra_keys = [key for key in keys if key not in schema.keys]
    if missing_keys or (extra_keys and not schema.allows_extra_keys):
        requirement = "must have" if schema.allows_extra_keys else "must have exactly"
        raise InvalidDataError(
            f"Element {element_index:,} has the features {list(keys)}, but "
            f"{requirement} {list(schema.keys)}. Add or remove features with `map`, "
            "or list them in length_struct or aligned_features."
        )
    if extra_keys and "extra keys" not in schema.logged_warnings:
        schema.logged_warnings.add("extra keys")
        message = "The features %s are omitted from the rows: no option names them."
        logging.warning(message, extra_keys)


def are_uniform_dicts(elements: Sequence[Any]) -> bool:
    """Returns whether all `elements` are plain dicts with the same key count."""
    return set(map(type, elements)) == {dict} and len(set(map(len, elements))) == 1


def make_column(values: Sequence[Any], *, allow_text: bool = False) -> Ragged:
    """Returns the column of one or more `values`."""
    types = set(map(type, values))
    if len(types) == 1 and (column := _make_uniform_column(values, allow_text)):
        return column
    arrays = [to_array(value, allow_text=allow_text) for value in values]
    if Filler in types:
        return _make_mixed_column(arrays)
    return _make_uniform_column(arrays, allow_text) or _make_mixed_column(arrays)


def _make_feature_column(values: Sequence[Any] | Ragged, feature: Feature) -> Ragged:
    if isinstance(values, Ragged):
        return values
    if feature.role is Role.LISTED:
        return _make_scalar_column(np.fromiter(values, object, len(values)))
    try:
        for key in feature.path[1:]:
            values = list(map(operator.itemgetter(key), values))
    except (LookupError, TypeError):
        raise FeatureValueError("is missing. Nest it as in length_struct.") from None
    return make_column(values, allow_text=feature.may_be_text)


def _make_scalar_column(flat: Array) -> Ragged:
    return Ragged([flat], None, np.arange(len(flat)), np.ones(len(flat), np.int64))


def _make_uniform_column(values: Sequence[Any], allow_text: bool) -> Ragged | None:
    """Converts `values` of a single type in one NumPy call, or returns None."""
    value_type = type(values[0])
    if value_type is np.ndarray and values[0].dtype.kind not in "OUST":
        # These errors mean that the dtypes or the shapes differ.
        with contextlib.suppress(TypeError, ValueError):
            sizes = np.fromiter(map(len, values), np.int64, len(values))
            if np.count_nonzero(sizes > MAX_COPIED_LENGTH) == 0:
                flat = np.concatenate(values, dtype=values[0].dtype, casting="no")
                return Ragged.from_sizes(flat, sizes)
    elif value_type in (str, bytes) and allow_text:
        return _make_scalar_column(np.array(values, object))
    elif issubclass(value_type, int | float | np.number | np.bool_):
        flat = np.array(values)
        if value_type is not int or flat.dtype == np.int64:
            return _make_scalar_column(flat)
    return None


def _make_mixed_column(arrays: list[Array]) -> Ragged:
    """Returns a column with one buffer per spec, long array and `Filler`."""
    groups: dict[Any, list[int]] = collections.defaultdict(list)
    for index, array in enumerate(arrays):
        if len(array) > MAX_COPIED_LENGTH or type(array) is Filler:
            groups[index].append(index)
        elif array.dtype.kind == "O":
            groups[FeatureSpec.from_array(array)].append(index)
        else:
            groups[array.dtype, array.shape[1:]].append(index)
    columns = []
    shapes = set()
    for indices in groups.values():
        group = [arrays[index] for index in indices]
        sizes = np.fromiter(map(len, group), np.int64, len(group))
        flat = group[0]
        if len(group) > 1:
            flat = np.concatenate(group, dtype=flat.dtype)
        columns.append(Ragged.from_sizes(flat, sizes))
        if len(flat) and type(flat) is not Filler:
            shapes.add(flat.shape[1:])
    if len(shapes) > 1:
        raise FeatureValueError(f"mixes entry shapes {sorted(shapes)}. Use only one.")
    return ragged.interleave_columns(columns, list(map(np.array, groups.values())))
