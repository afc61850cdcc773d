"""Primitives that stay correct across threads, `fork` and `KeyboardInterrupt`."""

import _thread
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

# Only one waiter is woken, so any other sees a result after at most this delay.
_POLL_SECONDS = 1.0


class ProcessLocal[T]:
    """One value for each process, created on first use and never pickled.

    A forked child inherits locks and futures, but not the threads that release them.
    """

    def __init__(self, factory: Callable[[], T]) -> None:
        self._factory = factory
        self._values: dict[int, T] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLocal, (self._factory,)

    def get(self) -> T:
        process_id = os.getpid()
        value = self._values.get(process_id)
        if value is None:
            value = self._values.setdefault(process_id, self._factory())
        return value

    def reset(self) -> None:
        """Drops the value. It uses no global, so it is safe at interpreter exit."""
        self._values = {}


class Mutex:
    """A reentrant lock that neither a signal nor `fork` can leave held."""

    def __init__(self) -> None:
        self._lock = ProcessLocal(threading.RLock)

    def run[*Args, T](self, function: Callable[[*Args], T], *args: *Args) -> T:
        lock = self._lock.get()
        # In Python 3.14, `with lock` may handle a signal before it protects the body.
        try:
            lock.acquire()
            return function(*args)
        finally:
            try:  # noqa: SIM105 (calling `suppress` would let a signal in)
                lock.release()
            except RuntimeError:
                pass  # The wait for the lock was interrupted.


class Promise[T]:
    """A result that another thread sets once.

    A caller that is interrupted in `Future.result` can leave the future's lock held,
    which blocks the producing thread for ever. Here the producer never waits.
    """

    _value: T

    def __init__(self) -> None:
        self.is_done = False
        self.error: BaseException | None = None
        self._latch = threading.Lock()
        self._latch.acquire()

    def set_result(self, value: T) -> None:
        self._value = value
        self.is_done = True
        self._latch.release()

    def set_error(self, error: BaseException) -> None:
        self.error = error
        self.is_done = True
        self._latch.release()

    def run[*Args](self, function: Callable[[*Args], T], *args: *Args) -> None:
        """Sets the result of `function(*args)`, or the error that it raises."""
        try:
            self.set_result(function(*args))
        except BaseException as error:
            self.set_error(error)
            del self  # The traceback holds this frame, which would make a cycle.

    def wait(self) -> None:
        while not self.is_done:
            self._latch.acquire(timeout=_POLL_SECONDS)

    def result(self) -> T:
        self.wait()
        if self.error is None:
            return self._value
        try:
            raise self.error
        finally:
            del self  # The traceback holds this frame, which would make a cycle.


def call_uninterrupted[*Args, T](function: Callable[[*Args], T], *args: *Args) -> T:
    """Calls `function` on a temporary thread, which receives no signals.

    `Thread.start` and `ThreadPoolExecutor.submit` need this: they take process-wide
    locks, which an interrupt can leave held.
    """
    promise = Promise[T]()
    _thread.start_new_thread(promise.run, (function, *args))
    return promise.result()


class locked_cached_property[T](functools.cached_property[T]):  # noqa: TID251
    """A `cached_property` that computes once, however many threads ask first."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self._mutexes: dict[int, Mutex] = {}

    def __get__(self, instance: Any, owner: Any = None) -> T:  # type: ignore[override]
        if instance is None:
            return self  # type: ignore[return-value]
        try:
            mutex = self._mutexes.setdefault(id(instance), Mutex())
            return mutex.run(self._compute, instance)
        finally:
            self._mutexes.pop(id(instance), None)

    def _compute(self, instance: Any) -> T:
        values: dict[Any, T] = vars(instance)
        if self.attrname in values:
            return values[self.attrname]
        # After an error, a waiter and a new caller hold different mutexes.
        return values.setdefault(self.attrname, self.func(instance))
