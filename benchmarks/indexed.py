"""Times indexed packing of Megatron files against GPTDataset."""

import functools
import itertools
import shutil
import tempfile
from pathlib import Path

import grain
import numpy as np

import grain_packing as gp
from benchmarks import corpus, jobs, timing
from benchmarks.workloads import NO_THREADS, run_benchmarks

TOKEN_COUNT = 40_000_000
PLANNED_ROW_COUNT = 5000
SEQUENTIAL_TITLE = "`rows[i]`, sequential"
RANDOM_TITLE = "`rows[i]`, random"


def consume_elastic_iterator(rows):
    sharding = grain.sharding.NoSharding()
    timing.consume(grain.experimental.ElasticIterator(rows, jobs.BATCH_SIZE, sharding))


def make_single_row_jobs(rows):
    """Returns jobs that read every `rows[i]` in sequential and in random order."""
    sequential_indices = list(range(len(rows)))
    random_indices = np.random.default_rng(0).permutation(len(rows)).tolist()

    def read_rows(row_indices):
        timing.consume(map(rows.__getitem__, row_indices))

    return {
        SEQUENTIAL_TITLE: lambda: read_rows(sequential_indices),
        RANDOM_TITLE: lambda: read_rows(random_indices),
    }


def make_read_jobs(data):
    """Returns a job for each way to read the rows of the corpus `data`, by title."""

    def make_unthreaded_job(dataset):
        batches = dataset.batch(jobs.BATCH_SIZE).to_iter_dataset(NO_THREADS)
        jobs.assert_every_token_once(batches, data)
        return timing.make_consume_job(batches)

    rows = jobs.make_indexed_rows(data.megatron_prefix)
    bin_packed_rows = jobs.make_indexed_rows(
        data.megatron_prefix, gp.BinPackMapDataset, overlong="split"
    )
    return {
        "`rows.batch(32)`": timing.make_consume_job(rows.batch(jobs.BATCH_SIZE)),
        "the same, no threads": make_unthreaded_job(rows),
        "bin packing, no threads": make_unthreaded_job(bin_packed_rows),
        "`ElasticIterator`": lambda: consume_elastic_iterator(rows),
        **make_single_row_jobs(rows),
    }


def measure_reading(workloads):
    """Excludes the time to build either side's index."""
    lengths_by_name = workloads.sample_lengths("web", "short", token_count=TOKEN_COUNT)
    for name, lengths in lengths_by_name.items():
        timing.print_header(
            f"{name}: million tokens per second",
            ["Read as", "ours", "`GPTDataset`", "ratio"],
        )
        with corpus.create_temporary_corpus(lengths) as data:
            gpt_rows = jobs.make_gpt_dataset(data.megatron_prefix)
            gpt_row_jobs = make_single_row_jobs(gpt_rows)
            gpt_batch_job = timing.make_consume_job(jobs.make_torch_loader(gpt_rows))
            for title, job in make_read_jobs(data).items():
                gpt_job = gpt_row_jobs.get(title, gpt_batch_job)
                seconds, gpt_seconds = timing.time_jobs(job, gpt_job, round_count=3)
                timing.print_row(
                    title,
                    timing.format_millions(lengths.sum() / seconds),
                    timing.format_millions(lengths.sum() / gpt_seconds),
                    timing.format_speedup(seconds, gpt_seconds),
                )


def read_first_batch(prefix, cache_directory):
    rows = jobs.make_indexed_rows(prefix, cache_dir=cache_directory)
    return rows.batch(jobs.BATCH_SIZE)[0]


def read_first_gpt_batch(prefix, cache_directory):
    return next(iter(jobs.make_gpt_loader(prefix, cache_directory=cache_directory)))


def run_with_empty_cache(job, cache_directory):
    shutil.rmtree(cache_directory, ignore_errors=True)
    job()


def make_planning_job(rows):
    """Returns a job that plans `PLANNED_ROW_COUNT` new, non-adjacent rows."""
    row_indices = itertools.count(0, 7919)
    return lambda: [rows.pieces(next(row_indices)) for _ in range(PLANNED_ROW_COUNT)]


def measure_index_size(workloads):
    timing.print_header(
        "Seconds to the first batch, and µs to plan a row",
        [
            "Documents",
            "building",
            "Megatron",
            "from the cache",
            "Megatron",
            "µs per row",
            "bytes per document",
        ],
    )
    lengths = workloads.sample_web_lengths(document_count=1_000_000).astype(np.int32)
    for copy_count in (1, 10):
        with tempfile.TemporaryDirectory() as directory:
            prefix = f"{directory}/corpus"
            our_cache = Path(directory, "index")
            gpt_cache = f"{directory}/gpt-index"
            corpus.write_sparse_megatron_files(prefix, np.tile(lengths, copy_count))
            our_job = functools.partial(read_first_batch, prefix, our_cache)
            gpt_job = functools.partial(read_first_gpt_batch, prefix, gpt_cache)

            build_seconds = timing.time_jobs(
                functools.partial(run_with_empty_cache, our_job, our_cache),
                functools.partial(run_with_empty_cache, gpt_job, gpt_cache),
                round_count=3,
            )
            cached_seconds = timing.time_jobs(our_job, gpt_job, round_count=3)
            rows = jobs.make_indexed_rows(prefix, cache_dir=our_cache)
            (planning_seconds,) = timing.time_jobs(make_planning_job(rows))

            index_bytes = sum(path.stat().st_size for path in our_cache.iterdir())
            document_count = copy_count * len(lengths)
            values = (
                *build_seconds,
                *cached_seconds,
                planning_seconds / PLANNED_ROW_COUNT * 1e6,
                index_bytes / document_count,
            )
            cells = (f"{value:.3g}" for value in values)
            timing.print_row(f"{document_count:,}", *cells)


if __name__ == "__main__":
    run_benchmarks(
        __doc__, measure_reading, measure_index_size, peers=["megatron-core", "torch"]
    )
