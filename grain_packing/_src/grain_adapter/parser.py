"""Parses a Grain pipeline into nodes. This is the only walk of Grain's graph.

The nodes' fast path rests on private names of Grain's, which a probe tries once.
"""

import contextlib
import itertools
from typing import Any

import grain
import numpy as np
from absl import logging

from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.interfaces import ColumnStream, is_builtin_type
from grain_packing._src.grain_adapter import compat, index_nodes, nodes
from grain_packing._src.grain_adapter.nodes import DatasetNode, OpaqueNode, Operation
from grain_packing._src.grain_adapter.threaded_iterator import ThreadedIterator

UNKNOWN_GRAIN_VERSION = "an unknown version of Grain"
# Lengths that take each way of computing the shuffle.
_PROBED_SHUFFLE_LENGTHS = (9_000, 2**18 + 1, 2**33)

_GRAIN_CLASSES: dict[str, tuple[type[DatasetNode], Operation]] = {
    "ConcatenateMapDataset": (index_nodes.MixNode, Operation.OTHER),
    "FilterMapDataset": (nodes.SameIndexNode, Operation.FILTER),
    "MapMapDataset": (nodes.MapNode, Operation.MAP),
    "MapWithIndexMapDataset": (nodes.SameIndexNode, Operation.MAP),
    "MixedMapDataset": (index_nodes.MixNode, Operation.OTHER),
    "RandomMapMapDataset": (nodes.SameIndexNode, Operation.MAP),
    "ReindexMapDataset": (index_nodes.GatherNode, Operation.OTHER),
    "RepeatMapDataset": (nodes.PassThroughNode, Operation.REPEAT),
    "ShuffleMapDataset": (index_nodes.ShuffleNode, Operation.OTHER),
    "SliceMapDataset": (index_nodes.SliceNode, Operation.OTHER),
    "SourceMapDataset": (nodes.SourceNode, Operation.OTHER),
    "WindowShuffleMapDataset": (nodes.WindowShuffleNode, Operation.WINDOW_SHUFFLE),
    "_WithSeedMapDataset": (nodes.PassThroughNode, Operation.OPTIONS),
    "FilterIterDataset": (DatasetNode, Operation.FILTER),
    "FlatMapIterDataset": (DatasetNode, Operation.FLAT_MAP),
    "HFIterDataset": (nodes.HuggingFaceStreamNode, Operation.OTHER),
    "InterleaveIterDataset": (DatasetNode, Operation.INTERLEAVE),
    "LimitIterDataset": (DatasetNode, Operation.FILTER),
    "MapIterDataset": (nodes.MapNode, Operation.MAP),
    "MapWithIndexIterDataset": (DatasetNode, Operation.MAP),
    "MixedIterDataset": (nodes.StreamMixNode, Operation.STREAM_MIX),
    "ParquetIterDataset": (DatasetNode, Operation.FILE_READER),
    "PrefetchIterDataset": (nodes.ToIterNode, Operation.TO_ITER),
    "RandomMapIterDataset": (DatasetNode, Operation.MAP),
    "RepeatIterDataset": (DatasetNode, Operation.REPEAT),
    "TFRecordIterDataset": (DatasetNode, Operation.FILE_READER),
    "ThreadPrefetchIterDataset": (DatasetNode, Operation.THREAD_PREFETCH),
    "WindowShuffleIterDataset": (nodes.WindowShuffleNode, Operation.WINDOW_SHUFFLE),
    "WithOptionsIterDataset": (nodes.PassThroughNode, Operation.OPTIONS),
    "_WithSeedIterDataset": (nodes.PassThroughNode, Operation.OPTIONS),
}


def parse_pipeline(dataset: Any) -> DatasetNode:
    """Returns the node of `dataset`. It reads no element, and accepts any class."""
    # Grain allows a dataset that never calls `super().__init__()`.
    parents = list(map(parse_pipeline, getattr(dataset, "parents", ())))
    class_name = compat.get_grain_class_name(dataset)
    if class_name is None:
        is_column_stream = is_builtin_type(dataset, ColumnStream)
        node_type = nodes.ColumnSourceNode if is_column_stream else DatasetNode
        return node_type(dataset, Operation.CUSTOM, parents, parents)

    default = (DatasetNode, Operation.OTHER)
    node_type, operation = _GRAIN_CLASSES.get(class_name, default)
    is_reseeded = getattr(dataset, "_reseed_each_epoch", True)
    if class_name == "RepeatMapDataset" and not is_reseeded:
        node_type = index_nodes.IdenticalEpochsNode
    nested = _parse_attribute(dataset, "_source")
    inputs = nested or _parse_attribute(dataset, "_datasets") or parents
    if node_type is index_nodes.GatherNode:
        inputs = parents + _parse_attribute(dataset, "_indices")
    return node_type(dataset, operation, parents, inputs)


def parse_first_member(interleave: DatasetNode) -> DatasetNode | None:
    """Returns the node of the first stream that an interleave reads, if any."""
    members: Any = getattr(interleave.dataset, "_datasets", ())
    return parse_pipeline(members[0]) if len(members) else None


def is_fast_path_usable() -> bool:
    return _PROBE.has_passed


def needs_each_element(dataset_or_iterator: Any) -> bool:
    """Returns whether its reads must go through Grain's own code."""
    return not is_fast_path_usable() or compat.is_instrumented(dataset_or_iterator)


class IndexedPipeline:
    """A `MapDataset` and its node, which each process parses on first use."""

    def __init__(self, dataset: grain.MapDataset) -> None:
        self.dataset = dataset

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexedPipeline, (self.dataset,)

    @locked_cached_property
    def root(self) -> DatasetNode:
        """The node to inspect. Read through `node` or `fast_node`."""
        return parse_pipeline(self.dataset)

    @property
    def fast_node(self) -> DatasetNode:
        if is_fast_path_usable():
            return self.root
        return OpaqueNode(self.dataset, UNKNOWN_GRAIN_VERSION)

    @property
    def node(self) -> DatasetNode:
        """Like `fast_node`, unless Grain records statistics of each element."""
        if needs_each_element(self.dataset):
            return OpaqueNode(self.dataset, "Grain's statistics")
        return self.root


def _parse_attribute(dataset: Any, name: str) -> list[DatasetNode]:
    value = getattr(dataset, name, None)
    return [parse_pipeline(value)] if isinstance(value, grain.MapDataset) else []


class _Probe:
    @locked_cached_property
    def has_passed(self) -> bool:
        """Whether this Grain has the private names that we use, and they behave."""
        try:
            _check_map_datasets()
            _check_iter_datasets()
        except Exception as error:
            logging.warning(
                "grain_packing does not know this version of Grain (%r), so it reads "
                "through Grain's public API. Rows and states are the same, but come "
                "more slowly. Upgrade grain_packing, or use an older Grain.",
                error,
            )
            return False
        return True


_PROBE = _Probe()


def _make_range(length: int) -> grain.MapDataset:
    return grain.MapDataset.source(range(length))


def _check_map_datasets() -> None:
    parts = []
    for length in _PROBED_SHUFFLE_LENGTHS:
        shuffled = _make_range(length).shuffle(2**32 - 1)
        _check_elements(shuffled, np.arange(-20, 40) + length)
        parts.append(_make_range(length).shuffle(7)[-20::2])
    parts[0] = parts[0].repeat(2, reseed_each_epoch=False)
    _check_elements(parts[0], np.arange(20))
    parts[1] = parts[1].seed(1).repeat(2).map(abs).filter(bool).map_with_index(max)
    # Grain 0.2.17 takes only slices, and says so with this error.
    with contextlib.suppress(ValueError):
        parts[2] = parts[2].slice([3, 0, 2])
    joined = grain.MapDataset.concatenate(parts)
    mixed = grain.MapDataset.mix([joined, parts[2]], [3, 1])
    _check_elements(mixed, np.arange(40, 110))


def _check_elements(dataset: grain.MapDataset, indices: Any) -> None:
    node = parse_pipeline(dataset)
    if node.capabilities.fallback_reason != "the source range":
        raise TypeError(f"{node.capabilities.fallback_reason} is an unknown operation")
    elements = list(map(node.read_elements(indices), range(len(indices))))
    if elements != [dataset[index] for index in indices.tolist()]:
        raise ValueError(f"{dataset} gives different elements")


def _check_iter_datasets() -> None:
    member = _make_range(9).to_iter_dataset(grain.ReadOptions(0, 0)).map(abs)
    _ = parse_pipeline(member).capabilities
    dataset = grain.IterDataset.mix([member, member]).map(abs)
    actual = parse_pipeline(dataset).make_fast_dataset().__iter__()
    expected = dataset.__iter__()
    compat.is_instrumented(actual)
    compat.add_to_statistics(actual, actual._parents[0])
    if not isinstance(actual._parents[0]._parents[0]._parents[0], ThreadedIterator):
        raise TypeError("to_iter_dataset() is not replaced")
    is_same = list(itertools.islice(actual, 5)) == list(itertools.islice(expected, 5))
    if not is_same or actual.get_state() != expected.get_state():
        raise ValueError("to_iter_dataset() gives different elements or states")
