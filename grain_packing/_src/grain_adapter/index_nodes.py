"""The nodes that only select among their parents' elements, through an index map."""

import abc
from collections.abc import Callable, Set
from typing import Any

import grain
import numpy as np
from absl import logging

from grain_packing._src.core import fingerprints
from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.errors import ColumnarReadUnsupportedError
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.fingerprints import PipelineSignature
from grain_packing._src.core.interfaces import (
    ColumnTable,
    ElementReader,
    ReadCapabilities,
)
from grain_packing._src.core.plan import MAX_WEIGHT, group_indices
from grain_packing._src.core.ragged import interleave_columns
from grain_packing._src.grain_adapter import compat, index_maps, index_shuffle
from grain_packing._src.grain_adapter.index_maps import IndexMap
from grain_packing._src.grain_adapter.nodes import DatasetNode, Operation

# Grain takes up to a millisecond for one index of a shorter shuffle.
_MIN_VERIFIED_SHUFFLE_LENGTH = 2**10
# It leaves room in int64 for the offset within an epoch.
_MAX_MAPPED_INDEX = 2**62

# A parent, the positions `[n]` of its elements in a request, and their indices `[n]`.
type _ParentRequest = tuple[DatasetNode, Array, Array]


class IndexMapNode(DatasetNode, abc.ABC):
    """It reads as the base class does if its map is unknown or differs from Grain's."""

    _verified_index_count = 3

    def locate_columns(self, indices: Array, features: Set[str]) -> ColumnTable:
        if self._index_map is None:
            return super().locate_columns(indices, features)
        if self._may_overflow(indices):
            raise ColumnarReadUnsupportedError("indices beyond 64 bits")
        return self._locate_mapped(self._index_map(indices), features)

    def read_elements(self, indices: Array) -> ElementReader:
        if self._index_map is None or self._may_overflow(indices):
            return super().read_elements(indices)
        return self._read_mapped(self._index_map(indices))

    def get_cache_key(self) -> str | None:
        if self._index_map is None:
            return None
        key = index_maps.format_cache_key(self._index_map)
        parent_keys = [parent.get_cache_key() for parent in self.parents]
        return fingerprints.join_cache_keys(key, parent_keys)

    @abc.abstractmethod
    def make_index_map(self) -> IndexMap | None: ...

    @abc.abstractmethod
    def _get_reference_map(self) -> Callable[[int], Any] | None:
        """Returns Grain's own mapping of one index, or None to skip the check."""

    def _may_overflow(self, indices: Array) -> bool:
        """Each epoch of a slice of an endless dataset lies 2**63 - 1 after the last."""
        index_map = self._index_map
        if not isinstance(index_map, index_maps.SliceMap | index_maps.GatherMap):
            return False
        last_epoch = int(indices.max(initial=0)) // max(1, len(self.dataset))
        return last_epoch * index_map.epoch_stride > _MAX_MAPPED_INDEX

    def _locate_mapped(self, mapped: Any, features: Set[str]) -> ColumnTable:
        return self.parents[0].locate_columns(mapped, features)

    def _read_mapped(self, mapped: Any) -> ElementReader:
        return self.parents[0].read_elements(mapped)

    def _infer_capabilities(self) -> ReadCapabilities:
        if self._index_map is None:
            return super()._infer_capabilities()
        parents = [parent.capabilities for parent in self.parents]
        reasons = [parent.fallback_reason for parent in parents]
        return ReadCapabilities(
            fallback_reason=next(filter(None, reasons), None),
            knows_lengths=all(parent.knows_lengths for parent in parents),
            has_exact_dtypes=all(parent.has_exact_dtypes for parent in parents),
            source_count=sum(parent.source_count for parent in parents),
        )

    @locked_cached_property
    def _index_map(self) -> IndexMap | None:
        """The map, once a few indices agree with Grain. That reads no element."""
        index_map = self.make_index_map()
        reference_map = self._get_reference_map()
        length = len(self.dataset)
        if index_map is None or reference_map is None or not length:
            return index_map
        # Cubes lie both next to each other and far apart.
        count = min(self._verified_index_count, length)
        indices = [n**3 % length for n in range(count)]
        actual = np.transpose(index_map(np.array(indices)))
        if np.array_equal(actual, list(map(reference_map, indices))):
            return index_map
        logging.warning(
            "%s of this version of Grain has an order that grain_packing does not "
            "know, so it is read through Grain, more slowly. Upgrade grain_packing.",
            self.dataset,
        )
        return None


class ShuffleNode(IndexMapNode):
    def estimate_shuffle_steps(self) -> float:
        own_steps = index_shuffle.estimate_step_count(len(self.dataset))
        return own_steps + super().estimate_shuffle_steps()

    def make_index_map(self) -> index_maps.ShuffleMap:
        return index_maps.ShuffleMap(len(self.dataset), self.dataset._seed)

    def _get_reference_map(self) -> Callable[[int], Any] | None:
        if len(self.dataset) < _MIN_VERIFIED_SHUFFLE_LENGTH:
            return None
        return self.dataset._shuffled_index

    def _get_own_signature(self) -> PipelineSignature:
        shuffle = self.make_index_map()
        order = fingerprints.SHUFFLE.format(length=shuffle.length, seed=shuffle.seed)
        return PipelineSignature(order)


class IdenticalEpochsNode(IndexMapNode):
    """`repeat` with `reseed_each_epoch=False`."""

    def make_index_map(self) -> index_maps.WrapMap:
        return index_maps.WrapMap(self.dataset._parent_length)

    def _get_reference_map(self) -> None:
        return None

    def _get_own_signature(self) -> PipelineSignature:
        return PipelineSignature(extent=fingerprints.IDENTICAL_EPOCHS)


class SliceNode(IndexMapNode):
    def make_index_map(self) -> index_maps.SliceMap:
        dataset = self.dataset
        # Slicing for workers may since have shortened the parent. Grain ignores that.
        wraps_around = getattr(dataset, "_wrap_around", False)
        stride = 0 if wraps_around else dataset._parent_length
        return index_maps.SliceMap(dataset._start, dataset._step, len(dataset), stride)

    def _get_reference_map(self) -> Callable[[int], Any]:
        return self.dataset._sliced_index

    def _get_own_signature(self) -> PipelineSignature:
        index_map = self.make_index_map()
        (parent,) = self.parents
        stop = index_map.start + index_map.length * index_map.step
        # What lies past an early stop may be another host's, unless it is a repeat.
        stops_early = 0 <= stop < len(parent.dataset)
        is_pinned = stops_early and not parent.contains(Operation.REPEAT)
        order = fingerprints.SLICE.format(
            start=index_map.start, stop=stop if is_pinned else "", step=index_map.step
        )
        return PipelineSignature("" if order == fingerprints.WHOLE_SLICE else order)


class GatherNode(IndexMapNode):
    """`slice` by a list or a dataset of indices."""

    def make_index_map(self) -> index_maps.GatherMap:
        indices = self.dataset._indices
        if isinstance(indices, list | tuple) or hasattr(indices, "__array__"):
            indices = np.asarray(indices)
        return index_maps.GatherMap(indices, self.dataset._parent_length)

    def _get_reference_map(self) -> Callable[[int], Any]:
        return self.dataset._reindexed_index

    def _get_own_signature(self) -> PipelineSignature:
        if isinstance(self.dataset._indices, grain.MapDataset):
            return PipelineSignature()
        key = index_maps.format_cache_key(self.make_index_map())
        return PipelineSignature(extent=fingerprints.abbreviate_text(key or ""))


class MixNode(IndexMapNode):
    """`MapDataset.mix` or `MapDataset.concatenate`."""

    _verified_index_count = 32

    def estimate_shuffle_steps(self) -> float:
        steps = [parent.estimate_shuffle_steps() for parent in self.parents]
        if isinstance(self._index_map, index_maps.MixMap):
            return float(np.average(steps, weights=self._index_map.weights))
        lengths = [float(len(parent.dataset)) for parent in self.parents]
        return float(np.dot(steps, lengths)) / max(sum(lengths), 1)

    def make_index_map(self) -> index_maps.ManyParentsMap | None:
        selection = self.dataset._selection_map
        class_name = compat.get_grain_class_name(selection)
        if class_name == "_ConcatSelectionMap":
            offsets = np.array(selection._cumulative_dataset_sizes)
            return index_maps.ConcatenateMap(offsets)
        if class_name != "SelectionWithProportionsMap":
            return None
        weights = tuple(selection._proportions)
        return index_maps.MixMap(weights) if sum(weights) <= MAX_WEIGHT else None

    def _get_reference_map(self) -> Callable[[int], Any]:
        return self.dataset._selection_map.__getitem__

    def _get_own_signature(self) -> PipelineSignature:
        index_map = self.make_index_map()
        if not isinstance(index_map, index_maps.MixMap):
            return PipelineSignature()
        text = fingerprints.abbreviate_text(str(list(index_map.weights)))
        return PipelineSignature(fingerprints.MIX.format(weights=text))

    def _locate_mapped(self, mapped: Any, features: Set[str]) -> ColumnTable:
        requests = self._split_by_parent(*mapped)
        tables = [
            parent.locate_columns(indices, features) for parent, _, indices in requests
        ]
        if any(table.keys() != tables[0].keys() for table in tables):
            raise ColumnarReadUnsupportedError("datasets with different features")
        positions = [positions for _, positions, _ in requests]
        mixed: ColumnTable = dict.fromkeys(tables[0])
        for name in features & mixed.keys():
            columns = [column for table in tables if (column := table[name])]
            shapes = {column.buffers[0].shape[1:] for column in columns}
            if len(columns) < len(tables) or len(shapes) > 1:
                raise ColumnarReadUnsupportedError(f"the different shapes of {name!r}")
            mixed[name] = interleave_columns(columns, positions)
        return mixed

    def _read_mapped(self, mapped: Any) -> ElementReader:
        reads: list[Any] = [None] * len(mapped[0])
        for parent, positions, indices in self._split_by_parent(*mapped):
            read_element = parent.read_elements(indices)
            for k, position in enumerate(positions.tolist()):
                reads[position] = (read_element, k)
        return lambda k: reads[k][0](reads[k][1])

    def _split_by_parent(
        self, parent_indices: Array, indices: Array
    ) -> list[_ParentRequest]:
        return [
            (self.parents[parent_indices[positions[0]]], positions, indices[positions])
            for positions in group_indices(parent_indices)
        ]
