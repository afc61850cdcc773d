"""Global batch states, fingerprints and `repr`s must stay as they were released.

Grain's `DataLoader` saves the `repr` of its source and compares it on restore. These
tests use only the public API.

Never change an entry in `fixtures/`. `python -m` with this module's name adds the
missing entries.
"""

import functools
from pathlib import Path

import grain
import numpy as np
import pyarrow as pa
import pytest

import grain_packing as gp
from tests.checkpoint.test_released_signatures import (
    FIXTURE_DIRECTORY,
    MAP_PIPELINES,
    add_missing_entries,
    assert_checkpoint_matches,
    bin_pack_stream,
    capture_checkpoint,
    hash_next_rows,
    load_fixture,
    make_source,
    pack_stream,
    restore_iterator,
    slice_by_indices,
)

FIXTURE_PATH = FIXTURE_DIRECTORY / "signatures_rows.json"


def make_token_rows(**options):
    """Writes two token files to the working directory, if they are missing."""
    # The files are longer than the sample that the signature hashes.
    token_counts = {"a.npy": 30_001, "b.npy": 20_000}
    for path, token_count in token_counts.items():
        if not Path(path).exists():
            np.save(path, (np.arange(token_count) ** 2 % 1009).astype(np.uint16))
    return gp.TokenRowsMapDataset(list(token_counts), length=500, **options)


def make_indexed_rows(packer=gp.ConcatThenSplitMapDataset, parent=None, **options):
    parent = make_source() if parent is None else parent
    options.setdefault("length_struct", {"x": 12})
    options.setdefault("lengths", [5] * len(parent))
    return packer(parent, **options)


def make_mixture(first_stage_rows=4):
    corpora = {"web": make_indexed_rows(num_epochs=2), "code": make_indexed_rows()}
    stages = [(first_stage_rows, {"web": 1}), (20, {"web": 0.3, "code": 0.7})]
    return gp.MixtureMapDataset(corpora, [*stages, (5, {"code": 1})])


def slice_for_worker(rows, sequential_slice):
    rows.set_slice(slice(1, None, 2), sequential_slice)
    return rows


def make_generic_row(index):
    return {
        "text": f"row {index}",
        "nested": {"b": [index, 0.5], "a": b"bytes"},
        "flag": index % 2 == 0,
    }


BASE_ROWS = {
    "token rows": lambda: make_token_rows(eos_id=1, seed=3, num_epochs=2),
    "indexed rows": lambda: make_indexed_rows(num_epochs=3),
    "mixture": make_mixture,
}
VIEWS = {
    "whole": lambda rows: rows,
    "shuffle and slice": lambda rows: rows.shuffle(5)[1::2],
    "early stop": lambda rows: rows[:20],
    "repeat": lambda rows: rows.repeat(2),
    "repeat, no reseeding": lambda rows: rows.repeat(2, reseed_each_epoch=False),
    "slice by a list": lambda rows: slice_by_indices(rows, [5, 3, 8] * 5),
    "slice by a range": lambda rows: slice_by_indices(rows, range(3, 20)),
    "strided worker slice": lambda rows: slice_for_worker(rows, False),
    "sequential worker slice": lambda rows: slice_for_worker(rows, True),
}
ROWS = {
    f"{base_name}, {view_name}": lambda make=make, view=view: view(make())
    for base_name, make in BASE_ROWS.items()
    for view_name, view in VIEWS.items()
} | {
    "token rows, defaults": make_token_rows,
    "token rows, bos_id": lambda: make_token_rows(bos_id=4).repeat(2),
    "indexed rows, default seed": lambda: make_indexed_rows(
        parent=make_source().seed(2).shuffle()
    ).shuffle(),
    "indexed rows, options": lambda: make_indexed_rows(
        split_full_length_features=False,
        max_sequences_per_bin=2,
        pad_rows_to_multiple_of=4,
        seed=6,
    ),
    "indexed bin_pack": lambda: make_indexed_rows(gp.BinPackMapDataset),
    "indexed bin_pack, options": lambda: make_indexed_rows(
        gp.BinPackMapDataset,
        make_source().map(lambda element: element | {"id": 7, "a": [1, 2]}),
        length_struct={"x": 12, "id": 3, "a": 6},
        lengths={"x": np.full(60, 5, np.uint8), "a": [2] * 60},
        meta_features=["id"],
        pack_alignment_struct={"x": 2},
        overlong="truncate",
        num_epochs=2,
        seed=6,
    ),
    "mixture, first stage": lambda: make_mixture(first_stage_rows=6),
    "mixture of token rows": lambda: gp.MixtureMapDataset(
        {"a": make_token_rows(seed=1).shuffle(2), "b": make_token_rows().map(dict)},
        [(100, {"a": 1, "b": 2})],
    ),
    "mixture of generic rows": lambda: gp.MixtureMapDataset(
        {"a": make_source().repeat(), "b": make_source().shuffle(1).repeat()},
        [(2000, {"a": 1, "b": 1})],
    ),
    "nested mixture": lambda: gp.MixtureMapDataset(
        {"inner": make_mixture(), "other": make_indexed_rows()},
        [(20, {"inner": 1, "other": 1})],
    ),
}
# Grain's classes, whose `repr` contains a memory address.
GENERIC_ROWS = {
    **{f"generic {name}": make for name, make in MAP_PIPELINES.items()},
    "generic text": lambda: grain.MapDataset.range(20).map(make_generic_row),
    "maps of token rows": lambda: (
        make_token_rows()
        .seed(0)
        .map(dict)
        .map_with_index(lambda index, row: row)
        .random_map(lambda row, generator: row)
    ),
    "map of a mixture": lambda: make_mixture().map(dict),
    "shuffled map of token rows": lambda: make_token_rows().map(dict).shuffle(1),
}
BATCHED_ROWS = ROWS | GENERIC_ROWS

REPR_OBJECTS = {
    "TokenDataSource": lambda: gp.TokenDataSource(
        np.ones(3000, np.uint16), eos_id=1, feature="x"
    ),
    "ArrowDataSource": lambda: gp.ArrowDataSource(pa.table({"x": range(2000)}), "x"),
    "NextTokenTargets": lambda: gp.NextTokenTargets("x", eos_id=1, with_inputs=["a"]),
    "Truncate": lambda: gp.Truncate("x", max_length=5, aligned_features=["mask"]),
    "RandomTruncate": lambda: gp.RandomTruncate(["a", "b"], max_length=5),
    "Piece": lambda: make_indexed_rows().pieces(1),
    "FileSpan": lambda: gp.FileSpan("a.npy", 1, 2),
}
STR_OBJECTS = {
    "ConcatThenSplitIterDataset": lambda: pack_stream(make_source()),
    "BinPackIterDataset": lambda: bin_pack_stream(make_source()).batch(2),
    "streaming iterator": lambda: iter(pack_stream(make_source())),
    "GlobalBatchIterDataset": lambda: gp.GlobalBatchIterDataset(make_source(), 2),
    "global batch iterator": lambda: iter(gp.GlobalBatchIterDataset(make_source(), 2)),
}


def make_global_batches(name):
    return gp.GlobalBatchIterDataset(BATCHED_ROWS[name](), 2)


def capture_texts(name):
    rows = ROWS[name]()
    # A streaming packer saves the order of its parent as text, where a global batch
    # state has only a hash.
    stream_state = iter(pack_stream(rows)).get_state()
    return {
        "repr": repr(rows),
        "str": str(rows),
        "fingerprint": getattr(rows, "fingerprint", None),
        "order": stream_state["order"],
    }


def capture_long_fingerprint():
    """The lengths exceed the chunk size in which they are hashed."""
    parent = make_source(1).repeat(70_000)
    return make_indexed_rows(parent=parent).fingerprint


TEXTS = {
    **{f"texts of {name}": functools.partial(capture_texts, name) for name in ROWS},
    **{f"repr of {k}": lambda k=k: repr(REPR_OBJECTS[k]()) for k in REPR_OBJECTS},
    **{f"str of {k}": lambda k=k: str(STR_OBJECTS[k]()) for k in STR_OBJECTS},
    "fingerprint of many lengths": capture_long_fingerprint,
    "initial state in format 2": lambda: iter(
        make_global_batches("mixture, whole")
    ).get_state(),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", BATCHED_ROWS)
def test_global_batch_state_matches_the_release_and_restores(name):
    expected = load_fixture(FIXTURE_PATH)[f"{name} in format 2"]
    assert_checkpoint_matches(lambda: make_global_batches(name), expected)


@pytest.mark.parametrize("name", BATCHED_ROWS)
def test_format_1_restores_and_is_saved_as_format_2(name):
    fixture = load_fixture(FIXTURE_PATH)
    iterator = restore_iterator(make_global_batches(name), fixture[name]["state"])
    assert iterator.get_state() == fixture[f"{name} in format 2"]["state"]
    assert hash_next_rows(iterator) == fixture[name]["next_rows"]


def test_initial_state_in_format_1_restores():
    fixture = load_fixture(FIXTURE_PATH)
    dataset = make_global_batches("mixture, whole")
    iterator = restore_iterator(dataset, fixture["initial state"])
    assert iterator.get_state() == fixture["initial state in format 2"]


@pytest.mark.parametrize("name", TEXTS)
def test_text_matches_the_release(name):
    assert TEXTS[name]() == load_fixture(FIXTURE_PATH)[name]


if __name__ == "__main__":
    checkpoints = {
        f"{name} in format 2": lambda name=name: capture_checkpoint(
            make_global_batches(name)
        )
        for name in BATCHED_ROWS
    }
    add_missing_entries(FIXTURE_PATH, checkpoints | TEXTS)
