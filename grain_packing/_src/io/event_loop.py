"""Runs the scheduler on one event loop for each process, and submits jobs to it."""

import asyncio
import atexit
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from grain_packing._src.core.concurrency import (
    call_uninterrupted,
    locked_cached_property,
)
from grain_packing._src.core.errors import StorageError
from grain_packing._src.io.clients import get_socket_budget, import_remote_extra
from grain_packing._src.io.scheduler import Job, Request, Scheduler


class RequestBatch:
    """The pending replies to some requests. Dropping it cancels those in flight."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests
        self._job = self._submit_job()

    def result(self) -> list[Any]:
        """Returns the replies in order, or raises the first error."""
        if self._job.replies.error is not None:
            # It failed before it was awaited, in an outage that may be over by now.
            self._job = self._submit_job()
        return self._job.replies.result()

    def _submit_job(self) -> Job:
        _PROCESS_STATE.check_process()
        job = Job(self._requests)
        # A strong reference would keep an error's traceback, and so `self`, alive.
        weakref.finalize(self, _PROCESS_STATE.event_loop.cancel, weakref.ref(job))
        _PROCESS_STATE.event_loop.submit(job)
        return job


class _EventLoop:
    """Callers share no lock with its thread, so interrupting one cannot block it."""

    def __init__(self) -> None:
        # The client wakes the loop twice per request. asyncio's own loop releases the
        # GIL each time, and reads at 0.65 of the speed.
        self._loop = import_remote_extra("uvloop").new_event_loop()
        self._scheduler = Scheduler(self._loop, get_socket_budget().request_count)
        self._stop_event = asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        call_uninterrupted(self._thread.start)
        # A reply that arrives during interpreter shutdown would crash the process.
        atexit.register(self._stop)

    def submit(self, job: Job) -> None:
        self._loop.call_soon_threadsafe(self._scheduler.submit, job)

    def cancel(self, reference: weakref.ref[Job]) -> None:
        job = reference()
        if job is not None and not job.replies.is_done:
            self._loop.call_soon_threadsafe(self._scheduler.cancel, job)

    def _run_loop(self) -> None:
        self._loop.run_until_complete(self._stop_event.wait())
        self._loop.run_until_complete(self._scheduler.close())

    def _stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stop_event.set)
        self._thread.join()


class _ProcessState:
    """Starts the event loop on first use, and remembers in which process."""

    _process_id: int | None = None

    @locked_cached_property
    def event_loop(self) -> _EventLoop:
        self._process_id = os.getpid()
        return _EventLoop()

    def check_process(self) -> None:
        if self._process_id not in (None, os.getpid()):
            raise StorageError(
                f"Process {os.getpid()} was forked from process {self._process_id} "
                "after that had used object storage, and the client does not survive "
                "a fork. Start workers with the 'spawn' method, as Grain does."
            )


_PROCESS_STATE = _ProcessState()
