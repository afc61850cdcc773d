"""The one prefetcher, grouped reads, and the one fallback from columns to elements."""

import threading
from concurrent import futures
from unittest import mock

import numpy as np
import pytest

import grain_packing as gp
from grain_packing._src.core.errors import ColumnarReadUnsupportedError
from grain_packing._src.core.prefetch import (
    Background,
    Deferred,
    GroupedReader,
    Prefetcher,
)
from tests.helpers import concat_split, get_tokens, make_map_dataset


class KeyReads:
    """Keys run from 0 to 90 in steps of 10. Those in the two sets fail."""

    def __init__(self, failing_submissions=(), failing_results=()):
        self.submitted = []
        self.failing_submissions = set(failing_submissions)
        self.failing_results = set(failing_results)

    def submit(self, key):
        if key in self.failing_submissions:
            raise OSError(f"submit {key}")
        self.submitted.append(key)
        pending = Deferred(self.finish, key, key in self.failing_results)
        return pending, key + 10 if key < 90 else None

    def finish(self, key, fails):
        if fails:
            raise OSError(f"result {key}")
        return -key


def test_submits_each_key_once_and_depth_keys_ahead():
    reads = KeyReads()
    prefetcher = Prefetcher(reads.submit, depth=2)
    for key in range(0, 100, 10):
        assert prefetcher.get_result(key) == -key
        assert reads.submitted == list(range(0, min(key + 30, 100), 10))


def test_jump_drops_reads_that_are_no_longer_ahead():
    reads = KeyReads()
    prefetcher = Prefetcher(reads.submit, depth=1)
    assert [prefetcher.get_result(key) for key in (0, 50, 10)] == [0, -50, -10]
    assert reads.submitted == [0, 10, 50, 60, 10, 20]


def test_failed_submission_raises_only_when_its_key_is_requested():
    prefetcher = Prefetcher(KeyReads(failing_submissions=[20]).submit, depth=3)
    assert [prefetcher.get_result(key) for key in (0, 10)] == [0, -10]
    with pytest.raises(OSError, match="submit 20"):
        prefetcher.get_result(20)


def test_failed_result_resubmits_all_reads_in_flight():
    reads = KeyReads(failing_results=[0, 10, 20])
    prefetcher = Prefetcher(reads.submit, depth=2)
    with pytest.raises(OSError, match="result 0"):
        prefetcher.get_result(0)
    reads.failing_results.clear()
    assert [prefetcher.get_result(key) for key in (0, 10, 20)] == [0, -10, -20]


def make_grouped_reader(read_range, group_size=4, is_sequential=False):
    ranges = []

    def submit_items(first, stop):
        ranges.append((first, stop))
        return Deferred(read_range, first, stop)

    def get_group_stop(index):
        return (index // group_size + 1) * group_size

    reader = GroupedReader(
        submit_items, get_group_stop, 400, is_sequential=is_sequential
    )
    return reader, ranges


def test_groups_only_consecutive_requests():
    reader, ranges = make_grouped_reader(range)
    indices = [50, 20, 21, 22, 23, 24, 24]
    assert list(map(reader.get_item, indices)) == indices
    assert ranges == [(50, 51), (20, 21), (21, 24), (24, 28), (28, 32), (24, 25)]


def test_overtaking_threads_share_the_groups():
    reader, ranges = make_grouped_reader(range, is_sequential=True)
    indices = [9, 5, 0, 1, 2, 3, 4, 6, 7, 8]
    assert list(map(reader.get_item, indices)) == indices
    assert ranges == [(0, 4), (4, 8), (8, 12), (12, 16)]
    with futures.ThreadPoolExecutor(16) as pool:
        assert list(pool.map(reader.get_item, range(10, 400))) == list(range(10, 400))


@pytest.mark.parametrize("error_type", [OSError, ValueError, KeyError])
def test_item_error_is_raised_only_for_that_item(error_type):
    def read_range(first, stop):
        if first <= 2 < stop:
            raise error_type("item 2")
        return range(first, stop)

    reader, _ = make_grouped_reader(read_range, is_sequential=True)
    assert [reader.get_item(0), reader.get_item(1)] == [0, 1]
    with pytest.raises(error_type, match="item 2"):
        reader.get_item(2)
    assert reader.get_item(3) == 3


def test_error_of_a_group_that_no_item_reproduces_is_raised():
    reader, _ = make_grouped_reader(
        lambda first, stop: np.arange(first, stop).reshape(1), is_sequential=True
    )
    with pytest.raises(ValueError, match="cannot reshape"):
        reader.get_item(0)


TOKENS = [1, 2, 0, 3, 0, 4, 5, 0]
COLUMNAR_READS = {
    "stream": lambda parent: get_tokens(concat_split(parent, 4)),
    "indexed": lambda parent: get_tokens(
        gp.ConcatThenSplitMapDataset(parent, lengths=[3, 2, 3], length_struct={"x": 4})
    ),
    "lengths": lambda parent: gp.measure_lengths(parent, "x").tolist(),
}


@pytest.mark.parametrize("read", COLUMNAR_READS.values(), ids=COLUMNAR_READS)
def test_only_the_dedicated_exception_selects_the_element_path(read):
    parent = make_map_dataset(gp.TokenDataSource(TOKENS, eos_id=0, feature="x"))
    expected = read(parent)
    with mock.patch.object(gp.TokenDataSource, "locate_columns") as locate_columns:
        locate_columns.side_effect = ColumnarReadUnsupportedError("a test")
        assert read(parent) == expected
        locate_columns.side_effect = ValueError("a shape bug")
        with pytest.raises(ValueError, match="a shape bug"):
            read(parent)


def test_bug_in_a_deferred_transform_is_not_hidden_by_the_element_path():
    elements = make_map_dataset([{"x": [1, 2, 3]}] * 9).map(dict)
    rows = concat_split(elements.map(gp.Truncate("x", max_length=2)), 4)
    with (
        mock.patch.object(gp.Truncate, "map_columns", side_effect=ValueError("a bug")),
        pytest.raises(ValueError, match="a bug"),
    ):
        list(rows)


def test_transient_error_of_a_later_item_is_not_raised_for_an_earlier_one():
    read_range = mock.Mock(side_effect=[ValueError("item 2"), *[[0]] * 4, range(4)])
    reader, _ = make_grouped_reader(read_range, is_sequential=True)
    assert list(map(reader.get_item, range(4))) == [0, 1, 2, 3]


def test_background_call_starts_before_its_result_is_requested():
    has_started = threading.Event()

    def get_thread_id():
        has_started.set()
        return threading.get_ident()

    pending = Background(get_thread_id)
    assert has_started.wait(timeout=60)
    assert pending.result() != threading.get_ident()


def test_nested_background_call_starts_no_thread():
    def get_thread_ids():
        return threading.get_ident(), Background(threading.get_ident).result()

    outer_id, inner_id = Background(get_thread_ids).result()
    assert outer_id == inner_id


def test_failed_background_call_is_repeated_once_by_the_caller():
    assert Background(mock.Mock(side_effect=[OSError, 7])).result() == 7
    errors = [OSError("first"), OSError("second")]
    with pytest.raises(OSError, match="second"):
        Background(mock.Mock(side_effect=errors)).result()
