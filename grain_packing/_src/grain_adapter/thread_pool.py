"""Reads elements ahead on threads, but only while reads wait for I/O.

Under the GIL, threads make a parent that computes several times slower: with Grain's
fixed thread count, reading runs at 0.19 of the speed.
"""

import functools
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from grain_packing._src.core.concurrency import (
    Mutex,
    ProcessLocal,
    Promise,
    call_uninterrupted,
)
from grain_packing._src.core.errors import StorageError
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.interfaces import ElementReader

# A shorter wait does not repay handing an element from thread to thread.
_MIN_WAIT_SECONDS = 1e-4
# The thread count is updated after this many reads, or this much time in them.
_WINDOW_READS = 64
_WINDOW_SECONDS = 0.05
# A reader's threads stop when its unclaimed results hold this much.
_MAX_BUFFERED_BYTES = 2**24
# Elements are located in chunks of growing size.
_MIN_CHUNK_SIZE = 32
_MAX_CHUNK_SIZE = 4096
# Asking for a thread's CPU time is slow, so only this many reads after a slow one do.
_TIMED_READ_COUNT = 64
# An idle thread ends after this, so a pool needs no shutdown.
_IDLE_SECONDS = 0.1


class ThreadCountController:
    """Chooses the thread count from the share of read time that is spent waiting.

    Attributes:
        target: How many threads should read. With 0, the caller reads for itself.
        is_measured: Whether `target` rests on any reads yet.
    """

    def __init__(self, max_count: int, initial_count: int) -> None:
        self.target = initial_count
        self.is_measured = False
        self._max_count = max_count
        self._previous_target = initial_count
        self._reset_window()

    def record_read(self, seconds: float, cpu_seconds: float) -> None:
        self._read_count += 1
        self._seconds += seconds
        self._cpu_seconds += cpu_seconds
        if seconds - cpu_seconds > _MIN_WAIT_SECONDS:
            self._wait_count += 1
        if self._read_count >= _WINDOW_READS or self._seconds >= _WINDOW_SECONDS:
            target = self._compute_target()
            self._previous_target = self.target
            self.target = target
            self.is_measured = True
            self._reset_window()

    def _compute_target(self) -> int:
        wait_seconds = self._seconds - self._cpu_seconds
        # One short pause is more likely the scheduler than the storage.
        is_noise = self._wait_count < 2 and wait_seconds < _WINDOW_SECONDS / 2
        if is_noise or wait_seconds < _MIN_WAIT_SECONDS * self._read_count:
            return 0
        # n threads that only compute also wait, for each other, n times over.
        overlap = self._seconds / max(self._cpu_seconds, 1e-9)
        # Threads of the previous target have run on into this window.
        running_count = max(self.target, self._previous_target, 1)
        if overlap > 1.5 * running_count:
            return min(self._max_count, math.ceil(overlap))
        if overlap > 1.5 * max(self.target, 1):
            return self.target
        return self.target // 2 if self.is_measured and self.target >= 4 else 0

    def _reset_window(self) -> None:
        self._read_count = 0
        self._wait_count = 0
        self._seconds = 0.0
        self._cpu_seconds = 0.0


class _Workers:
    """A pool's threads in one process, and the readers that wait for them in order."""

    def __init__(self) -> None:
        self.thread_count = 0
        self.readers: dict[weakref.ref[ThreadedReader], None] = {}
        self.wakeups = queue.SimpleQueue[None]()


class AdaptiveThreadPool:
    """Threads that serve `ThreadedReader`s. They end when they are idle.

    Attributes:
        max_thread_count: The limit of `controller.target`.
        controller: Decides how many threads run.
        mutex: Guards the pool and the buffers of its readers.
    """

    def __init__(self, max_thread_count: int, *, expects_waits: bool) -> None:
        self.max_thread_count = max_thread_count
        initial_count = max_thread_count if expects_waits else 0
        self.controller = ThreadCountController(max_thread_count, initial_count)
        self.mutex = Mutex()
        self._workers = ProcessLocal(_Workers)
        self._reads_to_time = 0

    def read_inline(self, read_element: ElementReader, k: int) -> Any:
        """Reads on the caller's thread, and notices when reads start to wait."""
        if not self.max_thread_count:
            return read_element(k)
        if self._reads_to_time > 0:
            self._reads_to_time -= 1
            return self.read_timed(read_element, k)
        start_time = time.perf_counter()
        element = read_element(k)
        seconds = time.perf_counter() - start_time
        if seconds > _MIN_WAIT_SECONDS:
            self._reads_to_time = _TIMED_READ_COUNT
        if seconds > _WINDOW_SECONDS:
            self.mutex.run(self.controller.record_read, seconds, 0.0)
        return element

    def read_timed(self, read_element: ElementReader, k: int) -> Any:
        start_cpu_time, start_time = time.thread_time(), time.perf_counter()
        element = read_element(k)
        seconds = time.perf_counter() - start_time
        cpu_seconds = time.thread_time() - start_cpu_time
        self.mutex.run(self.controller.record_read, seconds, cpu_seconds)
        return element

    def schedule(self, reader: "ThreadedReader") -> None:
        """Sets threads to work for `reader`. The caller holds `mutex`."""
        workers = self._workers.get()
        task_count = min(reader.count_free_slots(), self.controller.target)
        if task_count <= 0:
            return
        workers.readers[weakref.ref(reader)] = None
        for _ in range(min(task_count, workers.thread_count) - workers.wakeups.qsize()):
            workers.wakeups.put(None)
        for _ in range(min(task_count, self.controller.target - workers.thread_count)):
            thread = threading.Thread(
                target=self._run_worker,
                args=[workers],
                name="grain-packing",
                daemon=False,
            )
            call_uninterrupted(thread.start)
            workers.thread_count += 1

    def _run_worker(self, workers: _Workers) -> None:
        has_timed_out = False
        while task := self.mutex.run(self._claim_task, workers, has_timed_out):
            try:
                task()
                has_timed_out = False
            except queue.Empty:
                has_timed_out = True
            del task  # A reader that its owner has dropped gets no further read.

    def _claim_task(
        self, workers: _Workers, has_timed_out: bool
    ) -> Callable[[], None] | None:
        """Returns a read, a wait for one, or None if the thread must end."""
        is_needed = workers.thread_count <= self.controller.target
        while is_needed and workers.readers:
            reference = next(iter(workers.readers))
            reader = reference()
            if reader is not None and (task := reader.claim_task()):
                return task
            del workers.readers[reference]
        if is_needed and not has_timed_out:
            return functools.partial(workers.wakeups.get, timeout=_IDLE_SECONDS)
        workers.thread_count -= 1
        return None


class _Chunk(NamedTuple):
    first: int
    stop: int
    read_element: ElementReader


class ThreadedReader:
    """Gives the element at an index, to one caller that asks in ascending order."""

    # The reads that threads have claimed, and the index of the next one.
    _buffer: dict[int, Promise[tuple[Any, int]]]
    _buffered_bytes: int
    _next_index: int
    _process_id: int

    def __init__(
        self,
        pool: AdaptiveThreadPool,
        read_elements: Callable[[Array], ElementReader],
        length: int,
        buffer_size: int,
    ) -> None:
        self._pool = pool
        self._read_elements = read_elements
        self._length = length
        self._buffer_size = buffer_size
        self._chunk = _Chunk(0, 0, int)
        self._chunk_size = _MIN_CHUNK_SIZE
        self._clear_buffer()

    def read(self, index: int) -> Any:
        if self._buffer or self._pool.controller.target:
            try:
                return self._read_buffered(index)
            except StorageError:
                # The reads after it have failed too, and must all be retried.
                self.discard_buffer()
                raise
        first, stop, read_element = self._chunk
        if not first <= index < stop:
            first, stop, read_element = self._pool.mutex.run(self._get_chunk, index)
        return self._pool.read_inline(read_element, index - first)

    def prefetch(self, index: int) -> None:
        """Starts to read from `index` on, if the pool has threads."""
        self._pool.mutex.run(self._schedule, index)

    def discard_buffer(self) -> None:
        self._pool.mutex.run(self._clear_buffer)

    def close(self) -> None:
        # It takes no lock, since it may run at interpreter exit.
        self._buffer_size = 0

    def count_free_slots(self) -> int:
        """Returns how many more reads may start. The caller holds the pool's mutex."""
        if self._buffered_bytes >= _MAX_BUFFERED_BYTES:
            return 0
        capacity = self._buffer_size
        if not self._pool.controller.is_measured:
            capacity = min(capacity, 2 * self._pool.max_thread_count)
        return min(capacity - len(self._buffer), self._length - self._next_index)

    def claim_task(self) -> Callable[[], None] | None:
        """Returns the next read, if there is room. The caller holds the mutex."""
        if self.count_free_slots() <= 0:
            return None
        index = self._next_index
        try:
            chunk = self._get_chunk(index)
        except Exception:
            return None  # `read` raises the error when that index is requested.
        self._next_index += 1
        promise = self._buffer[index] = Promise()
        return functools.partial(promise.run, self._read_ahead, index, chunk, promise)

    def _read_buffered(self, index: int) -> Any:
        promise = self._pool.mutex.run(self._claim_for_caller, index)
        if promise is None:
            first, _, read_element = self._pool.mutex.run(self._get_chunk, index)
            return self._pool.read_timed(read_element, index - first)
        promise.wait()
        self._pool.mutex.run(self._release_slot, index, promise)
        element, _ = promise.result()
        return element

    def _claim_for_caller(self, index: int) -> Promise[tuple[Any, int]] | None:
        """Returns a thread's read of `index`, or None if the caller must read it."""
        self._schedule(index + 1)
        return self._buffer.get(index)

    def _schedule(self, index: int) -> None:
        if self._process_id != os.getpid():
            # The threads that had claimed reads do not exist in a forked child.
            self._clear_buffer()
        self._next_index = max(index, self._next_index) if self._buffer else index
        self._pool.schedule(self)

    def _read_ahead(
        self, index: int, chunk: _Chunk, promise: Promise[Any]
    ) -> tuple[Any, int]:
        element = self._pool.read_timed(chunk.read_element, index - chunk.first)
        size = _estimate_bytes(element)
        self._pool.mutex.run(self._add_buffered_bytes, index, promise, size)
        return element, size

    def _add_buffered_bytes(self, index: int, promise: Promise[Any], size: int) -> None:
        if self._buffer.get(index) is promise:
            self._buffered_bytes += size

    def _release_slot(self, index: int, promise: Promise[tuple[Any, int]]) -> None:
        del self._buffer[index]
        if promise.error is None:
            self._buffered_bytes -= promise.result()[1]

    def _clear_buffer(self) -> None:
        self._buffer = {}
        self._buffered_bytes = 0
        self._next_index = self._length
        self._process_id = os.getpid()

    def _get_chunk(self, index: int) -> _Chunk:
        if not self._chunk.first <= index < self._chunk.stop:
            stop = min(self._length, index + self._chunk_size)
            read_element = self._read_elements(np.arange(index, stop))
            self._chunk = _Chunk(index, stop, read_element)
            self._chunk_size = min(_MAX_CHUNK_SIZE, 2 * self._chunk_size)
        return self._chunk


def _estimate_bytes(value: Any) -> int:
    """Estimates the bytes that an element holds."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(_estimate_bytes, value.values()))
    if isinstance(value, list | tuple) and value:
        if isinstance(value[0], int | float):
            return len(value) * 40
        return sum(map(_estimate_bytes, value))
    return int(getattr(value, "nbytes", 32))
