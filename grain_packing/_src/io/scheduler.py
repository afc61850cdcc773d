"""Decides when each request is sent: concurrency, retries with backoff, and hedging."""

import asyncio
import dataclasses
import heapq
import itertools
import math
import random
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from absl import logging

from grain_packing._src.core.concurrency import Promise
from grain_packing._src.io.endpoint import Endpoint

# How often slow requests are looked for, and the minimum age for hedging one.
_HEDGE_INTERVAL_SECONDS = 0.02
# A hedge can be slow too, and at thousands of requests a second that is frequent.
_MAX_CONCURRENT_ATTEMPTS = 3
# While files are opened, a host that has never replied is probably a wrong URL.
_UNREACHABLE_TIMEOUT_SECONDS = 2.0
_WARNING_INTERVAL_SECONDS = 60


class Request(NamedTuple):
    """An idempotent request.

    Attributes:
        endpoint: The bucket or host that it goes to.
        send: Makes one attempt. It raises `RetryableError` to ask for another.
        size: The expected bytes in the reply. If 0 or unknown, it is not hedged.
        is_opening: Whether it is part of constructing a source.
    """

    endpoint: Endpoint
    send: Callable[[], Coroutine[Any, Any, Any]]
    size: int = 0
    is_opening: bool = False


class RetryableError(Exception):
    """A failed attempt that may succeed when repeated.

    Attributes:
        error: What the caller gets once the retries are exhausted.
        status: The HTTP status, or None if there was no complete reply.
    """

    def __init__(self, error: Exception, status: int | None) -> None:
        self.error = error
        self.status = status


class Job:
    """Requests that succeed or fail together. Only the event loop changes it."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.replies: Promise[list[Any]] = Promise()
        self.is_cancelled = False
        self.active_calls: set[_Call] = set()
        self._received: list[Any] = [None] * len(requests)
        self._remaining_count = len(requests)
        if not requests:
            self.replies.set_result([])

    def add_reply(self, index: int, reply: Any) -> None:
        self._received[index] = reply
        self._remaining_count -= 1
        if not self._remaining_count:
            self.replies.set_result(self._received)


@dataclasses.dataclass(eq=False, slots=True)
class _Call:
    """One request of a job, through all of its attempts."""

    job: Job
    index: int
    request: Request
    priority: int
    submit_time: float
    failure_count: int = 0
    first_failure_time: float = math.inf
    backoff_seconds: float = 0.0
    backoff_timer: asyncio.TimerHandle | None = None
    attempts: list[asyncio.Task[Any]] = dataclasses.field(default_factory=list)


class Scheduler:
    """Sends the oldest request whose endpoint has capacity. Not thread-safe."""

    def __init__(self, loop: asyncio.AbstractEventLoop, max_requests: int) -> None:
        self._loop = loop
        self._max_requests = max_requests
        # Hedges have a reserve, so that they do not wait behind stalled requests.
        self._max_attempts = max_requests + max(1, max_requests // 10)
        self._priorities = itertools.count()
        self._queues: dict[Endpoint, list[tuple[int, _Call]]] = {}
        # The call and the start time of each attempt in flight, oldest first.
        self._attempts: dict[asyncio.Task[Any], tuple[_Call, float]] = {}
        self._hedge_timer: asyncio.TimerHandle | None = None
        self._is_dispatching = False
        self._random = random.Random()

    def submit(self, job: Job) -> None:
        now = self._loop.time()
        for index, request in enumerate(job.requests):
            self._enqueue(_Call(job, index, request, next(self._priorities), now))
        self._dispatch()

    def cancel(self, job: Job) -> None:
        job.is_cancelled = True
        for call in list(job.active_calls):
            self._deactivate(call)
        self._dispatch()

    async def close(self) -> None:
        """Cancels the attempts in flight, and starts no more."""
        self._max_requests = self._max_attempts = 0
        attempts = list(self._attempts)
        for job in {call.job for call, _ in self._attempts.values()}:
            self.cancel(job)
        await asyncio.gather(*attempts, return_exceptions=True)

    def _enqueue(self, call: _Call) -> None:
        queue = self._queues.setdefault(call.request.endpoint, [])
        heapq.heappush(queue, (call.priority, call))

    def _dispatch(self) -> None:
        # An attempt that fails without waiting calls this from within the loop below.
        if self._is_dispatching:
            return
        self._is_dispatching = True
        try:
            self._start_ready_calls()
        finally:
            self._is_dispatching = False

    def _start_ready_calls(self) -> None:
        while len(self._attempts) < self._max_requests:
            heads = [
                queue[0]
                for endpoint, queue in self._queues.items()
                if endpoint.active_count + 1 <= endpoint.window
            ]
            if not heads:
                return
            _, call = min(heads)
            endpoint = call.request.endpoint
            heapq.heappop(self._queues[endpoint])
            if not self._queues[endpoint]:
                del self._queues[endpoint]
            if not call.job.is_cancelled:
                endpoint.active_count += 1
                call.job.active_calls.add(call)
                self._start_attempt(call)

    def _deactivate(self, call: _Call) -> None:
        """Cancels the attempts or the backoff of `call`, and frees its window slot."""
        call.request.endpoint.active_count -= 1
        call.job.active_calls.remove(call)
        if call.backoff_timer is not None:
            call.backoff_timer.cancel()
        while call.attempts:
            attempt = call.attempts.pop()
            attempt.cancel()
            del self._attempts[attempt]

    def _start_attempt(self, call: _Call) -> None:
        # Otherwise it would wait for all other replies of this event loop iteration.
        asyncio.Task(self._run_attempt(call), loop=self._loop, eager_start=True)
        if self._hedge_timer is None:
            self._schedule_hedging()

    async def _run_attempt(self, call: _Call) -> None:
        attempt = asyncio.current_task()
        assert attempt is not None
        endpoint = call.request.endpoint
        start_time = self._loop.time()
        call.attempts.append(attempt)
        self._attempts[attempt] = (call, start_time)
        try:
            try:
                reply = await call.request.send()
            finally:
                if self._attempts.pop(attempt, None):
                    call.attempts.remove(attempt)
                del attempt  # A cancelled task holds this frame, in its traceback.
        except RetryableError as error:
            endpoint.record_failure(self._loop.time(), error.status)
            if not call.attempts:
                self._schedule_retry(call, error.error)
        except Exception as error:
            self._fail_job(call.job, error)
        else:
            endpoint.record_success(call.request.size, self._loop.time() - start_time)
            self._deactivate(call)
            call.job.add_reply(call.index, reply)
        self._dispatch()

    def _fail_job(self, job: Job, error: BaseException) -> None:
        self.cancel(job)
        job.replies.set_error(error)

    def _schedule_retry(self, call: _Call, error: Exception) -> None:
        now = self._loop.time()
        endpoint = call.request.endpoint
        policy = endpoint.policy
        call.failure_count += 1
        call.first_failure_time = min(call.first_failure_time, now)
        # Time in the queue during an outage counts, or each job would wait in turn.
        outage_start = max(endpoint.outage_start, call.submit_time)
        elapsed = now - min(call.first_failure_time, outage_start)
        timeout = policy.retry_timeout
        if call.request.is_opening and not endpoint.has_replied:
            timeout = min(timeout, _UNREACHABLE_TIMEOUT_SECONDS)
        is_exhausted = elapsed >= timeout or call.failure_count > policy.max_retries
        if is_exhausted or _is_interpreter_exiting():
            self._fail_job(call.job, error)
            return

        is_warning_due = now - endpoint.warning_time >= _WARNING_INTERVAL_SECONDS
        if call.failure_count > 1 and is_warning_due:
            endpoint.warning_time = now
            logging.warning("Retrying for up to %.0f s: %s", timeout - elapsed, error)
        backoff = max(call.backoff_seconds * policy.base, policy.init_backoff)
        call.backoff_seconds = min(backoff, policy.max_backoff)
        delay = call.backoff_seconds * self._random.uniform(0.5, 1)
        # The call keeps its window slot, so that no other request is sent in its stead.
        call.backoff_timer = self._loop.call_later(delay, self._requeue, call)

    def _requeue(self, call: _Call) -> None:
        self._deactivate(call)
        self._enqueue(call)
        self._dispatch()

    def _schedule_hedging(self) -> None:
        self._hedge_timer = self._loop.call_later(_HEDGE_INTERVAL_SECONDS, self._hedge)

    def _hedge(self) -> None:
        """Duplicates slow requests, oldest first. The first reply is used."""
        now = self._loop.time()
        for attempt, (call, start_time) in list(self._attempts.items()):
            age = now - start_time
            is_full = len(self._attempts) >= self._max_attempts
            if is_full or age < _HEDGE_INTERVAL_SECONDS:
                break
            request = call.request
            if (
                request.size
                and call.attempts[-1:] == [attempt]
                and len(call.attempts) < _MAX_CONCURRENT_ATTEMPTS
                and request.endpoint.acquire_hedge(request.size, age, now)
            ):
                self._start_attempt(call)
        self._hedge_timer = None
        if self._attempts:
            self._schedule_hedging()


def _is_interpreter_exiting() -> bool:
    # Python joins the threads that wait for replies before it runs `atexit` callbacks,
    # so retries would delay the exit by their timeout. No public name shows this phase.
    return getattr(threading, "_SHUTTING_DOWN", False)
