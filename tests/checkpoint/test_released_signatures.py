"""Every text and digest in a streaming checkpoint must stay as it was released.

A checkpoint contains the pipeline signature, so a renamed class or a reworded literal
can make it fail to restore. These tests use only the public API.

Never change an entry in `fixtures/`. `python -m` with this module's name adds the
missing entries.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import sys
import tempfile
from pathlib import Path

import grain
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest
from grain.experimental import WindowShuffleIterDataset, WindowShuffleMapDataset
from pyarrow import parquet

import grain_packing as gp

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
FIXTURE_PATH = FIXTURE_DIRECTORY / "signatures_streaming.json"
LENGTH_STRUCT = {"x": 8}


def make_source(element_count=60, element_length=5, first_token=10):
    tokens = first_token + np.arange(element_count * element_length, dtype=np.int32)
    return grain.MapDataset.source(
        [{"x": row} for row in tokens.reshape(element_count, element_length)]
    )


def make_stream(*arguments):
    return make_source(*arguments).to_iter_dataset(grain.ReadOptions(0, 0))


def make_parquet_dataset(worker_slice=None, **options):
    """Writes `data.parquet` to the working directory, if it is missing."""
    if not Path("data.parquet").exists():
        table = pa.Table.from_pylist(list(make_source()))
        parquet.write_table(table, "data.parquet", row_group_size=7)
    dataset = gp.ParquetIterDataset("data.parquet", "x", **options)
    if worker_slice is not None:
        dataset.set_slice(worker_slice)
    return dataset


def require_grain_19():
    if not hasattr(grain.experimental, "HFIterDataset"):
        pytest.skip("needs Grain 0.2.19")


def slice_by_indices(dataset, indices):
    require_grain_19()
    return dataset.slice(indices)


def make_window_shuffled_stream():
    # Grain 0.2.17 saves different keys for this iterator.
    require_grain_19()
    return WindowShuffleIterDataset(make_stream(), window_size=10, seed=2)


def mix_streams(weights):
    """Mixes one corpus per key of `weights`. A name determines its corpus."""
    corpora = {name: make_stream(40, 5, 1000 * ord(name[0])) for name in weights}
    return grain.IterDataset.mix(corpora, weights)


def mix_with_source(stream):
    return grain.IterDataset.mix([stream, make_stream(40, 300, 5000).map(dict)])


class CustomIterDataset(grain.IterDataset):
    """A custom stream, of which a mixture cannot sample the first elements."""

    def __iter__(self):
        return iter(make_stream())


def pack_stream(parent, **options):
    options.setdefault("length_struct", LENGTH_STRUCT)
    return gp.ConcatThenSplitIterDataset(parent, **options)


def bin_pack_stream(parent, **options):
    options.setdefault("length_struct", {"x": 12})
    return gp.BinPackIterDataset(parent, **options)


def pack_values(*values):
    return pack_stream(grain.MapDataset.source([{"x": value} for value in values]))


def add_features(index, element):
    return element | {
        "mask": np.ones(5, bool),
        "image": np.ones((2, 3, 4), jnp.bfloat16),
        "name": "text",
        "key": b"bytes",
        "record": np.zeros(1, [("a", "<i4"), ("b", "<f4")]),
        "nested": {"ids": [np.int16(index), np.float32(0.5)]},
        "listed": index,
    }


def raise_at_second_element(element):
    if element["x"][0] == 15:
        raise OSError("corrupt element")
    return element


MAP_PIPELINES = {
    "source": make_source,
    "shuffle": lambda: make_source().shuffle(3),
    "shuffle, default seed": lambda: make_source().seed(4).map(dict).shuffle(),
    "slice, identity": lambda: make_source()[:],
    "slice, early stop": lambda: make_source()[2:40],
    "slice, strided": lambda: make_source().shuffle(3)[1::2],
    "slice, reversed": lambda: make_source()[::-1],
    "slice of a repeat": lambda: make_source().repeat(3)[1:100],
    "slice by a list": lambda: slice_by_indices(make_source(), [5, 3, 8] * 9),
    "slice by a range": lambda: slice_by_indices(make_source(), range(9, 50)),
    "slice by a dataset": lambda: slice_by_indices(
        make_source(), grain.MapDataset.range(30).shuffle(1)
    ),
    "repeat": lambda: make_source().shuffle(3).repeat(2),
    "repeat, no reseeding": lambda: make_source().repeat(2, reseed_each_epoch=False),
    "infinite source": lambda: grain.MapDataset.source(make_source().repeat()),
    "infinite range": lambda: grain.MapDataset.source(range(sys.maxsize)).map(
        lambda index: {"x": np.full(5, index, np.int32)}
    ),
    "nested source": lambda: grain.MapDataset.source(make_source().shuffle(3)),
    "window shuffle": lambda: WindowShuffleMapDataset(
        make_source(), window_size=10, seed=2
    ),
    "mix": lambda: grain.MapDataset.mix(
        [make_source().shuffle(1), make_source(50)], [1, 3]
    ),
    "mix, hashed weights": lambda: grain.MapDataset.mix(
        [make_source(9)] * 14, range(1, 15)
    ),
    "concatenation": lambda: grain.MapDataset.concatenate(
        [make_source(9), make_source(9), make_source().shuffle(2), make_source(7)]
    ),
}
ITER_PIPELINES = {
    "stream window shuffle": make_window_shuffled_stream,
    "stream mix of a list": lambda: mix_with_source(make_source().shuffle(1)),
    # Names and weights are hashed if their text exceeds 60 characters.
    "stream mix, 60 characters": lambda: mix_streams({"a": 1, "b" * 40: 2}),
    "stream mix, 61 characters": lambda: mix_streams({"a": 1, "b" * 41: 2}),
    "stream mix, nested": lambda: mix_with_source(mix_streams({"a": 1, "b": 2})),
    "stream mix, custom stream": lambda: mix_with_source(CustomIterDataset()),
    "stream mix, parquet": lambda: mix_with_source(make_parquet_dataset(seed=1)),
    "stream mix, text source": lambda: mix_with_source(
        grain.MapDataset.source([{"text": "abc", "path": Path("d"), "key": b"e"}] * 30)
        .to_iter_dataset()
        .map(lambda element: {"x": np.int32([1, 2, 3])})
    ),
    "parquet": make_parquet_dataset,
    "parquet, seed": lambda: make_parquet_dataset(seed=5, mixed_row_groups=2),
    "parquet, shard": lambda: make_parquet_dataset(
        shard_options=grain.sharding.ShardOptions(1, 3)
    ),
    "parquet, worker": lambda: make_parquet_dataset(slice(1, None, 2), seed=5),
    "packed rows": lambda: bin_pack_stream(make_source().shuffle(1)).map(
        lambda row: {"x": row["x"]}
    ),
    "global batches in format 2": lambda: gp.GlobalBatchIterDataset(
        make_source().shuffle(1), 2
    ).map(lambda batch: {"x": batch["x"][0]}),
    "read error": lambda: make_stream().map(raise_at_second_element),
}
DATASETS = {
    name: lambda make_parent=make_parent: pack_stream(make_parent())
    for name, make_parent in (MAP_PIPELINES | ITER_PIPELINES).items()
} | {
    "late parent checkpoint": lambda: pack_stream(
        make_source(400), length_struct={"x": 160}
    ),
    "early parent checkpoint": lambda: pack_stream(
        make_source(400, 3), length_struct={"x": 95}
    ),
    "concat_then_split options": lambda: pack_stream(
        make_source(), split_full_length_features=False, max_sequences_per_bin=2
    ),
    "bin_pack": lambda: bin_pack_stream(make_source()),
    "bin_pack, split": lambda: bin_pack_stream(
        make_source(20, 30), overlong="split", num_packing_bins=4, seed=7
    ),
    "bin_pack, keep_order": lambda: bin_pack_stream(
        make_source(), keep_order=True, shuffle_bins=False, overlong="truncate"
    ),
    "bin_pack, feature specs": lambda: bin_pack_stream(
        make_source().map_with_index(add_features),
        length_struct={"x": 12, "image": 4, "name": 2, "key": 2, "record": 2}
        | {"nested": {"ids": [2, 2]}},
        meta_features=["name", "key", "record", "nested", "listed"],
        aligned_features={"mask": "x"},
        pack_alignment_struct={"x": 2},
    ),
    "bin_pack, group": lambda: bin_pack_stream(
        make_source(), shuffle_bins_group_by_feature="x"
    ),
    "hash of int64": lambda: pack_values([1, 2], [2**40, 3], [], list(range(90))),
    "hash of floats": lambda: pack_values([1.0, 2.0], [0.5, 3.0], np.ones(90)),
    "hash of matrices": lambda: pack_values(np.arange(180).reshape(90, 2)),
    "hash of complex numbers": lambda: pack_values(np.ones(90, np.complex64)),
    # A value is hashed whole, in halves, or by its two ends, depending on its length.
    **{
        f"hash of {length} tokens": lambda length=length: pack_values(
            np.resize(np.arange(251, dtype=np.uint8), length)
        )
        for length in (2**20, 2**20 + 1, 2**22, 2**22 + 1)
    },
}


def read_rows(iterator, row_count):
    rows = []
    while len(rows) < row_count:
        with contextlib.suppress(OSError):
            rows.append(next(iterator))
    return rows


def hash_rows(rows):
    def convert_to_json(value):
        return value.tolist() if hasattr(value, "tolist") else repr(value)

    text = json.dumps(list(rows), sort_keys=True, default=convert_to_json)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def capture_checkpoint(dataset):
    """Returns the state after three rows, as JSON data, and a hash of the next two."""
    iterator = iter(dataset)
    read_rows(iterator, 3)
    state = json.loads(json.dumps(iterator.get_state()))
    return {"state": state, "next_rows": hash_next_rows(iterator)}


def hash_next_rows(iterator):
    rows = list(itertools.islice(iterator, 2))
    assert len(rows) == 2
    return hash_rows(rows)


def restore_iterator(dataset, state):
    iterator = iter(dataset)
    iterator.set_state(state)
    return iterator


def assert_checkpoint_matches(make_dataset, expected):
    assert capture_checkpoint(make_dataset()) == expected
    iterator = restore_iterator(make_dataset(), expected["state"])
    assert hash_next_rows(iterator) == expected["next_rows"]


def capture_changed_mixture():
    state = capture_checkpoint(pack_stream(mix_streams({"a": 1, "b": 2})))["state"]
    iterator = restore_iterator(pack_stream(mix_streams({"b": 1, "c": 1})), state)
    return capture_checkpoint(iterator)


def capture_initial_states():
    datasets = [pack_stream(mix_streams({"a": 1})), bin_pack_stream(make_source())]
    return [iter(dataset).get_state() for dataset in datasets]


@functools.cache
def load_fixture(path):
    return json.loads(path.read_text())


def add_missing_entries(path, capture_functions):
    """Calls each function whose name the file lacks, in an empty working directory."""
    entries = json.loads(path.read_text()) if path.exists() else {}
    for name, capture in capture_functions.items():
        if name not in entries:
            with (
                tempfile.TemporaryDirectory() as directory,
                contextlib.chdir(directory),
            ):
                entries[name] = capture()
    lines = [f"{json.dumps(name)}: {json.dumps(entries[name])}" for name in entries]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


@pytest.mark.parametrize("name", DATASETS)
def test_state_matches_the_release_and_restores(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_checkpoint_matches(DATASETS[name], load_fixture(FIXTURE_PATH)[name])


def test_state_with_a_parent_in_batch_format_1_restores():
    expected = load_fixture(FIXTURE_PATH)["global batches"]
    dataset = DATASETS["global batches in format 2"]()
    iterator = restore_iterator(dataset, expected["state"])
    assert hash_next_rows(iterator) == expected["next_rows"]


def test_initial_states_match_the_release():
    assert capture_initial_states() == load_fixture(FIXTURE_PATH)["initial states"]


def test_state_after_a_mixture_change_matches_the_release():
    expected = load_fixture(FIXTURE_PATH)["changed mixture"]
    assert '"a"' in expected["state"]["mixture"]["resting"]
    assert capture_changed_mixture() == expected


def test_question_mark_means_an_unknown_order():
    expected = load_fixture(FIXTURE_PATH)["shuffle"]
    state = expected["state"] | {"order": "?"}
    iterator = restore_iterator(DATASETS["shuffle"](), state)
    assert hash_next_rows(iterator) == expected["next_rows"]


if __name__ == "__main__":
    add_missing_entries(
        FIXTURE_PATH,
        {
            name: lambda make_dataset=make_dataset: capture_checkpoint(make_dataset())
            for name, make_dataset in DATASETS.items()
        }
        | {
            "initial states": capture_initial_states,
            "changed mixture": capture_changed_mixture,
        },
    )
