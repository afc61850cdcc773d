"""The command line, documents and parent datasets that the benchmarks share."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import grain
import numpy as np

import grain_packing as gp
from benchmarks import timing

NO_THREADS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
# The median and sigma of log-normal lengths, and a document count that is large
# enough for stable timings.
LENGTH_DISTRIBUTIONS = {
    "short": (140, 0.36, 20_000),
    "web": (250, 1.06, 20_000),
    "long": (3500, 1.3, 2_000),
}


def run_benchmarks(description, *benchmarks, peers=()):
    """Parses the command line, and runs the benchmarks that it selects.

    Args:
        description: The text of `--help`.
        *benchmarks: Functions of a `Workloads`. `--only NAME` selects `measure_NAME`.
        peers: Names of the distributions whose versions are printed.
    """
    benchmarks_by_name = {
        benchmark.__name__.removeprefix("measure_"): benchmark
        for benchmark in benchmarks
    }
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--lengths",
        nargs="+",
        type=Path,
        default=[],
        help="files with one line per document: its length, or lengths to sum",
    )
    parser.add_argument(
        "--scale", type=float, default=1, help="multiplier of the input sizes"
    )
    parser.add_argument("--only", choices=benchmarks_by_name, help="run one benchmark")
    arguments = parser.parse_args()
    timing.print_versions(*peers)
    for name, benchmark in benchmarks_by_name.items():
        if arguments.only in (None, name):
            benchmark(Workloads(arguments.lengths, arguments.scale))


@dataclasses.dataclass(frozen=True)
class Workloads:
    """Samples document lengths with a fixed seed.

    Attributes:
        length_paths: Files of lengths that replace `LENGTH_DISTRIBUTIONS`.
        scale: The multiplier of every input size.
    """

    length_paths: Sequence[Path] = ()
    scale: float = 1

    def scale_count(self, count):
        return max(1, round(count * self.scale))

    def sample_lengths(self, *names, document_count=None, token_count=None):
        """Returns an array of document lengths for each workload, by name.

        Args:
            *names: Keys of `LENGTH_DISTRIBUTIONS`. The default is all of them.
            document_count: The size of each array, before scaling.
            token_count: Alternatively, its approximate sum, before scaling.
        """

        def compute_sample_size(mean_length, default_count):
            if token_count:
                return self.scale_count(token_count / mean_length)
            return self.scale_count(document_count or default_count)

        rng = np.random.default_rng(0)
        lengths_by_name = {}
        for path in self.length_paths:
            lengths = np.loadtxt(path, dtype=np.int64, ndmin=2, encoding="utf-8-sig")
            # Grain gives an empty document a segment ID, so its rows would differ.
            lengths = lengths.sum(axis=1)[lengths.any(axis=1)]
            default_count = min(20_000, 15_000_000 / lengths.mean())
            size = compute_sample_size(lengths.mean(), default_count)
            lengths_by_name[path.stem] = rng.choice(lengths, size)
        if lengths_by_name:
            return lengths_by_name

        for name in names or LENGTH_DISTRIBUTIONS:
            median, sigma, default_count = LENGTH_DISTRIBUTIONS[name]
            size = compute_sample_size(median * np.exp(sigma**2 / 2), default_count)
            lengths = rng.lognormal(np.log(median), sigma, size)
            lengths_by_name[name] = lengths.astype(np.int64).clip(min=1)
        return lengths_by_name

    def sample_web_lengths(self, **size_options):
        """Returns one array: web lengths, or those of the first of `length_paths`."""
        return next(iter(self.sample_lengths("web", **size_options).values()))


def make_documents(lengths, features=("x",)):
    rng = np.random.default_rng(1)
    return [
        {name: rng.integers(1, 50_000, length, np.int32) for name in features}
        for length in lengths
    ]


def make_packer_pair(parent, features=("x",), **options):
    """Returns this package's concat-then-split of `parent`, and Grain's."""
    options.setdefault("length_struct", dict.fromkeys(features, 2048))
    return [
        package.ConcatThenSplitIterDataset(parent, **options)
        for package in (gp, grain.experimental)
    ]


def make_unthreaded_parent(source):
    return grain.MapDataset.source(source).to_iter_dataset(NO_THREADS)


class ListIterDataset(grain.IterDataset):
    """A parent with negligible overhead, which isolates the cost of the packer."""

    def __init__(self, elements):
        super().__init__()
        self._elements = elements

    def __iter__(self):
        return _ListIterator(self._elements)


class _ListIterator(grain.DatasetIterator):
    def __init__(self, elements):
        super().__init__()
        self._elements = elements
        self._index = 0

    def __next__(self):
        try:
            element = self._elements[self._index]
        except IndexError:
            raise StopIteration from None
        self._index += 1
        return element

    def get_state(self):
        return {"index": self._index}

    def set_state(self, state):
        self._index = state["index"]
