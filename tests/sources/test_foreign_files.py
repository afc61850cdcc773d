"""Files that are not tokens are rejected, and real tokens never are."""

import bz2
import json
import pickle
from pydoc_data import topics

import numpy as np
import pytest
import tokenizers

import grain_packing as gp
from tests import megatron_files

RNG = np.random.default_rng(0)
TOKENS = (RNG.zipf(1.2, 160_000) % 50_000).astype(np.uint32)
TEXT = "".join(topics.topics.values())[:150_000]
JSON_BYTES = json.dumps({"documents": TEXT[:9000].split("\n")}, indent=1).encode()
MASKS = {
    "runs": (np.arange(4000) % 2).repeat(RNG.integers(30, 90, 4000))[: len(TOKENS)],
    "random": RNG.random(len(TOKENS)) < 0.5,
    "all true": np.ones(len(TOKENS)),
    "long prompt": np.arange(len(TOKENS)) > 5000,
    "one answer": np.arange(len(TOKENS)) == 10_000,
}


def open_token_rows(paths, **options):
    return gp.TokenRowsMapDataset(paths, length=8, **options)


@pytest.fixture(params=[gp.TokenDataSource, open_token_rows])
def open_tokens(request):
    return request.param


def list_files(root, directory):
    return [f"{root}/{path.name}" for path in sorted(directory.glob("[!.]*"))]


@pytest.mark.parametrize("dtype", ["u2", "u4", "u8"])
@pytest.mark.parametrize("mask", MASKS)
def test_rejects_raw_mask_by_content(mask, dtype, tmp_path, root):
    TOKENS.astype(dtype).tofile(tmp_path / "a.npy")
    MASKS[mask].astype(bool).tofile(tmp_path / "b.npy")
    with pytest.raises(ValueError, match=r"b\.npy' is not tokens, but a mask.*mask_p"):
        gp.TokenDataSource(list_files(root, tmp_path), dtype=dtype)


@pytest.mark.parametrize("pattern", ["", "*.npy"])
@pytest.mark.parametrize("token_count", [3, 4001, 4000])
def test_rejects_olmo_directory(open_tokens, pattern, token_count, tmp_path):
    TOKENS[:token_count].tofile(tmp_path / "token_ids_0.npy")
    MASKS["runs"][:token_count].astype(bool).tofile(tmp_path / "labels_mask_0.npy")
    with pytest.raises(ValueError, match=r"labels_mask_0\.npy' is not tokens"):
        open_tokens(f"{tmp_path}/{pattern}", dtype="u4")
    assert len(open_tokens(f"{tmp_path}/token_ids_*", dtype="u4"))


@pytest.mark.parametrize(
    ("mask", "dtype"), [("runs", "u2"), ("all true", "u4"), ("long prompt", "u4")]
)
def test_rejects_mask_without_its_token_file(mask, dtype, tmp_path):
    MASKS[mask].astype(bool).tofile(tmp_path / "b.npy")
    with pytest.raises(ValueError, match=r"b\.npy' is not tokens, but a mask"):
        gp.TokenDataSource(tmp_path, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "dtype"), [("b", "u1"), ("b", "bool"), ("attention_mask", "u4")]
)
def test_rejects_mask_with_numpy_header(name, dtype, tmp_path):
    np.save(tmp_path / "tokens.npy", TOKENS)
    np.save(tmp_path / name, MASKS["runs"].astype(dtype))
    with pytest.raises(ValueError, match=rf"{name}\.npy' .*as mask_paths"):
        gp.TokenDataSource(tmp_path)


def test_checks_the_head_of_every_file(open_tokens, tmp_path):
    for index in range(300):
        TOKENS[index : index + 40].tofile(tmp_path / f"{index:03}.npy")
    np.ones(40, bool).tofile(tmp_path / "277.npy")
    with pytest.raises(ValueError, match=r"277\.npy' is not tokens"):
        open_tokens(tmp_path, dtype="u4")


@pytest.mark.parametrize("dtype", ["u2", "u4"])
@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("part_0.json", b"{}", "text"),
        ("part_0.bin.md5", b"0a1b\n", "text"),
        ("part_info.json", b'{"n":1}', "text"),
        ("part_1.bin", b'{"n": 10}\n', "text"),
        ("part_1.bin", JSON_BYTES, "text"),
        ("part_1.bin", (TEXT + "é").encode(), "text"),
        ("part_1.bin", b"".join(b"%d,%d\n" % (n, n * n) for n in range(99)), "text"),
        ("part_meta.pkl", pickle.dumps({"vocab_size": 65}), "pickle"),
        ("part_1.bin", bz2.compress(b"text"), "bzip2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rejects_metadata_that_a_glob_matches(name, data, words, dtype, tmp_path):
    TOKENS.astype(dtype).tofile(tmp_path / "part_0.bin")
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name}' is not .* tokens, but .*{words}"):
        gp.TokenDataSource(f"{tmp_path}/part_*", dtype=dtype)


def test_rejects_json_beside_byte_level_tokens(open_tokens, tmp_path, root):
    (tmp_path / "part_0.bin").write_text(TEXT)
    (tmp_path / "part_0.json").write_bytes(JSON_BYTES)
    with pytest.raises(ValueError, match=r"part_0\.json' is not uint8 tokens"):
        open_tokens(list_files(root, tmp_path), dtype="u1")
    assert len(open_tokens(f"{root}/part_0.json", dtype="u1"))


@pytest.mark.parametrize("name", ["offsets.npy", "b.npy"])
@pytest.mark.parametrize(
    "offsets",
    [
        np.append(0, np.sort(RNG.choice(len(TOKENS), 20_000, replace=False))),
        np.arange(0, len(TOKENS) + 1, 8),
        np.arange(0, len(TOKENS) + 1, 20_000),
    ],
    ids=["irregular", "regular", "few"],
)
@pytest.mark.parametrize("dtype", ["i8", "u2"])
def test_rejects_offsets_among_token_files(name, offsets, dtype, tmp_path, root):
    np.save(tmp_path / name, offsets)
    pattern = f"{name}' is not tokens, but offsets"
    np.save(tmp_path / "a.npy", TOKENS.astype(dtype))
    with pytest.raises(ValueError, match=pattern):
        gp.TokenDataSource(list_files(root, tmp_path))
    TOKENS.astype(dtype).tofile(tmp_path / "a.npy")
    with pytest.raises(ValueError, match=pattern):
        gp.TokenDataSource(list_files(root, tmp_path), dtype=dtype)
    offsets.tofile(tmp_path / name)
    with pytest.raises(ValueError, match=pattern):
        gp.TokenDataSource(list_files(root, tmp_path), dtype=dtype)


@pytest.mark.parametrize("pattern", ["", "*", "**"])
def test_skips_megatron_cache(pattern, tmp_path):
    megatron_files.write_shard(tmp_path / "web", [[[5, 6, 0]], [[7, 0]]])
    cache_directory = tmp_path / "web" / "cache" / "GPTDataset_indices"
    cache_directory.mkdir(parents=True)
    stem = f"{'0a' * 16}-GPTDataset-train"
    for directory in cache_directory, tmp_path:
        (directory / f"{stem}-description.txt").write_text("{}")
        np.save(directory / f"{stem}-document_index.npy", np.int32([1, 0]))
        np.save(directory / f"{stem}-sample_index.npy", np.zeros((3, 2), np.int32))
    np.save(tmp_path / "web_train_indexmap_9ns_8sl_1s_doc_idx.npy", np.int32([1, 0]))
    source = gp.TokenDataSource(f"{tmp_path}/{pattern}", dtype="u2")
    assert source.paths == [f"{tmp_path}/web.bin"]


def tokenize_text():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=4000, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    return np.array(tokenizer.encode(TEXT).ids)


def generate_real_corpora():
    """Yields the tokens of each file of a corpus."""
    text = np.frombuffer(TEXT.encode(), np.uint8)
    bpe_tokens = tokenize_text()
    yield [bpe_tokens, bpe_tokens[: len(bpe_tokens) // 2], bpe_tokens + 8224]
    yield [text, np.frombuffer(JSON_BYTES, np.uint8), text[:1000]]
    yield [list(magic + b" starts a text") for magic in (b"PAR1", b"ARROW1", b"BZh1")]
    for vocabulary_size in 2, 4, 5:
        yield list(RNG.integers(0, vocabulary_size, (2, 9000)))
    for token in 0, 1, 10, 32, 256, 257, 0x2020, 0x4141, 50_256:
        yield [[token] * 9000, [token] * 4500]
        yield [[token] * 9000 + TOKENS[:9000].tolist(), TOKENS[:18_000]]
    yield [TOKENS[:4000], [0] * 4000, [0] * 2000, [0] * 1000, [1] * 4000]
    yield [TOKENS[:4000], [256] * 2000, [256] * 1000, [1] * 2000, [0, 1] * 1000]
    yield [np.arange(9000), np.arange(9001), np.arange(0, 9000, 3), TOKENS[:9000]]
    yield [[0, 3], [5, 6, 7], [0, 1], [257], [256, 1], [0x7D7B], [0, 2, 3]]
    for length in 1, 2, 3, 5, 16:
        yield list(RNG.integers(0, 50_000, (40, length)))


def test_accepts_real_tokens(tmp_path):
    corpus_count = 0
    for corpus in generate_real_corpora():
        for dtype in "u1", "u2", "u4", "i8":
            if max(map(np.max, corpus)) > np.iinfo(dtype).max:
                continue
            paths = [tmp_path / f"{index}.bin" for index in range(len(corpus))]
            for path, tokens in zip(paths, corpus):
                np.array(tokens).astype(dtype).tofile(path)
            source = gp.TokenDataSource(paths, dtype=dtype)
            for element, tokens in zip(source, corpus, strict=True):
                np.testing.assert_array_equal(element["tokens"], tokens)
            corpus_count += 1
    assert corpus_count > 100


def test_accepts_binary_tokens_with_separators_256_and_257(tmp_path):
    np.uint16([256, 0, 1, 1, 257] * 50).tofile(tmp_path / "a.bin")
    assert len(gp.TokenDataSource(tmp_path, dtype="u2", eos_id=257)) == 50
