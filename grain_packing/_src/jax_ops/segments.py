"""Validates segment IDs, and computes on their rows on any mesh."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def validate_ids(argument_name: str, segment_ids: ArrayLike) -> jax.Array:
    ids = jnp.asarray(segment_ids)
    if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(
            f"{argument_name} must be integers of shape [B, L], got {ids.dtype} of "
            f"shape {ids.shape}. Batch the rows, or pass `ids[None]` for one row."
        )
    return ids.astype(jnp.int32)


def mark_run_starts(ids: jax.Array) -> jax.Array:
    return jnp.diff(ids, axis=1, prepend=-1) != 0


def compute_positions(ids: jax.Array) -> jax.Array:
    columns = jnp.arange(ids.shape[1])
    run_starts = jnp.where(mark_run_starts(ids), columns, 0)
    return columns - jax.lax.cummax(run_starts, axis=1)


def reduce_rows(
    segment_op: Callable[..., Any], values: jax.Array, ids: jax.Array, slot_count: int
) -> jax.Array:
    """Reduces `[B, L, ...]` values by `[B, L]` IDs to `[B, slot_count, ...]`."""
    reduce = jax.vmap(functools.partial(segment_op, num_segments=slot_count))
    # Padding becomes -1, which `segment_op` ignores.
    return reduce(values, ids - 1)


def call_on_mesh(
    function: Callable[..., Any],
    arrays: tuple[Any, ...],
    static_args: tuple[Hashable, ...],
    out_dims: tuple[int | None, ...],
) -> Any:
    """Calls `function(*arrays, *static_args)`; the compiler shards the intermediates.

    On explicit mesh axes, JAX otherwise requires a sharding for each scatter and scan.
    Dimension d of each result is sharded like dimension `out_dims[d]` of `arrays[0]`.
    """
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arrays, *static_args)
    in_spec = jax.typeof(arrays[0]).sharding.spec
    out_spec = tuple(None if dim is None else in_spec[dim] for dim in out_dims)
    with jax.sharding.use_abstract_mesh(mesh):
        axes = mesh.explicit_axes
        return _call_with_auto_axes(arrays, function, static_args, axes, out_spec)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _call_with_auto_axes(
    arrays: tuple[Any, ...],
    function: Callable[..., Any],
    static_args: tuple[Hashable, ...],
    axes: tuple[str, ...],
    out_spec: tuple[Any, ...],
) -> Any:
    return jax.sharding.auto_axes(
        lambda *arrays: function(*arrays, *static_args),
        axes=axes,
        out_sharding=jax.sharding.PartitionSpec(*out_spec),
    )(*arrays)
