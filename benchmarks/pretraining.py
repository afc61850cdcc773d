"""Times mixtures of many corpora and start-up, and builds both pre-training loaders."""

import logging
import tempfile
from pathlib import Path

import numpy as np

import grain_packing as gp
from benchmarks import corpus, jobs, timing
from benchmarks.workloads import run_benchmarks

SPARSE_FILE_COUNT = 10_000
SPARSE_ROW_LENGTH = 8192


def make_token_rows(paths, dtype=np.uint16, num_epochs=100, row_length=jobs.ROW_LENGTH):
    return gp.TokenRowsMapDataset(
        paths,
        length=row_length,
        dtype=dtype,
        eos_id=corpus.EOS_ID,
        seed=0,
        num_epochs=num_epochs,
    )


def make_mixture_batches(
    paths, dtype=np.uint16, row_length=jobs.ROW_LENGTH, batch_size=jobs.BATCH_SIZE
):
    """Mixes one corpus for each of `paths`, with weights from 1 to 7."""
    corpora = {
        str(index): make_token_rows(path, dtype, row_length=row_length)
        for index, path in enumerate(paths)
    }
    weights = {name: 1 + index % 7 for index, name in enumerate(corpora)}
    row_count = sum(map(len, corpora.values())) // 10
    rows = gp.MixtureMapDataset(corpora, [(row_count, weights)])
    return gp.GlobalBatchIterDataset(rows, batch_size)


def make_olmo_loader(
    paths,
    directory,
    thread_count,
    dtype=np.uint16,
    row_length=jobs.ROW_LENGTH,
    batch_size=jobs.BATCH_SIZE,
):
    """Returns batches with document lengths, but no targets, IDs or positions."""
    from olmo_core import data

    for name in "olmo_core", "urllib3":
        logging.getLogger(name).setLevel(logging.ERROR)
    dataset = data.NumpyFSLDataset(
        *paths,
        sequence_length=row_length,
        pad_token_id=0,
        eos_token_id=corpus.EOS_ID,
        vocab_size=corpus.VOCABULARY_SIZE,
        dtype=np.dtype(dtype).type,
        generate_doc_lengths=True,
    )
    dataset.work_dir = Path(directory, "olmo")
    loader = data.NumpyFSLDataLoader(
        dataset,
        global_batch_size=batch_size * row_length,
        collator=data.DataCollator(pad_token_id=0),
        work_dir=dataset.work_dir,
        num_threads=thread_count,
    )
    loader.reshuffle(epoch=1)
    return loader


def write_corpora(directory, lengths, corpus_count):
    """Splits the documents into `corpus_count` token files, and returns their paths."""
    paths = []
    for index, corpus_lengths in enumerate(np.array_split(lengths, corpus_count)):
        path = f"{directory}/{corpus_count}-{index}.bin"
        corpus.generate_tokens(corpus_lengths).tofile(path)
        paths.append(path)
    return paths


def measure_many_corpora(workloads):
    timing.print_header(
        "From the page cache",
        ["Corpora", "million tokens per second", "slowdown over one corpus"],
    )
    corpus_counts = (1, 30, 2000)
    batch_count = workloads.scale_count(1000)
    lengths = workloads.sample_web_lengths(token_count=200_000_000)
    with tempfile.TemporaryDirectory() as directory:
        mixture_jobs = []
        for corpus_count in corpus_counts:
            paths = write_corpora(directory, lengths, corpus_count)
            iterator = iter(make_mixture_batches(paths))
            mixture_jobs.append(timing.make_advance_job(iterator, batch_count))
        medians = timing.time_jobs(*mixture_jobs)
    for corpus_count, seconds in zip(corpus_counts, medians):
        timing.print_row(
            f"{corpus_count:,}",
            timing.format_millions(batch_count * jobs.TOKENS_PER_BATCH / seconds),
            f"{seconds / medians[0]:.2f}",
        )


def write_sparse_files(directory, file_count, tokens_per_file):
    """Writes uint32 token files that are sparse after a first page of documents."""
    first_page = corpus.generate_tokens(np.full(4, 250)).astype(np.uint32)
    for index in range(file_count):
        with open(f"{directory}/{index}.npy", "wb") as file:
            file.write(first_page.data)
            file.truncate(4 * tokens_per_file)


def make_startup_jobs(directory, token_count):
    """Returns three jobs that each open the sparse files in `directory`.

    They read the first batch, one batch after a restore at `3 * token_count` tokens,
    and the first 500 batches.
    """

    def make_iterator(**options):
        rows = make_token_rows(
            f"{directory}/*.npy", np.uint32, num_epochs=4, row_length=SPARSE_ROW_LENGTH
        )
        return iter(gp.GlobalBatchIterDataset(rows, jobs.BATCH_SIZE, **options))

    state = make_iterator(start_row=3 * token_count // SPARSE_ROW_LENGTH).get_state()

    def read_first_batch():
        next(make_iterator())

    def read_restored_batch():
        iterator = make_iterator()
        iterator.set_state(state)
        next(iterator)

    def read_many_batches():
        timing.make_advance_job(make_iterator(), 500)()

    return read_first_batch, read_restored_batch, read_many_batches


def measure_startup(workloads):
    timing.print_header(
        f"{SPARSE_FILE_COUNT:,} files, in rows of {SPARSE_ROW_LENGTH:,}",
        [
            "Tokens",
            "seconds from paths to the first batch",
            "after a restore",
            "peak MB",
        ],
    )
    file_count = workloads.scale_count(SPARSE_FILE_COUNT)
    for tokens_per_file in 15_000_000, 1_500_000_000:
        token_count = file_count * tokens_per_file
        with tempfile.TemporaryDirectory() as directory:
            write_sparse_files(directory, file_count, tokens_per_file)
            *timed_jobs, traced_job = make_startup_jobs(directory, token_count)
            medians = timing.time_jobs(*timed_jobs, round_count=3)
            timing.print_row(
                f"{token_count / 1e12:g}T",
                *(f"{seconds:.2f}" for seconds in medians),
                f"{timing.trace_peak_bytes(traced_job) / 1e6:.0f}",
            )


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        measure_many_corpora,
        measure_startup,
    )
