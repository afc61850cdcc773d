"""The shuffle of short datasets: Grain's order, at a bounded cost."""

import itertools
from unittest import mock

import grain
import numpy as np
import pytest

import grain_packing as gp
from grain_packing._src.grain_adapter import index_shuffle
from grain_packing._src.grain_adapter.index_maps import ShuffleMap
from tests.helpers import concat_split, make_map_dataset, parametrize_four_bin_packers


def spy_on(function_name):
    function = getattr(index_shuffle, function_name)
    return mock.patch.object(index_shuffle, function_name, wraps=function)


def count_tabulated_epochs(permutations_spy):
    return sum(len(call.args[1]) for call in permutations_spy.call_args_list)


def make_repeated_corpus(document_count):
    source = gp.TokenDataSource(np.uint16([1, 0] * document_count), eos_id=0)
    return make_map_dataset(source).shuffle(0).repeat()


@pytest.mark.parametrize(
    ("length", "stride"),
    [
        *itertools.product([2, 3, 100], [1, 7, 101]),
        *itertools.product([2047, 2049, 2**15], [1, 15, 1000, 2**16]),
        (2**15 + 1, 5000),
    ],
)
def test_many_epochs_match_grain(length, stride):
    # The seed wraps around after 20 epochs.
    seed = 2**32 - 20
    count = min(40 * length, 4000)
    indices = np.random.default_rng(0).permutation(count) * stride
    shuffle_map = ShuffleMap(length, seed)
    actual = shuffle_map(indices)
    dataset = grain.MapDataset.range(length).shuffle(seed)
    # Grain takes milliseconds for each index of a tiny dataset.
    sample = indices[: 8 * length].tolist()
    expected = [dataset[index] + index // length * length for index in sample]
    assert actual.dtype == np.int64
    assert actual[: len(sample)].tolist() == expected
    assert len(np.unique(actual)) == count
    # These calls are within one epoch, which may be cached.
    single_results = [shuffle_map(indices[k : k + 1]).item() for k in range(40)]
    assert single_results == actual[:40].tolist()


def test_epochs_are_tabulated_together_and_the_last_is_reused():
    shuffle_map = ShuffleMap(10, 0)
    with spy_on("compute_permutations") as spy:
        shuffle_map(np.arange(395))
        shuffle_map(np.arange(395, 420))
    assert spy.call_count == 2
    assert count_tabulated_epochs(spy) == 42
    assert len(shuffle_map._permutations_by_epoch) == 16


def test_sparse_indices_tabulate_no_epoch():
    with spy_on("compute_permutations") as spy:
        ShuffleMap(1000, 0)(np.arange(500) * 1024)
    assert spy.call_count == 0


@parametrize_four_bin_packers
@pytest.mark.parametrize("is_mixed", [False, True])
def test_tiny_corpus_is_not_located_far_ahead(pack, is_mixed, tmp_path):
    np.uint16([1, 0] * 3).tofile(tmp_path / "tokens.bin")
    source = gp.TokenDataSource(tmp_path / "tokens.bin", dtype=np.uint16, eos_id=0)
    documents = make_map_dataset(source).shuffle(0).repeat()
    if is_mixed:
        documents = grain.MapDataset.mix([documents])
    rows = pack(documents, {"tokens": 6})
    with spy_on("compute_permutations") as spy:
        assert len(list(itertools.islice(rows, 200))) == 200
    assert 200 <= count_tabulated_epochs(spy) < 350


def test_rare_tiny_corpus_does_not_shrink_the_blocks_of_a_mixture():
    corpora = [make_repeated_corpus(3), make_repeated_corpus(2**16)]
    documents = grain.MapDataset.mix(corpora, [1, 9999])[:30_000]
    with spy_on("permute_long") as spy:
        assert len(list(concat_split(documents, {"tokens": 600}))) == 100
    assert 0 < spy.call_count < 12
