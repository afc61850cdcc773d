"""Times the planning of the indexed packers, and measures the size of their index."""

import functools
import itertools
import tempfile
from pathlib import Path

import grain
import numpy as np

import grain_packing as gp
from benchmarks import timing
from benchmarks.workloads import run_benchmarks

PACKER_CLASSES = (gp.ConcatThenSplitMapDataset, gp.BinPackMapDataset)


def build_index(packer_class, lengths_by_feature):
    """Builds one epoch's index in a temporary directory. Returns its size in bytes."""
    with tempfile.TemporaryDirectory() as directory:
        rows = packer_class(
            grain.MapDataset.range(len(lengths_by_feature["x"])),
            lengths=lengths_by_feature,
            length_struct=dict.fromkeys(lengths_by_feature, 2048),
            num_epochs=1,
            cache_dir=directory,
        )
        rows.pieces(0)
        return sum(path.stat().st_size for path in Path(directory).iterdir())


def generate_index_jobs(lengths):
    """Yields the first two cells of a table row, and its `build_index` job."""
    lengths = lengths.clip(1, 2048).astype(np.int32)
    feature_sets = [{"x": lengths}, {"x": lengths, "y": lengths[::-1] // 4}]
    cases = itertools.product(PACKER_CLASSES, feature_sets)
    for packer_class, features in cases:
        labels = (f"`{packer_class.__name__}`", len(features))
        yield labels, functools.partial(build_index, packer_class, features)


def measure_index_building(workloads):
    timing.print_header(
        "Building an index of 2M documents, per document",
        ["Packer", "features", "ns", "bytes on disk", "peak bytes"],
    )
    lengths = workloads.sample_web_lengths(document_count=2_000_000)
    for labels, job in generate_index_jobs(lengths):
        (seconds,) = timing.time_jobs(job, round_count=1)
        totals = (seconds * 1e9, job(), timing.trace_peak_bytes(job))
        timing.print_row(*labels, *(f"{total / len(lengths):.0f}" for total in totals))


if __name__ == "__main__":
    run_benchmarks(__doc__, measure_index_building)
