"""The nodes of a parsed pipeline: sources, maps, and operations on streams.

A node gives its dataset's elements without the metering that Grain does on each read.
Up to the first operation that needs elements, it also gives columns. Grain's private
attributes are read only on use, so that a pipeline parses under any version of Grain.
"""

import copy
import enum
import math
import operator
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from typing import Any

import grain
import jax
import numpy as np

from grain_packing._src.core import arguments, conversion, fingerprints
from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.errors import ColumnarReadUnsupportedError
from grain_packing._src.core.feature_spec import Array, FeatureSpec, to_array
from grain_packing._src.core.fingerprints import PipelineSignature
from grain_packing._src.core.interfaces import (
    BulkSource,
    ColumnSource,
    ColumnTable,
    ColumnTransform,
    ElementReader,
    HasSignature,
    ReadCapabilities,
    is_builtin_type,
)
from grain_packing._src.core.ragged import MAX_COPIED_LENGTH
from grain_packing._src.grain_adapter import compat, index_maps
from grain_packing._src.grain_adapter.threaded_iterator import ThreadedIterDataset
from grain_packing._src.sources import arrow

# A longer list is converted once, since each of its rows reads only a part of it.
_MIN_CACHED_LIST_LENGTH = 2**12
# The most scalars that are copied out of a list of dicts at once.
_MAX_COPIED_SCALARS = 2**23


class Operation(enum.Enum):
    """What a `MapDataset` or an `IterDataset` does."""

    CUSTOM = "any class that is not Grain's"
    OTHER = "any other class of Grain's"
    MAP = "map, map_with_index or random_map"
    FILTER = "filter or limit"
    OPTIONS = "seed or options"
    REPEAT = "repeat"
    WINDOW_SHUFFLE = "window shuffle"
    TO_ITER = "to_iter_dataset"
    FLAT_MAP = "flat-map of a stream"
    THREAD_PREFETCH = "thread prefetch"
    STREAM_MIX = "mix of streams"
    INTERLEAVE = "interleave"
    FILE_READER = "stream that opens its file for each iterator"


# On a stream, these hold no element between two calls of `next`.
UNBUFFERED_OPERATIONS = frozenset({Operation.MAP, Operation.FILTER, Operation.OPTIONS})
# These depend only on their options and their one parent, so a shallow copy with
# another parent is safe. An operation that is not listed is only slower.
COPYABLE_OPERATIONS = UNBUFFERED_OPERATIONS | {
    Operation.FLAT_MAP,
    Operation.REPEAT,
    Operation.THREAD_PREFETCH,
    Operation.WINDOW_SHUFFLE,
}


class DatasetNode:
    """A `PipelineNode`. This base class reads its dataset as it is, index by index.

    Attributes:
        dataset: The Grain dataset.
        operation: What the dataset does.
        parents: The nodes of its public `parents`.
        inputs: The nodes of all datasets that it reads, such as a nested source.
    """

    def __init__(
        self,
        dataset: Any,
        operation: Operation = Operation.CUSTOM,
        parents: Sequence["DatasetNode"] = (),
        inputs: Sequence["DatasetNode"] = (),
    ) -> None:
        self.dataset = dataset
        self.operation = operation
        self.parents = parents
        self.inputs = inputs

    @locked_cached_property
    def capabilities(self) -> ReadCapabilities:
        return self._infer_capabilities()

    def locate_columns(self, indices: Array, features: Set[str]) -> ColumnTable:
        raise ColumnarReadUnsupportedError(self.capabilities.fallback_reason)

    def read_elements(self, indices: Array) -> ElementReader:
        dataset = self.dataset
        if is_builtin_type(dataset, BulkSource):
            return dataset.read_elements(indices)
        index_list = indices.tolist()
        return lambda k: dataset[index_list[k]]

    def get_signature(self) -> PipelineSignature:
        if isinstance(self.dataset, HasSignature):
            return self.dataset.get_signature()
        inputs = tuple(node.get_signature() for node in self.inputs)
        return self._get_own_signature()._replace(parents=inputs)

    def try_get_signature(self) -> PipelineSignature | None:
        """Returns None under a Grain that keeps its seeds and slices elsewhere."""
        try:
            return self.get_signature()
        except AttributeError:
            return None

    def get_cache_key(self) -> str | None:
        """Returns a text that changes whenever a length may have, or None."""
        return None

    def get_declared_spec(self, feature: str) -> FeatureSpec | None:
        """Returns the spec that the type of a Hugging Face column gives `feature`.

        Its empty rows are bare lists, which show neither dtype nor shape.
        """
        specs = (node.get_declared_spec(feature) for node in self.inputs)
        return next(filter(None, specs), None)

    def estimate_shuffle_steps(self) -> float:
        """Returns about how many cipher steps it takes to locate one element."""
        return sum(node.estimate_shuffle_steps() for node in self.inputs)

    def split_transforms(self) -> tuple["DatasetNode", list[ColumnTransform]]:
        """Splits off the trailing transforms that can work on columns."""
        return self, []

    def make_fast_dataset(self) -> Any:
        """Returns this stream with each reachable `to_iter_dataset()` replaced."""
        if self.operation not in COPYABLE_OPERATIONS:
            return self.dataset
        parent = self.parents[0].make_fast_dataset()
        return compat.copy_with_parent(self.dataset, parent)

    def skip(self, operations: Collection[Operation]) -> "DatasetNode":
        """Returns the first node, from this one back, with none of `operations`."""
        node = self
        while node.operation in operations:
            (node,) = node.parents
        return node

    def walk(self, until: type | tuple[type, ...] = ()) -> Iterator["DatasetNode"]:
        """Yields this node and its ancestors, but none of a dataset of type `until`."""
        yield self
        if not isinstance(self.dataset, until):
            for parent in self.parents:
                yield from parent.walk(until)

    def contains(self, operation: Operation) -> bool:
        return any(node.operation is operation for node in self.walk())

    def _infer_capabilities(self) -> ReadCapabilities:
        name = type(self.dataset).__name__
        if isinstance(self.dataset, grain.MapDataset):
            is_custom = self.operation is Operation.CUSTOM
            return ReadCapabilities(name if is_custom else str(self.dataset))
        if self.operation in COPYABLE_OPERATIONS:
            name = self.parents[0].capabilities.fallback_reason or name
        return ReadCapabilities(name)

    def _get_own_signature(self) -> PipelineSignature:
        if self.inputs or not isinstance(self.dataset, grain.MapDataset):
            return PipelineSignature()
        length = len(self.dataset)
        if length >= sys.maxsize:
            return PipelineSignature()
        extent = fingerprints.SOURCE_LENGTH.format(length=length)
        return PipelineSignature(extent=extent)


class OpaqueNode(DatasetNode):
    """A source or a dataset that gives no columns, for a stated reason."""

    def __init__(self, dataset: Any, fallback_reason: str) -> None:
        super().__init__(dataset)
        self.capabilities = ReadCapabilities(fallback_reason)


class ColumnSourceNode(DatasetNode):
    """A source, and the `ColumnSource` that reads it: itself, or a view of it.

    Attributes:
        source: For a `ColumnStream`, the source of the iterator that is being read.
    """

    source: ColumnSource

    def locate_columns(self, indices: Array, features: Set[str]) -> ColumnTable:
        return self.source.locate_columns(indices, features)

    def get_cache_key(self) -> str | None:
        return self.source.get_cache_key()

    def _infer_capabilities(self) -> ReadCapabilities:
        has_exact_dtypes = not arrow.is_hugging_face_dataset(self.dataset)
        return ReadCapabilities(None, True, has_exact_dtypes)


class _ListNode(DatasetNode):
    """A list of dicts. No read waits or reuses an array, so it is read in bulk."""

    def __init__(self, elements: Sequence[dict[str, Any]]) -> None:
        super().__init__(elements)
        self.capabilities = ReadCapabilities(None)
        self._converted: dict[int, tuple[Any, Array]] = {}

    def locate_columns(self, indices: Array, features: Set[str]) -> ColumnTable:
        elements = list(map(self.dataset.__getitem__, indices.tolist()))
        if not conversion.are_uniform_dicts(elements):
            raise ColumnarReadUnsupportedError("elements with different types or keys")
        table: ColumnTable = dict.fromkeys(elements[0])
        for name in features & table.keys():
            try:
                values = list(map(operator.itemgetter(name), elements))
            except KeyError:
                raise ColumnarReadUnsupportedError(f"a missing {name!r}") from None
            lengths = np.fromiter(map(operator.length_hint, values), np.int64)
            width = math.prod(getattr(values[0], "shape", ())[1:])
            copied_count = lengths[lengths <= MAX_COPIED_LENGTH].sum() * width
            if copied_count > _MAX_COPIED_SCALARS:
                raise ColumnarReadUnsupportedError(f"the size of {name!r}")
            for index in (lengths > _MIN_CACHED_LIST_LENGTH).nonzero()[0].tolist():
                values[index] = self._convert_once(values[index])
            table[name] = conversion.make_column(values, allow_text=True)
        return table

    def _convert_once(self, value: Any) -> Any:
        if type(value) not in (list, tuple):
            return value
        if id(value) not in self._converted:
            # Holding the list keeps its ID from being given to another.
            self._converted[id(value)] = (value, to_array(value))
        return self._converted[id(value)][1]


class SourceNode(DatasetNode):
    """`MapDataset.source`. Indices past its length wrap around."""

    def locate_columns(self, indices: Array, features: Set[str]) -> ColumnTable:
        return self._source.locate_columns(self._index_map(indices), features)

    def read_elements(self, indices: Array) -> ElementReader:
        return self._source.read_elements(self._index_map(indices))

    def get_cache_key(self) -> str | None:
        key = index_maps.format_cache_key(self._index_map)
        return fingerprints.join_cache_keys(key, [self._source.get_cache_key()])

    def get_declared_spec(self, feature: str) -> FeatureSpec | None:
        columns = arrow.get_hugging_face_columns(getattr(self.dataset, "_source", None))
        if columns is None:
            return super().get_declared_spec(feature)
        return columns.get_spec(feature)

    def _infer_capabilities(self) -> ReadCapabilities:
        return self._source.capabilities

    @locked_cached_property
    def _index_map(self) -> index_maps.WrapMap:
        return index_maps.WrapMap(len(self.dataset._source))

    @locked_cached_property
    def _source(self) -> DatasetNode:
        data = self.dataset._source
        arguments.reject_unindexable("The source", data)
        if isinstance(data, grain.MapDataset):
            return self.inputs[0]
        if type(data) in (list, tuple) and data and type(data[0]) is dict:
            return _ListNode(data)
        columns = data
        if not is_builtin_type(data, ColumnSource):
            columns = arrow.get_hugging_face_columns(data)
        if columns is None:
            return OpaqueNode(data, f"the source {type(data).__name__}")
        node = ColumnSourceNode(data)
        node.source = columns
        return node


class PassThroughNode(DatasetNode):
    """A dataset that has its parent's element at each index."""

    def locate_columns(self, indices: Array, features: Set[str]) -> ColumnTable:
        return self.parents[0].locate_columns(indices, features)

    def read_elements(self, indices: Array) -> ElementReader:
        return self.parents[0].read_elements(indices)

    def get_cache_key(self) -> str | None:
        return self.parents[0].get_cache_key()

    def split_transforms(self) -> tuple[DatasetNode, list[ColumnTransform]]:
        return self.parents[0].split_transforms()

    def _infer_capabilities(self) -> ReadCapabilities:
        return self.parents[0].capabilities


class MapNode(DatasetNode):
    """`map`, which gives columns if its transform is a built-in `ColumnTransform`."""

    def locate_columns(self, indices: Array, features: Set[str]) -> ColumnTable:
        transform = self.dataset._transform
        input_features = {*features, *transform.get_input_features()}
        table = self.parents[0].locate_columns(indices, input_features)
        return transform.map_columns(table)

    def read_elements(self, indices: Array) -> ElementReader:
        read_input = self.parents[0].read_elements(indices)
        function = self.dataset._map_fn

        def read_element(k: int) -> Any:
            element = read_input(k)
            return None if element is None else function(element)

        return read_element

    def get_cache_key(self) -> str | None:
        key = repr(self.dataset._transform)
        return fingerprints.join_cache_keys(key, [self.parents[0].get_cache_key()])

    def split_transforms(self) -> tuple[DatasetNode, list[ColumnTransform]]:
        if not is_builtin_type(self.dataset._transform, ColumnTransform):
            return self, []
        node, transforms = self.parents[0].split_transforms()
        return node, [*transforms, self.dataset._transform]

    def _infer_capabilities(self) -> ReadCapabilities:
        capabilities = self.parents[0].capabilities
        if is_builtin_type(self.dataset._transform, ColumnTransform):
            return capabilities
        return ReadCapabilities(capabilities.fallback_reason or str(self.dataset))


class SameIndexNode(DatasetNode):
    """A filter or an indexed map. Grain's own code runs over the parent's node."""

    def read_elements(self, indices: Array) -> ElementReader:
        index_list = indices.tolist()
        parent = _ElementsByIndex(self.parents[0].read_elements(indices), index_list)
        # Copies share the statistics, which would otherwise be created for each.
        compat.get_statistics(self.dataset)
        dataset = compat.copy_with_parent(self.dataset, parent)
        return lambda k: dataset[index_list[k]]

    def _infer_capabilities(self) -> ReadCapabilities:
        reason = self.parents[0].capabilities.fallback_reason
        return ReadCapabilities(reason or str(self.dataset))


class _ElementsByIndex:
    def __init__(self, read_element: ElementReader, indices: list[int]) -> None:
        self._read_element = read_element
        self._positions = dict(zip(indices, range(len(indices))))

    def __getitem__(self, index: int) -> Any:
        return self._read_element(self._positions[index])


class WindowShuffleNode(DatasetNode):
    def _get_own_signature(self) -> PipelineSignature:
        order = fingerprints.WINDOW_SHUFFLE.format(
            window_size=self.dataset._window_size, seed=self.dataset._seed
        )
        return PipelineSignature(order)


class ToIterNode(PassThroughNode):
    """`to_iter_dataset()`. Element indices are those of its `next_index`."""

    def make_fast_dataset(self) -> Any:
        if self.dataset._allow_nones:
            return self.dataset
        # This raises here, not in an iterator's constructor, if a source is invalid.
        _ = self.capabilities
        node, transforms = self.split_transforms()
        length = len(self.parents[0].dataset)
        return ThreadedIterDataset(node, transforms, length, self.dataset._read_options)

    def _infer_capabilities(self) -> ReadCapabilities:
        if self.dataset._allow_nones:
            return ReadCapabilities(type(self.dataset).__name__)
        return super()._infer_capabilities()


class StreamMixNode(DatasetNode):
    def make_fast_dataset(self) -> Any:
        clone = copy.copy(self.dataset)
        structure = jax.tree.structure(self.dataset._parents_structure)
        members = [parent.make_fast_dataset() for parent in self.parents]
        clone._parents_structure = jax.tree.unflatten(structure, members)
        return clone

    def _get_own_signature(self) -> PipelineSignature:
        members = self.dataset._parents_structure
        names = sorted(members) if isinstance(members, Mapping) else []
        weights = list(map(int, self.dataset._proportions))
        text = fingerprints.abbreviate_text(f"{names} {weights}")
        return PipelineSignature(fingerprints.MIX.format(weights=text))


class HuggingFaceStreamNode(DatasetNode):
    def make_fast_dataset(self) -> Any:
        # Iterators keep their position on the Hugging Face dataset, so each pipeline
        # needs its own. `copy.copy` of one would share its `__dict__`.
        shared = getattr(self.dataset, "_hf_ds", None)
        if not type(shared).__module__.startswith("datasets."):
            return self.dataset
        clone = copy.copy(self.dataset)
        clone._hf_ds = object.__new__(type(shared))
        vars(clone._hf_ds).update(vars(shared))
        return clone
