"""Tests for Truncate and RandomTruncate."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
import pytest

from grain_packing import RandomTruncate, Truncate
from tests.helpers import assert_resumes_exactly, get_column, make_iter_dataset
from tests.tokenizing import format_tokens, make_word_tokenizer

PAIR = ["a", "b"]
LENGTH_GRID = list(itertools.product(range(9), range(9), range(1, 12)))


def make_pair(first, second):
    return {"a": list(range(first)), "b": list(range(100, 100 + second))}


def test_lengths_match_removing_one_token_at_a_time():
    for first, second, max_length in LENGTH_GRID:
        expected = make_pair(first, second)
        while len(expected["a"]) + len(expected["b"]) > max_length:
            expected["a" if len(expected["a"]) > len(expected["b"]) else "b"].pop()
        assert (
            Truncate(PAIR, max_length=max_length).map(make_pair(first, second))
            == expected
        )
        result = RandomTruncate(PAIR, max_length=max_length).random_map(
            make_pair(first, second), np.random.default_rng(0)
        )
        assert [len(result[k]) for k in PAIR] == [len(expected[k]) for k in PAIR]


@pytest.mark.parametrize("strategy", ["only_first", "only_second", "longest_first"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_matches_tokenizers_except_for_tie_breaking(strategy, side):
    tokenizer = make_word_tokenizer()
    for first, second, max_length in LENGTH_GRID:
        fixed_length = {"only_first": second, "only_second": first}.get(strategy, 0)
        if fixed_length >= max_length or (
            strategy == "longest_first" and max_length % 2
        ):
            continue
        tokenizer.enable_truncation(max_length, strategy=strategy, direction=side)
        expected = tokenizer.encode(
            *map(format_tokens, make_pair(first, second).values())
        )
        truncate = Truncate(PAIR, max_length=max_length, strategy=strategy, side=side)
        truncated = truncate.map(make_pair(first, second))
        assert truncated["a"] + truncated["b"] == expected.ids


def test_tie_truncates_second_feature_unlike_tokenizers():
    tokenizer = make_word_tokenizer()
    tokenizer.enable_truncation(5)
    assert tokenizer.encode("0 1 2 3", "100 101 102 103").ids == [0, 1, 100, 101, 102]
    assert Truncate(PAIR, max_length=5).map(make_pair(4, 4)) == make_pair(3, 2)


@pytest.mark.parametrize("make_sequence", [list, tuple, np.array, jnp.array])
def test_aligned_features_get_identical_slices(make_sequence):
    element = {"a": make_sequence(range(50)), "mask": make_sequence(range(50)), "id": 1}
    options = {"max_length": 3, "aligned_features": ["mask"]}
    left = Truncate("a", side="left", **options).map(element)
    assert list(left["a"]) == list(left["mask"]) == [47, 48, 49]
    result = RandomTruncate("a", **options).random_map(
        element, np.random.default_rng(0)
    )
    assert list(result["a"]) == list(result["mask"]) != [0, 1, 2]
    assert (result["id"], len(element["a"])) == (1, 50)


def test_start_offsets_are_binomial_and_independent():
    rng, truncate = np.random.default_rng(0), RandomTruncate(PAIR, max_length=4)
    truncated = [truncate.random_map(make_pair(8, 8), rng) for _ in range(20_000)]
    starts = np.array([(e["a"][0], e["b"][0] - 100) for e in truncated]).T
    binomial = [math.comb(6, k) / 2**6 for k in range(7)]
    for feature_starts in starts:
        frequencies = np.bincount(feature_starts) / len(truncated)
        np.testing.assert_allclose(frequencies, binomial, atol=0.01)
    assert abs(np.corrcoef(starts)[0, 1]) < 0.03


def test_random_truncation_is_reproducible_after_resume():
    dataset = make_iter_dataset([{"a": np.arange(99)}] * 9).seed(1)
    dataset = dataset.apply(RandomTruncate("a", max_length=2))
    assert len({first for first, _ in get_column(dataset, "a")}) > 3
    assert_resumes_exactly(dataset)


def test_does_not_read_removed_tokens():
    huge_array = np.broadcast_to(np.int8(1), 10**12)
    result = RandomTruncate("a", max_length=2).random_map(
        {"a": huge_array}, np.random.default_rng(0)
    )
    assert result["a"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("strategy", "name"), [("only_first", "b"), ("only_second", "a")]
)
def test_rejects_untruncated_feature_over_max_length(strategy, name):
    with pytest.raises(ValueError, match=f"'{name}' has 4 values.*max_length=3"):
        Truncate(PAIR, max_length=3, strategy=strategy).map(make_pair(4, 4))


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"features": ["a", "b", "c"]}, "one feature or a pair"),
        ({"features": "a", "strategy": "only_second"}, "requires a pair"),
        ({"features": ["a", "a"]}, "one role"),
        ({"max_length": 0}, "max_length is 0"),
        ({"strategy": "shortest"}, "strategy is 'shortest'"),
        ({"side": "both"}, "side is 'both'"),
        ({"aligned_features": ["m"]}, "Pass a mapping"),
        ({"aligned_features": {"m": "c"}}, "names 'c'"),
    ],
)
def test_rejects_invalid_options(options, pattern):
    with pytest.raises(ValueError, match=pattern):
        Truncate(**{"features": PAIR, "max_length": 3} | options)


@pytest.mark.parametrize(
    ("element", "pattern"),
    [
        ({"a": "text", "m": [1]}, "Tokenize"),
        ({"a": ["some", "text"], "m": [1, 1]}, "Tokenize"),
        ({"a": [1], "m": [1, 1]}, "equal lengths"),
        ({"m": [1]}, "'a' is missing"),
    ],
)
def test_rejects_invalid_elements(element, pattern):
    with pytest.raises(ValueError, match=pattern):
        Truncate("a", max_length=3, aligned_features=["m"]).map(element)


def test_repr_matches_released_text_used_in_cache_names():
    truncate = Truncate(PAIR, max_length=3, aligned_features={"m": "b"})
    assert repr(truncate) == (
        "Truncate(max_length=3, strategy='longest_first', "
        "followers={'a': [], 'b': ['m']}, side='right')"
    )
