"""Checks the values that the recipes in docs/integrations.md produce."""

import itertools
import json
import pickle
import re
import types

import grain
import jax
import numpy as np
import pytest

import grain_packing as gp
from tests.helpers import ROOT
from tests.test_docs import run_page

PAGE_TEXT = (ROOT / "docs" / "integrations.md").read_text()
TOKENS = np.uint16([1, 2, 3, 0, 4, 5, 6, 7, 8, 0])


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    return run_page("integrations.md", tmp_path_factory.mktemp("integrations"))


@pytest.fixture(scope="module")
def torch_page(page):
    pytest.importorskip("torch")
    pytest.importorskip("torchdata")
    namespace = dict(vars(page))
    (code,) = re.findall(r"```py\n(.*?)```", PAGE_TEXT, re.DOTALL)
    exec(code, namespace)
    return types.SimpleNamespace(**namespace)


@pytest.fixture
def unique_rows(tmp_path):
    """Returns 64 rows, of which row i starts with token 4 * i."""
    path = tmp_path / "unique.bin"
    np.arange(4 * 64, dtype=np.uint16).tofile(path)
    return gp.TokenRowsMapDataset(path, length=4, dtype=np.uint16)


def get_row_indices(batch):
    return (np.asarray(batch["inputs"])[:, 0] // 4).tolist()


def make_short_rows(directory, has_loss_mask):
    TOKENS.tofile(directory / "short.bin")
    np.uint8([0, 0, 1, 1, 0, 0, 1, 1, 1, 1]).tofile(directory / "short.mask")
    return gp.TokenRowsMapDataset(
        directory / "short.bin",
        length=9,
        dtype=np.uint16,
        eos_id=0,
        mask_paths=directory / "short.mask" if has_loss_mask else None,
    )


@pytest.mark.parametrize(
    ("has_loss_mask", "targets_segmentation"),
    [(False, [1, 1, 1, 2, 2, 2, 2, 2, 0]), (True, [0, 1, 1, 0, 2, 2, 2, 2, 0])],
)
def test_maxtext_batch_has_six_int32_arrays(
    page, tmp_path, has_loss_mask, targets_segmentation
):
    rows = make_short_rows(tmp_path, has_loss_mask)
    (batch,) = page.make_maxtext_batches(rows, 8, page.sharding)
    assert {key: np.asarray(values)[0].tolist() for key, values in batch.items()} == {
        "inputs": [1, 2, 3, 4, 5, 6, 7, 8, 0],
        "inputs_position": [0, 1, 2, 0, 1, 2, 3, 4, 0],
        "inputs_segmentation": [1, 1, 1, 2, 2, 2, 2, 2, 0],
        "targets": [2, 3, 0, 5, 6, 7, 8, 0, 0],
        "targets_position": [0, 1, 2, 0, 1, 2, 3, 4, 0],
        "targets_segmentation": targets_segmentation,
    }
    assert not np.asarray(batch["targets_segmentation"])[1:].any()
    for values in batch.values():
        assert values.dtype == np.int32
        assert values.sharding.is_equivalent_to(page.sharding, 2)


def test_maxtext_keys_are_renumbered_in_split_rows(page):
    batches = page.make_maxtext_batches(page.rows, 8, page.sharding, row_length=4)
    batch = jax.device_get(next(iter(batches)))
    assert batch["inputs"][1].tolist() == [5, 6, 7, 0]
    assert batch["inputs_position"][1].tolist() == [0, 1, 2, 0]
    assert batch["targets_segmentation"][1].tolist() == [1, 1, 1, 0]


def test_maxtext_iterator_restores_state_of_first_process(page, unique_rows):
    shard = grain.sharding.ShardOptions(0, 4)
    saved = iter(page.make_maxtext_batches(unique_rows, 8, None, shard_options=shard))
    next(saved)
    restored = iter(page.make_maxtext_batches(unique_rows, 16, page.sharding))
    restored.set_state(json.loads(json.dumps(saved.get_state())))
    assert get_row_indices(next(restored)) == list(range(8, 24))


@pytest.mark.parametrize(
    ("has_loss_mask", "expected"),
    [
        (False, [2, 3, 0, 5, 6, 7, 8, 0, -100]),
        (True, [-100, 3, 0, -100, 6, 7, 8, 0, -100]),
    ],
)
def test_torch_targets_ignore_padding(torch_page, tmp_path, has_loss_mask, expected):
    rows = make_short_rows(tmp_path, has_loss_mask)
    (batch,) = torch_page.make_loader(rows, 2, dp_rank=0, dp_size=1)
    assert batch["targets"].numpy().dtype == np.int64
    assert batch["targets"].tolist() == [expected, [-100] * 9]


@pytest.mark.parametrize(("dp_size", "batch_size"), [(2, 8), (1, 8), (4, 16)])
def test_torch_loader_restores_on_any_rank_count(
    torch_page, unique_rows, dp_size, batch_size
):
    saved = torch_page.make_loader(unique_rows, 8, dp_rank=1, dp_size=2)
    iterator = iter(saved)
    assert get_row_indices(next(iterator)) == [4, 5, 6, 7]
    assert get_row_indices(next(iterator)) == [12, 13, 14, 15]
    state = pickle.dumps(saved.state_dict())

    loaders = []
    for dp_rank in range(dp_size):
        loader = torch_page.make_loader(unique_rows, batch_size, dp_rank, dp_size)
        loader.load_state_dict(pickle.loads(state))
        loaders.append(loader)
    row_indices = [
        index
        for rank_batches in zip(*loaders, strict=True)
        for batch in rank_batches
        for index in get_row_indices(batch)
    ]
    assert row_indices == list(range(16, 64))


def test_torch_loader_rejects_workers(torch_page, unique_rows):
    loader = torch_page.StatefulDataLoader(
        torch_page.TorchBatches(gp.GlobalBatchIterDataset(unique_rows, 8)),
        batch_size=None,
        num_workers=1,
        multiprocessing_context="spawn",
    )
    with pytest.raises(ValueError, match=r"num_workers is 1.*Pass num_workers=0"):
        next(iter(loader))


@pytest.mark.parametrize("packing_type", ["best_fit", "concat_then_split"])
def test_maxtext_rows_have_expected_keys_and_each_token_pair_once(page, packing_type):
    texts = [[1, 2, 3], [4, 5, 6, 7, 8], [9, 10]]
    elements = grain.MapDataset.source([{"inputs": t, "targets": t} for t in texts])
    pairs = []
    for row in page.shift_and_pack(elements, packing_type, 4):
        for suffix in "segment_ids", "positions":
            assert row[f"targets_{suffix}"].tolist() == row[f"inputs_{suffix}"].tolist()
        is_real = row["targets_segment_ids"] > 0
        pairs += zip(row["inputs"][is_real], row["targets"][is_real])
    assert sorted(pairs) == [pair for t in texts for pair in itertools.pairwise(t)]


@pytest.mark.parametrize("packing_type", ["best_fit", "concat_then_split"])
def test_maxtext_padding_rows_stay_out_of_the_loss(page, packing_type):
    texts = [[1, 2, 3], [4, 5, 6, 7, 8], [9, 10]]
    elements = grain.MapDataset.source([{"inputs": t, "targets": t} for t in texts])
    rows = page.shift_and_pack(elements, packing_type, 4)
    (batch,) = page.batch_with_padding(rows, 5)
    assert batch["targets"].shape == (5, 4)
    # MaxText's loss covers the tokens whose target segment ID is not 0.
    trained_targets = batch["targets"][batch["targets_segment_ids"] != 0]
    assert sorted(trained_targets) == [token for text in texts for token in text[1:]]
