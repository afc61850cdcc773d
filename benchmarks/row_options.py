"""Times each option of token rows and global batches."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import grain_packing as gp
from benchmarks import corpus, jobs, storage, timing
from benchmarks.workloads import run_benchmarks
from tests.range_server import RangeServer

TOKEN_COUNT = 32_000_000
FILE_COUNT = 16
CORPUS_COUNT = 4
EXCLUDED_SPAN_COUNT = 10_000
# The dtype of the files, and the row length.
LAYOUTS = ((np.uint16, 2048), (np.uint32, 8192))


class CorpusFiles(NamedTuple):
    paths: list[str]
    mask_paths: list[str]
    token_counts: list[int]


class Case(NamedTuple):
    """Functions that return keyword arguments for one of the three classes.

    Attributes:
        make_row_options: Takes the `CorpusFiles` of one corpus.
        make_mixture_options: Takes the row length.
        make_batch_options: Takes the row length. It may override `batch_size`.
    """

    make_row_options: Callable[[CorpusFiles], dict] = lambda files: {}
    make_mixture_options: Callable[[int], dict] = lambda length: {}
    make_batch_options: Callable[[int], dict] = lambda length: {}


def sample_spans(files):
    """Returns random spans of 50 tokens, so that few tokens are saved from reading."""
    rng = np.random.default_rng(0)
    count = EXCLUDED_SPAN_COUNT // FILE_COUNT
    return [
        gp.FileSpan(path, start, start + 50)
        for path, token_count in zip(files.paths, files.token_counts)
        for start in rng.integers(token_count - 50, size=count)
    ]


CASES = {
    "`exclude`, one file in four": Case(lambda files: {"exclude": files.paths[0]}),
    f"`exclude`, {EXCLUDED_SPAN_COUNT:,} spans": Case(
        lambda files: {"exclude": sample_spans(files)}
    ),
    "`mask_paths`": Case(lambda files: {"mask_paths": files.mask_paths}),
    "`max_sequences_per_bin=4`": Case(lambda files: {"max_sequences_per_bin": 4}),
    "`corpus_id_feature`": Case(
        make_mixture_options=lambda length: {"corpus_id_feature": "corpus"}
    ),
    "`row_length`, a sixteenth": Case(
        make_batch_options=lambda length: {
            "row_length": length // 16,
            "batch_size": 16 * jobs.TOKENS_PER_BATCH // length,
        }
    ),
    "`skip_rows`, every hundredth": Case(
        make_batch_options=lambda length: {"skip_rows": range(0, TOKEN_COUNT, 100)}
    ),
}


def write_corpora(directory, lengths, dtype):
    """Returns the `CorpusFiles` of each corpus."""
    corpora = [CorpusFiles([], [], []) for _ in range(CORPUS_COUNT)]
    for index, file_lengths in enumerate(np.array_split(lengths, FILE_COUNT)):
        tokens = corpus.generate_tokens(file_lengths).astype(dtype)
        files = corpora[index % CORPUS_COUNT]
        files.paths.append(f"{directory}/{index}.npy")
        files.mask_paths.append(f"{directory}/{index}.mask.npy")
        files.token_counts.append(len(tokens))
        np.save(files.paths[-1], tokens)
        np.save(files.mask_paths[-1], tokens % 2 == 0)
    return corpora


def make_batches(corpora, length, case):
    """Returns global batches of an equal mixture of `corpora`."""
    rows_by_name = {
        str(index): gp.TokenRowsMapDataset(
            files.paths,
            length=length,
            eos_id=corpus.EOS_ID,
            seed=0,
            **case.make_row_options(files),
        )
        for index, files in enumerate(corpora)
    }
    row_count = len(corpora) * (min(map(len, rows_by_name.values())) - 2)
    stages = [(row_count, dict.fromkeys(rows_by_name, 1))]
    rows = gp.MixtureMapDataset(
        rows_by_name, stages, **case.make_mixture_options(length)
    )
    options = {"batch_size": jobs.TOKENS_PER_BATCH // length}
    return gp.GlobalBatchIterDataset(rows, **options | case.make_batch_options(length))


def measure_row_options(workloads):
    lengths = workloads.sample_web_lengths(token_count=TOKEN_COUNT)
    columns = []
    for dtype, length in LAYOUTS:
        with tempfile.TemporaryDirectory() as directory:
            corpora = write_corpora(directory, lengths, dtype)
            cases = [Case(), *CASES.values()]
            datasets = [make_batches(corpora, length, case) for case in cases]
            baseline_seconds, *medians = timing.time_datasets(*datasets, round_count=7)
        columns.append([timing.format_ratio(s, baseline_seconds) for s in medians])
    titles = [f"{np.dtype(dtype)}, rows of {length:,}" for dtype, length in LAYOUTS]
    timing.print_header("Time over the time without the option", ["Option", *titles])
    for cells in zip(CASES, *columns):
        timing.print_row(*cells)


def make_split_batches(paths, length, num_epochs):
    """Returns batches of rows of `jobs.ROW_LENGTH`, split from rows of `length`."""
    rows = gp.TokenRowsMapDataset(
        paths, length=length, eos_id=corpus.EOS_ID, seed=0, num_epochs=num_epochs
    )
    return gp.GlobalBatchIterDataset(rows, jobs.BATCH_SIZE, row_length=jobs.ROW_LENGTH)


def count_epoch_requests(directory, names, length):
    with RangeServer(directory).serve_in_thread() as server:
        batches = make_split_batches([f"{server.url}/{n}" for n in names], length, 1)
        server.requests.clear()
        timing.consume(batches)
        return len(server.requests)


def measure_remote_row_length(workloads):
    lengths = workloads.sample_web_lengths(token_count=TOKEN_COUNT)
    row_lengths = (jobs.ROW_LENGTH, 16 * jobs.ROW_LENGTH)
    with (
        tempfile.TemporaryDirectory() as directory,
        storage.serve_directory(directory, latency=0.03) as base_url,
    ):
        write_corpora(directory, lengths, np.uint16)
        names = [f"{index}.npy" for index in range(FILE_COUNT)]
        urls = [f"{base_url}/{name}" for name in names]
        rates = storage.measure_median_rates(
            {
                n: functools.partial(make_split_batches, urls, n, 999)
                for n in row_lengths
            }
        )
        counts = [count_epoch_requests(Path(directory), names, n) for n in row_lengths]
    timing.print_header(
        f"`row_length={jobs.ROW_LENGTH}` from object storage at 30 ms",
        ["`length`", "million tokens per second", "ratio", "requests per epoch"],
    )
    baseline = rates[jobs.ROW_LENGTH].tokens_per_second
    for (length, rate), request_count in zip(rates.items(), counts):
        timing.print_row(
            f"{length:,}",
            timing.format_millions(rate.tokens_per_second),
            timing.format_ratio(rate.tokens_per_second, baseline),
            f"{request_count:,}",
        )


def measure_iter_dataset(workloads):
    timing.print_header(
        "Time of `to_iter_dataset().batch(32)` over that of global batches",
        ["`length`", "ratio"],
    )
    lengths = workloads.sample_web_lengths(token_count=TOKEN_COUNT // 4)
    with tempfile.TemporaryDirectory() as directory:
        np.save(f"{directory}/tokens.npy", corpus.generate_tokens(lengths))
        for length in 128, 2048, 32_768:
            rows = gp.TokenRowsMapDataset(
                directory, length=length, eos_id=corpus.EOS_ID, seed=0
            )
            medians = timing.time_datasets(
                rows.to_iter_dataset().batch(jobs.BATCH_SIZE),
                gp.GlobalBatchIterDataset(rows, jobs.BATCH_SIZE),
            )
            timing.print_row(f"{length:,}", timing.format_ratio(*medians))


if __name__ == "__main__":
    run_benchmarks(
        __doc__, measure_row_options, measure_remote_row_length, measure_iter_dataset
    )
