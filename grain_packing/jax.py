"""Jittable helpers, with static shapes, that turn segment IDs into model inputs.

Segment IDs are `[B, L]`, start at 1 in each row, and are 0 on padding. Each helper
works on any mesh, and under `shard_map`, `vmap` and `grad`.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from grain_packing._src.core import arguments
from grain_packing._src.jax_ops.balancing import balance_batch
from grain_packing._src.jax_ops.segments import (
    call_on_mesh,
    compute_positions,
    mark_run_starts,
    reduce_rows,
    validate_ids,
)
from grain_packing._src.meshes import get_shard_options

__all__ = [
    "attention_mask",
    "balance_batch",
    "cu_seqlens",
    "get_shard_options",
    "segment_first",
    "segment_last",
    "segment_lengths_and_offsets",
    "segment_mean",
    "segment_sum",
]

_Reduction = Literal["sum", "mean", "first", "last"]


def attention_mask(
    segment_ids: ArrayLike,
    kv_segment_ids: ArrayLike | None = None,
    *,
    causal: bool | None = None,
    bidirectional: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    kv_positions: ArrayLike | None = None,
) -> jax.Array:
    """Returns a boolean `[B, 1, Lq, Lk]` mask for `jax.nn.dot_product_attention`.

    A token attends within its segment. Padding attends to padding, which keeps the
    softmax finite and affects no real token.

    >>> print(attention_mask(np.array([[1, 1, 2, 0]]))[0, 0].astype(int))
    [[1 0 0 0]
     [1 1 0 0]
     [0 0 1 0]
     [0 0 0 1]]

    Args:
        segment_ids: `[B, Lq]`, for the queries.
        kv_segment_ids: `[B, Lk]`, for the keys, if they are a different feature.
        causal: Whether a token attends only to keys at or before its position in the
            segment. Defaults to True, and is required with `kv_segment_ids`.
        bidirectional: `[B, Lq]`, boolean or integer. Tokens of one segment with equal
            nonzero values also attend to each other, as in a prefix or an image.
        positions: `[B, Lq]`, for the queries. Causality then follows these instead
            of the order in the row, which context parallelism permutes.
        kv_positions: `[B, Lk]`, required with `positions` and `kv_segment_ids`.
    """
    query_ids = validate_ids("segment_ids", segment_ids)
    if kv_segment_ids is not None and (causal is None or bidirectional is not None):
        raise ValueError(
            "kv_segment_ids requires bidirectional=None and an explicit causal, got "
            f"{causal=} and bidirectional of type {type(bidirectional).__name__}. Pass "
            "causal=False for cross-attention: True would mask most encoder tokens."
        )
    is_causal = causal is None or arguments.check_flag("causal", causal)
    key_ids = group_ids = None
    if kv_segment_ids is not None:
        key_ids = validate_ids("kv_segment_ids", kv_segment_ids)
    if bidirectional is not None:
        group_ids = _validate_shape("bidirectional", bidirectional, query_ids)
    if (kv_positions is None) != (positions is None or key_ids is None):
        raise ValueError(
            f"kv_positions is {'missing' if kv_positions is None else 'set'}, but must "
            "be set if and only if positions and kv_segment_ids both are. "
            "Pass all three, or only positions for self-attention."
        )
    if positions is not None:
        positions = _validate_shape("positions", positions, query_ids)
    if kv_positions is not None and key_ids is not None:
        kv_positions = _validate_shape("kv_positions", kv_positions, key_ids)
    arrays = (query_ids, key_ids, group_ids, positions, kv_positions)
    return call_on_mesh(_compute_mask, arrays, (is_causal,), out_dims=(0, None, 1))


def _compute_mask(
    query_ids: jax.Array,
    key_ids: jax.Array | None,
    group_ids: jax.Array | None,
    positions: jax.Array | None,
    kv_positions: jax.Array | None,
    is_causal: bool,
) -> jax.Array:
    """Implements `attention_mask`, which documents the shapes."""
    attended_ids = query_ids if key_ids is None else key_ids
    is_same_segment = query_ids[:, :, None] == attended_ids[:, None, :]
    if not is_causal:
        return is_same_segment[:, None]
    if positions is None and key_ids is not None:
        positions, kv_positions = map(compute_positions, (query_ids, key_ids))
    if positions is None:
        is_visible = jnp.tri(query_ids.shape[1], dtype=bool)
    else:
        key_positions = positions if kv_positions is None else kv_positions
        is_visible = positions[:, :, None] >= key_positions[:, None, :]
    if group_ids is not None:
        is_grouped = group_ids[:, :, None] != 0
        is_visible |= is_grouped & (group_ids[:, :, None] == group_ids[:, None, :])
    return (is_same_segment & is_visible)[:, None]


def segment_lengths_and_offsets(
    segment_ids: ArrayLike,
    max_segments: int,
    *,
    paired_segment_ids: ArrayLike | None = None,
    check: bool = True,
) -> tuple[jax.Array, jax.Array]:
    """Returns `q_seqlen` and `q_offsets` for JAX's cuDNN attention on packed rows.

    They are int32, `[B, M]` and `[B, M + 1]`, padded with -1. A row has an offset
    for each segment and none for its end, because JAX pairs the k-th length of the
    batch with the k-th offset. M is at least 2, because JAX treats M = 1 as unpacked.

    >>> lengths, offsets = segment_lengths_and_offsets(np.array([[1, 1, 2, 0]]), 3)
    >>> print(lengths, offsets)
    [[ 2  1 -1]] [[ 0  2 -1 -1]]

    Args:
        segment_ids: `[B, L]`.
        max_segments: M. A row with more segments raises an error, also under `jit`.
        paired_segment_ids: For cross-attention, the IDs of the other side. A segment
            that only that side has gets length 0, so both sides stay aligned.
        check: False omits that error and its host callback, which prevents JAX from
            caching or exporting the step. Then pack with `max_sequences_per_bin`.
    """
    ids = validate_ids("segment_ids", segment_ids)
    if paired_segment_ids is not None:
        paired_segment_ids = validate_ids("paired_segment_ids", paired_segment_ids)
    max_segments = arguments.check_integer("max_segments", max_segments)
    static_args = (max_segments, arguments.check_flag("check", check))
    return call_on_mesh(_locate_segments, (ids, paired_segment_ids), static_args, (0,))


def _locate_segments(
    ids: jax.Array, paired_ids: jax.Array | None, max_segments: int, check: bool
) -> tuple[jax.Array, jax.Array]:
    slot_count = max(max_segments, 2)
    segment_counts = ids.max(axis=1)
    if paired_ids is not None:
        segment_counts = jnp.maximum(segment_counts, paired_ids.max(axis=1))
    if check:
        segment_counts = _check_segment_counts(segment_counts, max_segments)
    lengths = reduce_rows(jax.ops.segment_sum, jnp.ones_like(ids), ids, slot_count)
    columns = jnp.broadcast_to(jnp.arange(ids.shape[1], dtype=jnp.int32), ids.shape)
    ends = reduce_rows(jax.ops.segment_max, columns + 1, ids, slot_count)
    # An empty segment starts at the end of the previous segment.
    ends = jax.lax.cummax(jnp.maximum(ends, 0), axis=1)
    exists = jnp.arange(slot_count) < segment_counts[:, None]
    offsets = jnp.where(exists, ends - lengths, -1)
    offsets = jnp.pad(offsets, ((0, 0), (0, 1)), constant_values=-1)
    return jnp.where(exists, lengths, -1), offsets


def cu_seqlens(
    segment_ids: ArrayLike, max_segments: int, *, check: bool = True
) -> jax.Array:
    """Returns int32 sequence boundaries in the batch, flattened to `B * L` tokens.

    Variable-length kernels allow no gap between sequences, so each run of padding is
    a sequence too. There are `B * (2 * M + 1) + 1` entries. Unused entries repeat
    `B * L`, and so represent empty sequences.

    >>> print(cu_seqlens(np.array([[1, 1, 2], [1, 1, 0]]), 2))
    [0 2 3 5 6 6 6 6 6 6 6]

    Args:
        segment_ids: `[B, L]`.
        max_segments: M. A row with more segments raises an error, also under `jit`.
        check: As for `segment_lengths_and_offsets`.
    """
    ids = validate_ids("segment_ids", segment_ids)
    max_segments = arguments.check_integer("max_segments", max_segments)
    static_args = (max_segments, arguments.check_flag("check", check))
    return call_on_mesh(_compute_boundaries, (ids,), static_args, out_dims=())


def _compute_boundaries(ids: jax.Array, max_segments: int, check: bool) -> jax.Array:
    if check:
        segment_counts = _check_segment_counts(ids.max(axis=1), max_segments)
        # The data dependency keeps the check in the compiled program.
        ids = jnp.minimum(ids, segment_counts[:, None])
    size = len(ids) * (2 * max_segments + 1) + 1
    is_start = mark_run_starts(ids).ravel()
    return jnp.flatnonzero(is_start, size=size, fill_value=ids.size).astype(jnp.int32)


def segment_sum(
    values: ArrayLike,
    segment_ids: ArrayLike,
    max_segments: int,
    *,
    weights: ArrayLike | None = None,
) -> jax.Array:
    """Returns the sum of each segment. See `segment_mean` for arguments and shapes.

    >>> print(segment_sum(np.array([[1, 3, 5, 9]]), np.array([[1, 1, 2, 0]]), 3))
    [[4. 5. 0.]]
    """
    return _reduce_segments(values, segment_ids, max_segments, weights, "sum")


def segment_mean(
    values: ArrayLike,
    segment_ids: ArrayLike,
    max_segments: int,
    *,
    weights: ArrayLike | None = None,
) -> jax.Array:
    """Returns the mean of each segment, `[B, M, ...]`, in float32 or wider.

    Index i holds segment i + 1, or 0 if that segment is empty or has zero weight. A
    row with more than M segments is all NaN.

    >>> print(segment_mean(np.array([[1, 3, 5, 9]]), np.array([[1, 1, 2, 0]]), 3))
    [[2. 5. 0.]]

    Args:
        values: `[B, L, ...]`, such as the loss of each token.
        segment_ids: `[B, L]`.
        max_segments: M.
        weights: `[B, L]`, such as a loss mask.
    """
    return _reduce_segments(values, segment_ids, max_segments, weights, "mean")


def segment_first(
    values: ArrayLike, segment_ids: ArrayLike, max_segments: int
) -> jax.Array:
    """Returns the value at each segment's first token. See `segment_mean` for shapes.

    >>> print(segment_first(np.array([[1, 3, 5, 9]]), np.array([[1, 1, 2, 0]]), 3))
    [[1. 5. 0.]]
    """
    return _reduce_segments(values, segment_ids, max_segments, None, "first")


def segment_last(
    values: ArrayLike, segment_ids: ArrayLike, max_segments: int
) -> jax.Array:
    """Returns the value at each segment's last token. See `segment_mean` for shapes.

    >>> print(segment_last(np.array([[1, 3, 5, 9]]), np.array([[1, 1, 2, 0]]), 3))
    [[3. 5. 0.]]
    """
    return _reduce_segments(values, segment_ids, max_segments, None, "last")


def _reduce_segments(
    values: ArrayLike,
    segment_ids: ArrayLike,
    max_segments: int,
    weights: ArrayLike | None,
    reduction: _Reduction,
) -> jax.Array:
    ids = validate_ids("segment_ids", segment_ids)
    static_args = (arguments.check_integer("max_segments", max_segments), reduction)
    values = _validate_shape("values", values, ids, allow_trailing=True)
    if weights is not None:
        weights = _validate_shape("weights", weights, ids)
    return call_on_mesh(_compute_reduction, (ids, values, weights), static_args, (0,))


def _compute_reduction(
    ids: jax.Array,
    values: jax.Array,
    weights: jax.Array | None,
    max_segments: int,
    reduction: _Reduction,
) -> jax.Array:
    if reduction in ("first", "last"):
        columns = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
        select = jax.ops.segment_min if reduction == "first" else jax.ops.segment_max
        selected_columns = reduce_rows(select, columns, ids, max_segments)
        segment_indices = jnp.clip(ids - 1, 0, max_segments - 1)
        weights = jnp.take_along_axis(selected_columns, segment_indices, 1) == columns
    trailing_shape = (1,) * (values.ndim - 2)
    dtype = jnp.promote_types(values.dtype, jnp.float32)
    weights = jnp.where(ids > 0, 1 if weights is None else weights, 0)
    weights = weights.astype(dtype).reshape(ids.shape + trailing_shape)
    weighted_values = jnp.where(weights != 0, values, 0) * weights
    result = reduce_rows(jax.ops.segment_sum, weighted_values, ids, max_segments)
    if reduction == "mean":
        weight_sums = reduce_rows(jax.ops.segment_sum, weights, ids, max_segments)
        result /= jnp.where(weight_sums == 0, 1, weight_sums)
    has_overflow = (ids.max(axis=1) > max_segments).reshape(-1, 1, *trailing_shape)
    # Multiply by NaN, so that the gradients are NaN too.
    return result * jnp.where(has_overflow, jnp.nan, 1).astype(dtype)


def _validate_shape(
    argument_name: str, values: ArrayLike, ids: jax.Array, allow_trailing: bool = False
) -> jax.Array:
    array = jnp.asarray(values)
    if (array.shape[:2] if allow_trailing else array.shape) != ids.shape:
        raise ValueError(
            f"{argument_name} has shape {array.shape}, but its segment IDs have shape "
            f"{ids.shape}. Pass one entry per token."
        )
    return array


def _check_segment_counts(segment_counts: jax.Array, max_segments: int) -> jax.Array:
    """Returns `segment_counts`, or raises if one exceeds `max_segments`."""

    def check_count(max_count: ArrayLike) -> np.int32:
        if (count := int(np.max(max_count))) > max_segments:
            raise ValueError(
                f"A row has {count} segments, but max_segments is {max_segments}. "
                f"Increase it, or pack with max_sequences_per_bin={max_segments}."
            )
        return np.int32(0)

    def check_on_host(max_count: jax.Array) -> jax.Array:
        spec = jax.ShapeDtypeStruct((), np.int32)
        zero = jax.pure_callback(check_count, spec, max_count, vmap_method="sequential")
        # Under `shard_map`, both branches must vary over the mesh like `max_count`.
        return max_count * zero

    def fail_on_overflow(max_count: jax.Array, fail: Callable[..., Any]) -> jax.Array:
        # The host is called only to raise the error, so a valid step never blocks.
        return jax.lax.cond(max_count > max_segments, fail, jnp.zeros_like, max_count)

    @jax.custom_batching.custom_vmap
    def check_traced(max_count: jax.Array) -> jax.Array:
        mesh = jax.typeof(max_count).sharding.mesh
        return fail_on_overflow(max_count, _replicate_callback(check_on_host, mesh))

    @check_traced.def_vmap
    def check_batched(_size: int, _is_batched: Any, max_counts: jax.Array) -> Any:
        return fail_on_overflow(max_counts.max(), check_on_host), False

    max_count = segment_counts.max()
    check = check_traced if isinstance(max_count, jax.core.Tracer) else check_count
    return segment_counts + check(max_count)


def _replicate_callback(function: Callable[..., Any], mesh: Any) -> Callable[..., Any]:
    """Runs `function` on every device: if only one raises, the others deadlock."""
    if not mesh.auto_axes:
        return function
    replicated = jax.sharding.PartitionSpec()
    # An empty set selects all axes except those of a `vmap`, which cannot be named.
    axes = set(mesh.auto_axes if mesh.manual_axes else ())
    return jax.shard_map(
        function, mesh=mesh, in_specs=replicated, out_specs=replicated, axis_names=axes
    )
