"""Conversion and validation of the packers' elements and options."""

import array
import collections
import types

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import grain_packing as gp
from tests.helpers import (
    ScriptedIterDataset,
    bin_pack,
    concat_split,
    get_column,
    get_state_after,
    make_map_dataset,
    parametrize_packers,
    read_rows_and_errors,
    restore_iterator,
    to_elements,
)

REPLACE = gp.BOSHandling.REPLACE_FIRST_TOKEN_WITH_BOS


class Unconvertible:
    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("on a GPU")


@parametrize_packers
@pytest.mark.parametrize(
    "convert",
    [
        list,
        tuple,
        jnp.asarray,
        lambda v: range(v[0], v[-1] + 1),
        lambda v: array.array("i", v),
        lambda v: np.frombuffer(bytes(v), np.uint8),
        lambda v: np.repeat(v, 2)[::2],
        lambda v: np.array(v, ">i4"),
        lambda v: np.array(v, object),
        lambda v: list(np.int16(v)),
        np.ma.array,
        pa.array,
        lambda v: pa.array([v])[0],
        lambda v: pa.chunked_array([v[:1], v[1:]], pa.int32()),
    ],
)
def test_all_token_container_types_give_identical_rows(pack, convert):
    values = [list(range(i, i + 1 + i % 4)) for i in range(40)]
    assert get_column(pack(to_elements(*map(convert, values)), 5)) == get_column(
        pack(to_elements(*values), 5)
    )


@pytest.mark.parametrize(
    "mapping_type", [collections.OrderedDict, types.MappingProxyType]
)
def test_accepts_any_mapping_as_element(mapping_type):
    assert get_column(
        concat_split(ScriptedIterDataset([mapping_type({"x": [1, 2]})]), 2)
    ) == [[1, 2]]


@pytest.mark.parametrize(
    ("first_value", "second_value", "words"),
    [
        (np.uint8([1]), [300], "int64 .* uint8"),
        ([1], [0.5], "float64 .* int64"),
        (np.uint64([1]), [-1], "int64 .* uint64"),
        ([1], np.uint64([2**63]), "uint64 .* int64"),
        ([1.0], [2**53 + 1], "int64 .* float64"),
        (np.float32([1]), [0.1], "float64 .* float32"),
        ([1], [np.nan], "float64 .* int64"),
        ([True], [2], "int64 .* bool"),
        (jnp.bfloat16([1]), [257], "int64 .* bfloat16"),
        (1, 0.5, "float64 .* int64"),
        (1.0, 2**53 + 1, "int64 .* float64"),
        ([[1, 2]], [[3]], r"\(1, 1\).*\(2,\)"),
        ([1], [[3]], r"\(1, 1\).*\(\)"),
    ],
)
def test_rejects_lossy_cast_or_shape_mismatch(first_value, second_value, words):
    with pytest.raises(ValueError, match=f"'x' of element 1 .*{words}"):
        list(concat_split(to_elements(first_value, second_value), 4))


@pytest.mark.parametrize(
    ("first_value", "second_value"),
    [
        (np.uint8([1]), [255]),
        ([1], [2.0]),
        (np.float32([1]), [0.5]),
        (np.float32([1]), [np.nan]),
        (jnp.bfloat16([1]), [256]),
    ],
)
def test_inferred_dtype_persists_across_restore(first_value, second_value):
    dataset = concat_split(to_elements(first_value, second_value), 1)
    for row in (
        list(dataset)[1],
        next(restore_iterator(dataset, get_state_after(dataset, 1))),
    ):
        assert row["x"].dtype == np.asarray(first_value).dtype
        np.testing.assert_equal(row["x"].astype(float), second_value)


@pytest.mark.parametrize("size", [1, 2**16 + 5])
def test_detects_single_lossy_cast_among_many_values(size):
    elements = to_elements(np.uint8([1]), *[[2, 3]] * 300, [1] * size + [256], [4])
    with pytest.raises(ValueError, match="element 301 is int64"):
        list(concat_split(elements, 4096))


@pytest.mark.parametrize("dtype", ["i4,f2", "datetime64[s]", "complex64", ">i2"])
def test_uncommon_dtypes_persist_across_restore(dtype):
    dataset = concat_split(to_elements(np.ones((3, 2), dtype)), 2)
    (row,) = restore_iterator(dataset, get_state_after(dataset, 1))
    assert (row["x"].dtype, row["x"].shape) == (np.dtype(dtype), (2, 2))


def test_rejects_mixed_str_and_bytes():
    elements = [{"x": [1], "id": text} for text in ["a"] * 5 + [b"b"]]
    with pytest.raises(ValueError, match=r"element 5 is bytes.* str"):
        list(concat_split(elements, {"x": 2, "id": 2}, meta_features=["id"]))


def test_infers_feature_spec_from_first_non_empty_value():
    elements = [{"x": [1], "y": []}] * 50 + [{"x": [1], "y": np.float16([[1, 2]])}]
    rows = concat_split(elements, {"x": 1, "y": 3})
    assert {(str(r["y"].dtype), r["y"].shape) for r in rows} == {("float16", (3, 2))}


def test_always_empty_feature_does_not_block_rows():
    parent = make_map_dataset([{"x": [1], "y": np.int16([])}]).repeat()
    assert next(iter(concat_split(parent, {"x": 1, "y": 1})))["y"].dtype == np.int16


@pytest.mark.parametrize("texts", [["a", "hello"], [b"a", b"hello\0"]])
def test_meta_strings_are_not_truncated(texts):
    elements = [{"x": [1], "id": text} for text in texts] * 2
    dataset = concat_split(elements, {"x": 2, "id": 3}, meta_features=["id"])
    expected = [*texts, texts[0][:0]]
    assert get_column(dataset, "id") == [expected] * 2
    assert get_column(restore_iterator(dataset, get_state_after(dataset, 1)), "id") == [
        expected
    ]
    assert next(iter(dataset.batch(2)))["id"].tolist() == [expected] * 2


@parametrize_packers
@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"length": 0}, r"length_struct\['x'\] is 0"),
        ({"length": 2.0}, "is 2.0"),
        ({"length": True}, "is True"),
        ({"length": 2**26 + 1}, "67,108,864"),
        ({"length": {}}, "nothing to pack"),
        ({"meta_features": "x"}, "bare string"),
        ({"meta_features": ["x"]}, "nothing to pack"),
        ({"length": {"x": 1, "x_positions": 1}}, "'x_positions' collides"),
        ({"aligned_features": {"x_segment_ids": "x"}}, "collides"),
        ({"aligned_features": {"m": "y"}}, "names 'y'"),
        ({"aligned_features": {"x": "x"}}, "Remove it from length_struct"),
        ({"aligned_features": ["m"]}, "Pass a dict"),
        ({"padding_struct": {"y": 1}}, "names 'y'"),
        ({"max_sequences_per_bin": 0}, "max_sequences_per_bin is 0"),
        ({"continue_positions": "False"}, "True or False"),
        ({"verify_resume": "False"}, "True or False"),
        ({"dtype_struct": {"y": int}}, "names 'y'"),
        ({"dtype_struct": {"x": "int99"}}, "such as np.int32"),
        ({"dtype_struct": {"x": str}}, "such as np.int32"),
    ],
)
def test_rejects_invalid_options(pack, options, pattern):
    with pytest.raises(ValueError, match=pattern):
        pack([], **{"length": 4} | options)


@pytest.mark.parametrize(
    ("handling", "features", "token_id", "pattern"),
    [
        (REPLACE, "x", 1, "bare string"),
        (REPLACE, ["y"], 1, "bos_features names 'y'"),
        (REPLACE, ["x"], None, "must be given"),
        (gp.BOSHandling.DO_NOTHING, [], 1, "Omit both"),
        ("replace", ["x"], 1, "Pass one of"),
    ],
)
def test_rejects_invalid_bos_options(handling, features, token_id, pattern):
    with pytest.raises(ValueError, match=pattern):
        concat_split(
            [], 4, bos_handling=handling, bos_features=features, bos_token_id=token_id
        )


def test_rejects_unknown_option_and_non_grain_parent():
    with pytest.raises(TypeError, match="padding"):
        concat_split([], 4, padding=1)
    with pytest.raises(ValueError, match="not a Grain dataset"):
        gp.ConcatThenSplitIterDataset([], length_struct={"x": 1})


@parametrize_packers
@pytest.mark.parametrize(
    ("invalid_element", "words"),
    [
        ({"x": [1], "id": 1}, "must have"),
        ({"x": [1], "id": 1, "other": [1]}, "must have"),
        ([1, 2, 3], "list, not a dict"),
        (np.arange(3), "ndarray, not a dict"),
        ({"x": {"y": [1]}, "id": 1, "m": [1]}, "nested"),
        ({"x": [[1], [2, 3]], "id": 1, "m": [1]}, "ragged"),
        ({"x": None, "id": 1, "m": [1]}, "None"),
        ({"x": [1, None], "id": 1, "m": [1]}, "None"),
        ({"x": "text", "id": 1, "m": [1]}, "Tokenize"),
        ({"x": ["a", "b"], "id": 1, "m": [1]}, "Tokenize"),
        ({"x": b"text", "id": 1, "m": [1]}, "Tokenize"),
        ({"x": np.ma.masked_equal([1, 2], 2), "id": 1, "m": [1, 1]}, "masked or null"),
        ({"x": pa.array([1, None]), "id": 1, "m": [1, 1]}, "masked or null"),
        ({"x": pa.chunked_array([[[1, None]]]), "id": 1, "m": [1]}, "masked or null"),
        ({"x": pa.array([[1, None]])[0], "id": 1, "m": [1, 1]}, "masked or null"),
        ({"x": pd.array([1, None]), "id": 1, "m": [1, 1]}, "masked or null"),
        ({"x": Unconvertible(), "id": 1, "m": [1]}, "does not convert.*on a GPU"),
        ({"x": [2**70], "id": 1, "m": [1]}, "64 bits"),
        (
            {"x": [1], "id": [1, 2, 3], "m": [1]},
            r"3 values, but length_struct\['id'\] is 2",
        ),
        ({"x": [1], "id": "a", "m": [1]}, "str.* int64"),
        ({"x": [1], "id": 1, "m": [1, 1]}, "2 values, but 'x' has 1"),
        ({"x": [], "id": 1, "m": [1]}, "1 values, but 'x' has 0"),
    ],
)
def test_reports_invalid_element_and_keeps_valid_elements(pack, invalid_element, words):
    valid_elements = [{"x": [i], "id": i, "m": [i]} for i in range(1, 1301)]
    dataset = pack(
        [*valid_elements[:1204], invalid_element, *valid_elements[1204:]],
        {"x": 2, "id": 2},
        meta_features=["id"],
        aligned_features={"m": "x"},
    )
    with pytest.raises(ValueError, match=f"lement 1,204 .*{words}"):
        list(dataset)
    results = read_rows_and_errors(iter(dataset))
    if pack is concat_split:
        assert results.index(ValueError) == 602
    results.remove(ValueError)
    assert sorted(token for row in results for token in row) == list(range(1, 1301))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (np.uint8, -100),
        (np.int32, 0.5),
        (np.float16, 1e9),
        (np.int32, "a"),
        (int, [1, 2]),
    ],
)
def test_rejects_padding_not_representable_in_dtype(dtype, value):
    with pytest.raises(ValueError, match=r"padding_struct\['x'\] .* cannot hold"):
        list(
            concat_split(to_elements(np.ones(2, dtype)), 2, padding_struct={"x": value})
        )


@pytest.mark.parametrize("value", [0.1, -np.inf, np.nan])
def test_float_padding_is_rounded_to_dtype(value):
    (row,) = concat_split(to_elements(np.float32([1])), 2, padding_struct={"x": value})
    np.testing.assert_equal(row["x"], np.float32([1, value]))


def test_rejects_bos_token_id_not_representable_in_dtype():
    options = {"bos_handling": REPLACE, "bos_features": ["x"], "bos_token_id": 300}
    with pytest.raises(ValueError, match=r"300.*uint8"):
        list(concat_split(to_elements(np.uint8([1])), 2, **options))


def test_rejects_one_million_consecutive_empty_elements():
    empty = to_elements(np.int32([]))
    rows = concat_split(
        ScriptedIterDataset(to_elements([1]) + empty * 999_999 + to_elements([2])), 2
    )
    assert get_column(rows) == [[1, 2]]
    with pytest.raises(ValueError, match="Elements 0 to 999,999 were all empty"):
        next(iter(concat_split(make_map_dataset(empty).repeat(), 2)))


def test_concat_split_rejects_undeclared_features():
    with pytest.raises(ValueError, match="meta_features names 'y'"):
        concat_split([], 4, meta_features=["y"])
    with pytest.raises(ValueError, match=r"Element 1 .* must have exactly"):
        list(concat_split([{"x": [1]}, {"x": [1], "other": 2}], 4))


def test_rejects_string_for_boolean_option():
    with pytest.raises(ValueError, match="split_full_length_features is 'False'"):
        concat_split([], 4, split_full_length_features="False")
    with pytest.raises(ValueError, match="split_full_length_features is 'False'"):
        gp.ConcatThenSplitMapDataset(
            make_map_dataset([]),
            lengths=[],
            length_struct={"x": 4},
            split_full_length_features="False",
        )
    with pytest.raises(ValueError, match="shuffle_bins is 'no'"):
        bin_pack([], 4, shuffle_bins="no")


@parametrize_packers
def test_dtype_struct_sets_dtype_and_rounds_floats(pack):
    elements = [{"x": np.uint8([1]), "w": [0.1]}, {"x": [70_000], "w": np.int8([2])}]
    dtypes = {"x": np.int32, "w": jnp.bfloat16}
    (row,) = pack(elements, 2, aligned_features={"w": "x"}, dtype_struct=dtypes)
    assert (row["x"].dtype, row["x"].tolist()) == (np.int32, [1, 70_000])
    assert row["w"].tolist() == jnp.bfloat16([0.1, 2]).tolist()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("uint16", 70_000), ("int32", 0.5), ("float32", 2**24 + 1), ("float16", 1e9)],
)
def test_rejects_value_not_representable_in_dtype_struct(dtype, value):
    with pytest.raises(ValueError, match=f"'x' of element 1 .* {dtype}, its dtype in"):
        list(concat_split(to_elements([1], [value]), 4, dtype_struct={"x": dtype}))


@parametrize_packers
def test_dtype_struct_overrides_checkpoint_dtype(pack):
    elements = to_elements(*[np.uint16([1, 2])] * 600, [70_000, 3])
    iterator = iter(pack(elements, 2))
    with pytest.raises(ValueError, match=r"dtype_struct=\{'x'"):
        list(iterator)
    int32_dataset = pack(elements, 2, dtype_struct={"x": np.int32})
    remaining_rows = list(restore_iterator(int32_dataset, iterator.get_state()))
    assert {row["x"].dtype for row in remaining_rows} == {np.dtype(np.int32)}
    assert [70_000, 3] in get_column(remaining_rows)


def test_dtype_struct_avoids_lookahead():
    parent = ScriptedIterDataset([{"x": [1], "w": []}] * 99)
    rows = concat_split(parent, {"x": 1, "w": 1}, dtype_struct={"w": np.float32})
    assert next(iter(rows))["w"].dtype == np.float32
    assert parent.reads < 10
