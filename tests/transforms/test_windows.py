"""Tests for SlidingWindows and merge_windows."""

import itertools
import pickle

import datasets
import grain
import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers

from grain_packing import SlidingWindows, merge_windows
from tests.helpers import (
    assert_resumes_exactly,
    bin_pack,
    get_column,
    make_iter_dataset,
    make_map_dataset,
    make_random_documents,
    to_elements,
)
from tests.tokenizing import format_tokens, make_word_tokenizer

CLS, SEP = 101, 102
LENGTH_GRID = [
    (token_count, length, overlap)
    for token_count, length in itertools.product(range(20), range(1, 9))
    for overlap in range(length)
]


def test_windows_match_tokenizers():
    tokenizer = make_word_tokenizer()
    for token_count, length, overlap in LENGTH_GRID:
        encoding = tokenizer.encode(format_tokens(range(token_count)))
        encoding.truncate(length, stride=overlap)
        windows = SlidingWindows("x", length=length, overlap=overlap)
        actual = windows.flat_map({"x": list(range(token_count))})
        assert get_column(actual) == [
            part.ids for part in [encoding, *encoding.overflowing]
        ]
        assert [w["x_window_index"] for w in actual] == list(range(len(actual)))
        expected_starts = [[*tokens, 0][0] for tokens in get_column(actual)]
        assert [w["x_window_start"] for w in actual] == expected_starts


@pytest.mark.parametrize("token_count", [0, 3, 7, 8, 30])
@pytest.mark.parametrize("overlap", [0, 3, 6])
def test_question_answering_rows_match_tokenizers(token_count, overlap):
    tokenizer = make_word_tokenizer()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(
        ("S", SEP), ("C", CLS)
    )
    tokenizer.enable_truncation(12, stride=overlap, strategy="only_second")
    tokenizer.enable_padding(length=12, pad_id=199)
    encoding = tokenizer.encode("50 51", format_tokens(range(token_count)))
    expected = [encoding, *encoding.overflowing]
    actual = SlidingWindows(
        "x",
        length=12,
        overlap=overlap,
        prefix=[CLS, "question", SEP],
        suffix=[SEP],
        pad_value=199,
    ).flat_map({"x": np.arange(token_count, dtype=np.int16), "question": [50, 51]})
    assert get_column(actual) == [part.ids for part in expected]
    assert get_column(actual, "x_attention_mask") == [
        part.attention_mask for part in expected
    ]
    assert actual[0]["x"].dtype == np.int16


@pytest.mark.parametrize("owner", ["first", "center"])
@pytest.mark.parametrize("pad_value", [None, 0])
def test_each_token_is_owned_once_and_merges_back(owner, pad_value):
    for token_count, length, overlap in LENGTH_GRID:
        tokens = np.arange(token_count)
        windows = SlidingWindows(
            "x",
            length=length + 3,
            overlap=overlap,
            prefix=[CLS, CLS],
            suffix=[SEP],
            aligned_features=["spans"],
            owner=owner,
            pad_value=pad_value,
        ).flat_map({"x": tokens, "spans": tokens[:, None] + [0, 1]})
        x, spans, owned, index = (
            [window[key] for window in windows] * 2
            for key in ("x", "spans", "x_owned", "x_window_index")
        )
        np.testing.assert_equal(merge_windows(x, owned, index), [tokens] * 2)
        np.testing.assert_equal(merge_windows(spans, owned, index)[1][:, 1], tokens + 1)


@pytest.mark.parametrize(
    ("owner", "overlap", "expected"),
    [
        ("first", 2, [[0, 1, 2, 3, 4], [5, 6, 7], [8]]),
        ("center", 2, [[0, 1, 2, 3], [4, 5, 6], [7, 8]]),
        ("center", 3, [[0, 1, 2, 3], [4, 5], [6, 7, 8]]),
    ],
)
def test_owner_determines_ownership_of_overlap(owner, overlap, expected):
    windows = SlidingWindows("x", length=5, overlap=overlap, owner=owner)
    actual = windows.flat_map({"x": np.arange(9)})
    assert [w["x"][w["x_owned"]].tolist() for w in actual] == expected


@pytest.mark.parametrize("make_sequence", [list, tuple, np.array, jnp.array])
def test_slices_aligned_features_and_repeats_other_features(make_sequence):
    windows = SlidingWindows(
        "x", length=4, prefix=["q"], suffix=[SEP], aligned_features={"labels": -100}
    ).flat_map(
        {
            "x": make_sequence([1, 2, 3]),
            "labels": make_sequence([4, 5, 6]),
            "q": [9],
            "id": "a",
        }
    )
    assert get_column(windows) == [[9, 1, 2, SEP], [9, 3, SEP]]
    assert get_column(windows, "labels") == [[-100, 4, 5, -100], [-100, 6, -100]]
    assert [(w["id"], w["q"]) for w in windows] == [("a", [9])] * 2


def test_padded_windows_batch_with_variable_length_prefixes():
    elements = [{"x": [1, 2, 3], "q": [7]}, {"x": [], "q": [8, 9]}]
    windows = SlidingWindows("x", length=3, prefix=["q"], pad_value=-1)
    (batch,) = make_iter_dataset(elements).apply(windows).batch(4)
    assert batch["x"].tolist() == [[7, 1, 2], [7, 3, -1], [8, 9, -1]]
    merged = merge_windows(
        jnp.array(batch["x"]), batch["x_owned"], batch["x_window_index"]
    )
    assert [text.tolist() for text in merged] == [[1, 2, 3], []]


def test_packed_windows_keep_all_tokens_and_resume():
    elements = make_random_documents(40, 50)
    windows = pickle.loads(pickle.dumps(SlidingWindows("x", length=8, overlap=3)))
    rows = bin_pack(
        make_map_dataset(elements).to_iter_dataset().apply(windows),
        {"x": 16, "x_window_index": 8, "x_window_start": 8},
        meta_features=["x_window_index", "x_window_start"],
        aligned_features={"x_owned": "x"},
        num_packing_bins=4,
    )
    owned = sorted(token for row in rows for token in row["x"][row["x_owned"]])
    assert owned == [token for element in elements for token in element["x"]]
    assert_resumes_exactly(rows, step=5)


def test_window_count_is_unbounded():
    windows = SlidingWindows("x", length=1).flat_map({"x": np.arange(70_000)})
    assert len(windows) == 70_000


def test_rejects_map_dataset_and_suggests_to_iter_dataset():
    windows = make_map_dataset(to_elements([1, 2, 3])).apply(
        SlidingWindows("x", length=2)
    )
    for operation in (len, list, lambda dataset: dataset[0]):
        with pytest.raises(ValueError, match=r"to_iter_dataset\(\)\.apply"):
            operation(windows)


@pytest.mark.parametrize("pad_value", [None, 0])
@pytest.mark.parametrize("format_type", [None, "numpy", "arrow"])
def test_map_batch_repeats_other_hugging_face_columns(pad_value, format_type):
    table = datasets.Dataset.from_dict(
        {"x": [[1, 2, 3, 4], [5]], "q": [[8], [9, 9]], "title": ["a", "b"]}
    )
    windows = SlidingWindows("x", length=3, prefix=["q"], pad_value=pad_value)
    table = table.with_format(format_type).map(windows.map_batch, batched=True)
    columns = table.to_dict()
    assert columns["x"] == [[8, 1, 2], [8, 3, 4], [9, 9, 5]]
    assert columns["title"] == ["a", "a", "b"]
    assert columns["q"] == [[8], [8], [9, 9]]
    assert columns["x_window_start"] == [0, 2, 0]


@pytest.mark.parametrize(
    ("removed", "kept"), [(["title"], ["q"]), (["x", "q", "title"], [])]
)
def test_map_batch_supports_remove_columns(removed, kept):
    table = datasets.Dataset.from_dict({"x": [[1, 2, 3]], "q": [[8]], "title": ["a"]})
    windows = SlidingWindows("x", length=3, prefix=["q"])
    table = table.map(windows.map_batch, batched=True, remove_columns=removed)
    added = ["x_window_index", "x_window_start", "x_owned"]
    assert sorted(table.column_names) == sorted(["x", *kept, *added])
    assert table.to_dict()["x"] == [[8, 1, 2], [8, 3]]


def test_map_batch_call_does_not_change_fingerprint():
    windows = SlidingWindows("x", length=3, prefix=[CLS], pad_value=0)
    fingerprint = datasets.fingerprint.Hasher.hash(windows.map_batch)
    windows.map_batch({"x": [[1, 2, 3]]})
    assert datasets.fingerprint.Hasher.hash(windows.map_batch) == fingerprint


def test_runs_and_resumes_as_data_loader_operation():
    loader = grain.DataLoader(
        data_source=to_elements([1, 2, 3], [4]),
        sampler=grain.samplers.IndexSampler(2, num_epochs=1),
        operations=[SlidingWindows("x", length=2)],
    )
    assert get_column(loader) == [[1, 2], [3], [4]]
    first, second = iter(loader), iter(loader)
    next(first)
    second.set_state(first.get_state())
    assert get_column(second) == [[3], [4]]


def test_is_grain_flat_map_transform():
    assert isinstance(
        SlidingWindows("x", length=1), grain.experimental.FlatMapTransform
    )


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"overlap": 4}, "must exceed overlap=4"),
        ({"overlap": 2, "prefix": [CLS], "suffix": [SEP]}, "take 2"),
        ({"overlap": -1}, "overlap is -1"),
        ({"owner": "last"}, "owner is 'last'"),
        ({"prefix": "question"}, "Pass a sequence"),
        ({"suffix": [1.5]}, "token of suffix is 1.5"),
        ({"prefix": ["x"]}, "one role"),
        ({"aligned_features": "labels"}, "bare string"),
    ],
)
def test_rejects_invalid_options(options, pattern):
    with pytest.raises(ValueError, match=pattern):
        SlidingWindows("x", length=4, **options)


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"q": [1, 2, 3]}, "take 3"),
        ({"q": [1] * 5, "x": [], "m": []}, "take 5"),
        ({"q": [300]}, "'q' is int64.*uint8"),
        ({"m": [1]}, "'m' has 1 values, but 'x' has 5"),
        ({"x": "text"}, "Tokenize"),
        ({"x_owned": 1}, "already has"),
    ],
)
def test_rejects_invalid_elements(overrides, pattern):
    windows = SlidingWindows(
        "x", length=4, overlap=1, prefix=["q"], aligned_features=["m"]
    )
    with pytest.raises(ValueError, match=pattern):
        windows.flat_map(
            {"x": np.ones(5, np.uint8), "m": [1] * 5, "q": [1]} | overrides
        )


@pytest.mark.parametrize(
    ("outputs", "index", "pattern"),
    [
        ([[1], [2]], [1, 0], "in order"),
        ([[1], [2]], [0, 2], "in order"),
        ([[1]], [0, 1], "one entry per window"),
        ([[1], [2, 3]], [0, 1], "output for every token"),
    ],
)
def test_merge_rejects_inconsistent_windows(outputs, index, pattern):
    with pytest.raises(ValueError, match=pattern):
        merge_windows(outputs, [[True], [True]], index)


def merge_to_lists(windows, **options):
    keys = ("x", "x_owned", "x_window_index")
    texts = merge_windows(*([w[key] for w in windows] for key in keys), **options)
    return [text.tolist() for text in (texts.values() if options else texts)]


@pytest.mark.parametrize("owner", ["first", "center"])
@pytest.mark.parametrize("pad_value", [None, 0])
def test_merging_interleaved_windows_requires_text_ids(owner, pad_value):
    transform = SlidingWindows(
        "x", length=6, overlap=2, owner=owner, pad_value=pad_value
    )
    a0, a1 = transform.flat_map({"x": np.arange(8)})
    (b0,) = transform.flat_map({"x": [20, 21]})
    texts = [list(range(8)), [20, 21]]
    assert merge_to_lists([a0, a1, b0]) == texts
    with pytest.raises(ValueError, match=r"not full.*pass text_ids"):
        merge_to_lists([a0, b0, a1])
    assert merge_to_lists([a0, b0, a1], text_ids="aba") == texts
    assert merge_to_lists([b0, a1, a0], text_ids=np.array([5, 2, 2])) == texts
    with pytest.raises(
        ValueError, match=r"Text 'a' has window_index values \[0, 0, 1\]"
    ):
        merge_to_lists([a0, b0, a1], text_ids="aaa")


def test_merges_ordered_windows_with_variable_length_affixes():
    transform = SlidingWindows("x", length=8, overlap=1, prefix=["p"], suffix=["s"])
    texts = [list(range(n)) for n in (9, 12, 2)]
    elements = [{"x": x, "p": [1] * (2 - i), "s": [2] * i} for i, x in enumerate(texts)]
    assert merge_to_lists([w for e in elements for w in transform.flat_map(e)]) == texts


def test_merge_rejects_packed_windows_and_suggests_unpack():
    rows = np.zeros((2, 4), int)
    with pytest.raises(ValueError, match="`unpack` them first"):
        merge_windows(rows, rows, rows)
