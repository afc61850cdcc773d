"""Reads the pieces of planned rows, verifies their lengths, and fills the rows."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from grain_packing._src.core import conversion, errors, feature_spec, fill, validation
from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.interfaces import Pending
from grain_packing._src.core.lazy_buffer import submit_columns
from grain_packing._src.core.plan import Plan
from grain_packing._src.core.prefetch import Deferred
from grain_packing._src.core.ragged import Block
from grain_packing._src.core.schema import Feature, Role, Schema
from grain_packing._src.grain_adapter.parser import IndexedPipeline
from grain_packing._src.random_access.epoch import LengthSummary
from grain_packing._src.random_access.lengths import get_feature_length
from grain_packing._src.random_access.row_source import compute_rows_per_read


class PackedRowReader:
    """Reads rows in any order and on any thread. Each process has its own reader."""

    def __init__(
        self, parent: IndexedPipeline, schema: Schema, summary: LengthSummary
    ) -> None:
        self._parent = parent
        self._base_schema = schema
        self._summary = summary
        self._sliced_features = schema.get_features(Role.PACKED, Role.ALIGNED)

    @locked_cached_property
    def schema(self) -> Schema:
        """The schema, with feature specs inferred from the first values."""
        block = errors.read_with_fallback(
            self._read_first_columns, lambda _: self._read_first_elements()
        )
        declared = self._parent.root.get_declared_spec
        return validation.infer_feature_specs(
            block, self._base_schema, is_last=True, get_declared_spec=declared
        )

    @locked_cached_property
    def rows_per_read(self) -> int:
        """See `RowSource`. Rows are grouped only if they come from files."""
        knows_lengths = self._parent.node.capabilities.knows_lengths
        if not (knows_lengths and self._summary.first_indices.size):
            return 1
        return compute_rows_per_read(self.schema.row_bytes)

    def submit_plan(self, plan: Plan) -> Pending[fill.FlatBatch]:
        """Submits the read of the rows of `plan`, whose elements index the parent."""
        if not len(plan.element_indices):
            return Deferred(fill.make_padding_rows, plan.row_count, self.schema)
        pieces = errors.read_with_fallback(
            lambda: self._submit_columns(plan),
            lambda _: Deferred(self._read_element_pieces, plan),
        )
        return Deferred(self._fill_rows, plan, pieces)

    def _fill_rows(self, plan: Plan, pieces: Pending[Block]) -> fill.FlatBatch:
        excluded = self._summary.excluded
        if excluded is not None:
            self._read_and_verify(*excluded.select_owned(plan.element_indices))
        return fill.fill_rows(pieces.result().columns, plan, self.schema)

    def _read_first_columns(self) -> Block:
        """Reads only the start of the first elements, which may be whole files."""
        node, schema = self._parent.node, self._base_schema
        is_exact = node.capabilities.has_exact_dtypes
        if not (node.capabilities.knows_lengths and is_exact and schema.is_flat):
            raise errors.ColumnarReadUnsupportedError("dtypes that columns may lack")
        indices = self._summary.first_indices
        table = node.locate_columns(indices, schema.keys_to_read)
        columns = conversion.select_columns(table, schema)
        prefixes = {name: columns[name][:1] for name in schema.features}
        return Block(submit_columns(prefixes).result(), indices)

    def _read_first_elements(self) -> Block:
        indices, schema = self._summary.first_indices, self._base_schema
        elements = self._read_and_verify(indices, self._summary.first_lengths)

        def convert_slice(part: slice) -> Block:
            return conversion.convert_elements(elements[part], indices[part], schema)

        return conversion.convert_or_raise(convert_slice, indices)

    def _submit_columns(self, plan: Plan) -> Pending[Block]:
        """Submits a columnar read of one value for each piece of `plan`."""
        node, schema, indices = self._parent.node, self.schema, plan.element_indices
        if node.capabilities.fallback_reason is not None or not schema.is_flat:
            reason = "a parent or a feature with no columns"
            raise errors.ColumnarReadUnsupportedError(reason)
        table = node.locate_columns(indices, schema.keys_to_read)
        block = Block(conversion.select_columns(table, schema), indices)
        validation.check_aligned_lengths(block, schema)
        for name, extent in zip(schema.names, plan.extents):
            if block.columns[name].lengths.tobytes() != extent.length.tobytes():
                raise errors.ColumnarReadUnsupportedError("stale lengths")
        pending = submit_columns(fill.slice_pieces(block.columns, plan.extents, schema))

        def convert_pieces() -> Block:
            pieces = conversion.convert_columns(pending.result(), indices, schema)
            return validation.check_values(pieces, schema)

        return Deferred(
            errors.read_with_fallback,
            convert_pieces,
            lambda _: self._read_element_pieces(plan),
        )

    def _read_element_pieces(self, plan: Plan) -> Block:
        """Returns the same block as `_submit_columns`, read element by element."""
        schema, indices = self.schema, plan.element_indices
        index_list = indices.tolist()
        read_element = self._parent.node.read_elements(indices)
        # Per feature, the `(start, stop, length)` of each piece.
        spans = [list(zip(*map(np.ndarray.tolist, extent))) for extent in plan.extents]
        pieces = []
        for k, index in enumerate(index_list):
            if k == 0 or index != index_list[k - 1]:
                element = read_element(k)
            slices = {}
            for feature in self._sliced_features:
                span = spans[feature.feature_index][k]
                slices[feature.name] = self._slice_value(element, index, feature, span)
            pieces.append({**element, **slices})

        def convert_slice(part: slice) -> Block:
            block = conversion.convert_elements(pieces[part], indices[part], schema)
            return validation.check_values(block, schema)

        block = conversion.convert_or_raise(convert_slice, indices)
        for meta_index in schema.meta_indices:
            name, expected = schema.names[meta_index], plan.extents[meta_index].length
            actual = block.columns[name].lengths
            for k in (actual != expected).nonzero()[0].tolist():
                raise _make_stale_error(name, index_list[k], actual[k], expected[k])
        return block

    def _slice_value(
        self, element: Any, element_index: int, feature: Feature, span: tuple[int, ...]
    ) -> Any:
        """Returns one piece of a feature. A list is sliced before it is converted."""
        start, stop, length = span
        value = element.get(feature.name) if type(element) is dict else None
        is_array = type(value) is np.ndarray and value.ndim > 0
        if not (is_array or isinstance(value, list | tuple)):
            # Raises the error for a filtered element, or a missing or invalid value.
            get_feature_length(element, feature.name, element_index)
            value = feature_spec.to_array(element[feature.name], allow_text=True)
        assert value is not None
        if len(value) != length and feature.role is Role.ALIGNED:
            leader = self._base_schema.names[feature.feature_index]
            error = feature_spec.make_length_mismatch_error(len(value), leader, length)
            raise error.with_context(feature.name, element_index)
        if len(value) != length:
            raise _make_stale_error(feature.name, element_index, len(value), length)
        # A view would keep a memory map alive, and so its file open.
        return copy.copy(value[start:stop])

    def _read_and_verify(self, indices: Array, lengths: Sequence[Array]) -> list[Any]:
        """Returns the elements at `indices`, given their lengths per packed feature."""
        if not len(indices):
            return []
        read_element = self._parent.node.read_elements(indices)
        elements = list(map(read_element, range(len(indices))))
        for name, array in zip(self._base_schema.packed_names, lengths):
            for element, index, expected in zip(elements, indices.tolist(), array):
                actual = get_feature_length(element, name, index)
                if actual != expected:
                    raise _make_stale_error(name, index, actual, expected)
        return elements


def _make_stale_error(name: str, index: int, actual: int, expected: int) -> ValueError:
    return ValueError(
        f"Feature {name!r} of element {index:,} has {actual:,} values, but lengths "
        f"specifies {expected:,}. Measure the lengths of this parent again, including "
        "those of meta features that are not scalars."
    )
