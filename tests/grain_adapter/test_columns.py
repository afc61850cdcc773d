"""The columnar path gives the same rows and states as the element-wise path."""

import contextlib
import itertools
from unittest import mock

import datasets
import grain
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grain_packing as gp
from grain_packing._src.core import ragged, spans
from grain_packing._src.grain_adapter import index_shuffle
from tests.helpers import (
    NO_THREADS,
    concat_split,
    make_map_dataset,
    pack_in_four_bins,
    patch_block_size,
    read_rows_and_states,
    restore_iterator,
    to_comparable,
)

LENGTHS = [n * n % 17 for n in range(120)]
TOKENS = np.arange(1, sum(LENGTHS) + 1, dtype=np.uint16)
DOCUMENTS = np.split(TOKENS, np.cumsum(LENGTHS)[:-1])
FEATURES = {
    "x": DOCUMENTS,
    "mask": [document % 3 > 0 for document in DOCUMENTS],
    "labels": [np.where(d % 4, d.astype(int) + 1, -100) for d in DOCUMENTS],
}
TABLE = pa.Table.from_batches(pa.table(FEATURES).to_batches(11))


def make_sources(feature_names):
    table = TABLE.select(feature_names)
    sources_by_format = {
        "arrow": gp.ArrowDataSource(table, feature_names),
        "hugging face": datasets.Dataset(table).select(range(119, -1, -1)),
        "numpy format": datasets.Dataset(TABLE).with_format(
            "numpy", columns=feature_names
        ),
        "list": [
            dict(zip(feature_names, row))
            for row in zip(*map(FEATURES.get, feature_names))
        ],
    }
    if feature_names == ["x"]:
        offsets = np.cumsum([0, *LENGTHS])
        sources_by_format["flat"] = gp.TokenDataSource(
            TOKENS, offsets=offsets, feature="x"
        )
    return list(sources_by_format.values())


INDEX_OPERATIONS = [
    lambda ds: ds.shuffle(1),
    lambda ds: ds[1::2],
    lambda ds: ds.repeat(2),
    lambda ds: grain.MapDataset.mix([ds, ds[::-1]], [2, 1]),
    lambda ds: grain.MapDataset.concatenate([ds[:9], ds.shuffle(2)]),
]
# Each case is (input features, transforms, output features).
TRANSFORM_CASES = [
    (["x"], [], ["x"]),
    (["x"], [gp.NextTokenTargets("x")], ["inputs", "targets"]),
    (
        ["x"],
        [
            gp.Truncate("x", max_length=9, side="left"),
            gp.NextTokenTargets("x", eos_id=0),
        ],
        ["inputs", "targets"],
    ),
    (
        ["x", "mask"],
        [
            gp.NextTokenTargets("x", eos_id=0, loss_mask="mask"),
            gp.Truncate("inputs", max_length=8, aligned_features=["targets", "mask"]),
        ],
        ["inputs", "targets", "mask"],
    ),
    (
        ["x", "labels", "mask"],
        [gp.NextTokenTargets("x", eos_id=0, labels="labels", with_inputs=["mask"])],
        ["inputs", "targets", "loss_mask", "mask"],
    ),
    (["x", "mask"], [gp.Truncate(["x", "mask"], max_length=11)], ["x", "mask"]),
]


@contextlib.contextmanager
def count_element_reads(data_source):
    """Yields a mock that counts `data_source.__getitem__` calls (0 for a list)."""
    if isinstance(data_source, list):
        yield mock.Mock(call_count=0)
        return
    source_type = type(data_source)
    with mock.patch.object(
        source_type, "__getitem__", autospec=True, side_effect=source_type.__getitem__
    ) as getitem_mock:
        yield getitem_mock


@settings(max_examples=100)
@given(st.data())
def test_columnar_and_element_paths_give_identical_rows_and_states(data):
    feature_names, transforms, output_features = data.draw(
        st.sampled_from(TRANSFORM_CASES)
    )
    data_source = data.draw(st.sampled_from(make_sources(feature_names)))
    pack = data.draw(st.sampled_from([concat_split, pack_in_four_bins]))
    options = {"overlong": "split"} if pack is pack_in_four_bins else {}
    length_struct = dict.fromkeys(output_features, data.draw(st.sampled_from([7, 200])))
    if "inputs" in output_features and data.draw(st.booleans()):
        length_struct = {"inputs": length_struct["inputs"]}
        options["aligned_features"] = dict.fromkeys(output_features[1:], "inputs")
    if data.draw(st.booleans()):
        options["dtype_struct"] = {output_features[0]: np.int16}
    index_operations = data.draw(
        st.lists(st.sampled_from(INDEX_OPERATIONS), max_size=2)
    )
    transforms_first = data.draw(st.booleans())

    def build_dataset(parent, final_maps=()):
        parent = parent.apply(transforms if transforms_first else [])
        for operation in index_operations:
            parent = operation(parent)
        for operation in final_maps:
            parent = parent.map(operation)
        parent = parent.to_iter_dataset(NO_THREADS)
        return pack(
            parent.apply([] if transforms_first else transforms),
            length_struct,
            **options,
        )

    columnar = build_dataset(make_map_dataset(data_source))
    columnar_transforms = build_dataset(make_map_dataset(data_source).map(dict))
    element_wise = build_dataset(
        make_map_dataset(data_source).map(dict), final_maps=[dict]
    )
    assert gp.read_path(columnar).is_columnar
    assert not gp.read_path(element_wise).is_columnar
    with (
        patch_block_size(data.draw(st.sampled_from([5, 4096]))),
        mock.patch.object(
            ragged, "MAX_COPIED_LENGTH", data.draw(st.sampled_from([9, 2**15]))
        ),
        mock.patch.object(
            spans, "_WINDOW_SETUP_ENTRIES", data.draw(st.sampled_from([0, 2**13]))
        ),
        mock.patch.object(
            spans, "_SPAN_COUNT_THRESHOLD", data.draw(st.sampled_from([1, 24]))
        ),
        mock.patch.object(spans, "_WINDOW_SETUP_SPANS", 0),
    ):
        rows, states = read_rows_and_states(element_wise)
        with count_element_reads(data_source) as getitem_mock:
            assert read_rows_and_states(columnar) == (rows, states)
        assert getitem_mock.call_count <= 12
        assert read_rows_and_states(columnar_transforms) == (rows, states)
        assert (
            to_comparable(restore_iterator(columnar, states[len(rows) // 2]))
            == rows[len(rows) // 2 :]
        )


def pack_with_targets(elements):
    examples = (
        make_map_dataset(elements).map(dict).map(gp.NextTokenTargets("x", eos_id=0))
    )
    options = {"aligned_features": {"targets": "inputs"}}
    return concat_split(examples, {"inputs": 4}, **options)


def test_builtin_transforms_stay_columnar_after_user_map():
    original_map = gp.NextTokenTargets.map
    with mock.patch.object(
        gp.NextTokenTargets, "map", autospec=True, side_effect=original_map
    ) as map_mock:
        assert len(list(pack_with_targets([{"x": [1, 2, 3, 4]}] * 500))) == 500
    assert map_mock.call_count < 10


@pytest.mark.parametrize(
    ("invalid_element", "error_pattern"),
    [
        ({"x": "text"}, "Tokenize"),
        ({"y": [1]}, "has only"),
        ({"x": [1], "y": 1}, "'y'"),
    ],
)
def test_invalid_transform_input_raises_after_preceding_rows(
    invalid_element, error_pattern
):
    rows = iter(pack_with_targets([{"x": [1, 2, 3, 4]}] * 50 + [invalid_element]))
    assert len(list(itertools.islice(rows, 50))) == 50
    with pytest.raises(ValueError, match=error_pattern):
        next(rows)


@pytest.mark.parametrize("format_type", [None, "numpy", "jax"])
def test_hugging_face_format_determines_values(format_type):
    table = datasets.Dataset.from_dict({"x": [[0.1 * n] for n in range(50)]})
    parent = make_map_dataset(table.with_format(format_type))
    assert to_comparable(concat_split(parent, 4)) == to_comparable(
        concat_split(parent.map(dict), 4)
    )


def test_user_defined_sources_and_transforms_are_not_bypassed():
    class ReversedSource(gp.TokenDataSource):
        def __getitem__(self, index):
            return {"x": super().__getitem__(index)["tokens"][::-1]}

    class NegateTransform(gp.Truncate):
        def map(self, element):
            return {"x": -element["x"]}

    table = datasets.Dataset.from_dict({"x": [[1, 2]] * 20})
    for parent, expected_row in (
        (make_map_dataset(ReversedSource([1, 2] * 20, eos_id=2)), [2, 1]),
        (
            make_map_dataset(gp.ArrowDataSource(table, "x")).map(
                NegateTransform("x", max_length=9)
            ),
            [-1, -2],
        ),
        (make_map_dataset(table.with_transform(lambda rows: {"x": [[7, 7]]})), [7, 7]),
    ):
        assert [row["x"].tolist() for row in concat_split(parent, 2)] == [
            expected_row
        ] * 20


def test_columnar_path_raises_same_error_as_element_path():
    table = pa.table({"x": [[1, 2]] * 99, "m": [[1, 1]] * 70 + [[1]] + [[1, 1]] * 28})
    parent = make_map_dataset(gp.ArrowDataSource(table, ["x", "m"]))
    examples = parent.map(gp.NextTokenTargets("x", loss_mask="m"))
    rows = []
    with pytest.raises(ValueError, match="'m' has 1 values, but 'x' has 2"):
        rows.extend(
            concat_split(examples, dict.fromkeys(["inputs", "targets", "m"], 1))
        )
    assert len(rows) == 70


@pytest.mark.parametrize("drop_remainder", [False, True])
@pytest.mark.parametrize("batch_size", [1, 3, 2000])
@pytest.mark.parametrize("pack", [concat_split, pack_in_four_bins])
def test_batches_match_grain_without_stacking(pack, batch_size, drop_remainder):
    rows = pack(make_map_dataset(make_sources(["x"])[-1]), 16)
    with patch_block_size(7):
        grain_batches = grain.IterDataset.batch(
            rows, batch_size, drop_remainder=drop_remainder
        )
        expected = read_rows_and_states(grain_batches)
        with mock.patch.object(np, "stack", side_effect=AssertionError):
            batches = rows.batch(batch_size, drop_remainder=drop_remainder)
            assert read_rows_and_states(batches) == expected


def test_shuffle_is_vectorized():
    parent = make_map_dataset(range(10**6)).map(lambda n: {"x": [n]}).shuffle(0)[:4000]
    with mock.patch.object(
        index_shuffle, "permute_long", wraps=index_shuffle.permute_long
    ) as shuffle_mock:
        assert len(list(concat_split(parent, 4))) == 1000
    assert 0 < shuffle_mock.call_count < 200


def test_small_corpora_are_each_shuffled_once():
    corpora = [make_map_dataset([{"x": [i]}] * 30).shuffle(i) for i in range(50)]
    original_permutation = index_shuffle.compute_permutations
    with (
        patch_block_size(20),
        mock.patch.object(index_shuffle, "compute_permutations") as permutation_mock,
    ):
        permutation_mock.side_effect = original_permutation
        assert len(list(concat_split(grain.MapDataset.mix(corpora), 10))) == 150
    assert 50 <= permutation_mock.call_count < 70


def test_read_path_names_node_that_causes_fallback():
    documents = make_map_dataset(make_sources(["x"])[0]).shuffle(0)
    for parent, node_name in (
        (documents.filter(bool).map(dict), "FilterMapDataset"),
        (documents.to_iter_dataset().map(dict), "MapIterDataset"),
        (grain.IterDataset.mix([documents.to_iter_dataset()] * 2), "MixedIterDataset"),
        (make_map_dataset(range(9)).shuffle(0), "the source range"),
    ):
        read_path = gp.read_path(concat_split(parent, 4).batch(2).map(dict))
        assert node_name in read_path.ended_by
        assert str(read_path).startswith("Read element by element, because of")
