"""Vectorized equivalents of the index arithmetic in Grain's `MapDataset`s.

A map takes a 1-D int64 array of a dataset's indices, and returns those that it reads
from its parent. It depends only on its fields, which form its cache key in order.
"""

import array
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from grain_packing._src.core import fingerprints
from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.plan import expand_ranges, group_indices, multiply_divmod
from grain_packing._src.grain_adapter import index_shuffle

# An epoch of a short dataset is tabulated, and this many of the latest are kept.
_MAX_CACHED_PERMUTATIONS = 16
# Among more epochs, indices are walked one by one if they are at least this sparse.
_MIN_SPARSE_STRIDE = 16
# One index costs `MixMap._map_range` as much as this many parents cost otherwise.
_PARENTS_PER_LISTED_INDEX = 48
_RANGE_CHUNK_SIZE = 2**14


@dataclasses.dataclass(frozen=True)
class ShuffleMap:
    """Grain's `shuffle(seed)`. With Grain's per-index calls, throughput is 0.31x."""

    length: int
    seed: int

    @locked_cached_property
    def _permutations_by_epoch(self) -> dict[int, Array]:
        # One per map: a mixture of many small datasets would overflow a shared cache.
        return {}

    def __call__(self, indices: Array) -> Array:
        if self.length == 1:
            return indices
        epochs, offsets = np.divmod(indices, self.length)
        first_epoch = epochs.item(0)
        if not np.count_nonzero(epochs != first_epoch):
            return self._permute(offsets, first_epoch) + first_epoch * self.length
        return self._permute_epochs(offsets, epochs) + epochs * self.length

    def _permute(self, offsets: Array, epoch: int) -> Array:
        if self.length > index_shuffle.MAX_SHORT_LENGTH:
            seed = self._get_seed(epoch)
            return index_shuffle.permute_long(offsets, self.length, seed)
        (permutation,) = self._get_permutations([epoch])
        return permutation[offsets].astype(np.int64)

    def _permute_epochs(self, offsets: Array, epochs: Array) -> Array:
        if self.length > index_shuffle.MAX_SHORT_LENGTH:
            for group in group_indices(epochs):
                offsets[group] = self._permute(offsets[group], epochs.item(group[0]))
            return offsets
        distinct_epochs, rows = np.unique(epochs, return_inverse=True)
        stride = len(distinct_epochs) * self.length // len(offsets)
        if np.ptp(epochs) >= _MAX_CACHED_PERMUTATIONS and stride >= _MIN_SPARSE_STRIDE:
            seeds = self._get_seed(epochs)
            return index_shuffle.permute_short(offsets, self.length, seeds)
        permutations = np.array(self._get_permutations(distinct_epochs.tolist()))
        return permutations[rows, offsets]

    def _get_permutations(self, epochs: list[int]) -> list[Array]:
        cache = self._permutations_by_epoch
        # Each operation on `cache` is atomic. Racing threads only repeat some work.
        permutations = cache.copy()
        if missing := [epoch for epoch in epochs if epoch not in permutations]:
            seeds = self._get_seed(np.array(missing))
            computed = index_shuffle.compute_permutations(self.length, seeds)
            permutations.update(zip(missing, computed))
            for epoch in missing[-_MAX_CACHED_PERMUTATIONS:]:
                cache[epoch] = permutations[epoch].copy()
            for epoch in list(cache)[:-_MAX_CACHED_PERMUTATIONS]:
                cache.pop(epoch, None)
        return [permutations[epoch] for epoch in epochs]

    def _get_seed(self, epoch: Any) -> Any:
        """Returns the seed of an epoch, or of each in an array."""
        modulus = index_shuffle.SEED_MODULUS
        return (self.seed + epoch % modulus) % modulus


@dataclasses.dataclass(frozen=True)
class WrapMap:
    """A source, or a repeat whose epochs are identical."""

    length: int

    def __call__(self, indices: Array) -> Array:
        return indices % self.length


@dataclasses.dataclass(frozen=True)
class SliceMap:
    """A slice. `epoch_stride` is the offset between its epochs in the parent."""

    start: int
    step: int
    length: int
    epoch_stride: int

    def __call__(self, indices: Array) -> Array:
        epochs, offsets = np.divmod(indices, self.length)
        return self.start + offsets * self.step + epochs * self.epoch_stride


@dataclasses.dataclass(frozen=True)
class GatherMap:
    """A slice by explicit `indices`. If they are a dataset, it is read lazily."""

    indices: Array | Sequence[int]
    epoch_stride: int

    def __call__(self, indices: Array) -> Array:
        epochs, offsets = np.divmod(indices, len(self.indices))
        if isinstance(self.indices, np.ndarray):
            gathered = self.indices[offsets].astype(np.int64)
        else:
            gathered = np.array([self.indices[i] for i in offsets.tolist()])
        return gathered + epochs * self.epoch_stride


@dataclasses.dataclass(frozen=True)
class ConcatenateMap:
    """A concatenation. Parent `k` has the indices `offsets[k]` to `offsets[k + 1]`."""

    offsets: Array

    def __call__(self, indices: Array) -> tuple[Array, Array]:
        """Returns the parent of each index, and the index within that parent."""
        epochs, epoch_indices = np.divmod(indices, self.offsets[-1])
        parents = self.offsets[1:].searchsorted(epoch_indices, "right")
        starts = self.offsets[parents]
        lengths = self.offsets[parents + 1] - starts
        return parents, epoch_indices - starts + epochs * lengths


@dataclasses.dataclass(frozen=True)
class MixMap:
    """A mix. Each parent in turn gets its share, rounded up, of the remainder."""

    weights: tuple[int, ...]

    def __call__(self, indices: Array) -> tuple[Array, Array]:
        """Returns the parent of each index, and the index within that parent."""
        first, stop = indices.min().item(), indices.max().item() + 1
        if (stop - first) * _PARENTS_PER_LISTED_INDEX > len(indices) * len(
            self.weights
        ):
            return self._map_by_parent(indices)
        # Without this, a mix of 1,000 corpora takes 1.3 times as long.
        chunks = itertools.pairwise([*range(first, stop, _RANGE_CHUNK_SIZE), stop])
        mapped = np.concatenate([self._map_range(*chunk) for chunk in chunks], axis=1)
        return mapped[0, indices - first], mapped[1, indices - first]

    def _map_range(self, first: int, stop: int) -> Array:
        """Returns the parents and local indices `[2, stop - first]`, in linear time."""
        unassigned = array.array("i", range(stop - first))
        positions: list[int] = []
        starts, counts = [], []
        total = sum(self.weights)
        for weight in self.weights:
            local = range(-(-first * weight // total), -(-stop * weight // total))
            # Local index k has the rank `k * total // weight` among the remainder. Each
            # removal moves the later ones down by one.
            first, stop = first - local.start, stop - local.stop
            positions += [
                unassigned.pop(k * total // weight - k - first) for k in local
            ]
            starts.append(local.start)
            counts.append(len(local))
            total -= weight
        mapped = np.empty((2, len(positions)), np.int64)
        local_indices, _ = expand_ranges(np.array(starts), np.array(counts))
        mapped[:, positions] = np.arange(len(counts)).repeat(counts), local_indices
        return mapped

    def _map_by_parent(self, indices: Array) -> tuple[Array, Array]:
        parents = np.empty(len(indices), np.int64)
        local_indices = np.empty(len(indices), np.int64)
        unassigned = np.arange(len(indices))
        # Each unassigned index, not counting the elements of earlier parents.
        ranks = indices
        remaining_weight = sum(self.weights)
        for parent, weight in enumerate(self.weights):
            counts, remainders = multiply_divmod(
                ranks, weight, remaining_weight, remaining_weight - 1
            )
            is_assigned = remainders + weight >= remaining_weight
            parents[unassigned[is_assigned]] = parent
            local_indices[unassigned[is_assigned]] = counts[is_assigned]
            unassigned = unassigned[~is_assigned]
            ranks = (ranks - counts)[~is_assigned]
            remaining_weight -= weight
        return parents, local_indices


ManyParentsMap = ConcatenateMap | MixMap
IndexMap = WrapMap | SliceMap | GatherMap | ShuffleMap | ManyParentsMap

_CACHE_KEY_TEMPLATES = {
    WrapMap: fingerprints.WRAP_MAP,
    ShuffleMap: fingerprints.SHUFFLE_MAP,
    SliceMap: fingerprints.SLICE_MAP,
    GatherMap: fingerprints.GATHER_MAP,
    ConcatenateMap: fingerprints.CONCATENATE_MAP,
    MixMap: fingerprints.MIX_MAP,
}


def format_cache_key(index_map: IndexMap) -> str | None:
    values = [getattr(index_map, field.name) for field in dataclasses.fields(index_map)]
    return fingerprints.format_index_map(_CACHE_KEY_TEMPLATES[type(index_map)], values)
