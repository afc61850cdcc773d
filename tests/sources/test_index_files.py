"""Raw token files are checked against Megatron's and datatrove's index beside them."""

import itertools
import pickle

import numpy as np
import pytest

import grain_packing as gp
from tests import megatron_files

EOS_ID = 50_256
PERIOD_ID = 13


def make_documents(count, max_length=40, min_length=3):
    rng = np.random.default_rng(count)
    lengths = rng.integers(min_length, max_length + 1, count)
    return [
        [*rng.integers(20, 50_000, n - 2).tolist(), PERIOD_ID, EOS_ID] for n in lengths
    ]


def write_megatron(prefix, documents, dtype="u2"):
    megatron_files.write_shard(prefix, [[tokens] for tokens in documents], dtype)


def write_datatrove(path, documents, dtype="u2", chunk_size=None):
    """Writes a `.ds` and a `.ds.index` file. Returns the documents that they hold."""
    tokens = np.concatenate(documents).astype(dtype)
    is_end = np.zeros(len(tokens), bool)
    is_end[np.cumsum(list(map(len, documents))) - 1] = True
    if chunk_size is not None:
        is_end[chunk_size - 1 :: chunk_size] = True
        chunk_indices = np.random.default_rng(0).permutation(len(tokens) // chunk_size)
        order = (chunk_indices[:, None] * chunk_size + np.arange(chunk_size)).ravel()
        tokens, is_end = tokens[order], is_end[order]
    ends = is_end.nonzero()[0] + 1
    tokens.tofile(path)
    ends.astype("<u8").tofile(f"{path}.index")
    return [part.tolist() for part in np.split(tokens, ends[:-1])]


def open_rows(paths, **options):
    return gp.TokenRowsMapDataset(paths, length=8, **options)


@pytest.mark.parametrize("count", [1, 1000, 1001, 3000])
@pytest.mark.parametrize("dtype", ["u2", "i4"])
def test_megatron_index_gives_dtype_and_size(dtype, count, tmp_path, root):
    documents = make_documents(count)
    write_megatron(tmp_path / "a", documents, dtype)
    source = gp.TokenDataSource(f"{root}/a.bin", eos_id=EOS_ID)
    assert source[-1]["tokens"].dtype == dtype
    assert (len(source), source[-1]["tokens"].tolist()) == (count, documents[-1])
    data = (tmp_path / "a.bin").read_bytes()
    for changed in data[:-1], data[:-4], data + data:
        (tmp_path / "a.bin").write_bytes(changed)
        with pytest.raises(ValueError, match=rf"a\.bin' has .* {len(data):,}.*a\.idx"):
            open_rows(f"{root}/a.bin", dtype=dtype)


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [("i4", "u2"), ("u2", "u4"), ("u2", "u1"), ("u2", "i2"), ("u2", ">u2")],
)
def test_rejects_dtype_that_contradicts_megatron_index(stored, dtype, tmp_path, root):
    write_megatron(tmp_path / "a", [[1, 2, 3, 0]] * 20, stored)
    with pytest.raises(ValueError, match=rf"a\.idx'.*Pass dtype=np.{np.dtype(stored)}"):
        open_rows(f"{root}/a.bin", dtype=dtype)


def test_accepts_uint32_for_int32_but_not_for_float32(tmp_path):
    write_megatron(tmp_path / "a", [[1, 2, 3, 0]], "i4")
    assert gp.TokenDataSource(tmp_path, dtype="u4")[0]["tokens"].dtype == np.uint32
    write_megatron(tmp_path / "a", [[1, 2, 3, 0]], "f4")
    with pytest.raises(ValueError, match=r"float32 tokens.*MegatronDataSource"):
        open_rows(tmp_path, dtype="u4")


def test_ignores_idx_file_of_another_format(tmp_path, root):
    np.uint16([5, 0, 6, 0]).tofile(tmp_path / "a.bin")
    np.int64([0, 2, 4]).tofile(tmp_path / "a.idx")
    assert len(gp.TokenDataSource(f"{root}/a.bin", dtype="u2", eos_id=0)) == 2


@pytest.mark.parametrize("status", [400, 403])
def test_reads_signed_url_whose_signature_excludes_the_index(status, tmp_path, server):
    write_megatron(tmp_path / "a", make_documents(5))
    server.fault = lambda path: status if path.endswith(".idx") else None
    source = gp.TokenDataSource(f"{server.url}/a.bin?sig=1", dtype="u2", eos_id=EOS_ID)
    assert len(source) == 5


@pytest.mark.parametrize("lengths", [(40, 3), (5000, 3000), (30, 30), (3000, 3000)])
def test_megatron_index_rejects_eos_id_that_occurs_in_the_text(lengths, tmp_path, root):
    write_megatron(tmp_path / "a", make_documents(12, *lengths))
    with pytest.raises(ValueError, match=rf"eos_id=13.*a\.idx'.*pass eos_id={EOS_ID}"):
        open_rows(f"{root}/a.bin", eos_id=PERIOD_ID)
    assert len(open_rows(f"{root}/a.bin", eos_id=EOS_ID))


def test_rejects_eos_id_for_megatron_documents_that_have_none(tmp_path):
    write_megatron(tmp_path / "a", [tokens[:-2] for tokens in make_documents(20)])
    with pytest.raises(ValueError, match=r"eos_id=50256.*MegatronDataSource"):
        open_rows(tmp_path, eos_id=EOS_ID)


def test_accepts_megatron_files_whose_sequences_are_not_documents(tmp_path):
    documents = make_documents(60, 400, 100)
    chunks = list(itertools.batched(itertools.chain(*documents), 64))
    layouts = {
        "sentences": [list(itertools.batched(tokens, 7)) for tokens in documents],
        "chunks": [[chunk] for chunk in chunks],
        "padded": [[tokens + [1] * (401 - len(tokens))] for tokens in documents],
        "prefixed": [[[EOS_ID, *tokens[:-1]]] for tokens in documents],
        "split": [[part] for t in documents for part in itertools.batched(t, 90)],
    }
    for name, layout in layouts.items():
        megatron_files.write_shard(tmp_path / name, layout)
        assert len(gp.TokenDataSource(tmp_path / f"{name}.bin", eos_id=EOS_ID)) >= 60


@pytest.mark.parametrize("dtype", ["u2", "u4"])
@pytest.mark.parametrize("chunk_size", [64, 2049, 4096, 32_768])
def test_chunk_shuffled_datatrove_files_need_use_index(
    chunk_size, dtype, tmp_path, root
):
    expected = []
    for name, count in ("a.ds", 4000), ("b.ds", 3500):
        documents = make_documents(count)
        expected += write_datatrove(tmp_path / name, documents, dtype, chunk_size)
    paths = [f"{root}/a.ds", f"{root}/b.ds"]
    for open_tokens in gp.TokenDataSource, open_rows:
        with pytest.raises(ValueError, match=r"a\.ds\.index'.*use_index=True"):
            open_tokens(paths, dtype=dtype, eos_id=EOS_ID)
    source = gp.TokenDataSource(paths, dtype=dtype, use_index=True)
    source = pickle.loads(pickle.dumps(source))
    assert np.diff(source.offsets).tolist() == list(map(len, expected))
    assert source[-1]["tokens"].tolist() == expected[-1]


def test_detects_shuffled_chunks_if_the_file_ends_with_eos_id(tmp_path):
    write_datatrove(tmp_path / "a.ds", make_documents(2000), chunk_size=4096)
    tokens = np.fromfile(tmp_path / "a.ds", "u2")
    np.append(tokens[:-1], np.uint16(EOS_ID)).tofile(tmp_path / "a.ds")
    with pytest.raises(ValueError, match="ends after 4,096 tokens"):
        open_rows(tmp_path, dtype="u2", eos_id=EOS_ID)


@pytest.mark.parametrize("lengths", [(40, 3), (30, 30)])
def test_checks_datatrove_file_against_its_index(lengths, tmp_path, root):
    documents = write_datatrove(tmp_path / "a.ds", make_documents(600, *lengths))
    (tmp_path / "b.ds").touch()
    (tmp_path / "b.ds.index").touch()
    paths = [f"{root}/a.ds", f"{root}/b.ds"]
    for options in {"eos_id": EOS_ID}, {"use_index": True}:
        source = gp.TokenDataSource(paths, dtype="u2", **options)
        assert np.diff(source.offsets).tolist() == list(map(len, documents))
    with pytest.raises(ValueError, match=f"eos_id=13: its last token is {EOS_ID}"):
        open_rows(paths, dtype="u2", eos_id=PERIOD_ID)
    with pytest.raises(ValueError, match=r"index'.*Pass dtype=np\.uint16"):
        open_rows(paths, dtype="u1")
    (tmp_path / "a.ds").write_bytes((tmp_path / "a.ds").read_bytes()[:-2])
    with pytest.raises(ValueError, match=r"a\.ds' has .*a\.ds\.index'.*truncated"):
        open_rows(paths, dtype="u2")


def test_use_index_rejects_missing_or_corrupt_index(tmp_path):
    np.uint16([5, 0, 6, 0]).tofile(tmp_path / "a.ds")
    with pytest.raises(ValueError, match=r"a\.ds' is not a \.ds file with a \.ds\.ind"):
        gp.TokenDataSource(tmp_path, dtype="u2", use_index=True)
    np.uint64([3, 2, 4]).tofile(tmp_path / "a.ds.index")
    with pytest.raises(ValueError, match=r"a\.ds\.index' is corrupt: entry 1 is 2"):
        gp.TokenDataSource(tmp_path, dtype="u2", use_index=True)
    with pytest.raises(ValueError, match="Omit eos_id"):
        gp.TokenDataSource(tmp_path, dtype="u2", use_index=True, eos_id=0)


def test_reads_only_the_ends_of_each_index(tmp_path, server):
    documents = make_documents(3000)
    for index in range(5):
        write_megatron(tmp_path / str(index), documents)
    open_rows([f"{server.url}/{index}.bin" for index in range(5)], eos_id=EOS_ID)
    sizes = [size for path, size in server.requests if path.endswith(".idx")]
    assert len(sizes) == 5 * 3
    assert max(sizes) <= 8192
