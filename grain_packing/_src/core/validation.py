"""Validation of blocks against a `Schema`: feature specs, values and lengths.

An error names the first element of the block unless the check knows the invalid one,
so callers use `conversion.isolate_errors`. Each `lengths` parameter holds one
`[element_count]` array of value lengths for each feature of `length_struct`.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from absl import logging

from grain_packing._src.core import feature_spec, lazy_buffer
from grain_packing._src.core.feature_spec import Array, FeatureSpec, FeatureValueError
from grain_packing._src.core.ragged import Block, Ragged
from grain_packing._src.core.schema import Feature, Role, Schema

_INT64_SPEC = FeatureSpec(np.dtype(np.int64))
_LOG_INTERVAL_SECONDS = 60

# Returns the spec that a source's column types declare for a feature, if any.
type DeclaredSpecLookup = Callable[[str], FeatureSpec | None]


def infer_feature_specs(
    block: Block,
    schema: Schema,
    *,
    is_last: bool,
    get_declared_spec: DeclaredSpecLookup | None = None,
) -> Schema:
    """Returns `schema` with each missing spec inferred from the first non-empty value.

    If `is_last`, a feature with no such value gets the spec that its source declares,
    or else that of its first, empty value. A feature in `dtype_struct` gets the latter
    immediately, unless its entries may have a different shape.
    """
    if schema.has_all_specs:
        return schema
    specs = {}
    fallbacks = dict(schema.fallback_specs)
    for name, column in block.columns.items():
        feature = schema.features[name]
        if name in schema.specs or not block.size:
            continue
        first_spec = column.get_spec(0)
        is_filler = column.is_in_buffer_type(feature_spec.Filler)
        has_data = (column.lengths > 0) & ~is_filler
        if name not in fallbacks and not has_data[0]:
            fallbacks[name] = (
                get_declared_spec and get_declared_spec(name)
            ) or first_spec
        fallback_shape = fallbacks.get(name, first_spec).shape
        is_shape_known = not is_filler[0] and fallback_shape == first_spec.shape
        if feature.role is Role.LISTED:
            specs[name] = FeatureSpec(np.dtype(object))
        elif feature.fixed_dtype is not None and is_shape_known:
            specs[name] = first_spec
        elif has_data.any():
            specs[name] = column.get_spec(int(has_data.argmax()))
    if is_last:
        specs = fallbacks | specs
    return dataclasses.replace(schema, fallback_specs=fallbacks).add_specs(specs)


def check_aligned_lengths(block: Block, schema: Schema) -> None:
    """Checks that each aligned feature has the lengths of its packed feature."""
    for feature in schema.get_features(Role.ALIGNED):
        primary_name = schema.names[feature.feature_index]
        actual, expected = block.get_lengths((feature.name, primary_name))
        if actual.tobytes() != expected.tobytes():
            index = (actual != expected).argmax()
            raise feature_spec.make_length_mismatch_error(
                actual[index], primary_name, expected[index]
            ).with_context(feature.name, block.element_indices[index])


def check_values(block: Block, schema: Schema) -> Block:
    """Checks that each value fits its spec. Returns `block` with fillers broadcast."""
    columns = dict(block.columns)
    for name, spec in schema.specs.items():
        feature = schema.features[name]
        if feature.role is Role.LISTED:
            continue
        try:
            if feature.role in (Role.BROADCAST, Role.EXAMPLE_ID):
                _check_per_example_column(columns[name], feature)
            columns[name] = _check_column(columns[name], spec, feature)
        except FeatureValueError as error:
            raise error.with_context(name, block.element_indices[0]) from None
    return Block(columns, block.element_indices)


def _check_per_example_column(column: Ragged, feature: Feature) -> None:
    if np.count_nonzero(column.lengths != 1):
        raise FeatureValueError(
            f"has {column.lengths[0]:,} values, but it {feature.role.value}. Give it "
            "one value, or list it in aligned_features if it has one per token."
        )
    if feature.role is not Role.EXAMPLE_ID:
        return
    column = lazy_buffer.read_column(column)
    buffers = filter(len, column.prune_buffers().buffers)
    is_integer = all(flat.dtype.kind in "iu" and flat.ndim == 1 for flat in buffers)
    if not is_integer or column.gather_values(_INT64_SPEC).min() < 0:
        first_value = column.take(slice(1)).gather_values(column.get_spec(0))
        raise FeatureValueError(
            f"is {first_value.tolist()[0]!r}, but example_id must be an integer from 0 "
            "to 2**63 - 1. Assign integer IDs, for example with `map_with_index`."
        )


def _check_column(column: Ragged, spec: FeatureSpec, feature: Feature) -> Ragged:
    """Checks that `spec` can hold each value. Returns an equivalent column."""
    unchecked = [flat for flat in column.list_buffers() if not spec.can_hold_type(flat)]
    # Lazy buffers are checked when their rows are filled.
    if not unchecked or lazy_buffer.is_lazy(column):
        return column
    if feature_spec.Filler in map(type, unchecked):
        buffers = [_broadcast_filler(flat, spec) for flat in column.buffers]
        column = dataclasses.replace(column, buffers=buffers)
        return _check_column(column, spec, feature)
    may_round = feature.fixed_dtype is not None
    can_hold = functools.partial(spec.can_hold_values, may_round=may_round)
    # Buffers with few unused entries are checked whole, which avoids a gather.
    is_dense = sum(map(len, unchecked)) <= 2 * (column.size.sum() + len(column.size))
    if is_dense and all(map(can_hold, unchecked)):
        return column
    column = column.compact()
    last_buffers = [] if column.last is None else column.last.compact().buffers
    for flat in (*column.buffers, *last_buffers):
        if not can_hold(flat):
            raise _make_spec_error(flat, spec, feature)
    return column


def _broadcast_filler(flat: Array, spec: FeatureSpec) -> Array:
    if type(flat) is not feature_spec.Filler:
        return flat
    entries = np.asarray(flat).reshape(-1, *(1,) * len(spec.shape))
    return np.broadcast_to(entries, (len(flat), *spec.shape))


def _make_spec_error(flat: Array, spec: FeatureSpec, feature: Feature) -> Exception:
    dtype, shape = FeatureSpec.from_array(flat)
    if shape != spec.shape:
        return FeatureValueError(
            f"has shape {flat.shape}, so its trailing shape is {shape}, but earlier "
            f"values have {spec.shape}. Vary only the first dimension, even if empty."
        )
    origin = "the dtype of the feature's first value"
    if feature.fixed_dtype is not None:
        origin = "its dtype in dtype_struct"
    return FeatureValueError(
        f"is {dtype.name} with values that {spec.dtype.name}, {origin}, cannot hold. "
        f"Pass a wider dtype, as in dtype_struct={{{feature.name!r}: ...}}."
    )


class OverlongMasks(NamedTuple):
    """Boolean masks of shape `[element_count]`. A mask that is all false is None.

    Attributes:
        is_excluded: The elements that are empty or dropped.
        is_lossy: The elements that are dropped or truncated.
    """

    is_excluded: Array | None
    is_lossy: Array | None


def classify_lengths(
    lengths: Sequence[Array], element_indices: Array | range, schema: Schema
) -> OverlongMasks:
    """Applies `schema.overlong` to `lengths`. Errors report `element_indices`."""
    _reject_overlong(lengths, element_indices, schema)
    packed_indices = schema.packed_indices
    is_excluded = None
    if not any(lengths[index].min(initial=1) for index in packed_indices):
        is_excluded = np.all([lengths[index] == 0 for index in packed_indices], axis=0)
    is_lossy = None
    if schema.overlong in ("truncate", "drop"):
        masks = (lengths[index] > schema.lengths[index] for index in packed_indices)
        is_lossy = functools.reduce(np.logical_or, masks)
        if schema.overlong == "drop":
            is_excluded = is_lossy if is_excluded is None else is_excluded | is_lossy
    return OverlongMasks(_discard_if_false(is_excluded), _discard_if_false(is_lossy))


def _discard_if_false(mask: Array | None) -> Array | None:
    return mask if mask is not None and mask.any() else None


def _reject_overlong(
    lengths: Sequence[Array], element_indices: Array | range, schema: Schema
) -> None:
    """Rejects a value that is longer than a row and may not be split."""
    for feature_index, name in enumerate(schema.names):
        if feature_index in schema.meta_indices:
            remedy = "Meta features are never split: increase that length."
        elif schema.overlong == "error":
            remedy = (
                "With overlong='error' examples must fit: increase that length, or set "
                "overlong to 'split', 'truncate' or 'drop'."
            )
        else:
            continue
        row_length = schema.lengths[feature_index]
        if lengths[feature_index].max(initial=0) > row_length:
            index = int((lengths[feature_index] > row_length).argmax())
            raise FeatureValueError(
                f"has {lengths[feature_index][index]:,} values, but "
                f"length_struct[{name!r}] is {row_length:,}. {remedy}"
            ).with_context(name, element_indices[index])


def warn_if_meta_wastes_rows(lengths: Sequence[Array], schema: Schema) -> None:
    """Warns once if a meta feature at least doubles the number of rows."""
    if not schema.meta_indices or "meta" in schema.logged_warnings:
        return
    row_counts = [
        math.ceil(feature_lengths.sum(dtype=np.int64) / row_length)
        for feature_lengths, row_length in zip(lengths, schema.lengths)
    ]
    min_rows = max(row_counts[index] for index in schema.packed_indices)
    if schema.max_segments is not None:
        min_rows = max(min_rows, math.ceil(len(lengths[0]) / schema.max_segments))
    meta_index = max(schema.meta_indices, key=row_counts.__getitem__)
    if min_rows and row_counts[meta_index] >= 2 * min_rows:
        schema.logged_warnings.add("meta")
        logging.warning(
            "The meta feature %r has length %d, which closes rows when they are about "
            "%d%% full. Increase its length in length_struct, or pass it as example_id "
            "or in broadcast_features, which do not limit rows.",
            schema.names[meta_index],
            schema.lengths[meta_index],
            100 * min_rows // row_counts[meta_index],
        )


class DroppedTokenCounter:
    """Counts the tokens that `overlong` discards. Logs at first, then periodically."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._example_count = 0
        self._token_count = 0
        self._logged_example_count = 0
        self._last_log_time = -math.inf

    def count_losses(self, lengths: Sequence[Array], is_lossy: Array) -> None:
        """Adds the elements that the `[element_count]` mask `is_lossy` selects."""
        schema = self._schema
        self._example_count += int(np.count_nonzero(is_lossy))
        for index in schema.packed_indices:
            kept_count = schema.lengths[index] if schema.overlong == "truncate" else 0
            lost_counts = lengths[index][is_lossy].astype(np.int64) - kept_count
            self._token_count += int(lost_counts.clip(min=0).sum())
        if time.monotonic() - self._last_log_time >= _LOG_INTERVAL_SECONDS:
            self.log_losses()

    def log_losses(self) -> None:
        if self._example_count > self._logged_example_count:
            self._logged_example_count = self._example_count
            self._last_log_time = time.monotonic()
            logging.warning(
                "overlong=%r has lost %d tokens of %d examples longer than a row.",
                self._schema.overlong,
                self._token_count,
                self._example_count,
            )
