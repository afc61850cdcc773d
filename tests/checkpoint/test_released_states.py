"""States saved by a released version must restore the same rows in every later one.

Never change an entry in `fixtures/`. `python -m tests.checkpoint.test_released_states`
adds the entries that the current format version lacks.
"""

import contextlib
import hashlib
import json
from pathlib import Path

import grain
import pytest

import grain_packing as gp
from grain_packing._src.checkpoint import stream_state as checkpoint
from tests.helpers import (
    NO_THREADS,
    make_documents,
    make_map_dataset,
    restore_iterator,
    to_comparable,
)
from tests.planning.test_released_plans import (
    make_indexed_elements,
    sample_log_normal_lengths,
)

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
ROWS_BEFORE_CHECKPOINT = 37


def make_source(element_count):
    """Computes lengths arithmetically, since NumPy's random streams may change."""
    return make_map_dataset(
        make_documents([(i * i * 31 + i * 7) % 53 + 12 for i in range(element_count)])
    )


def add_features(index, element):
    return {"x": element["x"], "y": element["x"][: index * 5 % 41], "id": index}


def make_streaming_factory(dataset_class, length=64, **options):
    return lambda: dataset_class(
        make_source(900), length_struct={"x": length}, **options
    )


def make_multi_feature_factory(dataset_class, **options):
    parent = make_source(900).map_with_index(add_features).to_iter_dataset()
    length_struct = {"x": 60, "y": 32, "id": 3}
    return lambda: dataset_class(
        parent.map(dict), length_struct=length_struct, meta_features=["id"], **options
    )


def make_indexed_factory(dataset_class, parent, length_struct, **options):
    def make_dataset():
        lengths = gp.measure_lengths(parent, length_struct)
        rows = dataset_class(
            parent, lengths=lengths, length_struct=length_struct, **options
        )
        return rows[:200].to_iter_dataset(NO_THREADS)

    return make_dataset


def make_log_normal_factory(dataset_class, median, **options):
    parent = make_map_dataset(
        make_indexed_elements(
            {"x": sample_log_normal_lengths(median, 1, 720_000 // median)}
        )
    )
    return lambda: dataset_class(parent, length_struct={"x": 2048}, **options)


def make_failing_parent_factory(dataset_class, **options):
    def fail_on_corrupt_element(element):
        if element["x"][0] == 2133:
            raise OSError("corrupt")
        return element

    parent = make_source(900).to_iter_dataset().map(fail_on_corrupt_element)
    return lambda: dataset_class(parent, length_struct={"x": 64}, **options)


def make_mixture_dataset():
    corpora = {"a": make_source(300), "b": make_source(500).shuffle(1)}
    parent = grain.IterDataset.mix(
        {name: corpus.to_iter_dataset() for name, corpus in corpora.items()},
        {"a": 1, "b": 2},
    )
    return gp.ConcatThenSplitIterDataset(parent, length_struct={"x": 64})


DATASETS = {
    "concat_then_split": make_streaming_factory(gp.ConcatThenSplitIterDataset),
    "concat_then_split, waiting rows": make_streaming_factory(
        gp.ConcatThenSplitIterDataset, 46, split_full_length_features=False
    ),
    "concat_then_split, several features": make_multi_feature_factory(
        gp.ConcatThenSplitIterDataset
    ),
    "bin_pack": make_streaming_factory(gp.BinPackIterDataset, num_packing_bins=32),
    "bin_pack, several features": make_multi_feature_factory(
        gp.BinPackIterDataset, num_packing_bins=16, overlong="split", seed=5
    ),
    "concat_then_split, past an error": make_failing_parent_factory(
        gp.ConcatThenSplitIterDataset
    ),
    "concat_then_split, mixed": make_mixture_dataset,
    "bin_pack, past an error": make_failing_parent_factory(
        gp.BinPackIterDataset, num_packing_bins=8
    ),
    "bin_pack, realistic": make_log_normal_factory(
        gp.BinPackIterDataset, 600, overlong="drop"
    ),
    "bin_pack, inside an example": make_log_normal_factory(
        gp.BinPackIterDataset, 9000, overlong="split", num_packing_bins=8
    ),
    "indexed concat_then_split": make_indexed_factory(
        gp.ConcatThenSplitMapDataset, make_source(900), {"x": 64}
    ),
    "indexed bin_pack": make_indexed_factory(
        gp.BinPackMapDataset, make_source(20_000), {"x": 100}
    ),
    "indexed bin_pack, several features": make_indexed_factory(
        gp.BinPackMapDataset,
        make_source(3000).map_with_index(add_features),
        {"x": 100, "y": 64, "id": 4},
        meta_features=["id"],
    ),
}


def compute_digest(rows):
    return hashlib.sha256(
        json.dumps(to_comparable(rows), sort_keys=True).encode()
    ).hexdigest()


@pytest.mark.parametrize("version", range(1, checkpoint.VERSION + 1))
@pytest.mark.parametrize("name", DATASETS)
def test_released_state_restores_same_remaining_rows(version, name):
    entry = json.loads((FIXTURE_DIRECTORY / f"states_v{version}.json").read_text())[
        name
    ]
    assert (
        compute_digest(restore_iterator(DATASETS[name](), entry["state"]))
        == entry["remaining_rows"]
    )


def make_fixture_entry(dataset):
    iterator, emitted_count = iter(dataset), 0
    while emitted_count < ROWS_BEFORE_CHECKPOINT:
        with contextlib.suppress(OSError):
            next(iterator)
            emitted_count += 1
    return {"state": iterator.get_state(), "remaining_rows": compute_digest(iterator)}


if __name__ == "__main__":
    path = FIXTURE_DIRECTORY / f"states_v{checkpoint.VERSION}.json"
    entries = json.loads(path.read_text()) if path.exists() else {}
    entries |= {
        name: make_fixture_entry(make_dataset())
        for name, make_dataset in DATASETS.items()
        if name not in entries
    }
    path.write_text(json.dumps(entries, indent=1) + "\n")
