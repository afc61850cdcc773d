"""Tests for NextTokenTargets."""

import jax.numpy as jnp
import numpy as np
import pytest

from grain_packing import NextTokenTargets, SlidingWindows
from tests.helpers import (
    concat_split,
    get_column,
    get_tokens,
    make_map_dataset,
    to_elements,
)


@pytest.mark.parametrize("make_sequence", [list, tuple, np.uint8, jnp.array])
@pytest.mark.parametrize("length", [1, 2, 5])
def test_emits_each_target_once_within_its_document(make_sequence, length):
    parent = make_map_dataset(
        to_elements(make_sequence([1, 2, 3]), make_sequence([]), make_sequence([4, 5]))
    )
    shifted = parent.map(NextTokenTargets("x", eos_id=9))
    rows = list(concat_split(shifted, {"inputs": length, "targets": length}))
    assert get_tokens(rows, "inputs") == [1, 2, 3, 4, 5]
    assert get_tokens(rows, "targets") == [2, 3, 9, 5, 9]
    assert rows[0]["targets"].dtype == np.asarray(make_sequence([1])).dtype


@pytest.mark.parametrize(
    ("eos_id", "tokens", "mask", "expected"),
    [
        (9, [1, 2, 3], [0, 0, 1], ([1, 2, 3], [2, 3, 9], [0, 1, 1])),
        (9, [1, 2, 3], [0, 1, 0], ([1, 2, 3], [2, 3, 9], [1, 0, 0])),
        (0, [1], [1], ([1], [0], [1])),
        (None, [1, 2, 3], [0, 0, 1], ([1, 2], [2, 3], [0, 1])),
        (None, [1], [1], ([], [], [])),
        (9, [], [], ([], [], [])),
    ],
)
def test_loss_mask_shifts_with_targets(eos_id, tokens, mask, expected):
    element = {"x": tokens, "mask": mask, "id": 7}
    result = NextTokenTargets("x", eos_id=eos_id, loss_mask="mask").map(element)
    assert result.pop("id") == 7
    assert {k: v.tolist() for k, v in result.items()} == dict(
        zip(("inputs", "targets", "mask"), expected)
    )
    assert element == {"x": tokens, "mask": mask, "id": 7}


def test_accepts_feature_named_inputs():
    result = NextTokenTargets("inputs").map({"inputs": [1, 2]})
    assert get_column([result], "inputs") == [[1]]


@pytest.mark.parametrize(
    ("element", "pattern"),
    [
        ({"x": np.uint8([1]), "m": [1]}, "eos_id is 300.*uint8"),
        ({"x": [1, 2], "m": [1]}, "'m' has 1 values, but 'x' has 2"),
        ({"x": "text", "m": [1]}, "Tokenize"),
        ({"x": [1]}, "'m' is missing"),
        ({"x": [1], "m": [1], "targets": [2]}, "already has a feature 'targets'"),
        ([1, 2], "list, not a dict"),
    ],
)
def test_rejects_invalid_elements(element, pattern):
    with pytest.raises(ValueError, match=pattern):
        NextTokenTargets("x", eos_id=300, loss_mask="m").map(element)


@pytest.mark.parametrize(
    "options", [{"loss_mask": "x"}, {"loss_mask": "targets"}, {"eos_id": 1.5}]
)
def test_rejects_invalid_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        NextTokenTargets("x", **options)


def to_lists(example):
    return {key: np.asarray(value).tolist() for key, value in example.items()}


LABELED_EXAMPLE = {"input_ids": [10, 11, 12, 13], "labels": [-100, -100, 12, 13]}


def test_labels_become_targets_and_a_loss_mask():
    shift = NextTokenTargets("input_ids", eos_id=9, labels="labels")
    assert to_lists(shift.map(LABELED_EXAMPLE)) == {
        "inputs": [10, 11, 12, 13],
        "targets": [11, 12, 13, 9],
        "loss_mask": [0, 1, 1, 1],
    }
    relabeled = shift.map(LABELED_EXAMPLE | {"labels": [-100, 5, 12, -100]})
    assert relabeled["targets"].tolist() == [5, 12, 13, 9]
    assert relabeled["loss_mask"].tolist() == [1, 1, 0, 0]


def test_ignored_labels_zero_existing_mask_weights():
    shift = NextTokenTargets("input_ids", labels="labels", loss_mask="w")
    assert shift.map(LABELED_EXAMPLE | {"w": [1, 2, 3, 4]})["w"].tolist() == [0, 3, 4]


def test_rejects_misdeclared_per_token_labels():
    with pytest.raises(ValueError, match="Pass labels='labels'"):
        NextTokenTargets("input_ids", eos_id=9).map(LABELED_EXAMPLE)
    with pytest.raises(ValueError, match="weight -100"):
        NextTokenTargets("input_ids", loss_mask="labels").map(LABELED_EXAMPLE)
    with_scalar_label = NextTokenTargets("input_ids").map(
        LABELED_EXAMPLE | {"labels": 3}
    )
    assert with_scalar_label["labels"] == 3


@pytest.mark.parametrize(
    ("eos_id", "scores", "types"),
    [(None, [0.5, 0.25], [7, 8]), (9, [0.5, 0.25, 0.25], [7, 8, 9])],
)
def test_aligns_extra_features_with_targets_or_inputs(eos_id, scores, types):
    shift = NextTokenTargets("x", eos_id=eos_id, with_targets=["s"], with_inputs=["t"])
    result = to_lists(shift.map({"x": [1, 2, 3], "s": [1, 0.5, 0.25], "t": [7, 8, 9]}))
    assert (result["s"], result["t"]) == (scores, types)


def test_output_names_allow_shifting_two_features():
    element = {"chosen": [1, 2], "rejected": [3, 4, 5]}
    for name in list(element):
        names = (f"{name}_inputs", f"{name}_targets")
        element = NextTokenTargets(name, output_names=names).map(element)
    assert to_lists(element) == {
        "chosen_inputs": [1],
        "chosen_targets": [2],
        "rejected_inputs": [3, 4],
        "rejected_targets": [4, 5],
    }


def test_rejects_eos_id_after_sliding_windows():
    window, *_ = SlidingWindows("x", length=2).flat_map({"x": [1, 2, 3]})
    with pytest.raises(ValueError, match="Apply NextTokenTargets first"):
        NextTokenTargets("x", eos_id=9).map(window)
