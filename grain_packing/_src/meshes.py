"""Which rows of a sharded batch this process holds, and their transfer to devices."""

import collections
from typing import Any

import grain
import jax
import numpy as np

from grain_packing._src.core import nesting
from grain_packing._src.core.feature_spec import Array, FeatureSpec, is_real


def get_shard_options(sharding: jax.NamedSharding) -> grain.sharding.ShardOptions:
    """Returns the shard of this process's data-parallel group, for a stream.

    Processes whose devices hold the same rows, because a model or context axis spans
    them, get the same shard and so read the same data.

    >>> mesh = jax.sharding.Mesh(jax.devices(), "data")
    >>> get_shard_options(jax.NamedSharding(mesh, jax.P("data")))
    ShardOptions(shard_index=0, shard_count=1, drop_remainder=False)

    Args:
        sharding: The sharding of a batch. Its first entry shards the rows.
    """
    shards_by_process = _map_processes_to_shards(sharding)
    groups = sorted(set(shards_by_process.values()))
    shard_count = _count_row_shards(sharding)
    if any(len(group) * len(groups) != shard_count for group in groups):
        raise ValueError(
            f"sharding gives the processes the row shards {groups!r:.200}, which "
            "overlap or differ in number, so they cannot each read one stream. Order "
            "the mesh's devices by process, or use GlobalBatchIterDataset."
        )
    local_shards = shards_by_process[jax.process_index()]
    return grain.sharding.ShardOptions(groups.index(local_shards), len(groups))


def get_local_rows(sharding: jax.NamedSharding, batch_size: int) -> Array:
    """Returns the ascending indices of the rows that this process's devices hold."""
    shard_count = _count_row_shards(sharding)
    if batch_size % shard_count:
        raise ValueError(
            f"batch_size is {batch_size:,}, but sharding splits the rows into "
            f"{shard_count:,} equal parts. Pass a multiple of {shard_count:,}."
        )
    shards = list(_map_processes_to_shards(sharding)[jax.process_index()])
    return np.arange(batch_size).reshape(shard_count, -1)[shards].ravel()


def to_device_dtype(array: Array) -> Array:
    """Narrows 64-bit dtypes as JAX does, unless `jax_enable_x64` is set."""
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


class BatchPlacer:
    """Turns this process's rows of each batch into global arrays."""

    def __init__(self, sharding: jax.NamedSharding, batch_size: int) -> None:
        self._sharding = sharding
        self._batch_size = batch_size
        self._local_rows = get_local_rows(sharding, batch_size)
        self._shardings_by_rank: dict[int, jax.NamedSharding] = {}

    def transfer_batch(self, batch: Any) -> Any:
        """Starts the transfer, which JAX completes in the background."""
        arrays = dict(nesting.iterate_leaves(batch))
        return nesting.build_tree(
            batch, lambda path: self._transfer_array(path, arrays[path])
        )

    def _transfer_array(self, path: nesting.Path, array: Array) -> jax.Array:
        name = nesting.format_path(path)
        array = _cast_for_device(name, array)
        shape = (self._batch_size, *array.shape[1:])
        if array.ndim not in self._shardings_by_rank:
            sharding = _truncate_spec(self._sharding, array.ndim)
            self._shardings_by_rank[array.ndim] = sharding
        sharding = self._shardings_by_rank[array.ndim]
        try:
            shard_row_count = sharding.shard_shape(shape)[0]
        except ValueError as error:
            raise ValueError(
                f"Feature {name!r} has the shape {shape}, which the sharding "
                f"{sharding.spec} on the mesh {dict(sharding.mesh.shape)} does not "
                "divide. Use a row length that it divides, or shard only the rows."
            ) from error

        def get_shard(index: Any) -> Array:
            first = self._local_rows.searchsorted(index[0].start or 0)
            return array[first : first + shard_row_count, *index[1:]]

        return jax.make_array_from_callback(shape, sharding, get_shard)


def _truncate_spec(sharding: jax.NamedSharding, rank: int) -> jax.NamedSharding:
    spec = jax.P(*tuple(sharding.spec)[:rank])
    return jax.NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def _map_processes_to_shards(sharding: jax.NamedSharding) -> dict[int, tuple[int, ...]]:
    """Returns the ascending row shards on the devices of each process."""
    shape = (_count_row_shards(sharding),)
    indices: Any = _truncate_spec(sharding, 1).devices_indices_map(shape)
    shards = collections.defaultdict(set)
    for device, (rows,) in indices.items():
        shards[device.process_index].add(rows.start or 0)
    return {process: tuple(sorted(shards[process])) for process in shards}


def _cast_for_device(name: str, array: Array) -> Array:
    """Rejects what JAX cannot hold, and the 64-bit integers that it would wrap."""
    if not is_real(array.dtype) and array.dtype.kind != "c":
        raise ValueError(
            f"Feature {name!r} has the dtype {array.dtype}, but sharding makes "
            "jax.Arrays, which hold only numbers. Remove it from the rows with a map."
        )
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    spec = FeatureSpec(dtype, array.shape[1:])
    if dtype.kind in "iu" and not spec.can_hold_values(array):
        raise ValueError(
            f"Feature {name!r} has values from {array.min():,} to {array.max():,}, "
            f"which JAX's {dtype} cannot hold. Use smaller values, or enable "
            "jax_enable_x64."
        )
    return to_device_dtype(array)


def _count_row_shards(sharding: Any) -> int:
    """Validates `sharding`, and returns the number of parts of its row axis."""
    if not isinstance(sharding, jax.NamedSharding):
        raise ValueError(
            f"sharding is {sharding!r:.200}. Pass a jax.NamedSharding, such as "
            "jax.NamedSharding(mesh, jax.P('data'))."
        )
    is_concrete = isinstance(sharding.mesh, jax.sharding.Mesh)
    if not (is_concrete and sharding.addressable_devices):
        raise ValueError(
            f"sharding has no device of process {jax.process_index()}. Pass one over a "
            "concrete mesh that includes some of jax.local_devices()."
        )
    device_count = sharding.num_devices
    (shard_size,) = _truncate_spec(sharding, 1).shard_shape((device_count,))
    return device_count // shard_size
