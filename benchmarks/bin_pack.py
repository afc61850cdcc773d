"""Times BinPackIterDataset against Grain's best-fit packer and TRL's pack_dataset."""

import grain
import numpy as np

import grain_packing as gp
from benchmarks import timing
from benchmarks.workloads import make_documents, make_unthreaded_parent, run_benchmarks


def make_packer(elements, row_length):
    parent = make_unthreaded_parent(elements)
    return gp.BinPackIterDataset(parent, length_struct={"x": row_length})


def make_grain_packer(elements, row_length):
    return grain.experimental.BestFitPackIterDataset(
        make_unthreaded_parent(elements),
        length_struct={"x": row_length},
        num_packing_bins=128,
    )


def make_trl_job(elements, row_length):
    """Returns a job that packs an Arrow table with TRL and returns the rows."""
    import datasets
    from trl.data_utils import pack_dataset

    datasets.disable_progress_bars()
    dataset = datasets.Dataset.from_dict({"x": [element["x"] for element in elements]})
    return lambda: list(pack_dataset(dataset, row_length, "bfd").with_format("numpy"))


def compute_padding_fraction(rows, elements, row_length):
    """Also asserts that `rows` hold the same tokens as `elements`."""
    row_tokens = [np.asarray(row["x"]) for row in rows]
    tokens = np.concatenate([element["x"] for element in elements])
    actual_counts = np.bincount(np.concatenate(row_tokens))
    assert np.array_equal(actual_counts[1:], np.bincount(tokens)[1:])
    return 1 - len(tokens) / len(row_tokens) / row_length


def measure_peers(workloads):
    timing.print_header(
        "Padding, and speedup over each peer",
        ["Workload", "L", "padding", "Grain's", "TRL's", "to Grain", "to TRL"],
    )
    for name, lengths in workloads.sample_lengths("short", "web").items():
        row_lengths = (512, 2048) if np.median(lengths) < 200 else (2048,)
        for row_length in row_lengths:
            elements = make_documents(lengths.clip(1, row_length))
            our_rows = make_packer(elements, row_length)
            grain_rows = make_grain_packer(elements, row_length)
            trl_job = make_trl_job(elements, row_length)
            padding_cells = [
                f"{compute_padding_fraction(rows, elements, row_length):.3%}"
                for rows in (our_rows, grain_rows, trl_job())
            ]
            seconds, grain_seconds, trl_seconds = timing.time_jobs(
                timing.make_consume_job(our_rows),
                timing.make_consume_job(grain_rows),
                trl_job,
            )
            timing.print_row(
                name,
                row_length,
                *padding_cells,
                timing.format_speedup(seconds, grain_seconds),
                timing.format_speedup(seconds, trl_seconds),
            )


if __name__ == "__main__":
    run_benchmarks(__doc__, measure_peers, peers=["trl"])
