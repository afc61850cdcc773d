"""Concat-then-split rows: parity with the reference and Grain, and Grain's bugs."""

import itertools
import tracemalloc
from unittest import mock

import grain
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grain_packing as gp
from grain_packing._src.planning import concat_split as planner
from tests import reference
from tests.helpers import (
    RecordingSource,
    ScriptedIterDataset,
    assert_resumes_exactly,
    concat_split,
    get_column,
    get_tokens,
    make_documents,
    make_iter_dataset,
    make_map_dataset,
    make_random_documents,
    patch_block_size,
    read_rows_and_states,
    to_comparable,
    to_elements,
)

REPLACE_WITH_BOS = gp.BOSHandling.REPLACE_FIRST_TOKEN_WITH_BOS


@given(
    reference.concat_split_cases(),
    st.sampled_from([1, 2, 7, 2048]),
    st.sampled_from([make_iter_dataset, make_map_dataset, ScriptedIterDataset]),
    st.sampled_from([2, 1024]),
)
def test_rows_match_reference_for_every_reader(
    case, elements_per_block, make_parent, max_pending_rows
):
    elements, options = case
    with (
        patch_block_size(elements_per_block),
        mock.patch.object(planner, "_MAX_WAITING_ELEMENTS", max_pending_rows),
    ):
        rows = list(gp.ConcatThenSplitIterDataset(make_parent(elements), **options))
    assert to_comparable(rows) == to_comparable(
        reference.concat_split(elements, max_pending_rows, **options)
    )


@given(reference.packing_cases())
def test_emits_every_token_once_in_order(case):
    elements, options = case
    rows = list(gp.ConcatThenSplitIterDataset(make_iter_dataset(elements), **options))
    assert get_tokens(rows, "a") == [
        token for element in elements for token in element["a"]
    ]


@given(reference.concat_split_cases(), st.sampled_from([1, 3, 2048]))
def test_resumes_after_every_row(case, elements_per_block):
    elements, options = case
    with (
        patch_block_size(elements_per_block),
        mock.patch.object(planner, "_MAX_WAITING_ELEMENTS", 3),
    ):
        assert_resumes_exactly(
            gp.ConcatThenSplitIterDataset(ScriptedIterDataset(elements), **options)
        )


@given(reference.concat_split_cases())
def test_rows_and_states_are_independent_of_block_size(case):
    elements, options = case
    dataset = gp.ConcatThenSplitIterDataset(make_iter_dataset(elements), **options)
    with mock.patch("grain_packing._src.streaming.block_reader.MAX_BLOCK_ELEMENTS", 1):
        expected = read_rows_and_states(dataset)
    assert read_rows_and_states(dataset) == expected


@pytest.mark.parametrize("split_full_length", [True, False])
@pytest.mark.parametrize("use_bos", [False, True])
@pytest.mark.parametrize("row_length", [6, 11, 64])
def test_matches_grain_on_inputs_unaffected_by_its_bugs(
    split_full_length, use_bos, row_length
):
    elements = [
        {"x": element["x"], "y": element["x"][:, None] * np.float32([1, 2]), "id": i}
        for i, element in enumerate(make_random_documents(200, 14))
    ]
    options = {
        "length_struct": {"x": row_length, "id": 4, "y": row_length},
        "meta_features": ["id"],
        "split_full_length_features": split_full_length,
    }
    if use_bos:
        options |= {
            "bos_handling": REPLACE_WITH_BOS,
            "bos_features": ["x"],
            "bos_token_id": 7,
        }
    rows = list(gp.ConcatThenSplitIterDataset(make_iter_dataset(elements), **options))
    grain_rows = list(
        grain.experimental.ConcatThenSplitIterDataset(
            make_iter_dataset(elements), **options
        )
    )
    assert to_comparable(rows) == to_comparable(grain_rows)
    assert list(rows[0]) == list(grain_rows[0])


def test_repeatedly_split_element_has_no_gaps():
    rows = list(concat_split(to_elements(*([i] * i for i in range(10, 20))), 7))
    assert len(rows) == 21
    flat_tokens = [token for row in get_column(rows) for token in row]
    assert flat_tokens == [i for i in range(10, 20) for _ in range(i)] + [0, 0]


def test_exhausted_feature_is_not_repeated():
    rows = list(concat_split([{"a": [1, 2, 3], "b": [7]}], {"a": 1, "b": 1}))
    assert get_column(rows, "a") == [[1], [2], [3]]
    assert get_column(rows, "b") == [[7], [0], [0]]


def test_terminates_with_features_of_different_lengths():
    elements = [{"a": [1] * 4, "b": [2] * 6}, {"a": [3] * 7, "b": [4] * 8}]
    rows = list(itertools.islice(concat_split(elements, {"a": 1, "b": 4}), 50))
    assert len(rows) == 11
    assert get_tokens(rows, "b") == [2] * 6 + [4] * 8


def test_empty_element_affects_neither_dtype_nor_segment_ids():
    (row,) = concat_split(to_elements([], np.array([]), [5, 6]), 3)
    assert row["x"].dtype == np.int64
    assert row["x_segment_ids"].tolist() == [1, 1, 0]


def test_bos_never_overwrites_padding():
    bos_options = {
        "bos_handling": REPLACE_WITH_BOS,
        "bos_features": ["x"],
        "bos_token_id": 99,
    }
    assert get_column(concat_split(to_elements([1], []), 3, **bos_options)) == [
        [99, 0, 0]
    ]
    elements = [{"x": [1], "y": [1]}, {"x": [], "y": [2]}]
    assert get_column(concat_split(elements, {"x": 3, "y": 3}, **bos_options)) == [
        [99, 0, 0]
    ]


def test_bos_without_features_warns_once_and_has_no_effect(caplog):
    dataset = concat_split(
        to_elements([1, 2, 3]), 2, bos_handling=REPLACE_WITH_BOS, bos_token_id=9
    )
    assert get_column(dataset) == get_column(dataset) == [[1, 2], [3, 0]]
    assert caplog.text.count("bos_features is empty") == 1


def test_scalar_feature_of_split_element_is_emitted_once():
    rows = concat_split([{"x": [1, 2, 3], "label": 7}], {"x": 2, "label": 2})
    assert get_column(rows, "label") == [[7, 0], [0, 0]]


def test_infinite_full_length_elements_have_bounded_read_ahead():
    recording = RecordingSource(to_elements([1, 2, 3]))
    parent = (
        make_map_dataset(recording).repeat().to_iter_dataset(grain.ReadOptions(0, 0))
    )
    rows = concat_split(parent, 3, split_full_length_features=False)
    assert get_column(itertools.islice(rows, 3000)) == [[1, 2, 3]] * 3000
    assert len(recording.reads) < 3000 + 1024 + 2048


def test_long_list_is_converted_once():
    class CountingList(list):
        conversion_count = 0

        def __array__(self, dtype=None, copy=None):
            CountingList.conversion_count += 1
            return np.array(list(self))

    rows = list(
        concat_split(ScriptedIterDataset(to_elements(CountingList(range(100_000)))), 16)
    )
    assert get_tokens(rows) == list(range(100_000))
    assert CountingList.conversion_count == 1


def test_large_memory_mapped_document_is_not_copied(tmp_path):
    mapped_tokens = np.memmap(tmp_path / "tokens", np.int64, "w+", shape=2**24)
    mapped_tokens[-1] = 5
    tracemalloc.start()
    try:
        for row in concat_split(to_elements(np.int32([1]), mapped_tokens), 2048):
            last_row = row
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert last_row["x"][:2].tolist() == [5, 0]
    assert peak_bytes < mapped_tokens.nbytes / 4


def test_rows_are_writable_and_share_no_memory():
    elements = [
        {"x": element["x"], "y": element["x"]}
        for element in make_documents([4, 4, 8, 2])
    ]
    elements[1]["x"].flags.writeable = False
    rows = list(concat_split(elements, {"x": 4, "y": 4}))
    arrays = [array for row in rows for array in row.values()]
    assert all(array.flags.writeable for array in arrays)
    assert not any(
        itertools.starmap(np.shares_memory, itertools.combinations(arrays, 2))
    )
    assert not any(
        np.shares_memory(array, element["x"])
        for array in arrays
        for element in elements
    )


def test_max_sequences_per_bin_limits_segment_count():
    rows = concat_split(
        to_elements([1], [2], [3], [4], [5]), 8, max_sequences_per_bin=2
    )
    assert [row[:2] for row in get_column(rows)] == [[1, 2], [3, 4], [5, 0]]


def test_combines_aligned_features_padding_and_continued_positions():
    rows = list(
        concat_split(
            [{"x": [1, 2, 3], "labels": [4, 5, 6]}],
            2,
            aligned_features={"labels": "x"},
            padding_struct={"labels": -100},
            continue_positions=True,
        )
    )
    assert {key: value.tolist() for key, value in rows[1].items()} == {
        "x": [3, 0],
        "labels": [6, -100],
        "x_segment_ids": [1, 0],
        "x_positions": [2, 0],
    }
