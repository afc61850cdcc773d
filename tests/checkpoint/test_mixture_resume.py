"""Restoring over an `IterDataset.mix` whose weights or corpora have changed."""

import collections
import itertools

import grain
import numpy as np
import pytest

from tests.helpers import (
    concat_split,
    get_state_after,
    get_tokens,
    make_map_dataset,
    make_random_documents,
    pack_in_four_bins,
    restore_iterator,
)

# Token IDs are consecutive and offset by `corpus_index * 10**6`.
CORPORA = {
    name: [
        {"x": element["x"] + corpus_index * 10**6}
        for element in make_random_documents(900, 20, seed=corpus_index)
    ]
    for corpus_index, name in enumerate("abc")
}


class SplitInHalf(grain.experimental.FlatMapTransform):
    def flat_map(self, element):
        return [{"x": half} for half in np.array_split(element["x"], 2)]


def make_mixture(
    weights, named=True, mixture_transform=lambda ds: ds, corpus_transform=lambda ds: ds
):
    corpora = {
        name: corpus_transform(make_map_dataset(CORPORA[name])).to_iter_dataset()
        for name in weights
    }
    if named:
        return mixture_transform(grain.IterDataset.mix(corpora, weights))
    return mixture_transform(
        grain.IterDataset.mix(list(corpora.values()), list(weights.values()))
    )


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(
    "weights", [{"a": 3, "b": 1}, {"a": 1, "b": 2, "c": 1}, {"a": 1}, {"b": 1, "c": 2}]
)
@pytest.mark.parametrize(
    "mixture_transform",
    [
        lambda ds: ds,
        lambda ds: ds.map_with_index(lambda _, element: element),
        lambda ds: ds.apply(SplitInHalf()),
    ],
)
def test_each_corpus_resumes_at_its_next_document(
    named, weights, mixture_transform, caplog
):
    iterator = iter(
        concat_split(make_mixture({"a": 1, "b": 2}, named, mixture_transform), 64)
    )
    changed_dataset = concat_split(make_mixture(weights, named, mixture_transform), 64)
    emitted_rows = []
    for _ in range(8):
        emitted_rows += itertools.islice(iterator, 3)
        resumed = restore_iterator(changed_dataset, iterator.get_state())
        resumed_rows = list(itertools.islice(resumed, 3))
        resumed_rows += itertools.islice(
            restore_iterator(changed_dataset, resumed.get_state()), 3
        )
        token_counts = collections.Counter(get_tokens(emitted_rows + resumed_rows))
        for corpus_index in map("abc".index, weights):
            corpus_tokens = sorted(
                token for token in token_counts if token // 10**6 == corpus_index
            )
            first_token = corpus_index * 10**6 + 1
            expected = list(range(first_token, first_token + len(corpus_tokens)))
            assert corpus_tokens == expected
            assert corpus_tokens[-1] in get_tokens(resumed_rows)
        repeated_tokens = {token for token, count in token_counts.items() if count > 1}
        assert any(
            repeated_tokens <= set(element["x"])
            for name in "ab"
            for element in CORPORA[name]
        )
    assert caplog.text.count("The mixture has changed") == 8
    assert "document restarts" in caplog.text


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("weights", [{"a": 1, "b": 2}, {"a": 3, "b": 1}])
@pytest.mark.parametrize(
    "corpus_transform", [lambda ds: ds.shuffle(1), lambda ds: ds[::2]]
)
def test_rejects_changed_seed_or_shard_regardless_of_weights(
    named, weights, corpus_transform
):
    state = get_state_after(concat_split(make_mixture({"a": 1, "b": 2}, named), 64), 9)
    new_mixture = make_mixture(weights, named, corpus_transform=corpus_transform)
    with pytest.raises(ValueError, match="shuffle seed, host count"):
        next(restore_iterator(concat_split(new_mixture, 64), state))


@pytest.mark.parametrize(
    ("pack", "mixture_transform"),
    [
        (pack_in_four_bins, lambda ds: ds),
        (
            concat_split,
            lambda ds: grain.experimental.WindowShuffleIterDataset(
                ds, window_size=900, seed=0
            ),
        ),
    ],
)
def test_unsupported_mixture_change_suggests_packing_before_mixing(
    pack, mixture_transform
):
    old_mixture = make_mixture({"a": 1, "b": 2}, mixture_transform=mixture_transform)
    new_mixture = make_mixture({"a": 3, "b": 1}, mixture_transform=mixture_transform)
    state = get_state_after(pack(old_mixture, 64), 20)
    with pytest.raises(ValueError, match="pack each corpus before mixing"):
        next(restore_iterator(pack(new_mixture, 64), state))
