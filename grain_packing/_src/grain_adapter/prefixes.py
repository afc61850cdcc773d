"""What decides the first elements of each of Grain's operations, for fingerprints."""

import bisect
import functools
import itertools
from collections.abc import Callable

import grain
import numpy as np

from grain_packing._src.core import fingerprints
from grain_packing._src.core.interfaces import Prefix
from grain_packing._src.grain_adapter import index_maps, index_nodes, nodes
from grain_packing._src.grain_adapter.index_maps import SliceMap
from grain_packing._src.grain_adapter.nodes import DatasetNode, Operation

# Describes the elements before an index, which is positive and may exceed the length.
type DescribePrefix = Callable[[int], Prefix]


def get_prefix_function(node: DatasetNode) -> DescribePrefix | None:
    """Returns None if the indices that `node` reads from its inputs are unknown."""
    try:
        return _choose_prefix_function(node)
    except AttributeError:
        return None  # This version of Grain keeps its seeds and slices elsewhere.


def keeps_first_indices(node: DatasetNode) -> bool:
    """Returns whether a known operation reads each input in order, from index 0."""
    if isinstance(node, index_nodes.SliceNode):
        index_map = node.make_index_map()
        return (index_map.start, index_map.step) == (0, 1)
    reordering = index_nodes.ShuffleNode | index_nodes.GatherNode
    return not isinstance(node, reordering | nodes.WindowShuffleNode)


def describe_identity(stop: int) -> Prefix:
    return Prefix(input_stops=[stop])


def describe_slice(index_map: SliceMap, stop: int) -> Prefix:
    start, step = index_map.start, index_map.step
    last = start + (min(stop, index_map.length) - 1) * step
    operations = []
    if (start, step) != (0, 1):
        operations.append(fingerprints.SLICE_OPERATION.format(start=start, step=step))
    elif index_map.length == index_map.epoch_stride:
        return describe_identity(stop)
    prefix = Prefix(operations=operations, input_stops=[max(start, last) + 1])
    return _add_epochs(prefix, index_map.length, index_map.epoch_stride, stop)


def describe_unknown(length: int, input_lengths: list[int], stop: int) -> Prefix:
    """Assumes that any element of an input may be read, and the one at `stop - 1`."""
    if not input_lengths:
        # A sample cannot show where elements were inserted or removed.
        return Prefix({"row_count": length})
    input_stops = [max(stop, input_length) for input_length in input_lengths]
    prefix = Prefix(
        operations=[fingerprints.UNKNOWN_OPERATION], input_stops=input_stops
    )
    return _add_epochs(prefix, length, 0, stop)


def _choose_prefix_function(node: DatasetNode) -> DescribePrefix | None:
    partial = functools.partial
    if isinstance(node, nodes.PassThroughNode) or node.operation in (
        Operation.MAP,
        Operation.FILTER,
    ):
        return describe_identity
    if isinstance(node, nodes.SourceNode) and node.inputs:
        return partial(describe_slice, SliceMap(0, 1, len(node.dataset), 0))
    if isinstance(node, nodes.WindowShuffleNode):
        size, seed = node.dataset._window_size, node.dataset._seed
        return partial(_describe_shuffle, size, seed, fingerprints.WINDOW_OPERATION)
    if not isinstance(node, index_nodes.IndexMapNode):
        return None
    match node.make_index_map():
        case index_maps.WrapMap(length):
            return partial(describe_slice, SliceMap(0, 1, length, 0))
        case SliceMap() as index_map:
            return partial(describe_slice, index_map)
        case index_maps.ShuffleMap(length, seed):
            template = fingerprints.SHUFFLE_OPERATION
            return partial(_describe_shuffle, length, seed, template)
        case index_maps.GatherMap() as index_map:
            return _get_gather_function(index_map)
        case index_maps.ConcatenateMap(offsets):
            return partial(_describe_concatenation, offsets.tolist())
        case index_maps.MixMap(weights):
            return partial(_describe_mix, weights)
    return None


def _add_epochs(prefix: Prefix, length: int, stride: int, stop: int) -> Prefix:
    """Extends the `prefix` of the first epoch, if `stop` lies beyond its `length`."""
    if stop <= length:
        return prefix
    repeat = fingerprints.REPEAT_OPERATION.format(length=length, stride=stride)
    offset = (stop - 1) // length * stride
    input_stops = [input_stop + offset for input_stop in prefix.input_stops]
    return Prefix(operations=[*prefix.operations, repeat], input_stops=input_stops)


def _describe_shuffle(size: int, seed: int, template: str, stop: int) -> Prefix:
    """Describes a permutation of each `size` consecutive elements."""
    operation = template.format(size=size, seed=seed)
    return Prefix(operations=[operation], input_stops=[-(-stop // size) * size])


def _get_gather_function(index_map: index_maps.GatherMap) -> DescribePrefix | None:
    """A digest of all indices stands for any prefix of them, and is computed once."""
    indices, stride = index_map.indices, index_map.epoch_stride
    if isinstance(indices, grain.MapDataset) or not len(indices):
        return None
    key = index_maps.format_cache_key(index_maps.GatherMap(indices, 0))
    if key is None:
        return None
    is_range = isinstance(indices, range)
    candidates = np.array([indices[0], indices[-1]] if is_range else indices)
    input_stop = int(candidates.max()) + 1
    if candidates.min() < 0:
        # A negative index wraps around, so it depends on the parent's length.
        input_stop = max(input_stop, stride + 1)
    digest = fingerprints.abbreviate_text(key)
    operation = fingerprints.GATHER_OPERATION.format(digest=digest)
    prefix = Prefix(operations=[operation], input_stops=[input_stop])
    return functools.partial(_add_epochs, prefix, len(indices), stride)


def _describe_concatenation(offsets: list[int], stop: int) -> Prefix:
    """Parent `k` has the indices from `offsets[k]` to `offsets[k + 1]`."""
    epochs, last_index = divmod(stop - 1, offsets[-1])
    lengths = [end - start for start, end in itertools.pairwise(offsets)]
    input_stops = [
        epochs * length + min(length, max(0, last_index + 1 - start))
        for start, length in zip(offsets, lengths)
    ]
    if not epochs:
        lengths = lengths[: bisect.bisect_right(offsets, last_index) - 1]
    return Prefix({"concatenated_row_counts": lengths}, input_stops=input_stops)


def _describe_mix(weights: tuple[int, ...], stop: int) -> Prefix:
    """Each parent in turn gets its share, rounded up, of the remaining elements."""
    input_stops = []
    remaining_weight = sum(weights)
    for weight in weights:
        input_stops.append(-(-stop * weight // remaining_weight))
        stop -= input_stops[-1]
        remaining_weight -= weight
    return Prefix({"mix_weights": list(weights)}, input_stops=input_stops)
