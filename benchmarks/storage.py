"""Times the pipeline from files to batches, on a cold disk and on object storage."""

import contextlib
import gc
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import grain_packing as gp
from benchmarks import corpus, jobs, timing
from benchmarks.workloads import run_benchmarks

COLD_TOKEN_COUNT = 3_800_000_000
MAX_ROUND_SECONDS = 4
ROUND_COUNT = 3
LATENCIES = (0.005, 0.03, 0.1)


class ReadRate(NamedTuple):
    tokens_per_second: float
    disk_bytes_per_token: float


def evict_from_page_cache(paths):
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def get_disk_bytes_read():
    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def measure_rate(batches, max_token_count=np.inf):
    """Reads `batches` for `MAX_ROUND_SECONDS`, or up to `max_token_count` tokens."""
    initial_disk_bytes = get_disk_bytes_read()
    token_count = 0
    start_time = time.perf_counter()
    for _ in batches:
        token_count += jobs.TOKENS_PER_BATCH
        is_timed_out = time.perf_counter() - start_time > MAX_ROUND_SECONDS
        if is_timed_out or token_count >= max_token_count:
            break
    seconds = time.perf_counter() - start_time
    disk_bytes = get_disk_bytes_read() - initial_disk_bytes
    return ReadRate(token_count / seconds, disk_bytes / token_count)


def measure_median_rates(factories, cold_paths=(), max_token_count=np.inf):
    """Returns the median `ReadRate` of each pipeline, by name.

    Args:
        factories: Functions that return an iterable of batches, by name. Each round
            calls them again, because pages that are still mapped cannot be evicted.
        cold_paths: Files to evict from the page cache before each measurement.
        max_token_count: The number of tokens after which a measurement stops.
    """
    rates_by_name = {name: [] for name in factories}
    for _ in range(ROUND_COUNT):
        for name, make_batches in factories.items():
            gc.collect()
            batches = make_batches()
            evict_from_page_cache(cold_paths)
            rates_by_name[name].append(measure_rate(batches, max_token_count))
            del batches
    return {
        name: ReadRate(*map(statistics.median, zip(*rates)))
        for name, rates in rates_by_name.items()
    }


def print_cold_table(title, rates, peer_name, bytes_per_token):
    timing.print_header(
        title, ["Read by", "million tokens per second", "ratio", "read amplification"]
    )
    peer_throughput = rates[peer_name].tokens_per_second
    for name, rate in rates.items():
        timing.print_row(
            name,
            timing.format_millions(rate.tokens_per_second),
            timing.format_ratio(rate.tokens_per_second, peer_throughput),
            f"{rate.disk_bytes_per_token / bytes_per_token:.1f}",
        )


def pack_shuffled_source(source):
    return jobs.pack_documents(jobs.shuffle_source(source))


def make_megatron_factories(prefix, cache_directory):
    """Returns our `factories` over the Megatron files at `prefix`."""

    def make_indexed_batches():
        rows = jobs.make_indexed_rows(prefix, cache_dir=cache_directory)
        return rows.batch(jobs.BATCH_SIZE)

    return {
        "the stream": lambda: pack_shuffled_source(gp.MegatronDataSource(prefix)),
        "indexed `rows.batch(32)`": make_indexed_batches,
    }


def measure_cold_disk(workloads):
    # A first import in `make_gpt_loader` would pin the file in the page cache.
    corpus.import_megatron_module("gpt_dataset")
    lengths = workloads.sample_web_lengths(token_count=COLD_TOKEN_COUNT)
    peer_name = "`GPTDataset`"
    with tempfile.TemporaryDirectory() as directory:
        prefix = f"{directory}/corpus"
        corpus.write_large_megatron_files(prefix, lengths)
        factories = make_megatron_factories(prefix, f"{directory}/index")
        factories[peer_name] = lambda: jobs.make_gpt_loader(prefix)
        cold_paths = [f"{prefix}.bin", f"{prefix}.idx"]
        rates = measure_median_rates(factories, cold_paths, lengths.sum() // 12)
    title = f"A cold file of {2 * lengths.sum() / 1e9:.1f} GB"
    print_cold_table(title, rates, peer_name, bytes_per_token=2)


class ServerProcess:
    """A running `tests.range_server`."""

    def __init__(self, process):
        self._process = process
        self.url = process.stdout.readline().strip()

    def count_requests(self):
        """Returns the numbers of accepted and of rejected requests so far."""
        print(file=self._process.stdin, flush=True)
        return np.array(self._process.stdout.readline().split(), int)


@contextlib.contextmanager
def start_server(directory, latency, fault_name="none"):
    """Yields a loopback server that delays replies by `latency` seconds.

    The server is a subprocess, and competes with the benchmark for CPU cores.
    """
    arguments = ["-m", "tests.range_server", str(directory), str(latency), fault_name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], **pipes) as process:
        # Downloaded indices are then deleted with `directory`.
        os.environ["XDG_CACHE_HOME"] = str(Path(directory, "cache"))
        yield ServerProcess(process)


@contextlib.contextmanager
def serve_directory(directory, latency):
    """Yields the URL of a server without faults."""
    with start_server(directory, latency) as server:
        yield server.url


def make_remote_factories(url_prefix):
    """Returns `factories` that reuse one open source, because nothing is evicted."""
    documents = jobs.shuffle_source(gp.MegatronDataSource(url_prefix))
    indexed_batches = jobs.make_indexed_rows(url_prefix).batch(jobs.BATCH_SIZE)
    return {
        "the stream": jobs.pack_documents(documents).__iter__,
        "with a `map`": jobs.pack_documents(documents.map(dict)).__iter__,
        "indexed `rows.batch(32)`": indexed_batches.__iter__,
    }


def measure_object_storage(workloads):
    lengths = workloads.sample_web_lengths(token_count=100_000_000)
    timing.print_header(
        "Documents per round trip (and million tokens per second)",
        ["Latency", "the stream", "with a `map`", "indexed `rows.batch(32)`"],
    )
    with tempfile.TemporaryDirectory() as directory:
        corpus.write_large_megatron_files(f"{directory}/corpus", lengths)
        for latency in LATENCIES:
            with serve_directory(directory, latency) as url:
                rates = measure_median_rates(make_remote_factories(f"{url}/corpus"))
            cells = []
            for rate in rates.values():
                document_count = rate.tokens_per_second / lengths.mean() * latency
                throughput = timing.format_millions(rate.tokens_per_second)
                cells.append(f"{document_count:.0f} ({throughput})")
            timing.print_row(f"{latency * 1000:.0f} ms", *cells)


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        measure_cold_disk,
        measure_object_storage,
        peers=["megatron-core", "torch", "obstore"],
    )
