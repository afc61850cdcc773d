"""Times object storage under a rate limit and with slow replies, beside OLMo-core."""

import functools
import itertools
import multiprocessing
import tempfile
import time
from concurrent import futures

from benchmarks import jobs, pretraining, storage, timing
from benchmarks.workloads import run_benchmarks
from tests.range_server import BENCHMARK_RATE_LIMIT

LATENCY = 0.03
OLMO_THREAD_COUNT = 16
RATE_LIMIT_SECONDS = 15
OPENING_THREAD_COUNT = 64


def make_our_loader(urls, directory):
    return pretraining.make_mixture_batches(urls)


def make_olmo_loader(urls, directory):
    import torch

    torch.set_num_threads(1)
    return pretraining.make_olmo_loader(urls, directory, OLMO_THREAD_COUNT)


LOADERS = {"ours": make_our_loader, "OLMo-core": make_olmo_loader}


def write_corpora(workloads, directory, corpus_count, token_count=100_000_000):
    """Returns the files' paths relative to `directory`, each with a leading slash."""
    lengths = workloads.sample_web_lengths(token_count=token_count)
    paths = pretraining.write_corpora(directory, lengths, corpus_count)
    return [path.removeprefix(directory) for path in paths]


def count_batches(make_loader, urls, barrier, counter, parent_directory):
    """Counts batches in `counter`, in a process that its parent terminates."""
    with tempfile.TemporaryDirectory(dir=parent_directory) as directory:
        loader = make_loader(urls, directory)
        barrier.wait()
        for _ in loader:
            with counter.get_lock():
                counter.value += 1


def measure_under_rate_limit(make_loader, directory, paths, process_count, seconds):
    """Returns the cells of a table row."""
    context = multiprocessing.get_context("spawn")
    barrier, counter = context.Barrier(process_count + 1), context.Value("i")
    with storage.start_server(directory, LATENCY, "rate_limit") as server:
        urls = [server.url + path for path in paths]
        arguments = (make_loader, urls, barrier, counter, directory)
        processes = [
            context.Process(target=count_batches, args=arguments, daemon=True)
            for _ in range(process_count)
        ]
        for process in processes:
            process.start()
        barrier.wait(timeout=300)
        initial_counts = server.count_requests()
        time.sleep(seconds)
        accepted_count, rejected_count = server.count_requests() - initial_counts
        row_count = counter.value * jobs.BATCH_SIZE
        failed_count = sum(bool(process.exitcode) for process in processes)
        for process in processes:
            process.terminate()
            process.join()
    # The server's token bucket starts with one second of requests.
    allowed_count = BENCHMARK_RATE_LIMIT * (seconds + 1)
    return (
        f"{row_count / seconds:.0f}",
        f"{accepted_count / allowed_count:.0%}",
        f"{rejected_count / (accepted_count + rejected_count):.0%}",
        failed_count,
    )


def measure_rate_limit(workloads):
    timing.print_header(
        f"A limit of {BENCHMARK_RATE_LIMIT} requests a second",
        ["Loader", "processes", "rows a second", "limit used", "rejected", "crashed"],
    )
    seconds = workloads.scale_count(RATE_LIMIT_SECONDS)
    with tempfile.TemporaryDirectory() as directory:
        paths = write_corpora(workloads, directory, 1)
        for count, name in itertools.product((1, 4), LOADERS):
            arguments = (LOADERS[name], directory, paths, count, seconds)
            timing.print_row(name, count, *measure_under_rate_limit(*arguments))


def measure_slow_tail(workloads):
    timing.print_header(
        "Million tokens per second",
        ["Loader", "no fault", "1% of replies take 2 s", "ratio"],
    )
    with (
        tempfile.TemporaryDirectory() as directory,
        storage.start_server(directory, LATENCY) as healthy_server,
        storage.start_server(directory, LATENCY, "slow_tail") as slow_server,
    ):
        paths = write_corpora(workloads, directory, 1)
        for name, make_loader in LOADERS.items():
            factories = {
                server: functools.partial(
                    make_loader, [server.url + path for path in paths], directory
                )
                for server in (healthy_server, slow_server)
            }
            rates = storage.measure_median_rates(factories).values()
            healthy, slow = (rate.tokens_per_second for rate in rates)
            cells = map(timing.format_millions, (healthy, slow))
            timing.print_row(name, *cells, timing.format_ratio(slow, healthy))


def measure_opening(workloads):
    timing.print_header(
        f"Opening on {OPENING_THREAD_COUNT} threads", ["Corpora", "seconds"]
    )
    with (
        tempfile.TemporaryDirectory() as directory,
        storage.serve_directory(directory, LATENCY) as base_url,
        futures.ThreadPoolExecutor(OPENING_THREAD_COUNT) as pool,
    ):
        paths = write_corpora(workloads, directory, workloads.scale_count(2000))
        urls = [base_url + path for path in paths]
        seconds = timing.time_job(
            lambda: list(pool.map(pretraining.make_token_rows, urls))
        )
        timing.print_row(f"{len(urls):,}", f"{seconds:.1f}")


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        measure_rate_limit,
        measure_slow_tail,
        measure_opening,
        peers=["ai2-olmo-core", "obstore"],
    )
