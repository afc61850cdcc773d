"""Measures time and memory, and prints the results as Markdown tables."""

import collections
import functools
import gc
import importlib.metadata
import itertools
import platform
import statistics
import time
import tracemalloc


def consume(iterable):
    collections.deque(iterable, maxlen=0)


def make_consume_job(iterable):
    """Returns a job that iterates over all of `iterable`."""
    return functools.partial(consume, iterable)


def make_advance_job(iterator, count):
    """Returns a job that consumes the next `count` items of `iterator`."""
    return lambda: consume(itertools.islice(iterator, count))


def time_job(job):
    """Returns the wall time of `job()`, in seconds."""
    start_time = time.perf_counter()
    job()
    return time.perf_counter() - start_time


def time_jobs(*jobs, round_count=5):
    """Returns each job's median seconds over `round_count` rounds, after a warm-up.

    Each round runs every job once, so that system noise affects all jobs equally.
    """
    for job in jobs:
        job()
    samples_by_job = [[] for _ in jobs]
    for _ in range(round_count):
        for samples, job in zip(samples_by_job, jobs):
            gc.collect()
            samples.append(time_job(job))
    return list(map(statistics.median, samples_by_job))


def time_datasets(*datasets, round_count=5):
    """Returns the median seconds of a full iteration over each of `datasets`."""
    return time_jobs(*map(make_consume_job, datasets), round_count=round_count)


def trace_peak_bytes(job):
    """Returns the peak size of the Python and NumPy allocations of `job()`."""
    tracemalloc.start()
    job()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes


def format_ratio(numerator, denominator):
    ratio = numerator / denominator
    return f"{ratio:.2f}" if ratio < 2 else f"{ratio:.1f}"


def format_speedup(seconds, baseline_seconds):
    return format_ratio(baseline_seconds, seconds)


def format_millions(value):
    return f"{value / 1e6:.3g}"


def print_versions(*peers):
    names = ("grain", "numpy", *peers)
    versions = [f"{name} {importlib.metadata.version(name)}" for name in names]
    print(f"Python {platform.python_version()}, {', '.join(versions)}")


def print_header(title, columns):
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
