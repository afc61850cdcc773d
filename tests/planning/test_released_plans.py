"""The assignment of examples to rows, on realistic lengths, must stay as released.

Indexed checkpoints are row indices, and version 1 streaming states count rows, so
these digests must never change. `python -m tests.planning.test_released_plans`
adds the digests of new cases.
"""

import hashlib
import json
import math
import statistics
from pathlib import Path

import numpy as np
import pytest

import grain_packing as gp
from tests.helpers import NO_THREADS, make_map_dataset

FIXTURE_PATH = Path(__file__).parents[1] / "fixtures" / "plans.json"
# The (median, sigma) of log-normal document lengths.
LENGTH_DISTRIBUTIONS = {"short": (140, 0.36), "web": (250, 1.06), "medium": (600, 0.8)}


def sample_log_normal_lengths(median, sigma, count, seed=0):
    """Samples `count` lengths from raw bits, since NumPy's distributions may change."""
    quantiles = (np.random.PCG64(seed).random_raw(count) >> 12) / 2**52
    normal = statistics.NormalDist(math.log(median), sigma)
    return [
        math.ceil(math.exp(normal.inv_cdf(quantile))) for quantile in quantiles.tolist()
    ]


def make_indexed_elements(lengths):
    """Returns elements whose tokens all equal the element index, modulo 2**15."""
    return [
        {
            name: np.full(length, element_index % 2**15, np.int16)
            for name, length in zip(lengths, element_lengths)
        }
        for element_index, element_lengths in enumerate(zip(*lengths.values()))
    ]


def compute_digest(rows):
    hasher = hashlib.sha256()
    for row in rows:
        for key in sorted(row):
            hasher.update(row[key].tobytes())
    return hasher.hexdigest()[:24]


def make_case(cls, distribution, length, element_count=3000, features="x", **options):
    def make_rows():
        lengths = {
            name: sample_log_normal_lengths(
                *LENGTH_DISTRIBUTIONS[distribution], element_count, seed
            )
            for seed, name in enumerate(features)
        }
        parent = make_map_dataset(make_indexed_elements(lengths))
        length_struct = dict.fromkeys(features, length)
        if cls in (gp.ConcatThenSplitIterDataset, gp.BinPackIterDataset):
            return cls(parent, length_struct=length_struct, **options)
        dataset = cls(parent, lengths=lengths, length_struct=length_struct, **options)
        return dataset[:: max(1, len(dataset) // 150)].to_iter_dataset(NO_THREADS)

    option_text = "".join(f", {key}={value}" for key, value in options.items())
    data_text = f"{element_count} {distribution} {features}"
    return f"{cls.__name__}, {data_text}, L={length}{option_text}", make_rows


def generate_cases():
    for distribution in LENGTH_DISTRIBUTIONS:
        for length in (512, 2048, 8192, 32768):
            yield make_case(
                gp.BinPackIterDataset, distribution, length, overlong="split"
            )
            yield make_case(
                gp.BinPackMapDataset, distribution, length, overlong="split"
            )
    for cls in (gp.BinPackIterDataset, gp.BinPackMapDataset):
        yield make_case(cls, "short", 2048, 20_000)
        yield make_case(cls, "short", 8192, 20_000, seed=3)
        yield make_case(cls, "web", 8192, overlong="truncate", max_sequences_per_bin=16)
        yield make_case(
            cls, "web", 2048, overlong="drop", pack_alignment_struct={"x": 8}
        )
        yield make_case(cls, "medium", 2048, 6000, "xy", overlong="split")
    # Best fit is just within, then just outside, its tolerance of the row count's
    # lower bound.
    yield make_case(gp.BinPackMapDataset, "short", 5888, 40_000)
    yield make_case(gp.BinPackMapDataset, "short", 6144, 40_000)
    for cls in (gp.ConcatThenSplitIterDataset, gp.ConcatThenSplitMapDataset):
        yield make_case(cls, "web", 512, split_full_length_features=False)
        yield make_case(cls, "web", 2048, max_sequences_per_bin=6)
        yield make_case(cls, "medium", 8192, features="xy")
        yield make_case(cls, "short", 32768)
    for cls in (gp.ConcatThenSplitMapDataset, gp.BinPackMapDataset):
        split_options = {"overlong": "split"} if cls is gp.BinPackMapDataset else {}
        epoch_options = {"num_epochs": 2, "seed": 7} | split_options
        for length in (512, 2048, 32768):
            yield make_case(cls, "web", length, **epoch_options)
        yield make_case(
            cls, "web", 8192, 20_000, max_sequences_per_bin=16, **epoch_options
        )
        yield make_case(
            cls, "medium", 2048, features="xy", max_sequences_per_bin=3, **epoch_options
        )
    # Row filling is just outside, then just within, its tolerance of the row count's
    # lower bound. In the last case, worst-fit assignment must skip rows that are full
    # in one feature.
    capped_options = {"max_sequences_per_bin": 13, "num_epochs": 1, "overlong": "split"}
    yield make_case(gp.BinPackMapDataset, "short", 2072, 10_000, **capped_options)
    yield make_case(gp.BinPackMapDataset, "short", 2080, 10_000, **capped_options)
    yield make_case(
        gp.BinPackMapDataset, "medium", 2048, features="xyz", **capped_options
    )


CASES = dict(generate_cases())


@pytest.mark.parametrize("name", CASES)
def test_rows_match_released_digest(name):
    assert compute_digest(CASES[name]()) == json.loads(FIXTURE_PATH.read_text())[name]


if __name__ == "__main__":
    digests = json.loads(FIXTURE_PATH.read_text())
    digests |= {
        name: compute_digest(make_rows())
        for name, make_rows in CASES.items()
        if name not in digests
    }
    FIXTURE_PATH.write_text(json.dumps(digests, indent=1) + "\n")
