"""Globs, directories and URLs that would give a file twice, or the wrong files."""

import json
import os
import re
import shutil

import datasets
import grain
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import grain_packing as gp
from grain_packing._src.io import files, remote
from tests import megatron_files
from tests.sources.test_formats import SOURCES, read_values, write_shards


def upload_directory(s3, directory, prefix):
    for path in filter(os.path.isfile, directory.rglob("*")):
        key = f"{prefix}/{path.relative_to(directory)}"
        s3[0].upload_file(str(path), "corpus", key)


@pytest.mark.parametrize("suffix", SOURCES)
def test_rejects_file_that_is_named_twice(suffix, tmp_path):
    write_shards(tmp_path / "v2")
    (tmp_path / "latest").symlink_to("v2")
    path, pattern = f"{tmp_path}/v2/a/1{suffix}", f"{tmp_path}/v2/a/1*{suffix}"
    for path_argument in (
        tmp_path,
        f"{tmp_path}/*/a/*{suffix}",
        [tmp_path / "v2", tmp_path / "v2" / "a"],
        [pattern, f"{tmp_path}/v2/a/?{suffix}"],
        [path, pattern],
        [path, f"{tmp_path}/latest/a/1{suffix}"],
        iter([path, path]),
    ):
        with pytest.raises(ValueError, match=r"one file twice, as .*a/1\..*a/1\."):
            SOURCES[suffix](path_argument)
    assert read_values(SOURCES[suffix]([path, path])) == [[0], [0]]
    assert read_values(SOURCES[suffix]([pattern, pattern])) == [[0], [1], [0], [1]]
    assert read_values(SOURCES[suffix](tmp_path / "latest")) == [[0], [1], [2], [3]]


def test_rejects_link_to_file_unless_it_is_empty(tmp_path):
    np.uint16([5]).tofile(tmp_path / "a.bin")
    (tmp_path / "b.bin").touch()
    (tmp_path / "c.bin").symlink_to("b.bin")
    assert read_values(SOURCES[".bin"](tmp_path)) == [[5]]
    (tmp_path / "d.bin").symlink_to("a.bin")
    with pytest.raises(ValueError, match=r"twice, as .*a\.bin'.* as .*d\.bin'"):
        SOURCES[".bin"](tmp_path)


def test_rejects_megatron_prefix_that_a_glob_matches_too(tmp_path):
    megatron_files.write_shard(tmp_path / "a", [[[5]]])
    with pytest.raises(ValueError, match="one file twice"):
        gp.MegatronDataSource([f"{tmp_path}/*.bin", tmp_path / "a"])


@pytest.mark.parametrize("suffix", [".idx", ".bin", ".parquet"])
def test_lists_s3_directory_whose_name_has_a_data_suffix(suffix, tmp_path, s3, server):
    write_shards(tmp_path / "data")
    upload_directory(s3, tmp_path / "data" / "a", f"spark/t{suffix}")
    directory_url = f"s3://corpus/spark/t{suffix}"
    file_url = f"{directory_url}/2{suffix}"
    upload_directory(s3, tmp_path / "data" / "b=c", f"spark/u{suffix}")

    def read_urls(urls):
        return read_values(SOURCES[suffix](urls, storage_options=s3[1]))

    assert read_urls(directory_url) == [[0], [1], [2]]
    assert read_urls([file_url, f"s3://corpus/spark/u{suffix}"]) == [[2], [3]]
    with pytest.raises(ValueError, match="one file twice"):
        read_urls([file_url, directory_url])
    with pytest.raises(FileNotFoundError, match=r"spark/v\..* does not exist"):
        read_urls([directory_url, f"s3://corpus/spark/v{suffix}"])


def test_opening_s3_files_costs_no_needless_request(tmp_path, s3, monkeypatch):
    for name in "abc":
        np.uint16([5, 0]).tofile(tmp_path / f"{name}.bin")
    upload_directory(s3, tmp_path, "plain")
    opened_paths = []
    open_files = files.open_files

    def record_paths(paths, options):
        opened_paths.extend(paths)
        return open_files(paths, options)

    monkeypatch.setattr(files, "open_files", record_paths)
    source = SOURCES[".bin"]("s3://corpus/plain/", storage_options=s3[1])
    assert opened_paths == source.paths
    monkeypatch.delattr(remote, "list_keys")
    assert len(SOURCES[".bin"](source.paths[0], storage_options=s3[1])) == 1


@pytest.mark.parametrize("max_shard_size", [None, 100])
def test_rejects_splits_in_the_cache_of_load_dataset(max_shard_size, tmp_path):
    rows = {"train": [[n] for n in range(1500)], "train_2": [[-1]], "test": [[-2]]}
    for split, token_lists in rows.items():
        lines = [json.dumps({"tokens": tokens}) for tokens in token_lists]
        (tmp_path / f"{split}.jsonl").write_text("\n".join(lines))
    builder = datasets.load_dataset_builder(
        str(tmp_path),
        data_files={split: f"{split}.jsonl" for split in rows},
        cache_dir=str(tmp_path / "cache"),
        chunksize=8192,
    )
    builder.download_and_prepare(max_shard_size=max_shard_size)
    for path in tmp_path / "cache", builder.cache_dir, f"{builder.cache_dir}/*.arrow":
        with pytest.raises(ValueError, match="'test', 'train', 'train_2'") as error:
            gp.ArrowDataSource(path, "tokens")
    remedies = re.findall(r"'(/[^']*)'", str(error.value))
    actual = [read_values(gp.ArrowDataSource(path, "tokens")) for path in remedies]
    assert sorted(actual) == sorted(rows.values())
    assert ("*" in str(error.value)) == (max_shard_size is not None)
    assert len(gp.ArrowDataSource(remedies, "tokens")) == 1502


def test_rejects_splits_below_a_directory_or_glob(tmp_path):
    dataset = datasets.Dataset.from_dict({"tokens": [[1]]})
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk(tmp_path / "a")
    for path in tmp_path, f"{tmp_path}/a/*/*.arrow":
        with pytest.raises(ValueError, match=r"several splits.*a/test', .*a/train'"):
            gp.ArrowDataSource(path, "tokens")


def test_rejects_parquet_files_of_training_and_test_splits(tmp_path):
    for index, split in enumerate(["train", "train_sft", "web", "test"]):
        path = tmp_path / f"{split}-00000-of-00001.parquet"
        parquet.write_table(pa.table({"tokens": [[index]]}), path)
        if split == "web":
            assert read_values(SOURCES[".parquet"](tmp_path)) == [[0], [1], [2]]
    with pytest.raises(ValueError, match=r"several splits.*/test-\*', .*/train-\*'"):
        SOURCES[".parquet"](tmp_path)
    assert read_values(SOURCES[".parquet"](f"{tmp_path}/train-*")) == [[0]]


def test_urls_that_differ_in_their_query_have_separate_caches(tmp_path, server):
    np.save(tmp_path / "a.npy", np.arange(1, 9))

    def read_first_row(query, first_length):
        # The server ignores queries, so give the file's versions one size and ETag.
        np.save(tmp_path / "offsets.npy", [0, first_length, 8])
        os.utime(tmp_path / "offsets.npy", (0, 0))
        offsets_url = f"{server.url}/offsets.npy?{query}"
        source = gp.TokenDataSource(f"{server.url}/a.npy", offsets=offsets_url)
        rows = gp.ConcatThenSplitMapDataset(
            grain.MapDataset.source(source),
            length_struct={"tokens": 8},
            cache_dir=tmp_path / "index",
        )
        return rows[0]["tokens_segment_ids"].tolist().count(1)

    assert read_first_row("id=1", 3) == 3
    assert read_first_row("id=2", 5) == 5
    cache_directory = tmp_path / ".cache" / "grain_packing"
    cached_names = set(os.listdir(cache_directory))
    assert read_first_row("id=2&X-Amz-Signature=abc&X-Amz-Date=1", 5) == 5
    assert set(os.listdir(cache_directory)) == cached_names


def test_buckets_on_different_endpoints_have_separate_caches(tmp_path, server):
    (tmp_path / "corpus").mkdir()
    np.save(tmp_path / "corpus" / "a.npy", np.arange(1, 9))
    np.save(tmp_path / "corpus" / "offsets.npy", [0, 3, 8])
    shutil.copytree(tmp_path / "corpus", tmp_path / "other" / "corpus")
    np.save(tmp_path / "other" / "corpus" / "offsets.npy", [0, 5, 8])
    for path in tmp_path.rglob("offsets.npy"):
        os.utime(path, (0, 0))
    for endpoint, expected in (server.url, 3), (f"{server.url}/other", 5):
        source = gp.TokenDataSource(
            "s3://corpus/a.npy",
            offsets="s3://corpus/offsets.npy",
            storage_options={"endpoint": endpoint, "skip_signature": True},
        )
        assert len(source[0]["tokens"]) == expected
