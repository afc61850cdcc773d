"""Tests for masks, labels and shapes that could silently corrupt training data."""

import datasets
import grain
import numpy as np
import pyarrow as pa
import pytest

import grain_packing as gp
from tests.helpers import (
    bin_pack,
    concat_split,
    get_column,
    get_tokens,
    make_iter_dataset,
    make_map_dataset,
)


def make_parents(elements):
    """Returns one dataset of `elements` per read path."""
    table = datasets.Dataset.from_list(elements)
    arrow = gp.ArrowDataSource(table, list(elements[0]))
    return [
        *map(make_map_dataset, (elements, table, arrow)),
        make_map_dataset(elements).map(dict),
    ]


def bin_pack_indexed(parent, length_struct, **options):
    lengths = gp.measure_lengths(parent, list(length_struct))
    return gp.BinPackMapDataset(
        parent, lengths=lengths, length_struct=length_struct, **options
    )


@pytest.mark.parametrize("mask", ["loss_mask", "assistant_masks", "completion_mask"])
def test_rejects_undeclared_per_token_mask(mask):
    for parent in make_parents([{"x": [5, 6, 7], mask: [0, 1, 1]}] * 30):
        options = {"aligned_features": {"targets": "inputs", mask: "inputs"}}
        undeclared = parent.map(gp.NextTokenTargets("x", eos_id=2))
        with pytest.raises(ValueError, match=f"off by one. Pass loss_mask='{mask}'"):
            list(bin_pack(undeclared, {"inputs": 3}, **options))
        declared = parent.map(gp.NextTokenTargets("x", eos_id=2, loss_mask=mask))
        assert (
            get_column(bin_pack(declared, {"inputs": 3}, **options), mask)
            == [[1] * 3] * 30
        )


@pytest.mark.parametrize("dtype", [np.int64, np.uint16, np.float32])
def test_aligned_labels_are_padded_with_minus_100(dtype):
    elements = [{"x": [1, 2], "labels": np.array([1, 2], dtype)}]
    options = {"aligned_features": {"labels": "x"}}
    for rows in (
        concat_split(elements, 3, **options),
        bin_pack(elements, 3, **options),
        bin_pack_indexed(make_map_dataset(elements), {"x": 3}, **options),
    ):
        assert get_column(rows, "labels") == [[1, 2, -100]]
    batch = gp.pack(elements, length_struct={"x": 3}, **options)
    assert batch["labels"].tolist() == [[1, 2, -100]]
    zero_padded = concat_split(elements, 3, padding_struct={"labels": 0}, **options)
    assert get_column(zero_padded, "labels") == [[1, 2, 0]]
    for aligned, fill in ((["labels"], -100), ({"labels": 0}, 0)):
        windows = gp.SlidingWindows(
            "x", length=4, prefix=[9], pad_value=0, aligned_features=aligned
        )
        assert get_column(windows.flat_map(elements[0]), "labels") == [
            [fill, 1, 2, fill]
        ]


def test_rejects_labels_dtype_that_cannot_hold_minus_100():
    options = {"aligned_features": {"labels": "x"}, "dtype_struct": {"labels": "u2"}}
    with pytest.raises(ValueError, match=r"padding_struct\['labels'\] is -100"):
        list(concat_split([{"x": [1], "labels": [1]}], 3, **options))


@pytest.mark.parametrize("transforms", [[], [gp.NextTokenTargets("x", eos_id=2)]])
def test_rejects_already_padded_examples(transforms):
    unpadded = {"x": [5, 6, 7], "attention_mask": [1, 1, 1]}
    padded = {"x": [5, 6, 0], "attention_mask": [1, 1, 0]}
    length_struct = {"inputs" if transforms else "x": 3}
    for parent in make_parents([unpadded] * 40):
        assert len(list(bin_pack(parent.apply(transforms), length_struct))) == 40
    for parent in make_parents([unpadded] * 40 + [padded]):
        examples = parent.apply(transforms)
        for pack_examples in (
            lambda d=examples: list(bin_pack(d, length_struct)),
            lambda d=examples: list(bin_pack_indexed(d, length_struct).batch(64)),
            lambda d=examples: gp.pack(list(d), length_struct=length_struct),
        ):
            with pytest.raises(ValueError, match=r"element 40 has zeros.*strip"):
                pack_examples()


def test_aligned_attention_mask_is_passed_through():
    padded = [{"x": [5, 0], "attention_mask": [1, 0]}]
    rows = bin_pack(padded, 2, aligned_features={"attention_mask": "x"})
    assert get_column(rows, "attention_mask") == [[1, 0]]


def test_pack_requires_one_mask_per_packed_feature():
    columns = {"a": [[1, 2, 0]], "b": [[3, 0, 0]], "w": [[7, 0, 0]]}
    columns |= {"a_mask": [[1, 1, 0]], "b_mask": [[1, 0, 0]]}
    options = {"length_struct": {"a": 2, "b": 2}, "aligned_features": {"w": "b"}}
    for mask in "b_mask", {"a": "a_mask"}:
        with pytest.raises(ValueError, match="Name the mask of each"):
            gp.pack(columns, mask=mask, **options)
    batch = gp.pack(columns, mask={"a": "a_mask", "b": "b_mask"}, **options)
    assert [batch[key].tolist() for key in "abw"] == [[[1, 2]], [[3, 0]], [[7, 0]]]


def test_rejects_batch_of_one_text_but_accepts_codebooks():
    shift = gp.NextTokenTargets("x")
    length_struct = {"inputs": 2, "targets": 2}
    for parent in make_parents([{"x": [[1, 2, 3, 4]]}] * 30):
        with pytest.raises(ValueError, match=r"shape \(1, 4\)"):
            list(concat_split(parent.map(shift), length_struct))
    for parent in make_parents([{"x": [[1, 2], [3, 4], [5, 6]]}] * 30):
        rows = concat_split(parent.map(shift), length_struct)
        assert get_column(rows, "targets") == [[[3, 4], [5, 6]]] * 30


def test_merge_windows_keys_result_by_text_id():
    merged = gp.merge_windows([[1], [2]], [[True], [True]], [0, 0], text_ids=[0, 2])
    assert {key: value.tolist() for key, value in merged.items()} == {0: [1], 2: [2]}


@pytest.mark.parametrize("format_type", [None, "numpy"])
@pytest.mark.parametrize("options", [{}, {"dtype_struct": {"patches": np.float32}}])
@pytest.mark.parametrize("map_functions", [[], [dict]])
@pytest.mark.parametrize("width", [2, -1])
def test_infers_shape_of_empty_values_from_column_type(
    format_type, options, map_functions, width
):
    patches = pa.array(
        [[]] * 9000 + [[[0.5, 1.5]]], pa.list_(pa.list_(pa.float32(), width))
    )
    table = datasets.Dataset(pa.table({"x": [[1]] * 9001, "patches": patches}))
    parent = make_map_dataset(table.with_format(format_type))
    for map_function in map_functions:
        parent = parent.map(map_function)
    rows = list(concat_split(parent, {"x": 999, "patches": 1}, **options))
    assert {row["patches"].shape for row in rows} == {(1, 2)}
    assert len({row["patches"].dtype for row in rows}) == 1
    assert rows[-1]["patches"].tolist() == [[0.5, 1.5]]


@pytest.mark.parametrize("order", [[0, 1], [1, 0], [0, 0, 0, 1, 0]])
@pytest.mark.parametrize("fills", [["offsets"], {"offsets": (0, 0)}])
def test_window_of_empty_text_packs_with_offset_pairs(order, fills):
    texts = [{"x": [], "offsets": []}, {"x": [5, 6], "offsets": [(0, 3), (4, 7)]}]
    windows = make_iter_dataset([texts[i] for i in order]).apply(
        gp.SlidingWindows("x", length=4, prefix=[9], aligned_features=fills)
    )
    expected = [[[0, 0]], [[0, 0], [0, 3], [4, 7]]]
    options = {"aligned_features": {"offsets": "x"}}
    (row,) = bin_pack(windows, 8, keep_order=True, **options)
    batch = gp.pack(list(windows), length_struct={"x": 8}, **options)
    token_count = len(get_tokens([row]))
    expected_offsets = [pair for index in order for pair in expected[index]]
    assert row["offsets"][:token_count].tolist() == expected_offsets
    by_window = gp.unpack(batch, batch["offsets"]).values()
    assert [offsets.tolist() for offsets in by_window] == [expected[i] for i in order]


def test_measures_json_columns_after_decoding():
    features = datasets.Features({"x": datasets.Json()})
    parent = make_map_dataset(
        datasets.Dataset.from_dict({"x": [[1, 2], [3, 4, 5]]}, features)
    )
    assert gp.measure_lengths(parent, "x").tolist() == [2, 3]
    assert "which the dataset decodes" in gp.read_path(parent).ended_by


@pytest.mark.parametrize("format_type", ["numpy", "torch"])
def test_array_formats_use_columnar_path_and_preserve_values(format_type):
    pytest.importorskip(format_type)
    table = datasets.Dataset.from_dict({"x": [[0.1 * n, n] for n in range(50)]})
    parent = make_map_dataset(table.with_format(format_type))
    assert gp.read_path(parent).is_columnar
    rows = [concat_split(dataset, 4) for dataset in (parent, parent.map(dict))]
    assert get_column(rows[0]) == get_column(rows[1])


def test_loss_mask_with_another_shape_than_labels_raises_after_earlier_rows():
    targets = gp.NextTokenTargets("x", labels="l", loss_mask="w", eos_id=0)
    parts = [
        make_map_dataset([{"x": [1, 2, 3], "l": [1, 2, 3], "w": weights}] * count)
        for weights, count in [(np.ones(3, int), 20), (np.ones((3, 2), int), 1)]
    ]
    parent = grain.MapDataset.concatenate([part.map(targets) for part in parts])
    rows = []
    with pytest.raises(ValueError, match=r"loss_mask='w' has shape \(3, 2\)"):
        rows.extend(concat_split(parent, dict.fromkeys(["inputs", "targets", "w"], 6)))
    assert len(rows) == 10
