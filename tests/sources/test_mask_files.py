"""Loss masks in files beside the token files."""

import pickle

import grain
import numpy as np
import pytest

import grain_packing as gp
from grain_packing._src.core.lazy_buffer import read_column
from grain_packing._src.core.ragged import Ragged
from grain_packing._src.sources import mask_files, token_files

RNG = np.random.default_rng(0)
TOKENS = [RNG.integers(0, 40, size, np.uint32) for size in (6000, 0, 5000)]
MASKS = [RNG.random(len(tokens)) < 0.5 for tokens in TOKENS]


@pytest.fixture(autouse=True)
def write_files(tmp_path):
    for index, (tokens, mask) in enumerate(zip(TOKENS, MASKS)):
        tokens.tofile(tmp_path / f"token_ids_{index}.npy")
        mask.tofile(tmp_path / f"labels_mask_{index}.npy")


def list_paths(root, name):
    return [f"{root}/{name}_{index}.npy" for index in range(len(TOKENS))]


def open_masks(root, mask_paths):
    shards, _ = token_files.open_token_shards(
        "paths", list_paths(root, "token_ids"), "u4", token_files.Separators(), {}
    )
    return mask_files.open_mask_shards(mask_paths, shards, {})


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8])
def test_opens_raw_and_numpy_masks(dtype, tmp_path, root):
    np.save(tmp_path / "labels_mask_2.npy", MASKS[2].astype(dtype))
    shards = open_masks(root, list_paths(root, "labels_mask"))
    for shard, expected in zip(shards, MASKS, strict=True):
        mask = shard.read_tokens(0, len(shard))
        assert (mask.dtype, mask.tolist()) == (np.uint8, expected.tolist())


def test_wrong_mask_count_names_both_file_lists(root):
    with pytest.raises(ValueError, match=r"2 files.*mask_0.* 3 token files.*ids_0"):
        open_masks(root, list_paths(root, "labels_mask")[:2])


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: MASKS[2][1:].tofile(path), "4,999 uint8"),
        (lambda path: np.save(path, MASKS[0]), "6,000 bool"),
        (lambda path: np.save(path, MASKS[2].astype("f4")), "5,000 float32"),
        (lambda path: MASKS[2].astype("i4").tofile(path), "20,000 uint8"),
    ],
)
def test_wrong_mask_size_names_both_files(write, words, tmp_path, root):
    write(tmp_path / "labels_mask_2.npy")
    pattern = rf"mask_2\.npy' has {words}.*ids_2\.npy', which has 5,000 tokens"
    with pytest.raises(ValueError, match=pattern):
        open_masks(root, list_paths(root, "labels_mask"))


def test_rejects_mask_values_other_than_0_and_1(tmp_path, root):
    pattern = r"mask_2\.npy' is in mask_paths, but has the value 7"
    mask = MASKS[2].astype(np.uint8)
    mask[-1] = 7
    mask.tofile(tmp_path / "labels_mask_2.npy")
    shards = open_masks(root, list_paths(root, "labels_mask"))
    with pytest.raises(ValueError, match=pattern):
        shards[2].read_tokens(4990, 10)
    spans = Ragged(shards, np.array([0, 2]), np.array([0, 4990]), np.array([5, 10]))
    with pytest.raises(ValueError, match=pattern):
        read_column(spans)
    mask[::-1].tofile(tmp_path / "labels_mask_2.npy")
    with pytest.raises(ValueError, match=pattern):
        open_masks(root, list_paths(root, "labels_mask"))


def open_source(root, **options):
    return gp.TokenDataSource(
        list_paths(root, "token_ids"), dtype="u4", eos_id=0, **options
    )


def pack_targets(documents, has_mask=True):
    mask_name = "loss_mask" if has_mask else None
    aligned_names = ["targets", "loss_mask"] if has_mask else ["targets"]
    return gp.ConcatThenSplitIterDataset(
        documents.map(gp.NextTokenTargets("tokens", loss_mask=mask_name)),
        length_struct={"inputs": 64},
        aligned_features=dict.fromkeys(aligned_names, "inputs"),
    )


def test_elements_have_the_mask_of_their_tokens(root):
    source = open_source(root, mask_paths=list_paths(root, "labels_mask"))
    elements = list(pickle.loads(pickle.dumps(source)))
    assert all(len(e["tokens"]) == len(e["loss_mask"]) for e in elements)
    actual = np.concatenate([element["loss_mask"] for element in elements])
    assert actual.tolist() == np.concatenate(MASKS).tolist()


@pytest.mark.parametrize("is_columnar", [True, False])
def test_packed_mask_follows_the_targets(is_columnar, tmp_path, root):
    for path, tokens in zip(list_paths(tmp_path, "labels_mask"), TOKENS):
        (tokens % 3 == 1).tofile(path)
    source = open_source(root, mask_paths=list_paths(root, "labels_mask"))
    documents = grain.MapDataset.source(source).shuffle(0)
    rows = pack_targets(documents if is_columnar else documents.map(dict))
    assert (str(gp.read_path(rows)) == "Read in columns.") == is_columnar
    (batch,) = rows.batch(1000)
    assert np.count_nonzero(batch["inputs_segment_ids"]) == 11_000 - len(source)
    np.testing.assert_array_equal(batch["loss_mask"], batch["targets"] % 3 == 1)


def test_array_of_tokens_takes_a_mask_file(tmp_path):
    mask_path = tmp_path / "labels_mask_0.npy"
    (element,) = gp.TokenDataSource(TOKENS[0], mask_paths=mask_path)
    assert element["loss_mask"].tolist() == MASKS[0].tolist()
    with pytest.raises(ValueError, match="feature='loss_mask' is also the name"):
        gp.TokenDataSource(TOKENS[0], mask_paths=mask_path, feature="loss_mask")


@pytest.mark.parametrize("is_mixture", [False, True])
@pytest.mark.parametrize("adds_mask", [True, False])
def test_stream_restores_across_a_change_of_mask_paths(adds_mask, is_mixture, tmp_path):
    def make_iterator(has_mask):
        mask_paths = f"{tmp_path}/labels_mask_*" if has_mask else None
        source = grain.MapDataset.source(open_source(tmp_path, mask_paths=mask_paths))
        documents = source.shuffle(0)
        if is_mixture:
            documents = grain.MapDataset.mix([documents, source.shuffle(1)])
        return iter(pack_targets(documents, has_mask).batch(4))

    saved, restored = make_iterator(not adds_mask), make_iterator(adds_mask)
    expected_batches = list(make_iterator(adds_mask))
    for _ in range(7):
        next(saved)
    restored.set_state(saved.get_state())
    np.testing.assert_equal(list(restored), expected_batches[7:])
