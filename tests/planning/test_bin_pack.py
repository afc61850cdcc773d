"""Whole-example packing of a stream."""

import itertools
from unittest import mock

import grain
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grain_packing as gp
from grain_packing._src.planning import bin_packing
from tests import reference
from tests.helpers import (
    ScriptedIterDataset,
    assert_resumes_exactly,
    bin_pack,
    get_column,
    get_state_after,
    get_tokens,
    make_documents,
    make_iter_dataset,
    make_map_dataset,
    make_random_documents,
    patch_block_size,
    read_rows_and_states,
    restore_iterator,
    to_elements,
)

BIN_COUNTS = st.sampled_from([1, 2, 5, 128])


def make_log_normal_documents(median, sigma, document_count, max_length):
    lengths = np.random.default_rng(0).lognormal(np.log(median), sigma, document_count)
    return make_documents(lengths.clip(1, max_length).astype(int))


@given(reference.bin_pack_cases(), BIN_COUNTS, st.booleans())
def test_rows_contain_every_example_once(case, bin_count, shuffle):
    elements, options = case
    rows = gp.BinPackIterDataset(
        make_iter_dataset(elements),
        num_packing_bins=bin_count,
        shuffle_bins=shuffle,
        **options,
    )
    reference.assert_bin_packed(rows, elements, options)


@given(reference.bin_pack_cases(), BIN_COUNTS)
def test_rows_and_states_are_independent_of_block_size(case, bin_count):
    elements, options = case
    dataset = gp.BinPackIterDataset(
        make_iter_dataset(elements), num_packing_bins=bin_count, **options
    )
    with mock.patch("grain_packing._src.streaming.block_reader.MAX_BLOCK_ELEMENTS", 1):
        expected = read_rows_and_states(dataset)
    assert read_rows_and_states(dataset) == expected


@given(reference.bin_pack_cases(), BIN_COUNTS, st.sampled_from([1, 3, 2048]))
def test_resumes_after_every_row(case, bin_count, elements_per_block):
    elements, options = case
    with patch_block_size(elements_per_block):
        assert_resumes_exactly(
            gp.BinPackIterDataset(
                ScriptedIterDataset(elements), num_packing_bins=bin_count, **options
            ),
            step=2,
        )


@pytest.mark.parametrize(
    ("lengths", "row_length", "expected_row_count"),
    [
        ([3, 3, 3], 4, 3),
        ([2, 2, 3, 3], 5, 2),
        ([2, 2, 3, 3] * 500, 5, 1000),
        ([], 4, 0),
    ],
)
def test_end_of_input_flushes_all_bins(lengths, row_length, expected_row_count):
    assert (
        len(list(bin_pack(make_documents(lengths), row_length))) == expected_row_count
    )


@pytest.mark.parametrize(
    ("median", "sigma", "row_length"),
    [(140, 0.36, 512), (140, 0.36, 2048), (250, 1.06, 2048)],
)
def test_padding_is_at_most_quarter_of_grain_best_fit(median, sigma, row_length):
    elements = make_log_normal_documents(median, sigma, 8000, row_length)
    grain_dataset = grain.experimental.BestFitPackIterDataset(
        make_iter_dataset(elements),
        length_struct={"x": row_length},
        num_packing_bins=128,
    )
    padding, grain_padding = (
        gp.summarize(rows).features["x"].padding
        for rows in (bin_pack(elements, row_length), grain_dataset)
    )
    assert padding <= grain_padding / 4


def test_two_balanced_features_need_no_more_rows_than_grain():
    examples = make_log_normal_documents(250, 1.06, 3000, 2048)
    elements = [
        {"x": x_example["x"], "y": y_example["x"]}
        for x_example, y_example in zip(examples, examples[::-1])
    ]
    length_struct = {"x": 2048, "y": 2048}
    grain_dataset = grain.experimental.BestFitPackIterDataset(
        make_iter_dataset(elements), length_struct=length_struct, num_packing_bins=128
    )
    assert len(list(bin_pack(elements, length_struct))) <= len(list(grain_dataset))


def test_respects_row_lengths_of_many_long_features():
    length_struct = dict.fromkeys("abcde", 2**14)
    rng = np.random.default_rng(0)
    elements = [
        {name: np.ones(rng.integers(1, 2**13), np.int8) for name in length_struct}
        for _ in range(30)
    ]
    rows = list(bin_pack(elements, length_struct))
    assert len(rows) < 20
    for name in length_struct:
        assert sum(row[name].sum() for row in rows) == sum(
            len(element[name]) for element in elements
        )


def test_example_delay_and_read_ahead_are_bounded():
    # The long examples complete no row, so a greedy planner would never choose them.
    lengths = [61 if i % 50 == 0 else 8 for i in range(20_000)]
    parent = ScriptedIterDataset(
        to_elements(*([i] * length for i, length in enumerate(lengths)))
    )
    window_size = 8 * 64 // 8
    newest_index = 0
    for row in bin_pack(parent, 64, num_packing_bins=8):
        element_indices = row["x"][row["x_segment_ids"] > 0]
        newest_index = max(newest_index, element_indices.max())
        assert newest_index - element_indices.min() <= 3 * window_size
        assert parent.reads - newest_index <= window_size + 2 * 2048


def test_shuffled_rows_have_no_drift_and_depend_on_seed():
    elements = make_log_normal_documents(60, 1.0, 20_000, 512)
    rows = list(bin_pack(elements, 512))
    segment_counts = np.array([row["x_segment_ids"].max() for row in rows])
    for period in (64, 128, len(rows)):
        assert (
            abs(np.corrcoef(np.arange(len(rows)) % period, segment_counts)[0, 1]) < 0.06
        )
    reseeded_rows = get_column(bin_pack(elements, 512, seed=1))
    assert reseeded_rows != get_column(rows)
    assert sorted(reseeded_rows) == sorted(get_column(rows))


def test_unshuffled_rows_ignore_seed():
    elements = make_random_documents(300, 8)
    first, second = (
        bin_pack(elements, 8, shuffle_bins=False, seed=seed) for seed in (0, 1)
    )
    assert get_column(first) == get_column(second)


def test_rejects_overlong_example_by_default():
    with pytest.raises(ValueError, match=r"element 1 has 5 values.* 4\..*overlong"):
        list(bin_pack(make_documents([2, 5]), 4))


@pytest.mark.parametrize(
    ("overlong", "expected_tokens", "dropped_token_count"),
    [("truncate", [1, 2, 3, 4, 5, 6, 8, 9, 10, 11], 4), ("drop", [1, 2], 12)],
)
def test_dropped_tokens_are_counted_and_logged(
    overlong, expected_tokens, dropped_token_count, caplog
):
    rows = list(bin_pack(make_documents([2, 5, 7]), 4, overlong=overlong))
    assert sorted(get_tokens(rows)) == expected_tokens
    assert f"lost {dropped_token_count} tokens of 2 examples" in caplog.text


def test_rejects_infinite_parent_whose_examples_are_all_dropped():
    parent = make_map_dataset(make_documents([5])).repeat()
    with pytest.raises(ValueError, match="empty or dropped"):
        next(iter(bin_pack(parent, 4, overlong="drop")))


def test_aligned_segment_offsets_match_grain():
    options = {"pack_alignment_struct": {"x": 4}, "shuffle_bins": False}
    elements = make_documents([3, 3, 3, 3])
    grain_dataset = grain.experimental.FirstFitPackIterDataset(
        make_iter_dataset(elements),
        length_struct={"x": 8},
        num_packing_bins=2,
        **options,
    )
    assert get_column(bin_pack(elements, 8, **options)) == get_column(grain_dataset)


@pytest.mark.parametrize(
    "overrides",
    [
        {"length": 9},
        {"seed": 1},
        {"num_packing_bins": 5},
        {"shuffle_bins": False},
        {"length": 3},
        {"keep_order": True},
        {"max_sequences_per_bin": 2},
        {"pack_alignment_struct": {"x": 2}},
    ],
)
def test_changed_options_emit_every_remaining_example_once(overrides):
    elements = make_documents([n * n % 23 + 1 for n in range(60)])
    options = {"length": 8, "num_packing_bins": 4, "overlong": "split"}
    iterator = iter(bin_pack(elements, **options))
    expected_tokens = get_tokens(list(bin_pack(elements, **options)))
    emitted_rows = []
    for row in iterator:
        emitted_rows.append(row)
        # Apply `overrides`, then revert them from a state saved with `overrides`.
        resumed = restore_iterator(
            bin_pack(elements, **options | overrides), iterator.get_state()
        )
        middle_rows = list(itertools.islice(resumed, 3))
        remaining_rows = list(
            restore_iterator(bin_pack(elements, **options), resumed.get_state())
        )
        assert sorted(
            get_tokens(emitted_rows + middle_rows + remaining_rows)
        ) == sorted(expected_tokens)


@pytest.mark.parametrize("overlong", ["error", "truncate", "drop"])
def test_completes_split_example_after_overlong_change(overlong):
    elements = make_documents([3, 41, 2])
    options = {"num_packing_bins": 2}
    iterator = iter(bin_pack(elements, 4, overlong="split", **options))
    emitted_rows = list(itertools.islice(iterator, 3))
    changed_dataset = bin_pack(elements, 5, overlong=overlong, **options)
    rows = emitted_rows + list(restore_iterator(changed_dataset, iterator.get_state()))
    assert sorted(get_tokens(rows)) == list(range(1, 47))


def test_state_remains_valid_after_planner_change():
    elements = make_log_normal_documents(600, 1, 700, 2048)
    dataset = bin_pack(elements, 2048)
    rows = list(dataset)
    for emitted_count in range(10, 250, 40):
        state = get_state_after(dataset, emitted_count)
        with mock.patch.object(bin_packing, "_CLOSING_SEARCH_STEPS", range(2)):
            remaining_rows = list(restore_iterator(dataset, state))
        assert get_column(remaining_rows) != get_column(rows[emitted_count:])
        assert sorted(get_tokens(rows[:emitted_count] + remaining_rows)) == sorted(
            get_tokens(rows)
        )


def test_resumes_after_overlong_error_with_split():
    elements = make_documents([3] * 50 + [9] + [3] * 50)
    iterator, rows = iter(bin_pack(elements, 8, num_packing_bins=4)), []
    with pytest.raises(ValueError, match="overlong to 'split'"):
        rows.extend(iterator)
    splitting_dataset = bin_pack(elements, 8, num_packing_bins=4, overlong="split")
    rows += restore_iterator(splitting_dataset, iterator.get_state())
    assert sorted(get_tokens(rows)) == list(range(1, 310))


def test_resumes_after_overlong_error_with_drop():
    elements = make_documents([3] * 50 + [9] + [3] * 50)
    dropping_dataset = bin_pack(elements, 8, num_packing_bins=4, overlong="drop")
    state = get_state_after(bin_pack(elements, 8, num_packing_bins=4), 15)
    assert (
        get_column(restore_iterator(dropping_dataset, state))
        == get_column(dropping_dataset)[15:]
    )


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ({"overlong": "clip"}, "overlong is 'clip'"),
        ({"num_packing_bins": 0}, "num_packing_bins is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"pack_alignment_struct": {"x": 0}}, r"\['x'\] is 0"),
        ({"pack_alignment_struct": {"y": 2}}, "names 'y'"),
    ],
)
def test_rejects_invalid_options(options, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        bin_pack([], 4, **options)
