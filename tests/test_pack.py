"""Tests for `pack` and `unpack`."""

import random

import grain
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest

from grain_packing import pack, unpack
from tests.helpers import (
    concat_split,
    make_documents,
    make_map_dataset,
    make_random_documents,
    to_comparable,
)


def convert_to_lists(arrays_by_id):
    return {example_id: array.tolist() for example_id, array in arrays_by_id.items()}


def get_tokens_by_index(examples):
    return {i: list(e["x"]) for i, e in enumerate(examples) if len(e["x"])}


def count_row_tokens(batch):
    return (batch["x_segment_ids"] > 0).sum(axis=1)


@pytest.mark.parametrize("seed", range(30))
def test_unpack_inverts_pack_for_any_sufficient_num_rows(seed):
    rng = np.random.default_rng(seed)
    examples = make_documents([1, *rng.integers(0, 40, rng.integers(60))])
    options = {
        "length_struct": {"x": 32},
        "overlong": "split",
        "max_sequences_per_bin": [None, 3][seed % 2],
        "pack_alignment_struct": {"x": [1, 1, 4][seed % 3]},
    }
    min_row_count = len(pack(examples, **options)["x"])
    for num_rows in (None, min_row_count, min_row_count + 1, min_row_count + 70):
        batch = pack(examples, num_rows=num_rows, **options)
        assert batch["x"].shape == (num_rows or min_row_count, 32)
        assert batch["x_segment_ids"].max() <= (options["max_sequences_per_bin"] or 32)
        unpacked = convert_to_lists(unpack(batch, batch["x"]))
        assert list(unpacked.items()) == list(get_tokens_by_index(examples).items())


@pytest.mark.parametrize("example_count", [24, 256])
def test_num_rows_balances_tokens_across_rows(example_count):
    lengths = np.random.default_rng(0).lognormal(4.8, 0.5, example_count).astype(int)
    batch = pack(
        make_documents(lengths), length_struct={"x": 8192}, num_rows=example_count // 12
    )
    token_counts = count_row_tokens(batch)
    assert token_counts.min() > 0.99 * token_counts.max()


def test_finds_exact_fit_that_worst_fit_misses():
    examples = make_documents([3, 3, 2, 2, 2])
    batch = pack(examples, length_struct={"x": 6}, num_rows=2)
    assert count_row_tokens(batch).tolist() == [6, 6]
    with pytest.raises(ValueError, match="num_rows is 1, but these examples need 2"):
        pack(examples, length_struct={"x": 6}, num_rows=1)


@pytest.mark.parametrize("convert", [np.array, jnp.array, list])
@pytest.mark.parametrize(
    "mask",
    [
        [[1, 1, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0], [1, 0, 0, 0]],
        [[0, 0, 1, 1], [1, 1, 1, 1], [0, 1, 1, 0], [0, 0, 0, 1]],
        [[1, 0, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1]],
    ],
)
def test_packs_only_real_tokens_of_padded_arrays(convert, mask):
    tokens, is_real = np.arange(16).reshape(4, 4), np.array(mask, bool)
    scores = np.where(is_real, tokens / 2, np.nan)
    columns = {"x": tokens, "p": scores, "r": np.arange(4) / 4, "m": np.array(mask)}
    examples = [
        {"x": tokens[i, row_mask], "p": scores[i, row_mask], "r": i / 4}
        for i, row_mask in enumerate(is_real)
    ]
    options = {
        "length_struct": {"x": 6},
        "aligned_features": {"p": "x"},
        "broadcast_features": {"r": "x"},
    }
    inputs = {key: convert(value.tolist()) for key, value in columns.items()}
    np.testing.assert_equal(
        pack(inputs, mask="m", **options), pack(examples, **options)
    )


@pytest.mark.parametrize("convert", [list, tuple, pa.array])
def test_packs_ragged_columns_without_mask(convert):
    batch = pack({"x": convert([[1, 2], [3]])}, length_struct={"x": 4})
    assert to_comparable([batch]) == to_comparable(
        [pack([{"x": [1, 2]}, {"x": [3]}], length_struct={"x": 4})]
    )


def test_example_id_overrides_default_ids():
    examples = [{"x": [1], "id": 9}, {"x": [2, 3], "id": 4}]
    batch = pack(examples, length_struct={"x": 4}, example_id="id")
    assert convert_to_lists(unpack(batch, batch["x"])) == {4: [2, 3], 9: [1]}


def test_empty_examples_produce_padding_rows():
    batch = pack([{"x": []}], length_struct={"x": 2}, num_rows=2)
    assert batch["x_example_ids"].tolist() == [[-1, -1]] * 2
    assert unpack(batch, batch["x"]) == {}


ONES = np.ones((2, 3), int)


@pytest.mark.parametrize(
    ("examples", "mask", "message"),
    [
        ([], None, "is empty"),
        ([{"x": [1]}, {"y": [1]}], None, r"Element 1 has the features \['y'\]"),
        (
            [{"x": [1]}, {"x": [1] * 5}],
            None,
            "element 1 has 5 values, but length_struct",
        ),
        ([{"x": [1]}, {"x": [2]}, {"x": [0.5]}], None, "element 2 is float64"),
        ([{"x": [1]}], "m", "list of dicts with no mask"),
        ({"x": ONES}, "m", "keys of examples"),
        ({"x": ONES, "m": ONES * 2}, "m", "values from 2 to 2"),
        ({"x": ONES, "m": ONES[:, :2]}, "m", "Pad both equally"),
    ],
)
def test_rejects_invalid_examples(examples, mask, message):
    with pytest.raises(ValueError, match=message):
        pack(examples, length_struct={"x": 4}, mask=mask)


@pytest.mark.parametrize("key", ["attention_mask", "mask"])
def test_rejects_padded_arrays_without_mask_argument(key):
    with pytest.raises(ValueError, match=f"Pass mask='{key}'"):
        pack({"x": ONES, key: np.tri(2, 3, dtype=int)}, length_struct={"x": 4})


EXAMPLES = [
    example | {"id": i} for i, example in enumerate(make_random_documents(60, 40))
]


def make_split_batches():
    return list(concat_split(EXAMPLES, 16, example_id="id").batch(3))


def test_unpack_joins_split_examples_in_any_batch_order():
    batches = make_split_batches()
    random.Random(0).shuffle(batches)
    outputs = (
        {"x": jnp.array(batch["x"]), "pair": batch["x"][..., None] * [1, 2]}
        for batch in batches
    )
    unpacked = unpack(iter(batches), outputs)
    assert list(unpacked) == list(range(60))
    tokens = {i: output["x"].tolist() for i, output in unpacked.items()}
    assert tokens == get_tokens_by_index(EXAMPLES)
    assert unpacked[7]["pair"][:, 1].tolist() == (EXAMPLES[7]["x"] * 2).tolist()


def test_unpacks_rows_from_multiple_workers():
    rows = concat_split(make_map_dataset(EXAMPLES), 16, example_id="id")
    batches = list(rows.batch(2).mp_prefetch(grain.MultiprocessingOptions(2)))
    unpacked = unpack(batches, [batch["x"] for batch in batches])
    assert convert_to_lists(unpacked) == get_tokens_by_index(EXAMPLES)


def test_unpack_supports_reused_output_buffer():
    batches, buffer = make_split_batches(), np.zeros((3, 16), int)

    def generate_outputs():
        for batch in batches:
            buffer[: len(batch["x"])] = batch["x"]
            yield buffer[: len(batch["x"])]

    unpacked = unpack(batches, generate_outputs())
    assert convert_to_lists(unpacked) == get_tokens_by_index(EXAMPLES)


@pytest.mark.parametrize(
    ("ids", "offsets", "message"),
    [
        ([[5, 5], [5, 5]], [[0, 1], [0, 1]], "Example 5 .* offset 0 twice"),
        ([[5, 5, 5, 5]], [[0, 1, 0, 1]], "Example 5 .* offset 0 twice"),
        ([[5, 5], [5, 2]], [[0, 1], [4, 0]], "Example 5 lacks .* offset 2 to 3"),
        ([[2, 5]], [[0, 3]], "Example 5 lacks .* offset 0 to 2"),
    ],
)
def test_duplicate_or_missing_piece_error_names_example(ids, offsets, message):
    with pytest.raises(ValueError, match=message):
        unpack({"x_example_ids": ids, "x_example_offsets": offsets}, np.array(ids))


def test_rejects_outputs_that_mismatch_batches():
    batches = make_split_batches()
    outputs = [batch["x"] for batch in batches]
    for arguments, message in [
        ((batches, outputs[:-1]), "outputs ends after"),
        ((batches[:1], outputs), "batches ends after 1 "),
        ((batches[0], outputs[0][:, 1:]), r"shape \(3, 15\)"),
        (
            (batches[:2], [outputs[0], {"y": outputs[1]}]),
            r"keys \['y'\] for batch 1, but an",
        ),
        (({"x": outputs[0]}, outputs[0]), "pass example_id"),
    ]:
        with pytest.raises(ValueError, match=message):
            unpack(*arguments)


def test_unpack_requires_feature_with_multiple_packed_features():
    batch = pack([{"x": [1], "y": [2, 3]}], length_struct={"x": 2, "y": 2})
    with pytest.raises(ValueError, match="Pass feature="):
        unpack(batch, batch["y"])
    assert convert_to_lists(unpack(batch, batch["y"], feature="y")) == {0: [2, 3]}
