"""TokenRowsMapDataset, and the shuffle that orders its rows."""

import collections
import hashlib
import itertools
import json
import math
import os
import pickle
import threading
from unittest import mock

import grain
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grain_packing as gp
from grain_packing._src.io import memory_map
from grain_packing._src.planning import token_rows
from tests import megatron_files
from tests.helpers import to_comparable

EOS, BOS = 1, 2


def permute_indices(size, keys, indices=None):
    """Returns `indices` permuted by each key, shaped `[len(keys), len(indices)]`."""
    indices = np.arange(size) if indices is None else indices
    total_count = len(keys) * len(indices)
    bases = np.array([token_rows.compute_digit_bases(size)] * total_count, np.uint64).T
    keys = token_rows.hash_uint64(np.array(keys, np.uint64)).repeat(len(indices))
    permuted_indices = token_rows.permute_indices(
        np.resize(indices, total_count), np.full(total_count, size), bases, keys
    )
    return permuted_indices.reshape(-1, len(indices))


def assert_uniform(counts):
    """Two-sided chi-square test of `counts`, at five standard deviations."""
    counts = np.ravel(counts)
    chi_square = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    assert abs(chi_square - (len(counts) - 1)) < 5 * math.sqrt(2 * (len(counts) - 1))


@pytest.mark.parametrize("size", [1, 2, 3, 15, 16, 17, 257, 4**6 + 1, 100_003])
def test_shuffle_is_permutation(size):
    assert (np.sort(permute_indices(size, [0, 1])) == np.arange(size)).all()


@pytest.mark.parametrize("size", [3, 5])
def test_small_permutations_are_equally_likely(size):
    counts = collections.Counter(map(bytes, permute_indices(size, range(24_000))))
    assert len(counts) == math.factorial(size)
    assert_uniform(list(counts.values()))


@pytest.mark.parametrize("size", [16, 30])
def test_adjacent_indices_map_to_uniform_row_pairs(size):
    pairs = permute_indices(size, range(60_000), np.array([0, 1]))
    counts = np.bincount(pairs @ [size, 1], minlength=size**2).reshape(size, size)
    assert_uniform(counts[~np.eye(size, dtype=bool)])


@pytest.mark.parametrize("size", [2**16, 10**6 + 3, 2 * 10**9, 10**13])
def test_shuffle_is_uniform_and_epochs_are_independent(size):
    first_epoch, second_epoch = permute_indices(size, [7, 8], np.arange(2**15))
    assert_uniform(
        np.bincount((first_epoch * 32 // size) * 32 + second_epoch * 32 // size)
    )
    for lag in 1, 2, 32, 256:
        buckets = first_epoch * 16 // size
        assert_uniform(np.bincount(buckets[:-lag] * 16 + buckets[lag:]))
    assert_uniform(np.bincount(np.diff(first_epoch) % 251))


def count_token_pairs(rows):
    pair_counts = collections.Counter()
    for row in rows:
        segment_ids = row["inputs_segment_ids"]
        for segment_id in range(1, segment_ids.max() + 1):
            inputs, targets, positions = (
                row[key][segment_ids == segment_id].tolist()
                for key in ("inputs", "targets", "inputs_positions")
            )
            assert inputs[1:] == targets[:-1]
            assert positions == list(range(len(inputs)))
            pair_counts.update(zip(inputs, targets))
    return pair_counts


@given(
    st.lists(
        st.lists(st.sampled_from([0, 0, 0, EOS, BOS]), max_size=14),
        min_size=1,
        max_size=4,
    ),
    st.integers(1, 9),
    st.sampled_from([(None, None), (EOS, None), (None, BOS), (EOS, BOS), (EOS, EOS)]),
    st.sampled_from([None, 0, 1]),
)
def test_each_token_pair_in_document_appears_once_per_epoch(
    tmp_path_factory, file_templates, length, special_ids, seed
):
    directory, unique_tokens = tmp_path_factory.mktemp("rows"), itertools.count(3)
    files = [
        [token or next(unique_tokens) for token in file]
        for file in [*file_templates, [0]]
    ]
    for file_index, tokens in enumerate(files):
        np.uint16(tokens).tofile(directory / f"{file_index}.bin")
    eos, bos = special_ids
    expected = collections.Counter(
        (token, next_token)
        for tokens in files
        for token, next_token in itertools.pairwise(tokens)
        if not (token == eos and bos in (None, next_token))
    )
    rows = gp.TokenRowsMapDataset(
        directory,
        length=length,
        dtype="u2",
        eos_id=eos,
        bos_id=bos,
        seed=seed,
        num_epochs=2,
    )
    rows_per_epoch = -(-sum(map(len, files)) // length)
    assert len(rows) == 2 * rows_per_epoch
    for epoch in rows[:rows_per_epoch], rows[rows_per_epoch:]:
        assert count_token_pairs(epoch) == expected
    for row in rows:
        is_segment_start = row["inputs_positions"] == 0
        assert eos is not None or is_segment_start[row["inputs"] == bos].all()
    assert to_comparable(rows.batch(3)) == to_comparable(
        grain.MapDataset.batch(rows, 3)
    )


@pytest.fixture
def corpus_directory(tmp_path):
    tokens = np.arange(3, 5003)
    tokens[np.arange(1, 70) ** 2] = EOS
    np.save(tmp_path / "0.npy", tokens[:3000].astype("u4"))
    np.save(tmp_path / "1.npy", tokens[3000:].astype("u4"))
    return tmp_path


def test_row_has_inputs_targets_segment_ids_and_positions(tmp_path):
    megatron_files.write_shard(tmp_path / "a", [[[5, 6, 1]], [[7, 8, 9, 1]]])
    rows = gp.TokenRowsMapDataset(tmp_path, length=5, dtype="u2", eos_id=1)
    assert to_comparable(rows[:1]) == [
        {
            "inputs": ("int32", [5, 6, 7, 8, 0]),
            "targets": ("int32", [6, 1, 8, 9, 0]),
            "inputs_segment_ids": ("int32", [1, 1, 2, 2, 0]),
            "inputs_positions": ("int32", [0, 1, 0, 1, 0]),
        }
    ]
    assert gp.read_path(rows.batch(2)).is_columnar


def test_epochs_differ_in_order_and_split_points_and_ignore_later_epochs(
    corpus_directory,
):
    def make_rows(num_epochs):
        return gp.TokenRowsMapDataset(
            corpus_directory, length=10, eos_id=EOS, seed=3, num_epochs=num_epochs
        )

    rows = make_rows(10)
    assert to_comparable(make_rows(2)) == to_comparable(
        pickle.loads(pickle.dumps(rows))[:1000]
    )
    starts = np.array([rows.locate(i)[0].start for i in range(0, 5000, 10)]).reshape(
        10, -1
    )
    assert len({*(starts % 10).ravel()}) == 10
    assert len({tuple(epoch // 10) for epoch in starts}) == 10


def test_locate_returns_token_spans_without_reading(corpus_directory):
    rows = gp.TokenRowsMapDataset(corpus_directory, length=64, seed=0).shuffle(1)
    with mock.patch(
        "grain_packing._src.sources.token_files.submit_read",
        side_effect=AssertionError,
    ):
        spans_by_row = list(map(rows.locate, range(len(rows))))
    assert max(map(len, spans_by_row)) == 2
    for row, spans in zip(rows, spans_by_row):
        span_tokens = [np.load(span.path)[span.start : span.stop - 1] for span in spans]
        assert np.array_equal(
            np.concatenate(span_tokens), row["inputs"][row["inputs_segment_ids"] > 0]
        )


def test_rejects_invalid_tokens_and_arguments(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(2**21, dtype="u4") % 50_000)
    np.save(tmp_path / "wide.npy", np.array([1, 2**31], "u4"))
    np.save(tmp_path / "empty.npy", np.zeros(0, "u4"))
    for file_stem, options, error_pattern in (
        ("a", {"eos_id": 60_000}, r"a\.npy.*none is eos_id=60000"),
        ("wide", {}, r"wide\.npy' has the token 2,147,483,648"),
        ("empty", {}, "holds no tokens"),
        ("a", {"num_epochs": 0}, "num_epochs"),
    ):
        with pytest.raises(ValueError, match=error_pattern):
            gp.TokenRowsMapDataset(tmp_path / f"{file_stem}.npy", length=4, **options)[
                0
            ]


def compute_digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def test_released_rows_are_stable(corpus_directory):
    option_sets = [{"eos_id": EOS, "seed": 0}, {"bos_id": EOS, "seed": 2**70}, {}]
    digests = [
        compute_digest(
            to_comparable(
                gp.TokenRowsMapDataset(
                    corpus_directory, length=33, num_epochs=3, **options
                )
            )
        )
        for options in option_sets
    ]
    assert digests == ["ef05fcf64efce722", "1fedcf91ff06e86f", "8ecd4c273b4a708a"]
    assert permute_indices(10**13, [1], np.array([0, 10**12])).tolist() == [
        [9248536129745, 8108224536838]
    ]


@pytest.fixture
def large_file(tmp_path):
    """A file whose batches of 32 rows of 8,192 are copied on a thread."""
    tokens = np.arange(2, 2**21 + 2, dtype="u4")
    tokens[::701] = EOS
    np.save(tmp_path / "a.npy", tokens)
    with mock.patch.object(memory_map.MemorySpans, "is_cold", return_value=False):
        yield tmp_path / "a.npy"


def test_large_batches_stay_intact_while_later_ones_are_read(large_file):
    rows = gp.TokenRowsMapDataset(large_file, length=8192, eos_id=EOS, seed=0)
    batches = list(gp.GlobalBatchIterDataset(rows, 32))
    inputs, targets, segment_ids = (
        np.concatenate([batch[key] for batch in batches])
        for key in ("inputs", "targets", "inputs_segment_ids")
    )
    tokens, is_real = np.load(large_file), segment_ids > 0
    assert np.array_equal(np.sort(inputs[is_real]), tokens[:-1][tokens[:-1] != EOS])
    # The token at index i is i + 2, so its target is at the index `token - 1`.
    assert np.array_equal(targets[is_real], tokens[inputs[is_real] - 1])
    assert not inputs[~is_real].any()
    assert not targets[~is_real].any()


@pytest.mark.skipif(not memory_map.can_copy_with_kernel(), reason="needs Linux")
def test_failed_background_copy_is_repeated_when_its_batch_is_requested(large_file):
    rows = gp.TokenRowsMapDataset(large_file, length=8192, eos_id=EOS, seed=0)
    expected = rows.batch(32)[0]
    copy, thread_ids = memory_map.MemorySpans.copy, []

    def fail_first_copy(*args):
        thread_ids.append(threading.get_ident())
        return copy(*args) if len(thread_ids) > 1 else None

    with mock.patch.object(memory_map.MemorySpans, "copy", fail_first_copy):
        batch = rows.row_view.submit_rows(np.arange(32)).result()
    assert [i == threading.get_ident() for i in thread_ids] == [False, True]
    assert np.array_equal(batch["inputs"], expected["inputs"])

    pending = rows.row_view.submit_rows(np.arange(32))
    os.truncate(large_file, 0)
    with pytest.raises(OSError, match=r"a\.npy"):
        pending.result()
