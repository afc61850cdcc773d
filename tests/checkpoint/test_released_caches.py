"""Cache files, and texts that contain paths, must stay as they were released.

Cache files contain class names, and their names hash more class and field names. A
text that depends on paths or modification times cannot be a fixture, so these tests
build it from the released literals. They use only the public API.

Never change an entry in `fixtures/`. `python -m` with this module's name adds the
missing entries.
"""

import functools
import json
import os
import re
import shutil
from pathlib import Path

import grain
import numpy as np
import pyarrow as pa
import pytest
import xxhash

import grain_packing as gp
from tests.checkpoint.test_released_signatures import (
    FIXTURE_DIRECTORY,
    add_missing_entries,
    hash_rows,
    load_fixture,
    make_parquet_dataset,
    slice_by_indices,
)

FIXTURE_PATH = FIXTURE_DIRECTORY / "signatures_index_cache.json"
RELEASED_CACHES = FIXTURE_DIRECTORY / "index_cache"
SEPARATORS = "Separators(eos_id=1, bos_id=None)"

# The packer and its options, by the plan type that they store.
CACHE_CASES = {
    "even_cuts": (gp.ConcatThenSplitMapDataset, {"length_struct": {"x": 8, "y": 8}}),
    "waiting_cuts": (
        gp.ConcatThenSplitMapDataset,
        {"split_full_length_features": False},
    ),
    "walked_cuts": (
        gp.ConcatThenSplitMapDataset,
        {"length_struct": {"x": 8, "y": 6, "id": 3}, "meta_features": ["id"]},
    ),
    "pattern_rows": (
        gp.BinPackMapDataset,
        {"length_struct": {"x": 8, "y": 8}, "overlong": "drop"},
    ),
    "listed_rows": (
        gp.BinPackMapDataset,
        {
            "length_struct": {"x": 8, "y": 6, "id": 3},
            "meta_features": ["id"],
            "overlong": "split",
            "num_epochs": 2,
        },
    ),
}


def make_cached_rows(name, cache_directory):
    packer, options = CACHE_CASES[name]
    options = {"length_struct": {"x": 8, "y": 6}} | options
    lengths = [3, 0, 8, 5, 11, 2, 7, 0, 4, 8, 1, 6]
    elements = []
    for index, length in enumerate(lengths):
        tokens = np.arange(length) + 100 * index
        features = {"x": tokens, "y": -tokens, "id": index}
        elements.append({key: features[key] for key in options["length_struct"]})
    parent = grain.MapDataset.source(elements)
    return packer(parent, lengths=lengths, cache_dir=cache_directory, **options)


def hash_cached_rows(name, cache_directory):
    rows = make_cached_rows(name, cache_directory)
    return hash_rows(rows[index] for index in range(len(rows)))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def stat_files(directory):
    stats = {path.name: path.stat() for path in directory.iterdir()}
    return {name: (stat.st_ino, stat.st_mtime_ns) for name, stat in stats.items()}


@pytest.mark.parametrize("name", CACHE_CASES)
def test_released_index_cache_is_read_without_a_rebuild(name, tmp_path):
    cache_directory = shutil.copytree(RELEASED_CACHES / name, tmp_path / name)
    stats_before = stat_files(cache_directory)
    assert hash_cached_rows(name, cache_directory) == load_fixture(FIXTURE_PATH)[name]
    assert stat_files(cache_directory) == stats_before


@pytest.mark.parametrize("name", CACHE_CASES)
def test_new_index_cache_has_the_released_bytes(name, tmp_path):
    hash_cached_rows(name, tmp_path)
    assert read_files(tmp_path) == read_files(RELEASED_CACHES / name)


def test_released_index_caches_contain_every_stored_type():
    data = b"".join(path.read_bytes() for path in RELEASED_CACHES.glob("*/*"))
    assert set(re.findall(rb'"kind": "(\w+)"', data)) == {
        *(b"Epoch", b"Survey", b"Unplaced", b"Items", b"ListedRows", b"PatternRows"),
        *(b"Cuts", b"Tracks", b"EvenCuts", b"WalkedCuts", b"WaitingCuts"),
    }


def hash_text(text):
    return xxhash.xxh3_128_hexdigest(text.encode())


def hash_indices(indices):
    return xxhash.xxh3_128_hexdigest(np.array(indices, "<i8").tobytes())


def hash_file_versions(*paths):
    versions = []
    for path in paths:
        stat = os.stat(path)
        version = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        versions.append((str(path), version))
    return hash_text(repr(versions))


def format_node(node, *parents):
    return f"{node} of {list(parents)}"


def assert_digest_file_name(parent, identity, directory, feature="tokens"):
    """Checks that `identity` names the file that caches the digest of the lengths."""
    cache_directory = directory / "cache"
    gp.ConcatThenSplitMapDataset(
        parent, length_struct={feature: 8}, cache_dir=cache_directory
    )
    (path,) = cache_directory.glob("*.digest.v1")
    assert (
        path.name == hash_text(f"{identity} {len(parent)} {(feature,)}") + ".digest.v1"
    )
    lengths = [len(parent[index][feature]) for index in range(len(parent))]
    digest = hash_text(hash_indices(lengths))
    header = json.dumps({"name": path.name, "arrays": [], "value": digest})
    assert path.read_bytes()[8:].startswith(header.encode())


def assert_source_identity(source, identity, directory):
    identity = format_node(f"Wrap(length={len(source)})", identity)
    assert_digest_file_name(grain.MapDataset.source(source), identity, directory)


def write_tokens(path):
    """Writes 10 documents of 3 tokens, each ending in the token 1."""
    np.save(path, np.tile(np.uint16([5, 6, 1]), 10))
    return path


# Maps the text of a pipeline node to a function that applies it to 10 documents.
PIPELINE_NODES = {
    "Shuffle(length=10, seed=3)": lambda source: source.shuffle(3),
    "Slice(start=1, step=2, length=5, epoch_stride=10)": lambda source: source[1::2],
    "Wrap(length=10)": lambda source: source.repeat(2, reseed_each_epoch=False),
    f"Pick(chosen={hash_indices([4, 2])}, epoch_stride=10)": lambda source: (
        slice_by_indices(source, [4, 2])
    ),
    "Pick(chosen=range(2, 6), epoch_stride=10)": lambda source: slice_by_indices(
        source, range(2, 6)
    ),
    "Truncate(max_length=2, strategy='longest_first', followers={'tokens': []}, "
    "side='right')": lambda source: source.map(gp.Truncate("tokens", max_length=2)),
}
TWO_PARENT_NODES = {
    "Proportions(weights=(100, 300))": functools.partial(
        grain.MapDataset.mix, weights=[1, 3]
    ),
    f"Concatenation(bounds={hash_indices([0, 10, 20])})": grain.MapDataset.concatenate,
}


@pytest.fixture
def source_and_identity(tmp_path):
    path = write_tokens(tmp_path / "a.npy")
    identity = f"tokens [(128, 30, '<u2')] {hash_file_versions(path)} {SEPARATORS}"
    source = grain.MapDataset.source(gp.TokenDataSource(path, eos_id=1))
    return source, format_node("Wrap(length=10)", identity)


@pytest.mark.parametrize("node", PIPELINE_NODES)
def test_digest_file_name_with_one_parent(node, source_and_identity, tmp_path):
    source, identity = source_and_identity
    parent = PIPELINE_NODES[node](source)
    assert_digest_file_name(parent, format_node(node, identity), tmp_path)


@pytest.mark.parametrize("node", TWO_PARENT_NODES)
def test_digest_file_name_with_two_parents(node, source_and_identity, tmp_path):
    source, identity = source_and_identity
    parent = TWO_PARENT_NODES[node]([source, source])
    assert_digest_file_name(parent, format_node(node, identity, identity), tmp_path)


def test_digest_file_name_omits_seeds_and_reseeding_repeats(
    source_and_identity, tmp_path
):
    source, identity = source_and_identity
    transform = gp.NextTokenTargets("tokens")
    parent = source.seed(1).repeat(2).map(transform)
    identity = format_node(repr(transform), identity)
    assert_digest_file_name(parent, identity, tmp_path, feature="inputs")


def test_texts_of_token_files_with_offsets(tmp_path):
    paths = [str(write_tokens(tmp_path / name)) for name in ("a.npy", "b.npy")]
    offsets_path = tmp_path / "offsets.npy"
    np.save(offsets_path, np.arange(0, 61, 3))
    source = gp.TokenDataSource(paths, offsets=offsets_path)
    paths_hash = xxhash.xxh32_hexdigest(repr(paths).encode())
    assert repr(source) == (
        f"TokenDataSource([{paths[0]!r} and 1 more, {paths_hash}], feature='tokens', "
        "20 documents, 60 uint16 tokens)"
    )
    identity = (
        "tokens [(128, 30, '<u2'), (128, 30, '<u2'), (128, 21, '<i8')] "
        f"{hash_file_versions(*paths, offsets_path)} "
        "Separators(eos_id=None, bos_id=None)"
    )
    assert_source_identity(source, identity, tmp_path)


def copy_megatron_files(directory):
    for name in ("megatron.bin", "megatron.idx"):
        shutil.copy(FIXTURE_DIRECTORY / name, directory)
    return directory / "megatron.idx"


def test_texts_of_megatron_files(tmp_path):
    index_path = copy_megatron_files(tmp_path)
    prefix = str(tmp_path / "megatron")
    source = gp.MegatronDataSource(prefix)
    expected = f"MegatronDataSource({prefix!r}, feature='tokens', 7 documents)"
    assert repr(source) == expected
    identity = f"{expected} {hash_file_versions(index_path)}"
    assert_source_identity(source, identity, tmp_path)


def test_repr_of_many_files_has_thousands_separators(tmp_path):
    copy_megatron_files(tmp_path)
    prefixes = [str(tmp_path / f"{index:04}") for index in range(1001)]
    for prefix in prefixes:
        for suffix in (".bin", ".idx"):
            os.link(tmp_path / f"megatron{suffix}", prefix + suffix)
    paths_hash = xxhash.xxh32_hexdigest(repr(prefixes).encode())
    assert repr(gp.MegatronDataSource(prefixes)) == (
        f"MegatronDataSource([{prefixes[0]!r} and 1,000 more, {paths_hash}], "
        "feature='tokens', 7,007 documents)"
    )


def test_file_names_for_a_remote_megatron_index(server, tmp_path):
    stat = copy_megatron_files(tmp_path).stat()
    source = gp.MegatronDataSource(f"{server.url}/megatron")
    url = f"{server.url}/megatron.idx"
    version = f'{stat.st_size} "{stat.st_mtime_ns}-{stat.st_size}"'
    download_directory = Path(os.environ["XDG_CACHE_HOME"], "grain_packing")
    assert set(os.listdir(download_directory)) == {
        f"lock-{hash_text(repr([(url, version)]))[:2]}",
        hash_text(f"{url} {version}"),
    }
    identity = f"{source!r} {hash_text(repr([(url, version)]))}"
    assert_source_identity(source, identity, tmp_path)


def test_texts_of_arrow_files(tmp_path):
    path = str(tmp_path / "data.arrow")
    table = pa.table({"tokens": [[1, 2], [3]]})
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)
    source = gp.ArrowDataSource(path, "tokens")
    expected = f"ArrowDataSource({path!r}, columns=['tokens'], 2 rows)"
    assert repr(source) == expected
    assert_source_identity(source, f"{expected} {hash_file_versions(path)}", tmp_path)


def test_texts_of_parquet_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset = make_parquet_dataset(slice(1, None, 2), seed=5, num_epochs=2)
    assert repr(dataset) == (
        f"ParquetIterDataset({str(tmp_path / 'data.parquet')!r}, columns=['x'], "
        "seed=5, num_epochs=2, rows=range(30, 60))"
    )
    assert str(iter(dataset)) == "ParquetIterator"


if __name__ == "__main__":
    add_missing_entries(
        FIXTURE_PATH,
        {
            name: functools.partial(hash_cached_rows, name, RELEASED_CACHES / name)
            for name in CACHE_CASES
        },
    )
