"""Times token rows beside OLMo-core, over dtypes, row lengths and file counts."""

import contextlib
import functools
import gc
import itertools
import math
import os
import shutil
import statistics
import tempfile
import time
from typing import NamedTuple

import numpy as np

from benchmarks import corpus, pretraining, storage, timing
from benchmarks.workloads import run_benchmarks

TOKEN_COUNT = 200_000_000
TOKENS_PER_BATCH = 2**18
ROW_LENGTH = 8192
ROUND_COUNT = 5


class FileLayout(NamedTuple):
    dtype: str = "uint32"
    file_count: int = 64
    corpus_count: int = 8


class Medium(NamedTuple):
    """Where the files are read from, and the limits of one measurement.

    Attributes:
        title: The name in the table.
        thread_counts: OLMo-core runs with the fastest of these.
        max_seconds: The time after which a measurement stops.
        max_share: The share of the tokens after which it stops.
        is_cold: Whether the files are first evicted from the page cache.
        latency: If set, the files are served over HTTP with this delay, in seconds.
    """

    title: str
    thread_counts: tuple[int, ...]
    max_seconds: float
    max_share: float = 0.9
    is_cold: bool = False
    latency: float | None = None


class TokenFiles(NamedTuple):
    directory: str
    paths: list[str]
    layout: FileLayout
    token_count: int


PAGE_CACHE = Medium("the page cache", (0, 4), 0.35)
COLD_DISK = Medium("a cold disk", (0, 4, 16), 0.45, max_share=0.25, is_cold=True)
OBJECT_STORAGE = Medium("object storage at 30 ms", (16, 64), 1.5, latency=0.03)


@contextlib.contextmanager
def create_token_files(workloads, layout):
    lengths = workloads.sample_web_lengths(token_count=TOKEN_COUNT)
    with tempfile.TemporaryDirectory() as directory:
        paths = [f"{directory}/{index}.npy" for index in range(layout.file_count)]
        for path, file_lengths in zip(paths, np.array_split(lengths, len(paths))):
            corpus.generate_tokens(file_lengths).astype(layout.dtype).tofile(path)
        # Otherwise the kernel would write them back during the first measurements.
        os.sync()
        yield TokenFiles(directory, paths, layout, lengths.sum())


@contextlib.contextmanager
def open_medium(files, medium):
    """Yields the paths or URLs of `files` on `medium`."""
    # A file that was just written is not always in the page cache.
    for path in () if medium.is_cold else files.paths:
        with open(path, "rb") as file, open(os.devnull, "wb") as sink:
            shutil.copyfileobj(file, sink)
    if medium.latency is None:
        yield files.paths
        return
    with storage.serve_directory(files.directory, medium.latency) as base_url:
        yield [path.replace(files.directory, base_url) for path in files.paths]


def measure_rate(make_loader, files, medium):
    """Returns the tokens per second of a new loader, from its first read on."""
    gc.collect()
    loader = make_loader()
    if medium.is_cold:
        storage.evict_from_page_cache(files.paths)
    max_batch_count = math.ceil(medium.max_share * files.token_count / TOKENS_PER_BATCH)
    token_count = 0
    start_time = time.perf_counter()
    for _ in itertools.islice(loader, max_batch_count):
        token_count += TOKENS_PER_BATCH
        seconds = time.perf_counter() - start_time
        if seconds > medium.max_seconds:
            break
    return token_count / seconds


def compare_loaders(files, medium, row_length=ROW_LENGTH):
    """Prints a table row. OLMo-core's first round is its best thread count's."""
    import torch

    torch.set_num_threads(1)
    dtype, file_count, corpus_count = files.layout
    shape = (dtype, row_length, TOKENS_PER_BATCH // row_length)
    with open_medium(files, medium) as paths:
        corpus_paths = [paths[index::corpus_count] for index in range(corpus_count)]

        def measure_ours():
            make_loader = pretraining.make_mixture_batches
            factory = functools.partial(make_loader, corpus_paths, *shape)
            return measure_rate(factory, files, medium)

        def measure_peer(thread_count):
            arguments = (paths, files.directory, thread_count, *shape)
            factory = functools.partial(pretraining.make_olmo_loader, *arguments)
            return measure_rate(factory, files, medium)

        first_rates = {count: measure_peer(count) for count in medium.thread_counts}
        thread_count = max(first_rates, key=first_rates.get)
        peer_rates, our_rates = [first_rates[thread_count]], [measure_ours()]
        for _ in range(ROUND_COUNT - 1):
            peer_rates.append(measure_peer(thread_count))
            our_rates.append(measure_ours())
    our_rate, peer_rate = map(statistics.median, (our_rates, peer_rates))
    timing.print_row(
        medium.title,
        dtype,
        f"{row_length:,}",
        f"{file_count:,} ({corpus_count})",
        timing.format_millions(our_rate),
        f"{timing.format_millions(peer_rate)} ({thread_count})",
        timing.format_ratio(our_rate, peer_rate),
    )


def print_header():
    columns = ["From", "dtype", "row length", "files (corpora)"]
    timing.print_header(
        "Million tokens per second", [*columns, "ours", "OLMo-core (threads)", "ratio"]
    )


def measure_typical_run(workloads):
    print_header()
    with create_token_files(workloads, FileLayout()) as files:
        for medium in PAGE_CACHE, COLD_DISK, OBJECT_STORAGE:
            compare_loaders(files, medium._replace(max_seconds=2 * medium.max_seconds))


def measure_row_lengths(workloads):
    print_header()
    with create_token_files(workloads, FileLayout()) as files:
        for medium in PAGE_CACHE, COLD_DISK:
            for row_length in 512, 2048, 32768, 131072:
                compare_loaders(files, medium, row_length)


def measure_file_layouts(workloads):
    print_header()
    for layout in (
        FileLayout(dtype="uint16"),
        FileLayout(file_count=1, corpus_count=1),
        FileLayout(file_count=1024, corpus_count=64),
    ):
        with create_token_files(workloads, layout) as files:
            for medium in PAGE_CACHE, COLD_DISK:
                compare_loaders(files, medium)


def measure_object_storage(workloads):
    print_header()
    with create_token_files(workloads, FileLayout()) as files:
        for row_length in 2048, 131072:
            compare_loaders(files, OBJECT_STORAGE, row_length)


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        measure_typical_run,
        measure_row_lengths,
        measure_file_layouts,
        measure_object_storage,
        peers=["ai2-olmo-core", "torch", "obstore"],
    )
