"""Packs in-memory examples (dicts, padded arrays or a table) into one batch."""

import dataclasses
import functools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from grain_packing._src.core import (
    arguments,
    conversion,
    feature_spec,
    fill,
    nesting,
    validation,
)
from grain_packing._src.core.feature_spec import Array, FeatureValueError
from grain_packing._src.core.plan import Plan, join_plans, make_padding_plan
from grain_packing._src.core.ragged import Block, Ragged
from grain_packing._src.core.schema import (
    Overlong,
    Role,
    Schema,
    SharedOptions,
    make_schema,
)
from grain_packing._src.planning.bin_packing import PackingItems
from grain_packing._src.planning.bin_packing_offline import (
    pack_balanced_rows,
    pack_items,
)
from grain_packing._src.random_access.epoch import LengthSummary

_Columns = dict[str, Sequence[Any] | Ragged]
# The default `example_id` feature. It is not a key of the output.
_INDEX_FEATURE = "index in examples"


def pack(
    examples: Iterable[Mapping[str, Any]] | Mapping[str, Any],
    *,
    length_struct: Mapping[str, Any],
    num_rows: int | None = None,
    mask: str | Mapping[str, str] | None = None,
    pad_rows_to_multiple_of: int = 1,
    overlong: Overlong = "error",
    pack_alignment_struct: Mapping[str, Any] | None = None,
    meta_features: Collection[str] = (),
    **options: Unpack[SharedOptions],
) -> dict[str, Any]:
    """Returns one batch of whole examples. `unpack` is the inverse.

    An example's ID is its index in `examples`, unless `example_id` names a feature.
    Examples with no tokens are omitted.

    >>> batch = pack([{"x": [1, 2]}, {"x": [3, 4, 5]}], length_struct={"x": 6})
    >>> print(batch["x"], batch["x_example_ids"])
    [[1 2 3 4 5 0]] [[ 0  0  1  1  1 -1]]

    Args:
        examples: A list of dicts, a dict of columns, a DataFrame or an Arrow table.
        length_struct: The row length of each feature.
        num_rows: The exact row count, with the tokens balanced across the rows. By
            default, the smallest row count that the planner finds.
        mask: For a dict of padded `[N, T]` arrays, the key of the array that is 1 on
            real tokens. It applies to the packed feature and its aligned features.
            With several packed features, a dict from each to the key of its mask.
        pad_rows_to_multiple_of: Appends padding rows until the row count is a
            multiple of this value, so that a jitted step compiles for few shapes.
        overlong: As for `BinPackIterDataset`.
        pack_alignment_struct: As for `BinPackIterDataset`.
        meta_features: As for `BinPackIterDataset`.
        **options: See `SharedOptions`.
    """
    if num_rows is not None:
        num_rows = arguments.check_integer("num_rows", num_rows)
    multiple = arguments.check_integer(
        "pad_rows_to_multiple_of", pad_rows_to_multiple_of
    )
    if num_rows is not None and num_rows % multiple:
        raise ValueError(
            f"num_rows={num_rows:,} must be a multiple of "
            f"pad_rows_to_multiple_of={multiple:,}. Pass only one of the two."
        )
    if options.get("example_id") is None:
        dtypes = arguments.check_mapping("dtype_struct", options.get("dtype_struct"))
        options["example_id"] = _INDEX_FEATURE
        options["dtype_struct"] = dtypes | {_INDEX_FEATURE: np.int32}
    schema = make_schema(
        length_struct,
        meta_features,
        options,
        pack_alignment_struct=pack_alignment_struct,
        overlong=overlong,
        is_first_fit_compatible=True,
    )
    input_features = {k: v for k, v in schema.features.items() if k != _INDEX_FEATURE}
    input_schema = dataclasses.replace(schema, features=input_features)
    columns, example_count = _extract_columns(examples, mask, input_schema)
    if not example_count:
        raise ValueError("examples is empty. Pass at least one, to define the dtypes.")
    ids = np.arange(example_count, dtype=np.int32)
    columns[_INDEX_FEATURE] = Ragged.from_sizes(ids, np.ones(example_count, np.int64))
    block, schema = _build_block(columns, np.arange(example_count), schema)
    plan = _plan_rows(block, schema, num_rows)
    if padding_row_count := -plan.row_count % multiple:
        padding_plan = make_padding_plan(padding_row_count, len(schema.names))
        plan = join_plans([plan, padding_plan])
    planned = block.take(plan.element_indices)
    pieces = fill.slice_pieces(planned.columns, plan.extents, schema)
    return nesting.nest_features(fill.fill_rows(pieces, plan, schema), schema.nested)


def _extract_columns(examples: Any, mask: Any, schema: Schema) -> tuple[_Columns, int]:
    """Returns a column for each key of `schema`, and the example count."""
    arguments.reject_dataset_dict("examples", examples)
    if arguments.is_data_frame(examples):
        examples = {key: examples[key].to_list() for key in examples.columns}
    elif hasattr(examples, "to_pydict"):
        examples = examples.to_pydict()
    if isinstance(examples, Mapping):
        return _convert_table(examples, mask, schema)
    if mask is not None or not isinstance(examples, Iterable):
        raise ValueError(
            f"examples has type {type(examples).__name__} and mask={mask!r}. Pass a "
            "list of dicts with no mask, or a dict of padded [N, T] arrays."
        )
    elements = list(examples)
    is_uniform = conversion.are_uniform_dicts(elements)
    is_uniform = is_uniform and len(elements[0]) == len(schema.keys)
    try:
        # With equal key counts, a wrong key in a later element raises KeyError below.
        _check_elements(elements[:1] if is_uniform else elements, schema)
        columns: _Columns = {
            key: list(map(operator.itemgetter(key), elements)) for key in schema.keys
        }
    except KeyError:
        _check_elements(elements, schema)
        raise
    return columns, len(elements)


def _check_elements(elements: list[Any], schema: Schema) -> None:
    for element_index, element in enumerate(elements):
        conversion.check_element(element, element_index, schema)


def _convert_table(
    table: Mapping[str, Any], mask: Any, schema: Schema
) -> tuple[_Columns, int]:
    """Returns the columns of `table` without their padding, and the example count."""
    mask_keys = _resolve_mask_keys(mask, schema)
    if not mask_keys:
        _reject_undeclared_mask(table, schema)
    arguments.check_subset("mask", mask_keys.values(), "the keys of examples", table)
    omitted_keys = {*mask_keys.values(), *schema.padding_masks} - schema.keys.keys()
    features = {key: table[key] for key in table if key not in omitted_keys}
    conversion.check_element(features, 0, schema)
    masks = {k: _TokenMask(_get_array(table, k), k) for k in set(mask_keys.values())}
    columns: _Columns = {}
    for feature in schema.get_features(Role.PACKED, Role.ALIGNED) if masks else ():
        token_mask = masks[mask_keys[schema.names[feature.feature_index]]]
        padded = _get_array(table, feature.name)
        columns[feature.name] = token_mask.remove_padding(padded, feature.name)
    for key in schema.keys.keys() - columns.keys():
        columns[key] = _convert_column(table, key, schema)
    entry_counts = {
        key: len(column.size if isinstance(column, Ragged) else column)
        for key, column in columns.items()
    }
    if len(set(entry_counts.values())) > 1:
        raise ValueError(
            f"The columns of examples must have equal lengths, got {entry_counts}. "
            "Provide one entry per example in each, or pass a list of dicts."
        )
    return columns, max(entry_counts.values())


def _resolve_mask_keys(mask: Any, schema: Schema) -> dict[str, str]:
    """Returns the key of each packed feature's mask, or `{}` if `mask` is None."""
    names = schema.packed_names
    if mask is None:
        return {}
    if isinstance(mask, str) and len(names) == 1:
        return {names[0]: mask}
    if isinstance(mask, Mapping) and mask.keys() == set(names):
        return dict(mask)
    suggestion = {name: f"{name}_mask" for name in names}
    raise ValueError(
        f"mask={mask!r}, but each of the packed features {names} has its own padding. "
        f"Name the mask of each, as in mask={suggestion}."
    )


def _reject_undeclared_mask(table: Mapping[str, Any], schema: Schema) -> None:
    for key in (*schema.padding_masks, "mask"):
        is_omitted = key in table and key not in schema.keys
        if is_omitted and any(map(conversion.has_zeros, table[key])):
            raise ValueError(
                f"examples[{key!r}] marks padding, which mask=None would pack as "
                f"tokens. Pass mask={key!r}, or remove that feature."
            )


def _convert_column(table: Mapping[str, Any], key: str, schema: Schema) -> Any:
    column = table[key]
    if isinstance(column, Mapping | str) or not hasattr(column, "__len__"):
        raise FeatureValueError(
            "must be a sequence with one entry per example, got "
            f"{type(column).__name__}. Convert it, or pass a list of dicts."
        ).with_context(key)
    is_array = hasattr(column, "shape") and str(column.dtype) != "object"
    if not (is_array and key in schema.array_keys):
        return list(column)
    array = _get_array(table, key, allow_text=schema.features[key].may_be_text)
    if array.ndim == 1:
        array = array[:, None]
    sizes = np.full(len(array), array.shape[1])
    return Ragged.from_sizes(array.reshape(-1, *array.shape[2:]), sizes)


def _get_array(table: Mapping[str, Any], key: str, allow_text: bool = False) -> Array:
    try:
        return feature_spec.to_array(table[key], allow_text=allow_text)
    except FeatureValueError as error:
        raise error.with_context(key) from None


class _TokenMask:
    """An `[N, T]` mask that selects the real tokens of padded arrays."""

    def __init__(self, mask: Array, key: str) -> None:
        self._key = key
        self._is_real = mask.astype(bool, copy=False)
        if mask.ndim != 2 or (mask.dtype != bool and (mask != self._is_real).any()):
            raise ValueError(
                f"mask {key!r} has shape {mask.shape} and values from {mask.min()} to "
                f"{mask.max()}. Pass an [N, T] array, 1 on real tokens, 0 on padding."
            )
        example_count, width = mask.shape
        # An extra False column ends every run of tokens within its example.
        extended = np.zeros((example_count, width + 1), bool)
        extended[:, :-1] = self._is_real
        edges = np.diff(extended.ravel(), prepend=False).nonzero()[0]
        run_examples = edges[::2] // (width + 1)
        sizes = np.bincount(run_examples, edges[1::2] - edges[::2], example_count)
        self._sizes = sizes.astype(np.int64)
        self._starts = np.zeros(example_count, np.int64)
        self._starts[run_examples] = edges[::2] - run_examples
        self._has_gaps = len(run_examples) > np.count_nonzero(sizes)

    def remove_padding(self, padded: Array, name: str) -> Ragged:
        """Returns the real tokens of `padded`, `[N, T, ...]`. Only gaps need a copy."""
        if padded.shape[:2] != self._is_real.shape:
            raise ValueError(
                f"Feature {name!r} has shape {padded.shape}, but mask {self._key!r} "
                f"has {self._is_real.shape}. Pad both equally, or pass a list of dicts."
            )
        if self._has_gaps:
            return Ragged.from_sizes(padded[self._is_real], self._sizes)
        flat_values = padded.reshape(self._is_real.size, *padded.shape[2:])
        return Ragged([flat_values], None, self._starts, self._sizes)


def _build_block(
    columns: _Columns, element_indices: Array, schema: Schema
) -> tuple[Block, Schema]:
    """Returns the validated examples to pack, and `schema` with their feature specs."""
    convert = functools.partial(
        conversion.convert_slice, columns, element_indices, schema
    )
    full_block = conversion.convert_or_raise(convert, element_indices)
    validation.check_aligned_lengths(full_block, schema)
    summary = LengthSummary.from_lengths(full_block.get_lengths(schema.names), schema)
    kept_indices = summary.list_included(full_block.size)
    block = full_block if kept_indices is None else full_block.take(kept_indices)
    sample = block if block.size else full_block
    schema = validation.infer_feature_specs(sample, schema, is_last=True)
    if not block.size:
        return block, schema

    def validate_slice(element_slice: slice) -> Block:
        return validation.check_values(block.take(element_slice), schema)

    return conversion.convert_or_raise(validate_slice, block.element_indices), schema


def _plan_rows(block: Block, schema: Schema, row_count: int | None) -> Plan:
    lengths = block.get_lengths(schema.names)
    items = PackingItems.from_lengths(lengths, schema, split=schema.overlong == "split")
    loads, limits = items.compute_loads(schema)
    load_matrix = np.array(loads, np.int64)
    if row_count is None:
        return items.make_plan(*pack_items(load_matrix, limits))
    return items.make_plan(*pack_balanced_rows(load_matrix, limits, row_count))
