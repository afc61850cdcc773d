"""Any `MapDataset` of rows as a row source."""

from collections.abc import Iterator, Mapping, Set
from typing import Any

import grain
import numpy as np

from grain_packing._src.core import nesting
from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.feature_spec import (
    IGNORED_LABEL,
    LABELS,
    Array,
    FeatureValueError,
    to_array,
)
from grain_packing._src.core.fingerprints import PipelineSignature, RowDigests
from grain_packing._src.core.interfaces import (
    Batch,
    ElementReader,
    Pending,
    is_builtin_type,
)
from grain_packing._src.core.prefetch import Deferred
from grain_packing._src.core.schema import EXAMPLE_IDS
from grain_packing._src.grain_adapter.nodes import Operation
from grain_packing._src.grain_adapter.parser import IndexedPipeline, parse_pipeline
from grain_packing._src.random_access.row_source import (
    SAMPLED_ROW_COUNT,
    BaseRowSource,
    BuiltinRowSource,
    join_arrays,
    make_row_mismatch_error,
    repeat_row,
)
from grain_packing._src.random_access.skipped_rows import SkippedRows
from grain_packing._src.random_access.views import (
    RowMapDataset,
    iterate_builtin_sources,
)


def to_row_source(
    dataset: grain.MapDataset, skipped: SkippedRows | None = None
) -> BaseRowSource:
    """Rows in `skipped` are not read for their keys and dtypes."""
    if _has_builtin_rows(dataset):
        return dataset.row_view
    example_indices = np.arange(min(SAMPLED_ROW_COUNT, len(dataset)))
    if skipped is not None and skipped.kept_count:
        example_indices = skipped.get_row_indices(example_indices[: skipped.kept_count])
    return GenericRowSource(dataset, example_indices)


class GenericRowSource(BaseRowSource):
    """Reads rows one by one, and stacks them."""

    def __init__(self, dataset: grain.MapDataset, example_indices: Array) -> None:
        """Padding rows get the keys and dtypes of the rows at `example_indices`."""
        self.dataset = dataset
        self._example_indices = example_indices
        self._pipeline = IndexedPipeline(dataset)
        # Maps leave each row at its index, so checkpoints ignore those over our rows.
        unmapped = self._pipeline.root.skip([Operation.MAP, Operation.OPTIONS]).dataset
        is_mapped_view = is_builtin_type(unmapped, RowMapDataset)
        self._unmapped = unmapped if is_mapped_view else dataset
        if isinstance(dataset, RowMapDataset):
            self.signature_has_sample = dataset.row_view.signature_has_sample

    @property
    def row_count(self) -> int:
        return len(self.dataset)

    @locked_cached_property
    def rows_per_read(self) -> int:
        """Reads do not block if all of them end in our rows, and those do not."""
        counts = []
        for node in self._pipeline.root.walk(until=RowMapDataset):
            if _has_builtin_rows(node.dataset):
                counts.append(node.dataset.row_view.rows_per_read)
            elif isinstance(node.dataset, RowMapDataset) or not node.parents:
                return 1
        return min(counts)

    def submit_rows(self, row_indices: Array) -> Pending[Batch]:
        read_row = self._pipeline.node.read_elements(row_indices)
        return Deferred(_read_batch, read_row, row_indices.tolist())

    def make_padding_rows(self, row_count: int) -> Batch:
        return repeat_row(self._padding_row, row_count)

    def iterate_sources(self) -> Iterator[BuiltinRowSource]:
        for source in iterate_builtin_sources(self._pipeline.root):
            yield from source.iterate_sources()

    def get_signature(self) -> PipelineSignature:
        return self._pipeline.root.try_get_signature() or PipelineSignature()

    def count_epoch_rows(self) -> float:
        dataset = parse_pipeline(self._unmapped).skip([Operation.REPEAT]).dataset
        if isinstance(dataset, RowMapDataset):
            return dataset.row_view.count_epoch_rows()
        return len(dataset)

    def compute_row_digests(self, stop_row: int) -> RowDigests:
        rows = self._unmapped
        if isinstance(rows, RowMapDataset) and rows.row_view.has_stages:
            return rows.row_view.compute_row_digests(stop_row)
        return super().compute_row_digests(stop_row)

    def _compute_digest(self) -> str:
        if is_builtin_type(self._unmapped, RowMapDataset):
            return self._unmapped.row_view.digest
        return super()._compute_digest()

    @locked_cached_property
    def _padding_row(self) -> Batch:
        examples = self.submit_rows(self._example_indices).result()
        arrays = dict(nesting.iterate_leaves(examples))
        id_features = {source.corpus_id_feature for source in self.iterate_sources()}

        def make_leaf(path: nesting.Path) -> Array:
            return _make_padding(nesting.format_path(path), arrays[path], id_features)

        return nesting.build_tree(examples, make_leaf)


def _has_builtin_rows(dataset: Any) -> bool:
    return is_builtin_type(dataset, RowMapDataset) and not dataset.has_custom_rows


def _read_batch(read_row: ElementReader, row_indices: list[int]) -> Batch:
    rows = list(map(read_row, range(len(row_indices))))
    for row, row_index in zip(rows, row_indices):
        if row is None:
            raise ValueError(
                f"Row {row_index:,} is None, as a filtered row is, but a checkpoint "
                "counts every row. Filter the data before it is packed."
            )
    return _stack_values(rows, row_indices, "")


def _stack_values(values: list[Any], row_indices: list[int], name: str) -> Any:
    """Stacks the values that some rows have for the key `name`. Lists become arrays."""
    first = values[0]
    if isinstance(first, Mapping):
        for value in values:
            if not isinstance(value, Mapping) or value.keys() != first.keys():
                raise make_row_mismatch_error(list(first), list(value))
        return {
            key: _stack_values([value[key] for value in values], row_indices, key)
            for key in first
        }
    arrays = []
    for value, row_index in zip(values, row_indices):
        try:
            arrays.append(to_array(value, allow_text=True))
        except FeatureValueError as error:
            raise error.with_context(name, row_index) from None
        if arrays[-1].shape != arrays[0].shape:
            raise make_row_mismatch_error(
                {name: arrays[0].shape}, {name: arrays[-1].shape}
            )
    stacked = join_arrays(np.stack, arrays, name)
    return stacked[:, 0] if np.ndim(first) == 0 else stacked


def _make_padding(name: str, example: Array, id_features: Set[str | None]) -> Array:
    value: Any = 0
    if example.dtype == object:
        value = type(example.flat[0])()
    elif name.endswith(EXAMPLE_IDS) or name in id_features:
        value = -1
    elif name == LABELS and example.dtype.kind in "if":
        value = IGNORED_LABEL
    return np.full((1, *example.shape[1:]), value, example.dtype)
