"""Runs the scheduler against a simulated server, on a clock that skips all waits."""

import asyncio
import collections
import functools
import random
import selectors
from unittest import mock

from grain_packing._src.io import scheduler
from grain_packing._src.io.endpoint import Endpoint, RetryPolicy
from grain_packing._src.io.scheduler import Job, Request, RetryableError, Scheduler

# The default, saved before `conftest` disables hedging.
_ATTEMPT_COUNT = scheduler._MAX_CONCURRENT_ATTEMPTS


class _SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "Deadlock: no timer is pending."
        self.now += timeout
        return []


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _SkippingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


def run_in_virtual_time(coroutine_function):
    @functools.wraps(coroutine_function)
    def run(*args, **kwargs):
        coroutine = coroutine_function(*args, **kwargs)
        with mock.patch.object(scheduler, "_MAX_CONCURRENT_ATTEMPTS", _ATTEMPT_COUNT):
            return asyncio.run(coroutine, loop_factory=VirtualTimeLoop)

    return run


def get_time():
    return asyncio.get_running_loop().time()


class SimulatedServer:
    """Replies after `get_latency()` seconds, and rejects unless `is_accepted()`."""

    def __init__(self, get_latency=lambda: 0.03, is_accepted=lambda: True, status=503):
        self.get_latency, self.is_accepted = get_latency, is_accepted
        self.request_times = []
        self.rejected_count = self.in_flight = self.max_in_flight = 0
        self.status = status

    async def send(self):
        self.request_times.append(get_time())
        is_accepted = self.is_accepted()
        self.rejected_count += not is_accepted
        self.in_flight += 1
        self.max_in_flight = max(self.max_in_flight, self.in_flight)
        try:
            await asyncio.sleep(self.get_latency())
        finally:
            self.in_flight -= 1
        if not is_accepted:
            raise RetryableError(OSError(f"status {self.status}"), self.status)


class SimulatedProcess:
    """A seeded scheduler with one endpoint."""

    def __init__(self, server, seed=0, max_requests=320, **policy):
        self.scheduler = Scheduler(asyncio.get_running_loop(), max_requests)
        self.scheduler._random = random.Random(seed)
        self.request = Request(Endpoint(RetryPolicy(**policy)), server.send, 4096)
        self._server = server
        self._submitted_count = 0

    def count_extra_requests(self):
        return len(self._server.request_times) - self._submitted_count

    def submit(self, request_count=1, **fields):
        job = Job([self.request._replace(**fields)] * request_count)
        self.scheduler.submit(job)
        self._submitted_count += request_count
        return job

    async def measure_rate(self, seconds, job_size=128, depth=8):
        """Returns the requests per second of a reader that prefetches `depth` jobs."""
        start_time = get_time()
        jobs = collections.deque(self.submit(job_size) for _ in range(depth))
        job_count = depth
        while get_time() - start_time < seconds:
            await wait_for_job(jobs.popleft())
            jobs.append(self.submit(job_size))
            job_count += 1
        for job in jobs:
            await wait_for_job(job)
        return job_count * job_size / (get_time() - start_time)


async def wait_for_job(job, interval=0.005):
    while not job.replies.is_done:
        await asyncio.sleep(interval)
    return job.replies.result()


def make_fixed_window(rate):
    """Returns a function that accepts the first `rate` requests of each second."""
    counts = collections.Counter()

    def is_accepted():
        counts[int(get_time())] += 1
        return counts[int(get_time())] <= rate

    return is_accepted
