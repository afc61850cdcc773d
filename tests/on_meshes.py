"""Compares every JAX helper on a mesh of four CPU devices with a single device.

This is a script, because the device count is fixed when JAX initializes.
"""

import contextlib
import functools
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from grain_packing import jax as helpers

jax.config.update("jax_num_cpu_devices", 4)

IDS = np.int32([[1, 1, 2, 3, 0, 0], [1, 0, 2, 2, 0, 0], [0] * 6, [1, 1, 1, 1, 1, 2]])
VALUES = np.float32(np.arange(24).reshape(4, 6))


def compute_gradient(ids, values):
    def compute_loss(values):
        scale = helpers.segment_lengths_and_offsets(ids, 3)[0]
        weights = helpers.attention_mask(ids)[:, 0, :, 0]
        means = helpers.segment_mean(values**2, ids, 3, weights=weights)
        return (means * scale + helpers.segment_sum(values**3, ids, 3)).sum()

    return jax.grad(compute_loss)(values)


def compute_balanced_gradient(ids, values):
    def compute_loss(values):
        rows = helpers.balance_batch(values, ids, shard_count=2)
        return (rows[0] ** 2 * np.arange(len(ids))[:, None]).sum()

    return jax.grad(compute_loss)(values)


def call_row_helpers(ids, values):
    """Calls every helper whose result has a leading batch dimension."""
    return (
        helpers.attention_mask(ids),
        helpers.attention_mask(ids, ids // 2, causal=True),
        helpers.attention_mask(ids, bidirectional=values % 6 < 3),
        helpers.segment_lengths_and_offsets(ids, 3),
        helpers.segment_lengths_and_offsets(
            ids // 2, 3, paired_segment_ids=ids, check=False
        ),
        helpers.segment_mean(values, ids, 3, weights=values),
        helpers.segment_sum(values[..., None], ids, 3),
        helpers.segment_first(values, ids, 3),
        helpers.segment_last(values[..., None], ids, 3),
        helpers.attention_mask(ids, positions=ids % 2),
    )


def call_all_helpers(ids, values):
    return (
        call_row_helpers(ids, values),
        helpers.cu_seqlens(ids, 3),
        compute_gradient(ids, values),
        compute_balanced_gradient(ids, values),
    )


FULL_RESULT = jax.jit(call_all_helpers)(IDS, VALUES)
HALF_RESULTS = list(
    map(jax.jit(call_all_helpers), np.split(IDS, 2), np.split(VALUES, 2))
)


def merge_halves(merge):
    return jax.tree.map(lambda *parts: merge(parts), *HALF_RESULTS)


def generate_cases(mesh):
    """Yields (name, function, input partition spec, input shape, expected result)."""
    yield "jit", call_all_helpers, P("data"), (4, 6), FULL_RESULT
    yield "jit by token", call_all_helpers, P("data", "model"), (4, 6), FULL_RESULT
    shard_mapped = jax.shard_map(
        call_all_helpers, mesh=mesh, in_specs=P("data"), out_specs=P("data")
    )
    yield "shard_map", shard_mapped, P("data"), (4, 6), merge_halves(np.concatenate)
    vmapped = jax.vmap(call_all_helpers)
    yield "vmap", vmapped, P(None, "data"), (2, 2, 6), merge_halves(np.stack)
    yield "vmap over devices", vmapped, P("data"), (2, 2, 6), merge_halves(np.stack)


def assert_too_many_segments_raise(mesh):
    ids = jax.device_put(IDS, NamedSharding(mesh, P("data")))
    with_limit = jax.jit(functools.partial(helpers.cu_seqlens, max_segments=2))
    with pytest.raises(Exception, match="max_segments is 2"):
        jax.block_until_ready(with_limit(ids))


def assert_balanced_batch_stays_sharded(mesh):
    ids = np.sort(np.random.default_rng(0).integers(0, 5, (24, 6)), axis=1)
    batch = {"ids": ids, "index": np.arange(24), "mask": ids[..., None] > [0, 1]}

    def balance(batch):
        return helpers.balance_batch(
            batch, batch["ids"], shard_count=4, microbatch_count=2
        )

    expected = balance(batch)
    for spec in ("data",), ("data", "model"), (("model", "data"),):
        shardings = {
            key: NamedSharding(mesh, P(*spec[: array.ndim]))
            for key, array in batch.items()
        }
        inputs = jax.device_put(batch, shardings)
        for function in balance, jax.jit(balance):
            for key, actual in function(inputs).items():
                np.testing.assert_array_equal(actual, expected[key])
                sharding = NamedSharding(mesh, P(None, *shardings[key].spec))
                assert actual.sharding.is_equivalent_to(sharding, actual.ndim), key


def main(axis_type, use_set_mesh):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(axis_type, axis_type))
    for case_name, function, spec, shape, expected in generate_cases(mesh):
        print(case_name, flush=True)
        inputs = [x.reshape(shape) for x in (IDS, VALUES)]
        inputs = jax.device_put(inputs, NamedSharding(mesh, spec))
        with jax.set_mesh(mesh) if use_set_mesh else contextlib.nullcontext():
            actual = jax.jit(function)(*inputs)
        jax.tree.map(np.testing.assert_allclose, actual, expected)
    with jax.set_mesh(mesh) if use_set_mesh else contextlib.nullcontext():
        assert_balanced_batch_stays_sharded(mesh)
    assert_too_many_segments_raise(mesh)
    print("all equal")


if __name__ == "__main__":
    main(AxisType[sys.argv[1]], use_set_mesh="set_mesh" in sys.argv)
