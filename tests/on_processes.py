"""One of four JAX processes with two devices each. It checks global batches on meshes.

Usage: python -m tests.on_processes ADDRESS PROCESS_INDEX
"""

import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

import grain_packing as gp
from tests.helpers import RecordingSource, make_map_dataset, restore_iterator

PROCESS_COUNT = 4
BATCH_SIZE = 8
ROWS = [{"x": np.arange(8) + 10 * n, "weight": n} for n in range(1, 21)]
P = jax.P
# The mesh shape (data, model), the spec, and the data-parallel group of each process.
CASES = [
    ((8, 1), P("data"), [0, 1, 2, 3]),
    ((4, 2), P("data"), [0, 1, 2, 3]),
    ((2, 4), P("data"), [0, 0, 1, 1]),
    ((1, 8), P("data"), [0, 0, 0, 0]),
    ((2, 4), P("data", "model"), [0, 0, 1, 1]),
    ((1, 8), P(None, "model"), [0, 0, 0, 0]),
    ((2, 4), P("model"), [0, 1, 0, 1]),
    ((2, 4), P(("model", "data")), [0, 2, 1, 3]),
    ((2, 4), P(), [0, 0, 0, 0]),
]


def make_sharding(devices, shape, spec, axis_type=AxisType.Auto):
    mesh = Mesh(devices.reshape(shape), ("data", "model"), axis_types=(axis_type,) * 2)
    return jax.NamedSharding(mesh, spec)


def assert_shards_equal(array, expected):
    assert array.shape == expected.shape
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, expected[shard.index])


def check_global_batches(sharding, row_length=None):
    source = RecordingSource(ROWS)
    dataset = gp.GlobalBatchIterDataset(
        make_map_dataset(source), BATCH_SIZE, sharding=sharding, row_length=row_length
    )
    part_count = 8 // (row_length or 8)
    padded_rows = ROWS + [{"x": np.zeros(8, int), "weight": 0}] * 4
    x = np.reshape([row["x"] for row in padded_rows], (-1, BATCH_SIZE, 8 // part_count))
    weights = np.repeat([row["weight"] for row in padded_rows], part_count)
    iterator = iter(dataset)
    batches = list(iterator)
    assert len(batches) == -(-len(ROWS) * part_count // BATCH_SIZE)
    for batch, expected_x, expected_weights in zip(
        batches, x, weights.reshape(-1, BATCH_SIZE)
    ):
        assert batch["x"].sharding == sharding
        assert_shards_equal(batch["x"], expected_x)
        assert_shards_equal(batch["weight"], expected_weights)
    shards = batches[0]["weight"].addressable_shards
    offsets = {
        row // part_count for s in shards for row in range(BATCH_SIZE)[s.index[0]]
    }
    local_rows = {n for n in range(20) if n % (BATCH_SIZE // part_count) in offsets}
    # Each process also reads the first rows for padding, and the fingerprint's sample.
    shared_rows = {0, 1, 2, 3, 4, 8, 16}
    assert set(source.reads) - shared_rows == local_rows - shared_rows
    return batches[0], iterator.get_state()


def check_stream(sharding, expected_groups):
    shard = gp.jax.get_shard_options(sharding)
    expected = (expected_groups[jax.process_index()], len(set(expected_groups)))
    assert (shard.shard_index, shard.shard_count) == expected
    rows = np.arange(64).reshape(8, 8)
    local_rows = rows[shard.shard_index :: shard.shard_count]
    array = jax.make_array_from_process_local_data(sharding, local_rows, rows.shape)
    assert sorted(gather(array).tolist()) == rows.tolist()


def gather(array):
    replicated = jax.NamedSharding(array.sharding.mesh, P())
    return np.asarray(jax.jit(lambda x: x, out_shardings=replicated)(array))


def main(address, process_index):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, PROCESS_COUNT, int(process_index), coordinator_bind_address=address
    )
    devices = np.array(jax.devices())
    permuted = devices[[5, 0, 3, 6, 1, 2, 7, 4]]
    states = []
    for shape, spec, groups in CASES:
        sharding = make_sharding(devices, shape, spec)
        check_stream(sharding, groups)
        for sharding in (
            make_sharding(devices, shape, spec),
            make_sharding(permuted, shape, spec),
            make_sharding(permuted, shape, spec, AxisType.Explicit),
        ):
            batch, state = check_global_batches(sharding)
            states.append(state)
        assert gather(batch["x"]).tolist() == [row["x"].tolist() for row in ROWS[:8]]
    for shape, spec in ((8, 1), P("data")), ((4, 2), P("data", "model")):
        states.append(check_global_batches(make_sharding(permuted, shape, spec), 2)[1])
    assert all(state == states[0] for state in states)
    restore_iterator(gp.GlobalBatchIterDataset(make_map_dataset(ROWS), 1), states[0])

    with pytest.raises(ValueError, match="overlap or differ in number"):
        gp.jax.get_shard_options(make_sharding(permuted, (4, 2), P("data")))
    by_row = make_sharding(devices, (8, 1), P("data"))
    with pytest.raises(ValueError, match="Pass a multiple of 8"):
        gp.GlobalBatchIterDataset(make_map_dataset(ROWS), 12, sharding=by_row)
    by_token = make_sharding(devices, (1, 8), P("data", "model"))
    with pytest.raises(ValueError, match=r"'x' has the shape \(8, 4\)"):
        rows = make_map_dataset(ROWS)
        list(gp.GlobalBatchIterDataset(rows, 8, sharding=by_token, row_length=4))
    other_process = np.array(jax.local_devices((jax.process_index() + 1) % 4))
    with pytest.raises(ValueError, match="has no device of process"):
        gp.jax.get_shard_options(make_sharding(other_process, (2, 1), P("data")))
    print(f"checked {len(states)} shardings")


if __name__ == "__main__":
    main(*sys.argv[1:])
