"""Uses each public dataset for the first time: on threads, across a fork, at exit.

Run it as `python -m tests.process_scenarios SCENARIO DIRECTORY`. Each dataset gets a
child process, forked before anything was read, so that every cache in it is cold.
"""

import itertools
import os
import pickle
import signal
import sys
import threading
import time
from concurrent import futures

import grain
import numpy as np
import pyarrow as pa
from pyarrow import feather, parquet

import grain_packing as gp
from tests import megatron_files

THREAD_COUNT = 16
LENGTH_STRUCT = {"tokens": 32}
_TIMEOUT_SECONDS = 120
open_iterators = []


def write_corpus(directory):
    rng = np.random.default_rng(0)
    documents = [[*rng.integers(1, 999, size), 0] for size in rng.integers(1, 30, 5000)]
    megatron_files.write_shard(directory / "a", [[tokens] for tokens in documents])
    np.save(directory / "offsets.npy", np.cumsum([0, *map(len, documents)]))
    table = pa.table({"tokens": documents})
    feather.write_feather(table, directory / "a.arrow", "uncompressed")
    # Large enough for several windows, so that one is always being decoded ahead.
    table = pa.table({"tokens": rng.integers(1, 2**40, (400, 1000)).tolist()})
    parquet.write_table(table, directory / "a.parquet", row_group_size=20)


class SlowRows:
    def __len__(self):
        return 3000

    def __getitem__(self, index):
        time.sleep(0.002)
        return {"tokens": np.full(4, index)}


def list_dataset_factories(root):
    def open_source(source):
        return grain.MapDataset.source(source)

    def open_megatron():
        return open_source(gp.MegatronDataSource(f"{root}/a"))

    def open_tokens(**options):
        return open_source(gp.TokenDataSource(f"{root}/a.bin", dtype="u2", **options))

    def open_arrow():
        return open_source(gp.ArrowDataSource(f"{root}/a.arrow", "tokens"))

    def open_token_rows():
        return gp.TokenRowsMapDataset(f"{root}/a.bin", length=32, dtype="u2", eos_id=0)

    def open_mixture():
        corpora = {"a": open_token_rows(), "b": open_token_rows().shuffle(0).map(dict)}
        return gp.MixtureMapDataset(corpora, [(2000, {"a": 1, "b": 1})])

    def open_slow_mixture():
        return gp.MixtureMapDataset({"a": open_source(SlowRows())}, [(3000, {"a": 1})])

    def open_parquet():
        return gp.ParquetIterDataset(f"{root}/a.parquet", "tokens")

    def pack(cls, open_parent, **options):
        return lambda: cls(open_parent(), length_struct=LENGTH_STRUCT, **options)

    return {
        "Megatron": open_megatron,
        "separators": lambda: open_tokens(eos_id=0),
        "offsets": lambda: open_tokens(offsets=f"{root}/offsets.npy"),
        "Arrow": open_arrow,
        "Parquet": open_parquet,
        "token rows": open_token_rows,
        "token batches": lambda: open_token_rows().batch(4),
        "mixture": open_mixture,
        "slow mixture": lambda: open_slow_mixture().batch(8),
        "indexed concat-split": pack(gp.ConcatThenSplitMapDataset, open_megatron),
        "indexed bin packing": pack(gp.BinPackMapDataset, open_arrow, num_epochs=2),
        "concat-split": pack(gp.ConcatThenSplitIterDataset, open_megatron),
        "bin packing": pack(
            gp.BinPackIterDataset, lambda: open_source(SlowRows()), num_packing_bins=2
        ),
        "packed Parquet": pack(gp.ConcatThenSplitIterDataset, open_parquet),
        "global batches": lambda: gp.GlobalBatchIterDataset(open_mixture(), 8),
        "slow global batches": lambda: gp.GlobalBatchIterDataset(
            open_source(SlowRows()), 8
        ),
    }


def to_lists(items):
    return [{key: value.tolist() for key, value in item.items()} for item in items]


def read_on_threads(make_dataset):
    """Compares the first reads of 16 threads with later reads on one thread."""
    sys.setswitchinterval(1e-4)
    barrier = threading.Barrier(THREAD_COUNT)

    def read_items(dataset, thread_index):
        if isinstance(dataset, grain.MapDataset):
            return to_lists(dataset[thread_index + k * THREAD_COUNT] for k in range(3))
        return to_lists(itertools.islice(dataset, 3))

    def read_together(dataset, thread_index):
        barrier.wait()
        return read_items(dataset, thread_index)

    # An unpickled copy, as a worker gets it, has opened and mapped nothing.
    for dataset in pickle.loads(pickle.dumps(make_dataset())), make_dataset():
        with futures.ThreadPoolExecutor(THREAD_COUNT) as pool:
            arguments = [dataset] * THREAD_COUNT, range(THREAD_COUNT)
            actual = list(pool.map(read_together, *arguments))
        reference = make_dataset()
        assert actual == [read_items(reference, k) for k in range(THREAD_COUNT)]


def read_after_fork(make_dataset):
    """A child reads a new iterator, and one that its parent has started."""
    dataset = make_dataset()
    if isinstance(dataset, grain.MapDataset):
        # Grain's own iterator does not survive a fork.
        items = (dataset[index] for index in itertools.count())
        first_items = (dataset[index] for index in itertools.count())
    else:
        items, first_items = iter(dataset), dataset
    expected = to_lists(itertools.islice(make_dataset(), 200))
    assert to_lists(itertools.islice(items, 3)) == expected[:3]

    def read_in_child():
        assert to_lists(itertools.islice(first_items, 3)) == expected[:3]
        assert to_lists(itertools.islice(items, 197)) == expected[3:]

    assert run_in_child(read_in_child) == 0


def run_in_child(function, *arguments):
    """Returns the exit code of a forked child, which is killed if it hangs."""
    process_id = os.fork()
    if not process_id:
        signal.alarm(_TIMEOUT_SECONDS)
        try:
            function(*arguments)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])


def run_scenario(scenario, root):
    for name, make_dataset in list_dataset_factories(root).items():
        if scenario == "exit":
            dataset = make_dataset()
            if isinstance(dataset, grain.IterDataset):
                open_iterators.append(iter(dataset))
                next(open_iterators[-1])
            print(f"{name}: 0")
        else:
            function = {"threads": read_on_threads, "fork": read_after_fork}[scenario]
            print(f"{name}: {run_in_child(function, make_dataset)}", flush=True)


if __name__ == "__main__":
    run_scenario(*sys.argv[1:])
