"""The locks and promises that all shared state rests on."""

import pickle
import threading
import time
from concurrent import futures

import pytest

from grain_packing._src.core.concurrency import Mutex, Promise, locked_cached_property
from tests.helpers import interrupt_at_signal_check


class Counter:
    def __init__(self, failure_count=0):
        self.call_count = 0
        self.failure_count = failure_count

    @locked_cached_property
    def value(self):
        self.call_count += 1
        time.sleep(0.01)
        if self.call_count <= self.failure_count:
            raise OSError("transient")
        return object()


def finishes_on_another_thread(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    thread.join(30)
    return not thread.is_alive()


def test_property_is_computed_once_for_all_threads():
    counter = Counter()
    with futures.ThreadPoolExecutor(16) as pool:
        values = set(pool.map(lambda _: counter.value, range(16)))
    assert (len(values), counter.call_count) == (1, 1)


def test_property_does_not_cache_an_error():
    counter = Counter(failure_count=1)
    with pytest.raises(OSError, match="transient"):
        _ = counter.value
    assert counter.value is counter.value
    assert counter.call_count == 2


def test_interrupt_never_leaves_mutex_held():
    mutex = Mutex()
    interrupt_count = 0
    for check_index in range(20):
        try:
            with interrupt_at_signal_check(check_index):
                mutex.run(len, "")
        except KeyboardInterrupt:
            interrupt_count += 1
        assert finishes_on_another_thread(lambda: mutex.run(len, ""))
    assert 4 < interrupt_count < 20


def test_held_mutex_pickles_as_a_free_one():
    mutex = Mutex()
    copy = pickle.loads(mutex.run(pickle.dumps, mutex))
    assert mutex.run(finishes_on_another_thread, lambda: copy.run(len, ""))


def test_promise_gives_the_result_or_the_error_of_another_thread():
    succeeding, failing = Promise(), Promise()
    threading.Timer(0.01, succeeding.run, (int, "7")).start()
    threading.Timer(0.01, failing.run, (int, "x")).start()
    assert succeeding.result() == 7
    with pytest.raises(ValueError, match="invalid literal"):
        failing.result()
