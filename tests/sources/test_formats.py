"""Third-party file formats and naming conventions, on disk and in object storage."""

import gzip
import io
import itertools
import json
import struct
import zipfile
from pathlib import Path

import datasets
import grain
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

import grain_packing as gp
from tests import megatron_files
from tests.helpers import concat_split, get_tokens, make_map_dataset

RNG = np.random.default_rng(0)
ZIPF_TOKENS = RNG.zipf(1.2, 40_000) % 50_000


def read_values(data, name="tokens"):
    return [np.asarray(element[name]).tolist() for element in data]


def write_shards(directory):
    for n, name in enumerate(["a/1", "a/10", "a/2", "b=c/0"]):
        prefix = directory / name
        prefix.parent.mkdir(exist_ok=True, parents=True)
        megatron_files.write_shard(prefix, [[[n]]])
        table = pa.table({"tokens": [[n]]})
        parquet.write_table(table, f"{prefix}.parquet")
        feather.write_feather(table, f"{prefix}.arrow", "uncompressed")
    for name in (
        "_SUCCESS",
        "a/.1.bin",
        "a/.1.parquet",
        "a/._1.arrow",
        "_temporary/9.parquet",
    ):
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(b"not data")


SOURCES = {
    ".idx": gp.MegatronDataSource,
    ".bin": lambda paths, **options: gp.TokenDataSource(paths, dtype="u2", **options),
    ".parquet": lambda paths, **options: gp.ParquetIterDataset(
        paths, "tokens", **options
    ),
    ".arrow": lambda paths: gp.ArrowDataSource(paths, "tokens"),
}


@pytest.mark.parametrize("suffix", SOURCES)
def test_sorts_globs_directories_sets_and_generators_but_not_lists(suffix, tmp_path):
    write_shards(tmp_path)
    paths = sorted(tmp_path.glob(f"[ab]*/[0-9]*{suffix}"), key=str)
    for path_argument in (
        tmp_path,
        f"{tmp_path}/[ab]*/*{suffix}",
        f"{tmp_path}/[ab]*",
        set(paths),
        reversed(paths),
        [tmp_path / "a", paths[-1]],
    ):
        assert read_values(SOURCES[suffix](path_argument)) == [[0], [1], [2], [3]]
    assert read_values(SOURCES[suffix](paths[::-1])) == [[3], [2], [1], [0]]
    with pytest.raises(FileNotFoundError, match=r"No file matches .*z\*"):
        SOURCES[suffix](f"{tmp_path}/z*")


@pytest.mark.parametrize("suffix", [".idx", ".bin", ".parquet"])
def test_expands_globs_and_directories_in_s3(suffix, tmp_path, s3, server):
    client, options = s3
    write_shards(tmp_path / "data")
    for path in (tmp_path / "data").rglob("*"):
        if path.is_file():
            client.upload_file(str(path), "corpus", str(path.relative_to(tmp_path)))
    for key_pattern in (
        "data",
        "data/",
        f"data/*/*{suffix}",
        f"data/**/?*{suffix}",
        "d*",
    ):
        data = SOURCES[suffix](f"s3://corpus/{key_pattern}", storage_options=options)
        assert read_values(data) == [[0], [1], [2], [3]]
    with pytest.raises(FileNotFoundError, match=r"No file matches 's3://corpus/z\*'"):
        SOURCES[suffix]("s3://corpus/z*", storage_options=options)


def test_megatron_glob_may_match_bin_idx_or_both(tmp_path):
    write_shards(tmp_path)
    bin_and_idx_paths = [*tmp_path.glob("a/[0-9]*.idx"), *tmp_path.glob("a/[0-9]*.bin")]
    for path_argument in (
        *(f"{tmp_path}/a/{pattern}" for pattern in ("*.bin", "*", "*.[bi]*")),
        iter(bin_and_idx_paths),
        sorted(bin_and_idx_paths),
    ):
        assert read_values(gp.MegatronDataSource(path_argument)) == [[0], [1], [2]]


def test_reads_saved_hf_dataset_and_ignores_cache_files(tmp_path):
    rows = [[n] for n in range(9)]
    datasets.Dataset.from_dict({"tokens": rows}).save_to_disk(
        tmp_path / "a", num_shards=3
    )
    datasets.load_from_disk(tmp_path / "a").map(lambda row: {"tokens": [0]})
    assert list(tmp_path.glob("a/cache-*.arrow"))
    for path_argument in (
        tmp_path / "a",
        f"{tmp_path}/a/*.arrow",
        tmp_path.glob("a/*.arrow"),
    ):
        assert read_values(gp.ArrowDataSource(path_argument, "tokens")) == rows
    next(tmp_path.glob("a/data-00001*")).unlink()
    with pytest.raises(FileNotFoundError, match="lacks its file"):
        gp.ArrowDataSource(tmp_path / "a", "tokens")
    splits = datasets.DatasetDict(train=datasets.Dataset.from_dict({"tokens": rows}))
    splits.save_to_disk(tmp_path / "b")
    with pytest.raises(ValueError, match=r"several splits.*b/train"):
        gp.ArrowDataSource(tmp_path / "b", "tokens")


@pytest.mark.parametrize(
    ("magic", "dtype"), [((20240520, 1), "u2"), ((20240801, 7), "u4")]
)
def test_reads_llmc_shards(magic, dtype, tmp_path, root):
    header = np.zeros(256, "<i4")
    header[:3] = *magic, 6
    data = header.tobytes() + np.array([5, 9, 1, 2, 9, 3], dtype).tobytes()
    (tmp_path / "a.bin").write_bytes(data)
    (tmp_path / "cut.bin").write_bytes(data[:-4])
    for dtype_argument in None, dtype:
        shard = gp.TokenDataSource(f"{root}/a.bin", dtype=dtype_argument, bos_id=9)
        assert read_values(shard) == [[5], [9, 1, 2], [9, 3]]
        with pytest.raises(ValueError, match=r"cut\.bin' is truncated.* 6 tokens"):
            gp.TokenDataSource(f"{root}/cut.bin", dtype=dtype_argument)
    with pytest.raises(ValueError, match=r"llm\.c's header"):
        gp.TokenDataSource(f"{root}/a.bin", dtype="i8")


@pytest.mark.parametrize("part_bytes", [8, 16, 24, 2**22])
def test_splits_documents_with_both_bos_id_and_eos_id(part_bytes, monkeypatch):
    monkeypatch.setattr("grain_packing._src.io.files.PART_BYTES", part_bytes)
    data = gp.TokenDataSource([7, 1, 2, 7, 7, 3, 7], eos_id=7, bos_id=7)
    assert read_values(data) == [[7, 1, 2, 7], [7, 3, 7]]
    data = gp.TokenDataSource([8, 1, 9, 2, 9, 8, 8, 9], eos_id=9, bos_id=8)
    assert read_values(data) == [[8, 1, 9, 2, 9], [8, 8, 9]]


def make_token_rows(path, **options):
    return gp.TokenRowsMapDataset(path, length=8, **options)


@pytest.mark.parametrize("make_dataset", [gp.TokenDataSource, make_token_rows])
@pytest.mark.parametrize(
    ("stored", "dtype_argument", "eos_id"),
    [("u4", "u2", 0), ("u4", "u2", 100257), ("u2", "u4", 50256), ("u8", "u4", None)],
)
def test_rejects_wrong_dtype_and_suggests_stored_dtype(
    make_dataset, stored, dtype_argument, eos_id, tmp_path, root
):
    (ZIPF_TOKENS * (1 if stored == "u2" else 2) + 20).astype(stored).tofile(
        tmp_path / "a.npy"
    )
    with pytest.raises(ValueError, match=f"Pass dtype=np.{np.dtype(stored)}"):
        make_dataset(f"{root}/a.npy", dtype=dtype_argument, eos_id=eos_id)


@pytest.mark.parametrize(
    "prefix_tokens",
    [
        [],
        np.stack([np.arange(100, 1200), np.zeros(1100, int)], axis=1).ravel(),
        [0] * 3000,
        [0x8B1F, 8, 5, 6],
        [0xFFFF, 0xFFFF, 300, 200, 100, 7],
    ],
)
def test_accepts_tokens_with_atypical_prefix(prefix_tokens, tmp_path):
    np.concatenate([prefix_tokens, ZIPF_TOKENS]).astype("u2").tofile(tmp_path / "a.bin")
    assert len(gp.TokenDataSource(tmp_path / "a.bin", dtype="u2")) == 1


@pytest.mark.parametrize("separator", ["eos_id", "bos_id"])
@pytest.mark.parametrize("sizes", [(9000, 9000, 9000), (9000, 8000, 7000)])
def test_rejects_saved_offsets_for_reordered_shards(separator, sizes, tmp_path, root):
    for n, size in enumerate(sizes):
        tokens = np.where(
            np.random.default_rng(n).random(size) < 0.01, 60_000, ZIPF_TOKENS[n:][:size]
        )
        tokens[-1 if separator == "eos_id" else 0] = 60_000
        np.save(tmp_path / f"{n}.npy", tokens.astype("u2"))
    paths = [f"{root}/{n}.npy" for n in range(3)]
    offsets = gp.TokenDataSource(paths, **{separator: 60_000}).offsets
    assert len(gp.TokenDataSource(paths, offsets=offsets)) == len(offsets) - 1
    assert len(gp.TokenDataSource(paths, offsets=range(0, sum(sizes) + 1, 100))) > 200
    for reordered_paths in list(itertools.permutations(paths))[1:]:
        with pytest.raises(
            ValueError, match="in the order that the offsets were saved"
        ):
            gp.TokenDataSource(reordered_paths, offsets=offsets)


def capture_bytes(write):
    stream = io.BytesIO()
    write(stream)
    return stream.getvalue()


def write_arrow_stream(file, table=None, **options):
    table = pa.table({"x": [[1]]}) if table is None else table
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, **options)


def write_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a", "text")


def make_safetensors_bytes():
    header = json.dumps({"x": {"dtype": "U16", "shape": [4], "data_offsets": [0, 8]}})
    return struct.pack("<Q", len(header)) + header.encode() + bytes(8)


@pytest.mark.parametrize("dtype", [None, "u1"])
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (make_safetensors_bytes(), "safetensors"),
        (
            capture_bytes(lambda f: parquet.write_table(pa.table({"x": [1]}), f)),
            "Parquet",
        ),
        (
            capture_bytes(lambda f: feather.write_feather(pa.table({"x": [1]}), f)),
            "Arrow",
        ),
        (capture_bytes(write_arrow_stream), "Arrow"),
        (capture_bytes(write_zip), "zip"),
        (gzip.compress(ZIPF_TOKENS.tobytes(), mtime=0), "gzip"),
        (
            b"\x1f\x8b\x08\x10" + bytes(6) + b"note\0" + gzip.compress(b"ab")[10:],
            "gzip",
        ),
        (pa.compress(b"text", "zstd", asbytes=True), "zstd"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_identifies_non_token_file_format(data, words, dtype, tmp_path, root):
    (tmp_path / "a.bin").write_bytes(data)
    with pytest.raises(ValueError, match=rf"a\.bin' .*{words}"):
        gp.TokenDataSource(f"{root}/a.bin", dtype=dtype)


def test_big_endian_tokens_give_native_endian_rows(tmp_path, root):
    tokens = np.array([1, 2, 300], ">u2")
    np.save(tmp_path / "a.npy", tokens)
    for tokens_argument in f"{root}/a.npy", tokens:
        data = gp.TokenDataSource(tokens_argument, feature="x")
        (row,) = concat_split(make_map_dataset(data), 3)
        assert (row["x"].dtype, row["x"].tolist()) == (np.uint16, [1, 2, 300])
        assert data[0]["x"].dtype.isnative


SEQUENCES = [[1, 2, 3], [4], [5, 6]]


def write_indexed_shard(prefix, code=8, dtype="u2", boundaries=(0, 1, 2, 3), modes=b""):
    """Writes `SEQUENCES` as a shard. Empty `boundaries` selects the fairseq header."""
    sizes = np.array(list(map(len, SEQUENCES)), "<i4")
    pointers = (sizes.cumsum(dtype="<i8") - sizes) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, len(sizes))
    header += struct.pack("<Q", len(boundaries)) if boundaries else b""
    parts = [header, sizes, pointers, np.array(boundaries, "<i8"), modes]
    Path(f"{prefix}.idx").write_bytes(b"".join(parts))
    np.concatenate(SEQUENCES).astype(dtype).tofile(f"{prefix}.bin")


@pytest.mark.parametrize(
    "options",
    [
        {"boundaries": [0]},
        {"boundaries": []},
        {"boundaries": [], "code": 9, "dtype": "u4"},
        {"code": 6, "dtype": "u2"},
        {"code": 7, "dtype": "u4"},
        {"code": 8, "dtype": "u8"},
        {"modes": bytes(3)},
    ],
    ids=str,
)
def test_reads_megatron_index_variants(options, tmp_path, root):
    write_indexed_shard(tmp_path / "a", **options)
    dtype = options.get("dtype", "u2")
    write_indexed_shard(
        tmp_path / "b", options.get("code", 8), dtype, boundaries=[0, 2, 3]
    )
    assert read_values(gp.MegatronDataSource(f"{root}/a")) == SEQUENCES
    two_shards = gp.MegatronDataSource([f"{root}/a", f"{root}/b"], feature="x")
    assert two_shards[0]["x"].dtype == dtype
    (row,) = concat_split(make_map_dataset(two_shards), 12)
    assert row["x"].tolist() == [1, 2, 3, 4, 5, 6] * 2
    assert row["x_segment_ids"].tolist() == [1, 1, 1, 2, 3, 3, 4, 4, 4, 4, 5, 5]


def test_rejects_unsupported_megatron_variants(tmp_path, root):
    write_indexed_shard(tmp_path / "modes", modes=b"\0\1\0")
    (tmp_path / "lazy.idx").write_bytes(b"TNTIDX\0\0" + bytes(64))
    np.uint16([5, 0, 6, 0]).tofile(tmp_path / "a.ds")
    np.uint64([2, 4]).tofile(tmp_path / "a.ds.index")
    for name, pattern in (
        ("modes", "sequence 1 has a mode"),
        ("lazy", "fairseq"),
        ("a.ds", "datatrove.*TokenDataSource"),
        ("a.ds.index", "datatrove.*TokenDataSource"),
    ):
        with pytest.raises(ValueError, match=pattern):
            gp.MegatronDataSource(f"{root}/{name}")
    tokens_path, index_path = f"{root}/a.ds", f"{root}/a.ds.index"
    for path, options in (
        (tokens_path, {}),
        (index_path, {"dtype": "u2"}),
        (tokens_path, {"dtype": "u2", "offsets": index_path}),
    ):
        with pytest.raises(ValueError, match=r"datatrove.*dtype=np\.uint16, eos_id"):
            gp.TokenDataSource(path, **options)
    data = gp.TokenDataSource(f"{tmp_path}/a.ds*", dtype="u2", eos_id=0)
    assert read_values(data) == [[5, 0], [6, 0]]


@pytest.mark.parametrize("sequences_per_document", [1, 3])
def test_zeroed_index_page_raises_instead_of_returning_wrong_tokens(
    sequences_per_document, tmp_path
):
    document_count = 70_000 // sequences_per_document
    sizes = 1 + np.arange(document_count * sequences_per_document) % 3
    boundaries = np.append(0, sizes.cumsum())
    parts = [
        sizes.astype("<i4"),
        4 * boundaries[:-1],
        np.arange(document_count + 1) * sequences_per_document,
    ]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, len(sizes), document_count + 1)
    index_bytes = b"".join([header, *parts])
    np.arange(boundaries[-1], dtype="i4").tofile(tmp_path / "a.bin")
    document_offsets = boundaries[::sequences_per_document]
    page_count = len(index_bytes) // 4096
    for page in {
        *range(1, page_count, 37),
        68,
        69,
        204,
        205,
        206,
        *range(page_count - 7, page_count),
    }:
        zeroed = (
            index_bytes[: page * 4096] + bytes(4096) + index_bytes[(page + 1) * 4096 :]
        )
        (tmp_path / "a.idx").write_bytes(zeroed)
        with pytest.raises(ValueError, match=r"a\.idx'"):
            gp.measure_lengths(
                make_map_dataset(gp.MegatronDataSource(tmp_path / "a")), "tokens"
            )
        try:
            data = gp.MegatronDataSource(tmp_path / "a")
        except ValueError:
            continue
        # Index entries that straddle a page boundary are partially zeroed.
        for page_boundary in page * 4096, (page + 1) * 4096:
            byte_offsets = [
                page_boundary - 34,
                page_boundary - 34 - 4 * len(sizes),
                page_boundary - 34 - 12 * len(sizes),
            ]
            document_indices = [
                byte_offsets[0] // 4 // sequences_per_document,
                byte_offsets[1] // 8 // sequences_per_document,
                byte_offsets[2] // 8,
            ]
            for document_index in (
                index + delta
                for index in document_indices
                for delta in range(-2, 3)
                if 0 <= index + delta < document_count
            ):
                try:
                    tokens = data[document_index]["tokens"].tolist()
                except ValueError as error:
                    assert "a.idx' is corrupt" in str(error)
                else:
                    assert tokens == list(
                        range(*document_offsets[document_index : document_index + 2])
                    )


def write_table(table, path, **options):
    if path.suffix == ".parquet":
        parquet.write_table(table, path, **options)
    else:
        feather.write_feather(table, path, "uncompressed")


def open_table(paths, suffix):
    if suffix == ".parquet":
        return gp.ParquetIterDataset(paths, "x")
    return make_map_dataset(gp.ArrowDataSource(paths, "x"))


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
def test_promotes_shard_dtypes_to_common_dtype(suffix, tmp_path):
    for name, dtype, token in ("a", "u2", 7), ("b", "i4", 70_000), ("c", "U1", "t"):
        table = pa.table({"x": [np.array([token], dtype)] * 40})
        write_table(table, tmp_path / f"{name}{suffix}")
    data = open_table(f"{tmp_path}/[ab]*", suffix)
    assert {element["x"].dtype for element in data} == {np.dtype("i4")}
    rows = list(concat_split(data, 4))
    assert {row["x"].dtype for row in rows} == {np.dtype("i4")}
    assert get_tokens(rows) == [7] * 40 + [70_000] * 40
    with pytest.raises(ValueError, match=rf"c\{suffix}' has columns of the types"):
        open_table(tmp_path, suffix)


def test_parquet_checksums_are_verified(tmp_path, root):
    options = {
        "compression": "none",
        "use_dictionary": False,
        "write_page_checksum": True,
    }
    parquet.write_table(pa.table({"x": ZIPF_TOKENS}), tmp_path / "a.parquet", **options)
    with open(tmp_path / "a.parquet", "r+b") as file:
        file.seek(8192)
        file.write(bytes(4096))
    with pytest.raises(ValueError, match=r"a\.parquet' is corrupt.*CRC"):
        list(concat_split(gp.ParquetIterDataset(f"{root}/a.parquet", "x"), 8))


def test_reads_parquet_footer_larger_than_64_kib(tmp_path, root):
    parquet.write_table(
        pa.table({"x": range(900)}), tmp_path / "a.parquet", row_group_size=1
    )
    assert parquet.read_metadata(tmp_path / "a.parquet").serialized_size > 2**16
    assert next(iter(gp.ParquetIterDataset(f"{root}/a.parquet", "x"))) == {"x": 0}


def test_rejects_corrupt_arrow_files(tmp_path):
    table = pa.table({"x": [[n + 1] for n in range(6000)]})
    content = capture_bytes(
        lambda file: write_arrow_stream(file, table, max_chunksize=3000)
    )
    offsets_start = content.index(np.arange(3001, dtype="i4").tobytes())
    second_batch_start = content.index(b"\xff" * 4, offsets_start)
    for data in (
        content[: offsets_start + 4096] + bytes(4096) + content[offsets_start + 8192 :],
        content[:offsets_start] + bytes(4 * 3001) + content[offsets_start + 4 * 3001 :],
        content[:second_batch_start]
        + bytes(4096)
        + content[second_batch_start + 4096 :],
        content[:second_batch_start],
    ):
        (tmp_path / "a.arrow").write_bytes(data)
        with pytest.raises(ValueError, match=r"a\.arrow' is .*corrupt"):
            gp.ArrowDataSource(tmp_path / "a.arrow", "x")
    zeroed = (
        content[: offsets_start + 4096] + bytes(4096) + content[offsets_start + 8192 :]
    )
    dataset = datasets.Dataset(pa.ipc.open_stream(zeroed).read_all(), fingerprint="a")
    with pytest.raises(ValueError, match="offsets decrease"):
        list(concat_split(make_map_dataset(gp.ArrowDataSource(dataset, "x")), 8))


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_tensor_column_preserves_shape(suffix, axes, tmp_path):
    tensors = np.arange(120).reshape(20, 2, 3).transpose(axes)
    tensor_column = pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)
    write_table(pa.table({"x": tensor_column}), tmp_path / f"a{suffix}")
    data = open_table(tmp_path, suffix)
    assert read_values(data, "x") == tensors.tolist()
    assert read_values(concat_split(data, tensors.shape[1]), "x") == tensors.tolist()


def test_parquet_provides_element_spec(tmp_path):
    table = pa.table({"x": [np.uint16([1])], "id": [1], "text": ["a"]})
    parquet.write_table(table, tmp_path / "a.parquet")
    spec = grain.experimental.get_element_spec(
        gp.ParquetIterDataset(tmp_path, table.column_names)
    )
    actual = {
        name: (feature_spec.shape, feature_spec.dtype)
        for name, feature_spec in spec.items()
    }
    assert actual == {"x": ((None,), "u2"), "id": ((), "i8"), "text": ((), object)}
    rows = concat_split(gp.ParquetIterDataset(tmp_path, "x"), 8)
    assert grain.experimental.get_element_spec(rows)["x"].shape == (8,)


@pytest.mark.parametrize("group_count", [4, 16])
def test_mixed_row_groups_sets_interleaved_group_count(
    group_count, tmp_path, monkeypatch
):
    monkeypatch.setattr("grain_packing._src.sources.parquet._MIN_WINDOW_BYTES", 1)
    parquet.write_table(
        pa.table({"x": range(3200)}), tmp_path / "a.parquet", row_group_size=100
    )
    row_indices = read_values(
        gp.ParquetIterDataset(tmp_path, "x", seed=0, mixed_row_groups=group_count), "x"
    )
    assert len({n // 100 for n in row_indices[:300]}) == group_count
    assert sorted(row_indices) == list(range(3200))
