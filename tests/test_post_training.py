"""Tests for per-segment and padded outputs, fixed shapes, permuted rows and tables."""

import datasets
import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import grain_packing as gp
from grain_packing.jax import attention_mask, segment_first, segment_last, segment_sum
from tests.helpers import (
    bin_pack,
    concat_split,
    get_column,
    make_map_dataset,
    make_random_documents,
    to_comparable,
)

EXAMPLES = make_random_documents(30, 9)
MASK = np.array([[0, 1, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0], [1, 1, 1, 1]])
PADDED = {"x": np.arange(1, 17).reshape(4, 4), "mask": MASK}


@pytest.mark.parametrize(
    ("function", "token_index"), [(segment_first, 0), (segment_last, -1)]
)
def test_pools_first_or_last_token_of_each_example(function, token_index):
    batch = gp.pack(EXAMPLES, length_struct={"x": 16}, pack_alignment_struct={"x": 2})
    ids = batch["x_segment_ids"]
    values = np.where(ids > 0, batch["x"], np.nan)[..., None] * [1, -1]
    pooled = jax.jit(function, static_argnums=2)(values, ids, 8)
    unpacked = gp.unpack(batch, pooled, per_segment=True)
    assert [value.tolist() for value in unpacked.values()] == [
        [example["x"][token_index], -example["x"][token_index]] for example in EXAMPLES
    ]
    gradient = jax.grad(lambda v: function(v, ids, 8).sum())(np.float32(batch["x"]))
    expected_sum = sum(example["x"][token_index] for example in EXAMPLES)
    assert batch["x"][gradient == 1].sum() == expected_sum
    assert np.isnan(function(np.ones((1, 3)), np.array([[1, 2, 3]]), 2)).all()


def test_unpacks_per_segment_outputs_of_unsplit_examples():
    examples = [example | {"id": 7 * i} for i, example in enumerate(EXAMPLES)]
    batches = list(bin_pack(examples, 16, example_id="id").batch(2))
    sums = [{"sum": segment_sum(b["x"], b["x_segment_ids"], 9)} for b in batches]
    expected = {example["id"]: {"sum": example["x"].sum()} for example in examples}
    assert gp.unpack(batches, sums, per_segment=True) == expected
    with pytest.raises(ValueError, match="Increase max_segments"):
        gp.unpack(batches[0], np.zeros((2, 1)), per_segment=True)
    (split_batch,) = concat_split(examples, 16, example_id="id").batch(99)
    with pytest.raises(ValueError, match="split into several segments"):
        gp.unpack(split_batch, np.zeros((len(split_batch["x"]), 16)), per_segment=True)


def test_unpack_with_like_restores_padded_arrays():
    batch = gp.pack(PADDED, mask="mask", length_struct={"x": 3}, overlong="split")
    assert np.array_equal(gp.unpack(batch, batch["x"], like=MASK), PADDED["x"] * MASK)
    unpacked = gp.unpack(
        batch, {"pairs": np.float32(batch["x"][..., None] * [1, 2])}, like=MASK
    )
    assert (unpacked["pairs"].shape, unpacked["pairs"].dtype) == ((4, 4, 2), np.float32)
    for wrong_mask, message in [
        (MASK[:3], "a row for each example"),
        (MASK[::-1], "marks 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            gp.unpack(batch, batch["x"], like=wrong_mask)
    batch = gp.pack(PADDED, mask="mask", length_struct={"x": 6})
    sums = segment_sum(batch["x"], batch["x_segment_ids"], 3)
    example_sums = gp.unpack(batch, sums, per_segment=True, like=MASK)
    assert example_sums.tolist() == [9, 0, 20, 58]


def test_pack_pads_row_count_to_multiple():
    unpadded = gp.pack(EXAMPLES, length_struct={"x": 16})
    min_row_count = len(unpadded["x"])
    for multiple, expected_row_count in (min_row_count, min_row_count), (32, 32):
        batch = gp.pack(
            EXAMPLES, length_struct={"x": 16}, pad_rows_to_multiple_of=multiple
        )
        assert len(batch["x"]) == expected_row_count
        assert np.array_equal(batch["x"][:min_row_count], unpadded["x"])
        assert (batch["x_example_ids"][min_row_count:] == -1).all()
    with pytest.raises(ValueError, match="num_rows=30 must be a multiple"):
        gp.pack(
            EXAMPLES, length_struct={"x": 16}, num_rows=30, pad_rows_to_multiple_of=8
        )


def test_causal_mask_follows_positions_in_zigzag_order():
    batch = gp.pack(EXAMPLES, length_struct={"x": 16})
    permutation = np.arange(16).reshape(4, 4)[[0, 3, 1, 2]].ravel()
    ids, positions = (
        batch[key][:, permutation] for key in ("x_segment_ids", "x_positions")
    )
    unpermuted_mask = np.asarray(attention_mask(batch["x_segment_ids"]))[:, 0]
    expected = unpermuted_mask[:, permutation][:, :, permutation]
    assert np.array_equal(
        attention_mask(ids, positions=positions)[:, 0][ids > 0], expected[ids > 0]
    )
    shard_mask = attention_mask(
        ids[:, :8], ids, causal=True, positions=positions[:, :8], kv_positions=positions
    )
    assert np.array_equal(
        shard_mask[:, 0][ids[:, :8] > 0], expected[:, :8][ids[:, :8] > 0]
    )
    with pytest.raises(ValueError, match="Pass all three"):
        attention_mask(ids, ids, causal=True, positions=positions)


def test_data_frame_is_supported_or_rejected_with_remedy():
    frame = pd.DataFrame({"x": [[1, 2], [3]], "note": ["a", 1]}, index=[5, 3])
    expected = gp.pack([{"x": [1, 2]}, {"x": [3]}], length_struct={"x": 3})
    for table in frame, pa.table({"x": [[1, 2], [3]]}):
        assert to_comparable([gp.pack(table, length_struct={"x": 3})]) == to_comparable(
            [expected]
        )
    assert get_column(
        concat_split(make_map_dataset(gp.ArrowDataSource(frame, "x")), 3)
    ) == [[1, 2, 3]]
    for parent in frame, make_map_dataset(frame):
        with pytest.raises(ValueError, match=r"DataFrame.*ArrowDataSource"):
            list(concat_split(parent, 3))


def test_rejects_dataset_dict_and_lists_splits():
    splits = datasets.DatasetDict(train=datasets.Dataset.from_dict({"x": [[1]]}))
    for call in (
        lambda: gp.pack(splits, length_struct={"x": 3}),
        lambda: gp.ArrowDataSource(splits, "x"),
        lambda: concat_split(splits, 3),
        lambda: list(concat_split(make_map_dataset(splits), 3)),
        lambda: gp.measure_lengths(make_map_dataset(splits), "x"),
    ):
        with pytest.raises(
            ValueError, match=r"DatasetDict with the splits \['train'\]"
        ):
            call()


def test_rejects_string_example_id():
    examples = [{"x": [1], "id": "doc-7"}]
    for call in (
        lambda: list(bin_pack(examples, 3, example_id="id")),
        lambda: list(
            bin_pack(make_map_dataset(examples).map(dict), 3, example_id="id")
        ),
        lambda: gp.pack(examples, length_struct={"x": 3}, example_id="id"),
        lambda: gp.pack(
            {"x": [[1]], "id": np.array(["doc-7"])},
            length_struct={"x": 3},
            example_id="id",
        ),
    ):
        with pytest.raises(
            ValueError, match="'doc-7', but example_id must be an integer"
        ):
            call()
