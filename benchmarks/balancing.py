"""Simulates the step time with balance_batch and with verl's Karmarkar-Karp method.

A row's time is modeled as `1 + r * sum(segment_length²) / L²`. Only the time of
the balancing itself is measured.
"""

import functools
import itertools

import jax
import numpy as np

from benchmarks import timing
from benchmarks.segments import compute_attention_fractions, pack_segment_ids
from benchmarks.workloads import run_benchmarks
from grain_packing.jax import balance_batch

SHARD_COUNT = 64
BATCH_COUNT = 8
# The row length at which r is 1, from the operation counts of an 8B model.
BREAK_EVEN_LENGTH = 32768 / 0.9
# The row length, the microbatch count, and the rows of a shard in one microbatch.
CASES = [(8192, 4, 1), (32768, 4, 1), (32768, 1, 4), (32768, 4, 2), (131072, 4, 1)]


def balance_with_verl(costs, microbatch_count):
    """Returns row indices in the layout of `balance_batch`.

    Like verl, it partitions the rows into shards, and each shard into microbatches,
    which run in descending order of cost.
    """
    from verl.utils.seqlen_balancing import get_seqlen_balanced_partitions

    def partition_rows(indices, count):
        parts = get_seqlen_balanced_partitions(costs[indices].tolist(), count, True)
        return sorted(indices[np.array(parts)], key=lambda part: -costs[part].sum())

    shards = partition_rows(np.arange(len(costs)), SHARD_COUNT)
    return np.hstack([partition_rows(shard, microbatch_count) for shard in shards])


def simulate_slowdowns(row_times, row_indices):
    """Returns the slowest shard's time over the mean, for two ways to synchronize."""
    assert sorted(row_indices.ravel()) == list(range(len(row_times)))
    times = row_times[row_indices].reshape(len(row_indices), SHARD_COUNT, -1).sum(2)
    step_times = times.max(axis=1).sum(), times.sum(axis=0).max()
    return np.array(step_times) / times.sum(axis=0).mean()


def sample_batches(lengths, row_count, row_length):
    rng = np.random.default_rng(0)
    document_count = int(1.1 * row_count * row_length / lengths.mean())
    for _ in range(BATCH_COUNT):
        # Shuffled rows, as of a global batch: a long document's rows are not adjacent.
        ids = pack_segment_ids(rng.choice(lengths, 2 * document_count), row_length)
        yield ids[rng.choice(len(ids), row_count, replace=False)]


def simulate_case(lengths, row_length, microbatch_count, group_size):
    """Returns the mean slowdowns of three orders, and the seconds of two methods."""
    row_indices = np.arange(SHARD_COUNT * microbatch_count * group_size)
    balance = jax.jit(
        functools.partial(
            balance_batch, shard_count=SHARD_COUNT, microbatch_count=microbatch_count
        )
    )

    def balance_ours(ids):
        return np.asarray(balance(row_indices, ids))

    def balance_peer(ids):
        costs = compute_attention_fractions(ids) * row_length**2
        return balance_with_verl(costs.astype(np.int64), microbatch_count)

    slowdowns = []
    for ids in sample_batches(lengths, len(row_indices), row_length):
        ratio = row_length / BREAK_EVEN_LENGTH
        row_times = 1 + ratio * compute_attention_fractions(ids)
        unbalanced = row_indices.reshape(microbatch_count, -1)
        orders = unbalanced, balance_ours(ids), balance_peer(ids)
        slowdowns.append([simulate_slowdowns(row_times, order) for order in orders])
    # Each method gets the IDs where it runs: ours on the device, verl's on the host.
    jobs = [
        functools.partial(balance_ours, jax.device_put(ids)),
        functools.partial(balance_peer, ids),
    ]
    return np.mean(slowdowns, axis=0), timing.time_jobs(*jobs, round_count=3)


def measure_balancing(workloads):
    timing.print_header(
        "Simulated step time over the mean, synchronized after each microbatch "
        "(and after the last only), and measured milliseconds",
        [
            *("Workload", "L", "microbatches x rows"),
            *("unbalanced", "balance_batch", "verl", "our ms", "verl's ms"),
        ],
    )
    lengths_by_name = workloads.sample_lengths("web", "long")
    for name, case in itertools.product(lengths_by_name, CASES):
        slowdowns, seconds = simulate_case(lengths_by_name[name], *case)
        timing.print_row(
            name,
            case[0],
            f"{case[1]} x {case[2]}",
            *(f"{each:.3f} ({last:.3f})" for each, last in slowdowns),
            *(f"{value * 1e3:.1f}" for value in seconds),
        )


if __name__ == "__main__":
    run_benchmarks(__doc__, measure_balancing, peers=["jax", "verl"])
