"""Tests `balance_batch` on one device. `on_meshes.py` covers several."""

import functools

import jax
import numpy as np
import pytest

from grain_packing.jax import balance_batch


def sample_ids(row_count, row_length, seed=0):
    """Returns rows cut from a stream of documents with heavy-tailed lengths."""
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(np.log(row_length / 10), 1.3, 20 * row_count)
    stream = np.repeat(np.arange(len(lengths)), np.ceil(lengths).astype(int))
    ids = stream[: row_count * row_length].reshape(row_count, row_length)
    return ids - ids[:, :1] + 1


def compute_costs(ids):
    return np.array([(np.bincount(row)[1:] ** 2).sum() for row in ids])


def compute_shard_costs(ids, shard_count, microbatch_count):
    """Returns the balanced costs, `[microbatch_count, shard_count]`."""
    costs = balance_batch(
        compute_costs(ids),
        ids,
        shard_count=shard_count,
        microbatch_count=microbatch_count,
    )
    return costs.reshape(microbatch_count, shard_count, -1).sum(axis=2)


@pytest.mark.parametrize(
    ("shard_count", "microbatch_count"), [(12, 1), (1, 12), (3, 2)]
)
def test_permutes_all_arrays_identically(shard_count, microbatch_count):
    ids = sample_ids(12, 32)
    ids[[0, 5]] = 0
    batch = {
        "index": np.arange(12),
        "nested": (ids, np.float32(ids)[..., None] * np.float32([1, np.nan])),
        "empty": np.zeros((12, 0), bool),
    }
    balance = functools.partial(
        balance_batch, shard_count=shard_count, microbatch_count=microbatch_count
    )
    order = balance(batch, ids)["index"]
    assert order.shape == (microbatch_count, 12 // microbatch_count)
    assert sorted(order.ravel()) == list(range(12))
    expected = jax.tree.map(lambda array: array[order], batch)
    for actual in (
        balance(batch, ids.tolist()),
        balance(jax.device_put(batch), ids),
        jax.jit(balance)(batch, ids),
        jax.jit(functools.partial(balance, batch))(ids),
    ):
        jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_numpy_arrays_keep_their_dtype():
    batch = {"id": np.int64([2**40, 2**41]), "name": np.array(["cheap", "costly"])}
    actual = balance_batch(batch, np.array([[1, 2], [1, 1]]), shard_count=2)
    assert actual["id"].tolist() == [[2**41, 2**40]]
    assert actual["name"].tolist() == [["costly", "cheap"]]


def test_costliest_row_shares_its_shard_with_the_cheapest_rows():
    ids = np.int32(np.arange(10) < np.array([1, 10, 2, 5, 4, 3])[:, None])
    assert compute_shard_costs(ids, 2, 1).tolist() == [[100 + 4 + 1, 25 + 16 + 9]]


def test_shard_totals_are_even_across_microbatches():
    ids = np.int32(np.arange(8) < np.array([5, 8, 1, 7])[:, None])
    assert compute_shard_costs(ids, 2, 2).tolist() == [[64, 49], [1, 25]]


def test_cost_of_long_rows_does_not_overflow():
    lengths = np.array([2**10, 2**16, 2**17, 50_000])
    ids = np.int32(np.arange(2**17) < lengths[:, None])
    actual = balance_batch(lengths, ids, shard_count=1, microbatch_count=4)
    assert actual.ravel().tolist() == sorted(lengths, reverse=True)


def test_slowest_shard_is_near_the_mean():
    ids = sample_ids(256, 512)

    def compute_slowdown(costs):
        times = 1 + 0.9 * costs / 512**2
        return times.max(axis=1).mean() / times.mean()

    assert compute_slowdown(compute_costs(ids).reshape(4, 64)) > 1.3
    assert compute_slowdown(compute_shard_costs(ids, 64, 4)) < 1.12


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ({}, {"shard_count": 4}, "6 rows.*shard_count=4.*multiple of 4"),
        ({}, {"shard_count": 2, "microbatch_count": 2}, "multiple of 4"),
        ({}, {"shard_count": 0}, "shard_count is 0"),
        ({}, {"shard_count": 1, "microbatch_count": 1.5}, "microbatch_count is 1.5"),
        ({"x": np.ones((3, 6))}, {"shard_count": 2}, r"\['x'\] has shape \(3, 6\)"),
        ({"step": 7}, {"shard_count": 2}, r"\['step'\] has shape \(\)"),
        ({"x": [0] * 6}, {"shard_count": 2}, "convert lists with np.asarray"),
    ],
)
def test_rejects_mismatched_row_counts(batch, options, message):
    with pytest.raises(ValueError, match=message):
        balance_batch(batch, np.ones((6, 4), int), **options)
