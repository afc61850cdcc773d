"""MegatronDataSource and TokenDataSource."""

import gc
import gzip
import itertools
import pickle
from pathlib import Path
from unittest import mock

import grain
import jax.numpy as jnp
import numpy as np
import pytest

from grain_packing import MegatronDataSource, TokenDataSource
from tests import megatron_files
from tests.helpers import concat_split, get_tokens, make_map_dataset
from tests.megatron_files import DOCUMENTS, DTYPE_CODES, FIXTURE_PREFIX

FLAT_DOCUMENTS = [list(itertools.chain(*document)) for document in DOCUMENTS]
TOKENS = np.array([5, 6, 0, 0, 7, 0, 8], np.uint16)
EOS_DOCUMENTS = [[5, 6, 0], [0], [7, 0], [8]]


def read_documents(data):
    """Reads documents by index, and checks that columnar reads match them."""
    token_lists = [element["tokens"].tolist() for element in data]
    rows = list(concat_split(make_map_dataset(data).repeat(3), {"tokens": 5}))
    assert get_tokens(rows, "tokens") == list(itertools.chain(*token_lists)) * 3
    return token_lists


@pytest.mark.parametrize(
    "format_path", [str, Path, "{}.bin".format, lambda p: [f"{p}.idx"]]
)
def test_reads_megatron_fixture(format_path):
    assert (
        read_documents(MegatronDataSource(format_path(FIXTURE_PREFIX)))
        == FLAT_DOCUMENTS
    )


def test_writer_output_matches_megatron_fixture(tmp_path):
    megatron_files.write_shard(tmp_path / "a", DOCUMENTS)
    for suffix in (".idx", ".bin"):
        actual_path = (tmp_path / "a").with_suffix(suffix)
        expected_path = FIXTURE_PREFIX.with_suffix(suffix)
        assert actual_path.read_bytes() == expected_path.read_bytes()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("multimodal", [False, True])
@pytest.mark.parametrize("dtype", DTYPE_CODES)
def test_matches_megatron_reader(dtype, multimodal, tmp_path):
    indexed_dataset = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    prefix = megatron_files.write_with_megatron(
        tmp_path / "a", DOCUMENTS, dtype, multimodal
    )
    megatron_dataset = indexed_dataset.IndexedDataset(str(prefix))
    for element, sequence_range in zip(
        MegatronDataSource(prefix),
        itertools.pairwise(megatron_dataset.document_indices),
        strict=True,
    ):
        assert element["tokens"].dtype == megatron_dataset[0].dtype
        assert element["tokens"].tolist() == [
            token for i in range(*sequence_range) for token in megatron_dataset[i]
        ]


@pytest.mark.parametrize("dtype", DTYPE_CODES)
def test_reads_multiple_shards_of_each_dtype(dtype, tmp_path):
    shards = [DOCUMENTS, [], [[]], DOCUMENTS[1:]]
    prefixes = [
        megatron_files.write_shard(tmp_path / f"part.{i}", shard, dtype)
        for i, shard in enumerate(shards)
    ]
    data = MegatronDataSource(prefixes)
    assert read_documents(data) == [*FLAT_DOCUMENTS, [], *FLAT_DOCUMENTS[1:]]
    assert data[-2]["tokens"].dtype == dtype


def corrupt_file(path, transform):
    path.write_bytes(transform(path.read_bytes()))


@pytest.mark.parametrize(
    ("suffix", "transform", "words"),
    [
        (".bin", lambda b: b[:-2], "16 bytes, but its index requires 18"),
        (".bin", lambda b: b + b"ab", "another index"),
        (".idx", lambda b: b[:-3], "truncated"),
        (".idx", lambda b: b"", "not a Megatron index"),
        (".idx", lambda b: b"PAR1" + b, "not a Megatron index"),
        (".idx", lambda b: b[:-8] + bytes(8), "end_document"),
    ],
)
def test_rejects_invalid_megatron_file(suffix, transform, words, tmp_path):
    prefixes = [megatron_files.write_shard(tmp_path / name, DOCUMENTS) for name in "ab"]
    corrupt_file(tmp_path / f"b{suffix}", transform)
    with pytest.raises(ValueError, match=rf"b\{suffix}' .*{words}"):
        MegatronDataSource(prefixes)


def test_rejects_corrupt_index_entry_on_read(tmp_path):
    prefix = megatron_files.write_shard(tmp_path / "a", [[[1, 2]]] * 3)
    corrupt_file(tmp_path / "a.idx", lambda b: b[:38] + b"\x7f" + b[39:])
    with pytest.raises(ValueError, match=r"a\.idx' is corrupt.* document 1"):
        list(concat_split(make_map_dataset(MegatronDataSource(prefix)), {"tokens": 4}))


def test_rejects_missing_files_and_mixed_dtypes(tmp_path):
    prefix = megatron_files.write_shard(tmp_path / "a", DOCUMENTS)
    with pytest.raises(FileNotFoundError, match=r"b\.idx"):
        MegatronDataSource([prefix, tmp_path / "b"])
    with pytest.raises(FileNotFoundError, match=r"b\.npy"):
        TokenDataSource(tmp_path / "b.npy")
    with pytest.raises(ValueError, match=r"b\.bin' has int32"):
        MegatronDataSource(
            [prefix, megatron_files.write_shard(tmp_path / "b", [], "i4")]
        )


@pytest.fixture
def token_directory(tmp_path):
    TOKENS.tofile(tmp_path / "raw.npy")
    np.save(tmp_path / "real.npy", TOKENS)
    np.save(tmp_path / "swapped.npy", TOKENS.astype(">i4"))
    np.append(np.uint16([1, 2, 3]), TOKENS).tofile(tmp_path / "longer.bin")
    (tmp_path / "empty.bin").touch()
    return tmp_path


@pytest.mark.parametrize(
    ("make_tokens", "dtype"),
    [
        (lambda directory: TOKENS, None),
        (lambda directory: TOKENS.tolist(), None),
        (lambda directory: jnp.array(TOKENS), None),
        (lambda directory: TOKENS.repeat(2)[::2], None),
        (lambda directory: directory / "raw.npy", np.uint16),
        (lambda directory: directory.glob("raw.*"), "uint16"),
        (
            lambda directory: [directory / "empty.bin", str(directory / "raw.npy")],
            np.uint16,
        ),
        (lambda directory: str(directory / "real.npy"), None),
        (lambda directory: directory / "swapped.npy", None),
        (lambda directory: np.load(directory / "real.npy", mmap_mode="r"), None),
        (
            lambda directory: np.memmap(
                directory / "longer.bin", np.uint16, "r", offset=2
            )[2:],
            None,
        ),
    ],
)
def test_all_token_input_types_give_identical_documents(
    make_tokens, dtype, token_directory
):
    data = TokenDataSource(make_tokens(token_directory), eos_id=0, dtype=dtype)
    unpickled = pickle.loads(pickle.dumps(data))
    assert read_documents(data) == read_documents(unpickled) == EOS_DOCUMENTS
    assert repr(data) == repr(unpickled)


def test_file_end_is_document_boundary(token_directory):
    paths = [token_directory / "real.npy"] * 2
    assert read_documents(TokenDataSource(paths, eos_id=0)) == EOS_DOCUMENTS * 2
    assert read_documents(TokenDataSource(paths)) == [TOKENS.tolist()] * 2


@pytest.mark.parametrize("offsets_type", ["list", "uint64", "path", "memmap"])
def test_accepts_offsets_as_list_array_path_or_memmap(offsets_type, token_directory):
    boundaries = [0, 2, 2, 7, 7, 14]
    np.save(token_directory / "offsets.npy", np.uint32(boundaries))
    offsets = {
        "list": boundaries,
        "uint64": np.uint64(boundaries),
        "path": token_directory / "offsets.npy",
        "memmap": np.load(token_directory / "offsets.npy", mmap_mode="r"),
    }[offsets_type]
    data = TokenDataSource([token_directory / "real.npy"] * 2, offsets=offsets)
    expected = [[5, 6], [], [0, 0, 7, 0, 8], [], TOKENS.tolist()]
    assert read_documents(pickle.loads(pickle.dumps(data))) == expected
    assert data.offsets.tolist() == boundaries


@pytest.mark.parametrize(
    ("name", "options", "pattern"),
    [
        ("real.npy", {"dtype": "u2"}, r"real\.npy' .*Omit dtype"),
        ("raw.npy", {}, r"raw\.npy' has no NumPy header"),
        ("raw.npy", {"dtype": "i4"}, r"raw\.npy' has 14 bytes"),
        ("raw.npy", {"dtype": "f2"}, "integer dtype"),
        ("short.npy", {}, r"short\.npy' is truncated"),
        ("matrix.npy", {}, r"matrix\.npy' holds"),
        ("raw.gz", {"dtype": "u1"}, r"raw\.gz' .*gzip"),
        ("real.npy", {"eos_id": 70_000}, "eos_id for uint16"),
        ("large.npy", {"eos_id": 0}, r"large\.npy' .*none is eos_id=0"),
        ("real.npy", {"eos_id": 0, "offsets": [0, 14]}, "Pass one"),
        ("real.npy", {"offsets": [0, 7]}, r"real\.npy' .* has 14 tokens"),
        ("real.npy", {"offsets": [0, 9, 7, 14]}, r"offsets\[1\]=9, offsets\[2\]=7"),
        ("real.npy", {"offsets": [0, 9, 14]}, r"real\.npy' ends after token 7"),
    ],
)
def test_rejects_invalid_token_files_and_options(
    name, options, pattern, token_directory
):
    (token_directory / "short.npy").write_bytes(
        (token_directory / "real.npy").read_bytes()[:-2]
    )
    (token_directory / "raw.gz").write_bytes(gzip.compress(TOKENS.tobytes()))
    np.save(token_directory / "matrix.npy", np.ones((2, 2), int))
    np.save(token_directory / "large.npy", np.ones(2**20 + 1, np.uint8))
    with pytest.raises(ValueError, match=pattern):
        TokenDataSource([token_directory / name] * 2, **options)


def test_scans_boundaries_once_with_progress_bar(tmp_path, capsys):
    np.save(tmp_path / "a.npy", np.tile(TOKENS, 200_000))
    with mock.patch("sys.stderr.isatty", return_value=True):
        data = TokenDataSource(tmp_path / "a.npy", eos_id=0)
        assert "Finding documents" in capsys.readouterr().err
        pickled = pickle.dumps(data)
        assert pickle.loads(pickled)[-2]["tokens"].tolist() == [7, 0]
        assert (capsys.readouterr().err, len(pickled) < 2000) == ("", True)
        # An unpickled copy rescans only after the original is garbage-collected.
        del data
        gc.collect()
        assert len(pickle.loads(pickled).offsets) == 600_002
        assert "Finding documents" in capsys.readouterr().err


def test_data_loader_restores_with_new_source_instance():
    def make_iterator():
        data = pickle.loads(pickle.dumps(MegatronDataSource(FIXTURE_PREFIX)))
        sampler = grain.samplers.IndexSampler(len(data), num_epochs=1)
        return iter(grain.DataLoader(data_source=data, sampler=sampler))

    original, resumed = make_iterator(), make_iterator()
    next(original)
    resumed.set_state(original.get_state())
    assert [element["tokens"].tolist() for element in resumed] == FLAT_DOCUMENTS[1:]
