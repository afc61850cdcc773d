"""BinPackIterDataset accepts the arguments of Grain's first- and best-fit packers."""

import inspect

import grain
import jax
import numpy as np
import pytest

from grain_packing import BinPackIterDataset, SharedOptions
from tests.helpers import (
    assert_resumes_exactly,
    bin_pack,
    get_column,
    make_documents,
    make_iter_dataset,
    needs_grain_19,
    restore_iterator,
)

FirstFit = grain.experimental.FirstFitPackIterDataset
GRAIN_PACKERS = [FirstFit, grain.experimental.BestFitPackIterDataset]


def make_elements():
    rng = np.random.default_rng(0)
    return [
        {
            "x": rng.integers(1, 99, rng.integers(1, 7)),
            "y": np.float32(rng.random((rng.integers(1, 5), 2))),
            "number": np.int32(i),
            "info": {"score": np.float32(i / 2), "span": np.array([i, i + 1])},
        }
        for i in range(50)
    ]


OPTIONS_BY_CASE = {
    "omitted features": {"length_struct": {"x": 12}},
    "two features": {"length_struct": {"x": 12, "y": 8}, "max_sequences_per_bin": 3},
    "meta": {"length_struct": {"x": 12, "number": 3}, "meta_features": ["number"]},
    "nested meta": {
        "length_struct": {"x": 12, "info": {"score": 4, "span": 6}},
        "meta_features": ["info"],
    },
    "padding and alignment": {
        "length_struct": {"x": 12, "y": 8, "number": 8},
        "meta_features": ["number"],
        "padding_struct": {"x": -1, "y": None, "number": 7},
        "pack_alignment_struct": {"x": 4, "y": 1, "number": 2},
    },
    "meta without length": pytest.param(
        {"length_struct": {"x": 12}, "meta_features": ["number", "info"]},
        marks=needs_grain_19,
    ),
}


def make_elements_with_used_features(options):
    """Keeps only the features in `options`, since older Grain versions omit none."""
    keys = [*options["length_struct"], *options.get("meta_features", ())]
    return [{key: element[key] for key in keys} for element in make_elements()]


def to_comparable_rows(rows):
    def to_comparable_leaf(array):
        values = array.tolist() if array.dtype != object else repr(list(array))
        return str(array.dtype), array.shape, values

    return [
        jax.tree.map(lambda value: to_comparable_leaf(np.asarray(value)), row)
        for row in rows
    ]


@pytest.mark.parametrize("options", OPTIONS_BY_CASE.values(), ids=OPTIONS_BY_CASE)
def test_keep_order_matches_first_fit_with_one_unshuffled_bin(options):
    grain_dataset = FirstFit(
        make_iter_dataset(make_elements_with_used_features(options)),
        num_packing_bins=1,
        shuffle_bins=False,
        **options,
    )
    dataset = BinPackIterDataset(
        make_iter_dataset(make_elements()), keep_order=True, **options
    )
    assert to_comparable_rows(dataset) == to_comparable_rows(grain_dataset)


@pytest.mark.parametrize("grain_packer", GRAIN_PACKERS)
def test_accepts_every_grain_parameter(grain_packer):
    explicit_parameters = inspect.signature(BinPackIterDataset).parameters.keys()
    accepted_parameters = explicit_parameters | SharedOptions.__optional_keys__
    assert inspect.signature(grain_packer).parameters.keys() <= accepted_parameters


def test_omitted_features_are_logged_once(caplog):
    list(bin_pack(make_elements(), 12))
    assert caplog.text.count("['y', 'number', 'info'] are omitted") == 1


def test_resumes_with_keep_order():
    rows = bin_pack(make_documents([3, 4, 1, 2, 5, 1] * 4), 6, keep_order=True)
    assert get_column(rows)[:2] == [[1, 2, 3, 0, 0, 0], [4, 5, 6, 7, 8, 0]]
    assert_resumes_exactly(rows)


def test_rows_are_shuffled_within_their_group():
    examples = [{"x": [i] * 4, "epoch": 1 + i // 20} for i in range(60)]
    options = {"meta_features": ["epoch"], "num_packing_bins": 200}
    length_struct = {"x": 4, "epoch": 1}
    rows = bin_pack(
        examples, length_struct, shuffle_bins_group_by_feature="epoch", **options
    )
    assert get_column(rows, "epoch") == [[1]] * 20 + [[2]] * 20 + [[3]] * 20
    assert get_column(rows) != sorted(get_column(rows))
    assert_resumes_exactly(rows, step=7)


@pytest.mark.parametrize("grain_packer", GRAIN_PACKERS)
def test_rejects_grain_packer_state_with_specific_error(grain_packer):
    examples = make_documents([3] * 20)
    grain_iterator = iter(
        grain_packer(
            make_iter_dataset(examples), length_struct={"x": 6}, num_packing_bins=2
        )
    )
    next(grain_iterator)
    with pytest.raises(ValueError, match="saved by Grain's FirstFitPackIterDataset"):
        restore_iterator(bin_pack(examples, 6), grain_iterator.get_state())
