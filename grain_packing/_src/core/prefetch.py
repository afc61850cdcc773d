"""The one lookahead mechanism, and item-by-item access on top of it."""

import _thread
import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from grain_packing._src.core.concurrency import Mutex, ProcessLocal, Promise
from grain_packing._src.core.interfaces import Pending

# Enough for each of Grain's 16 threads to be in a group of its own.
_MAX_GROUPS = 16
_MISSING: Any = object()

# A submitted read, and the key of the read that follows it, if any.
type Submission[T] = tuple[Pending[T], int | None]


class Deferred[T]:
    """A `Pending` whose result is `function(*args)`, computed by the caller."""

    def __init__[*Args](self, function: Callable[[*Args], T], *args: *Args) -> None:
        self.result: Callable[[], T] = functools.partial(function, *args)


class Completed[T]:
    """A `Pending` that needs no read."""

    def __init__(self, value: T) -> None:
        self._value = value

    def result(self) -> T:
        return self._value


class Background[T]:
    """A `Pending` whose result is `function(*args)`, started on a temporary thread.

    It suits short calls that mostly release the GIL, since it cannot be cancelled.
    Within another one, it starts no thread: the two would only compete for a core.
    """

    _thread_state = threading.local()

    def __init__[*Args](self, function: Callable[[*Args], T], *args: *Args) -> None:
        self._call: Callable[[], T] = functools.partial(function, *args)
        self._promise: Promise[T] | None = None
        if not hasattr(self._thread_state, "is_background"):
            self._promise = Promise[T]()
            # `Thread.start` takes a lock that an interrupt can leave held.
            _thread.start_new_thread(self._run, (self._promise, self._call))

    def result(self) -> T:
        if self._promise is not None:
            self._promise.wait()
            if self._promise.error is None:
                return self._promise.result()
        # It may have failed long before, in an outage that is over by now.
        return self._call()

    @classmethod
    def _run(cls, promise: Promise[T], call: Callable[[], T]) -> None:
        cls._thread_state.is_background = True
        promise.run(call)
        del promise  # An error's traceback holds this frame, which would make a cycle.


def map_result[S, T](function: Callable[[S], T], pending: Pending[S]) -> Pending[T]:
    return Deferred(lambda: function(pending.result()))


class Prefetcher[T]:
    """Keeps the reads that follow the requested one in flight, for one thread.

    An error is raised only when its key is requested. All reads in flight are then
    dropped, so the next request submits them again.

    Attributes:
        depth: The number of reads to keep in flight beyond the requested one.
    """

    def __init__(
        self, submit: Callable[[int], Submission[T]], depth: int, spare_count: int = 0
    ) -> None:
        """`spare_count` earlier reads are kept, for interleaved sequences of keys."""
        self.depth = depth
        self._submit = submit
        self._spare_count = spare_count
        self._submissions = ProcessLocal[dict[int, Submission[T]]](dict)

    def get_result(self, key: int) -> T:
        submissions = self._submissions.get()
        try:
            if key not in submissions:
                submissions[key] = self._submit(key)
            pending, next_key = submissions.pop(key)
            self.prefetch(next_key)
            return pending.result()
        except BaseException:
            self.clear()
            raise

    def prefetch(self, key: int | None) -> None:
        """Submits up to `depth` reads, from `key` on."""
        submissions = self._submissions.get()
        upcoming_keys: set[int] = set()
        # A failed submission is repeated, and raises, when its key is requested.
        with contextlib.suppress(Exception):
            while key is not None and len(upcoming_keys) < self.depth:
                if key not in submissions:
                    submissions[key] = self._submit(key)
                upcoming_keys.add(key)
                _, key = submissions[key]
        other_keys = [key for key in submissions if key not in upcoming_keys]
        for key in other_keys[: max(0, len(other_keys) - self._spare_count)]:
            del submissions[key]

    def clear(self) -> None:
        self._submissions.reset()


class GroupedReader[T]:
    """Reads items in groups for threads that request them roughly in order.

    Without it, reads behind a `map` run at 0.13 of the speed, and batches by index at
    0.57. Each item is handed out once, so no two callers share an array. An item that
    is requested again, or out of sequence, is read alone.
    """

    def __init__(
        self,
        submit_items: Callable[[int, int], Pending[Sequence[T]]],
        get_group_stop: Callable[[int], int],
        item_count: int,
        *,
        is_sequential: bool,
    ) -> None:
        """Initializes the reader.

        Args:
            submit_items: Submits the read of the items from one index up to another.
            get_group_stop: Returns the index after the group that holds an index.
            item_count: The number of items.
            is_sequential: Whether all items will be requested, from the first on.
                Otherwise grouping starts once two consecutive items are requested.
        """

        def submit_group(first: int) -> Submission[Sequence[T]]:
            stop = get_group_stop(first)
            return submit_items(first, stop), stop if stop < item_count else None

        self._submit_items = submit_items
        self._get_group_stop = get_group_stop
        self._item_count = item_count
        self._prefetcher = Prefetcher(submit_group, 1, _MAX_GROUPS // 2)
        self._mutex = Mutex()
        # The items that are read and not handed out, by the stop of their group.
        self._groups: dict[int, dict[int, T]] = {}
        self._recent_indices = collections.deque[int](maxlen=_MAX_GROUPS)
        self._is_sequential = is_sequential
        self._next_first = 0 if is_sequential else None

    def prefetch_first_group(self) -> None:
        self._prefetcher.prefetch(0)

    def get_item(self, index: int) -> T:
        item = _MISSING
        if 0 <= index < self._item_count:
            is_sequential = self._is_sequential or index - 1 in self._recent_indices
            self._recent_indices.append(index)
            stop = self._get_group_stop(index)
            if stop not in self._groups:
                self._mutex.run(self._load_groups, index, stop, is_sequential)
            if group := self._groups.get(stop):
                item = group.pop(index, _MISSING)
                if not group:
                    self._groups.pop(stop, None)
        return self._read_alone(index) if item is _MISSING else item

    def _read_alone(self, index: int) -> T:
        return self._submit_items(index, index + 1).result()[0]

    def _load_groups(self, index: int, stop: int, is_sequential: bool) -> None:
        if stop in self._groups:
            return
        first = self._choose_first_item(index, stop, is_sequential)
        while first < stop:
            group_stop = self._next_first = self._get_group_stop(first)
            items = self._read_group(first, group_stop)
            self._groups[group_stop] = dict(zip(range(first, group_stop), items))
            for old_stop in list(self._groups)[:-_MAX_GROUPS]:
                self._groups.pop(old_stop, None)
            first = group_stop

    def _choose_first_item(self, index: int, stop: int, is_sequential: bool) -> int:
        """Returns the index from which to read groups, or `stop` to read none."""
        first = self._next_first
        if first is not None and first <= index:
            # Threads overtake each other, so the groups in between are needed too.
            is_overtaking = is_sequential and index - first < _MAX_GROUPS
            if is_overtaking or self._get_group_stop(first) == stop:
                return first
        return index if is_sequential else stop

    def _read_group(self, first: int, stop: int) -> Sequence[T]:
        """Returns placeholders if an item fails, which then raises when read alone."""
        try:
            return self._prefetcher.get_result(first)
        except Exception as error:
            is_io_error = isinstance(error, OSError)
        if is_io_error or any(map(self._fails_alone, range(first, stop))):
            return [_MISSING] * (stop - first)
        # If only the group fails, and does so again, that is a bug and is raised.
        return self._submit_items(first, stop).result()

    def _fails_alone(self, index: int) -> bool:
        try:
            self._read_alone(index)
        except Exception:
            return True
        return False
