"""Permutes the rows of a global batch, so that shards have equal attention costs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from grain_packing._src.core import arguments
from grain_packing._src.jax_ops.segments import (
    call_on_mesh,
    compute_positions,
    validate_ids,
)

# Costs come from about this many evenly spaced tokens of a row. That bounds the time
# on long rows, and keeps a sum of squared lengths within int32.
_SAMPLE_COUNT = 1024


def balance_batch(
    batch: Any, segment_ids: ArrayLike, *, shard_count: int, microbatch_count: int = 1
) -> Any:
    """Returns each array as `[microbatch_count, B // microbatch_count, ...]`.

    A kernel that skips blocks between segments spends time on a row in proportion to
    its sum of squared segment lengths, and every device waits for the slowest. This
    permutes the rows to even out that cost among the shards, in each microbatch and
    in total. Every row is kept, so the summed loss and gradients do not change.

    Shard s is the s-th contiguous part of axis 1, which is sharded as axis 0 was.
    NumPy arrays stay NumPy arrays outside `jit`.

    >>> ids = np.array([[1, 1, 1, 1], [1, 1, 1, 2], [1, 1, 2, 2], [1, 2, 3, 4]])
    >>> print(balance_batch({"row": np.arange(4)}, ids, shard_count=2)["row"])
    [[0 3 1 2]]

    Args:
        batch: A pytree of `[B, ...]` arrays: the global batch.
        segment_ids: `[B, L]`, of the feature whose attention dominates.
        shard_count: The number of data-parallel shards.
        microbatch_count: The number of gradient accumulation steps.
    """
    ids = validate_ids("segment_ids", segment_ids)
    shard_count = arguments.check_integer("shard_count", shard_count)
    microbatch_count = arguments.check_integer("microbatch_count", microbatch_count)
    _check_row_counts(batch, len(ids), shard_count, microbatch_count)
    counts = (shard_count, microbatch_count)
    row_indices = call_on_mesh(_assign_rows, (ids,), counts, out_dims=())

    def permute_array(array: Any) -> Any:
        # JAX would truncate int64 to int32, and rejects strings.
        if not isinstance(array, jax.Array) and not _is_traced(row_indices):
            rows = np.asarray(array)[np.asarray(row_indices)]
            return _merge_shards(rows)
        out_dims = (None, *range(np.ndim(array)))
        arrays = (jnp.asarray(array), row_indices)
        return call_on_mesh(_permute_rows, arrays, (), out_dims)

    return jax.tree.map(permute_array, batch)


def _is_traced(array: jax.Array) -> bool:
    return isinstance(array, jax.core.Tracer)


def _check_row_counts(
    batch: Any, row_count: int, shard_count: int, microbatch_count: int
) -> None:
    multiple = shard_count * microbatch_count
    if row_count == 0 or row_count % multiple:
        raise ValueError(
            f"segment_ids has {row_count} rows, but {shard_count=} and "
            f"{microbatch_count=} require a positive multiple of {multiple}. Change "
            "the batch size, or pad the batch with rows of zeros."
        )
    for path, array in jax.tree_util.tree_leaves_with_path(batch):
        if np.shape(array)[:1] != (row_count,):
            raise ValueError(
                f"batch{jax.tree_util.keystr(path)} has shape {np.shape(array)}, but "
                f"segment_ids has {row_count} rows. Pass only arrays with one entry "
                "per row, and convert lists with np.asarray."
            )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _assign_rows(ids: jax.Array, shard_count: int, microbatch_count: int) -> jax.Array:
    """Returns row indices, `[shard_count, microbatch_count, rows per shard]`."""
    costs = _compute_row_costs(ids)
    # Each microbatch takes a range of the sorted rows, so costly rows run together.
    row_indices = jnp.argsort(-costs).reshape(microbatch_count, -1)
    partition = functools.partial(_partition_rows, group_count=shard_count)
    groups, group_costs = jax.vmap(partition)(row_indices, costs[row_indices])

    def assign_groups(loads: jax.Array, microbatch: Any) -> tuple[jax.Array, jax.Array]:
        # Even totals matter if shards synchronize only after the last microbatch.
        groups, group_costs = microbatch
        load_ranks = jnp.argsort(jnp.argsort(loads))
        group_indices = jnp.argsort(-group_costs)[load_ranks]
        return loads + group_costs[group_indices], groups[group_indices]

    zeros = jnp.zeros_like(group_costs[0])
    _, groups = jax.lax.scan(assign_groups, zeros, (groups, group_costs))
    return groups.swapaxes(0, 1)


def _compute_row_costs(ids: jax.Array) -> jax.Array:
    """Returns each row's sum of squared segment lengths, in samples, as float32."""
    samples = ids[:, :: max(1, ids.shape[1] // _SAMPLE_COUNT)]
    # The first n odd numbers add up to n².
    costs = jnp.where(samples > 0, 2 * compute_positions(samples) + 1, 0)
    # An integer sum does not depend on the order of reduction, and so on the mesh.
    return costs.sum(axis=1).astype(jnp.float32)


def _partition_rows(
    row_indices: jax.Array, costs: jax.Array, group_count: int
) -> tuple[jax.Array, jax.Array]:
    """Splits rows of descending `costs` into groups of equal size and similar cost.

    Each row joins the cheapest group that is not full. Returns the groups' row
    indices, `[group_count, rows per group]`, and their costs.
    """
    group_size = len(costs) // group_count

    def add_row(state: Any, cost: jax.Array) -> tuple[Any, jax.Array]:
        loads, sizes = state
        group_index = jnp.argmin(jnp.where(sizes < group_size, loads, jnp.inf))
        is_selected = jnp.arange(group_count) == group_index
        return (loads + cost * is_selected, sizes + is_selected), group_index

    # The costliest rows each open a group, which needs no sequential step.
    first_costs, other_costs = jnp.split(costs, [group_count])
    state = first_costs, jnp.ones_like(first_costs, jnp.int32)
    (loads, _), group_indices = jax.lax.scan(add_row, state, other_costs)
    group_indices = jnp.concatenate([jnp.arange(group_count), group_indices])
    return row_indices[jnp.argsort(group_indices)].reshape(group_count, -1), loads


@jax.jit
def _permute_rows(array: jax.Array, row_indices: jax.Array) -> jax.Array:
    # On automatic axes a scatter inherits the sharding of `array`. A gather would be
    # replicated like `row_indices`, and then every device would train on every row.
    destinations = jnp.argsort(row_indices.ravel())
    rows = array.at[destinations].set(array, unique_indices=True)
    return _merge_shards(rows.reshape(*row_indices.shape, *array.shape[1:]))


def _merge_shards(rows: Any) -> Any:
    """Turns `[shards, microbatches, n, ...]` into `[microbatches, shards * n, ...]`."""
    shard_count, microbatch_count, group_size, *row_shape = rows.shape
    shape = microbatch_count, shard_count * group_size, *row_shape
    return rows.swapaxes(0, 1).reshape(shape)
