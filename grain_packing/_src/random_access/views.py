"""Exposes a row source as a `MapDataset` that reads each batch in one piece.

Grain batches rows one by one. So `shuffle`, `repeat` and slices are applied, by Grain
itself, to the rows' indices, and those of a batch are then read and filled together.
"""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grain
import numpy as np

from grain_packing._src.core import fill, fingerprints
from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.fingerprints import PipelineSignature, RowDigests
from grain_packing._src.core.interfaces import (
    Batch,
    BulkSource,
    ElementReader,
    HasSignature,
    Pending,
)
from grain_packing._src.core.prefetch import Completed, GroupedReader, map_result
from grain_packing._src.grain_adapter import compat
from grain_packing._src.grain_adapter.nodes import DatasetNode, Operation
from grain_packing._src.grain_adapter.parser import parse_pipeline
from grain_packing._src.random_access.batch_iterator import RowIterDataset
from grain_packing._src.random_access.row_source import (
    BaseRowSource,
    BuiltinRowSource,
    add_batch_dimension,
)

# Submits the read of the rows or batches from one index up to another.
type _SubmitItems = Callable[[int, int], Pending[list[Batch]]]


class RowIndexMapDataset(compat.HasSpec, grain.MapDataset, HasSignature):
    """The index of each row of `source`. An index past the end wraps around."""

    def __init__(
        self,
        parents: Sequence[grain.MapDataset],
        source: BuiltinRowSource,
        row_count: int | None = None,
    ) -> None:
        # Grain derives default seeds from the depth of a `seed` among the parents.
        super().__init__(parents)
        self.source = source
        self._row_count = source.row_count if row_count is None else row_count
        self.indices = range(self._row_count)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        if not self.indices:
            raise IndexError(f"Index {index} is out of range: there are no rows.")
        return self.indices[index % len(self.indices)]

    def __str__(self) -> str:
        return "RowIndexMapDataset"

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> None:
        """Keeps one worker's rows. Without this, Grain would slice the parent."""
        if sequential_slice:
            size, remainder = divmod(self._row_count, sl.step)
            start, stop = (
                i * size + min(i, remainder) for i in (sl.start, sl.start + 1)
            )
            sl = slice(start, stop)
        self.indices = range(self._row_count)[sl]

    def get_signature(self) -> PipelineSignature:
        is_whole = len(self.indices) == self.source.row_count
        order = "" if is_whole else str(self.indices)
        return PipelineSignature(order, parents=(self.source.get_signature(),))

    def make_element_spec(self) -> Any:
        return grain.experimental.ShapeDtypeStruct((), np.int64)


class RowView[Source: BuiltinRowSource](BaseRowSource):
    """The rows of `source` at the indices that `index_dataset` gives."""

    def __init__(self, source: Source, index_dataset: grain.MapDataset) -> None:
        self.source = source
        self.index_dataset = index_dataset
        self.signature_has_sample = source.signature_has_sample
        self.has_stages = source.has_stages and not self.is_reindexed

    def __repr__(self) -> str:
        operations = []
        for node in parse_pipeline(self.index_dataset).walk(until=RowIndexMapDataset):
            if not isinstance(node.dataset, RowIndexMapDataset):
                # Grain's name for an operation lacks its seed or its indices.
                signature = node.try_get_signature()
                details = signature and (signature.order or signature.extent)
                suffix = f" ({details})" if details else ""
                operations.append(f"{node.dataset}{suffix}")
        return " -> ".join([repr(self.source), *reversed(operations)])

    @property
    def is_reindexed(self) -> bool:
        """Whether a shuffle, a repeat or a slice has been applied."""
        return not isinstance(self.index_dataset, RowIndexMapDataset)

    @property
    def row_count(self) -> int:
        return len(self.index_dataset)

    @property
    def rows_per_read(self) -> int:
        return self.source.rows_per_read

    @property
    def is_local(self) -> bool:
        return self.source.is_local

    def get_source_indices(self, row_indices: Any) -> Array:
        if not self.is_reindexed and self.row_count:
            indices = self.index_dataset.indices
            # A repeated slice of an endless dataset passes indices beyond int64.
            offsets = np.asarray(np.asarray(row_indices) % len(indices), np.int64)
            return indices.start + offsets * indices.step
        return np.array([self.index_dataset[int(index)] for index in row_indices])

    def submit_rows(self, row_indices: Any) -> Pending[Batch]:
        return self.source.submit_rows(self.get_source_indices(row_indices))

    def submit_row_list(self, row_indices: Any) -> Pending[list[Batch]]:
        return map_result(fill.split_into_rows, self.submit_rows(row_indices))

    def make_padding_rows(self, row_count: int) -> Batch:
        return self.source.make_padding_rows(row_count)

    def get_signature(self) -> PipelineSignature:
        root = parse_pipeline(self.index_dataset)
        signature = root.try_get_signature() or PipelineSignature()
        operations = [node.operation for node in root.walk(until=RowIndexMapDataset)]
        epoch_count = self.source.epoch_count
        # Where a repeat starts again depends on the number of epochs that it repeats.
        if epoch_count > 1 and Operation.REPEAT in operations:
            extent = fingerprints.REPEATED_EPOCHS.format(epoch_count=epoch_count)
            return PipelineSignature(extent=extent, parents=(signature,))
        return signature

    def iterate_sources(self) -> Iterator[BuiltinRowSource]:
        return self.source.iterate_sources()

    def count_epoch_rows(self) -> float:
        unrepeated = parse_pipeline(self.index_dataset).skip([Operation.REPEAT])
        return len(unrepeated.dataset) / self.source.epoch_count

    def compute_row_digests(self, stop_row: int) -> RowDigests:
        if self.has_stages:
            return self.source.compute_row_digests(stop_row)
        return super().compute_row_digests(stop_row)


class _GroupedMapDataset(compat.HasSpec, grain.MapDataset):
    """Rows or batches, of which consecutive ones are read and filled together."""

    def __init__(self, index_dataset: grain.MapDataset) -> None:
        # It stands in for `index_dataset` in the pipeline, so that no depth changes.
        super().__init__(index_dataset.parents)
        self._index_dataset = index_dataset

    @abc.abstractmethod
    def _get_submit_function(self) -> _SubmitItems:
        """The function must not refer to `self`, which would make a cycle."""

    @abc.abstractmethod
    def _get_group_size(self) -> int: ...

    def __len__(self) -> int:
        return len(self._index_dataset)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        with compat.get_statistics(self).record_self_time():
            item = self._read_item(int(index))
            return compat.get_statistics(self).record_output_spec(item)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_read_item"}

    def __str__(self) -> str:
        return f"{self._index_dataset} of packed rows"

    def set_slice(self, sl: Any, sequential_slice: bool = False) -> None:
        datasets = (node.dataset for node in parse_pipeline(self._index_dataset).walk())
        sliceable = next(d for d in datasets if hasattr(d, "set_slice"))
        sliceable.set_slice(sl, sequential_slice)
        self.__dict__.pop("_read_item", None)

    @locked_cached_property
    def _read_item(self) -> ElementReader:
        submit_items = self._get_submit_function()
        if self._get_group_size() <= 1:
            return lambda index: submit_items(index, index + 1).result()[0]
        return self._group_items(submit_items, len(self), is_sequential=False).get_item

    def _group_items(
        self, submit_items: _SubmitItems, item_count: int, *, is_sequential: bool
    ) -> GroupedReader[Batch]:
        size = self._get_group_size()
        return GroupedReader(
            submit_items,
            lambda index: min(item_count, (index // size + 1) * size),
            item_count,
            is_sequential=is_sequential,
        )


class _BatchMapDataset(_GroupedMapDataset):
    def __init__(
        self, view: RowView[Any], batch_size: int, drop_remainder: bool
    ) -> None:
        super().__init__(
            view.index_dataset.batch(
                batch_size, drop_remainder=drop_remainder, batch_fn=list
            )
        )
        self._row_source: BaseRowSource = view.source
        self._batch_size = batch_size
        self._drop_remainder = drop_remainder

    def to_iter_dataset(
        self, read_options: grain.ReadOptions | None = None, **options: Any
    ) -> grain.IterDataset:
        if read_options is None and self._get_group_size() > 1:
            # The reads are in flight anyway. More threads would contend for the GIL.
            read_options = grain.ReadOptions(1, 2 * self._get_group_size())
        return super().to_iter_dataset(read_options, **options)

    def make_element_spec(self) -> Any:
        batch_size = self._batch_size if self._drop_remainder else None
        return add_batch_dimension(self._row_source.make_element_spec(), batch_size)

    def _get_submit_function(self) -> _SubmitItems:
        source, batches, size = self._row_source, self._index_dataset, self._batch_size

        def submit_batches(first: int, stop: int) -> Pending[list[Batch]]:
            # Only an epoch's last batch is shorter, and no group extends beyond it.
            indices = [index for k in range(first, stop) for index in batches[k]]
            pending = source.submit_rows(np.array(indices))
            return map_result(lambda rows: fill.split_into_batches(rows, size), pending)

        return submit_batches

    def _get_group_size(self) -> int:
        return self._row_source.rows_per_read // self._batch_size


class RowMapDataset[Source: BuiltinRowSource](
    _GroupedMapDataset, BulkSource, HasSignature
):
    """The base of this package's datasets of rows.

    Attributes:
        row_view: The rows as a `RowSource`, without the overrides of a subclass.
    """

    # For a view of a subclass that overrides its rows, the instance that gives them.
    _owner: "RowMapDataset[Source] | None" = None

    def __init__(self, source: Source, index_dataset: grain.MapDataset) -> None:
        super().__init__(index_dataset)
        self.row_view = RowView(source, index_dataset)

    def __repr__(self) -> str:
        return repr(self.row_view)

    @property
    def has_custom_rows(self) -> bool:
        """Whether a subclass gives other rows than `row_view` has."""
        names = ("__getitem__", "__len__")
        overrides = (compat.is_overridden(self, RowMapDataset, name) for name in names)
        return self._owner is not None or any(overrides)

    @property
    def has_custom_length(self) -> bool:
        rows = self if self._owner is None else self._owner
        return compat.is_overridden(rows, RowMapDataset, "__len__")

    def shuffle(self, *args: Any, **kwargs: Any) -> grain.MapDataset:
        return self._reindex(grain.MapDataset.shuffle, *args, **kwargs)

    def repeat(self, *args: Any, **kwargs: Any) -> grain.MapDataset:
        return self._reindex(grain.MapDataset.repeat, *args, **kwargs)

    def slice(self, *args: Any, **kwargs: Any) -> grain.MapDataset:
        return self._reindex(grain.MapDataset.slice, *args, **kwargs)

    def batch(
        self,
        batch_size: int,
        *,
        drop_remainder: bool = False,
        batch_fn: Callable[[Sequence[Any]], Any] | None = None,
    ) -> grain.MapDataset:
        if batch_fn is None and not self.has_custom_rows:
            return _BatchMapDataset(self.row_view, batch_size, drop_remainder)
        return super().batch(
            batch_size, drop_remainder=drop_remainder, batch_fn=batch_fn
        )

    def to_iter_dataset(
        self,
        read_options: grain.ReadOptions | None = None,
        *,
        allow_nones: bool = False,
    ) -> grain.IterDataset:
        if allow_nones or self.has_custom_rows:
            return super().to_iter_dataset(read_options, allow_nones=allow_nones)
        return RowIterDataset(self, read_options)

    def read_elements(self, indices: Array) -> ElementReader:
        view = self.row_view
        if self._get_group_size() == 1:
            return super().read_elements(indices)

        def submit_rows(first: int, stop: int) -> Pending[list[Batch]]:
            return view.submit_row_list(indices[first:stop])

        reader = self._group_items(submit_rows, len(indices), is_sequential=True)
        reader.prefetch_first_group()
        return reader.get_item

    def get_signature(self) -> PipelineSignature:
        return self.row_view.get_signature()

    def make_element_spec(self) -> Any:
        return self.row_view.source.make_element_spec()

    def _get_submit_function(self) -> _SubmitItems:
        view, owner = self.row_view, self._owner
        if owner is None:
            return lambda first, stop: view.submit_row_list(range(first, stop))
        return lambda first, stop: Completed([owner[view.index_dataset[first]]])

    def _get_group_size(self) -> int:
        return self.row_view.rows_per_read if self._owner is None else 1

    def _reindex(
        self, operation: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> grain.MapDataset:
        """Applies `operation` to the indices, and keeps methods such as `locate`."""
        source, indices, owner = self.row_view.source, self._index_dataset, self._owner
        if owner is None and self.has_custom_rows:
            indices, owner = RowIndexMapDataset(self.parents, source, len(self)), self
        mro = type(self).__mro__
        cls = next(cls for cls in mro if cls.__module__.startswith("grain_packing."))
        view: RowMapDataset[Source] = object.__new__(cls)
        RowMapDataset.__init__(view, source, operation(indices, *args, **kwargs))
        view._owner = owner
        return view


def iterate_builtin_sources(node: DatasetNode) -> Iterator[BuiltinRowSource]:
    """Yields the nearest row sources that `node` reads, without their corpora."""
    if isinstance(node.dataset, RowMapDataset):
        yield node.dataset.row_view.source
    elif isinstance(node.dataset, RowIndexMapDataset):
        yield node.dataset.source
    else:
        for parent in node.inputs:
            yield from iterate_builtin_sources(parent)
