"""Concurrency, backoff and hedging, in virtual time."""

import asyncio
import datetime
import itertools
import random

import numpy as np
import pytest

from grain_packing._src.io.endpoint import Endpoint, RetryPolicy
from tests.io.simulation import (
    SimulatedProcess,
    SimulatedServer,
    get_time,
    make_fixed_window,
    run_in_virtual_time,
    wait_for_job,
)
from tests.range_server import make_token_bucket


@pytest.mark.parametrize("status", [429, 500, 503, None])
@run_in_virtual_time
async def test_survives_outage_of_almost_ten_minutes(status, caplog):
    server = SimulatedServer(is_accepted=lambda: get_time() > 599, status=status)
    assert len(await wait_for_job(SimulatedProcess(server).submit(99), 1)) == 99
    assert get_time() < 612
    assert 9 <= caplog.text.count(f"s: status {status}") <= 10


@run_in_virtual_time
async def test_all_queued_jobs_fail_after_ten_minutes_with_few_requests():
    server = SimulatedServer(is_accepted=lambda: False)
    process = SimulatedProcess(server)
    for job in [process.submit(128) for _ in range(8)]:
        with pytest.raises(OSError, match="status 503"):
            await wait_for_job(job, 1)
        assert 600 <= get_time() < 612
    assert len(server.request_times) < 150
    server.is_accepted = lambda: True
    assert await process.measure_rate(5) > 500


@run_in_virtual_time
async def test_backoff_is_exponential_jittered_and_capped():
    server = SimulatedServer(lambda: 0, is_accepted=lambda: get_time() > 200)
    await wait_for_job(SimulatedProcess(server).submit(), 1)
    delays = np.diff(server.request_times)
    fractions = delays / np.minimum(0.1 * 2.0 ** np.arange(len(delays)), 10)
    assert 0.5 <= fractions.min() < 0.6
    assert 0.9 < fractions.max() <= 1


@pytest.mark.parametrize(
    ("status", "is_opening", "min_seconds", "max_seconds"),
    [(None, True, 2, 6), (503, True, 600, 612), (None, False, 600, 612)],
)
@run_in_virtual_time
async def test_only_opening_an_unreachable_host_fails_early(
    status, is_opening, min_seconds, max_seconds
):
    server = SimulatedServer(is_accepted=lambda: False, status=status)
    with pytest.raises(OSError, match="status"):
        await wait_for_job(SimulatedProcess(server).submit(is_opening=is_opening), 1)
    assert min_seconds <= get_time() <= max_seconds


@run_in_virtual_time
async def test_max_retries_limits_attempts():
    server = SimulatedServer(is_accepted=lambda: False)
    with pytest.raises(OSError, match="status 503"):
        await wait_for_job(SimulatedProcess(server, max_retries=3).submit())
    assert len(server.request_times) == 4


def test_parses_retry_config():
    minute = datetime.timedelta(minutes=1)
    config = {"retry_timeout": minute, "backoff": {"base": 3}}
    assert RetryPolicy.parse(config) == RetryPolicy(retry_timeout=60, base=3)
    for name, value in ("retries", 3), ("retry_timeout", "1m"), ("max_retries", -1):
        with pytest.raises(ValueError, match=f"retry_config has {name}={value!r}"):
            RetryPolicy.parse({name: value})


RATE_LIMITERS = {
    "token bucket": lambda: make_token_bucket(300, 300, get_time),
    "small token bucket": lambda: make_token_bucket(300, 30, get_time),
    "fixed window": lambda: make_fixed_window(300),
}


@pytest.mark.parametrize("process_count", [1, 4])
@pytest.mark.parametrize("limiter_name", RATE_LIMITERS)
@run_in_virtual_time
async def test_concurrency_adapts_to_rate_limit(limiter_name, process_count):
    rng = random.Random(0)
    limiter = RATE_LIMITERS[limiter_name]()
    server = SimulatedServer(lambda: rng.uniform(0.027, 0.033), limiter)
    processes = [SimulatedProcess(server, seed) for seed in range(process_count)]
    rates = await asyncio.gather(*(process.measure_rate(20) for process in processes))
    accepted_count = len(server.request_times) - server.rejected_count
    assert accepted_count / get_time() > 0.7 * 300
    assert min(rates) > 0.5 * 300 / process_count
    assert server.rejected_count < len(server.request_times) / 5


@pytest.mark.parametrize(("status", "probability"), [(503, 0.01), (500, 0.1)])
@run_in_virtual_time
async def test_failures_unrelated_to_load_keep_concurrency(status, probability):
    rng = random.Random(0)
    process = SimulatedProcess(server := SimulatedServer(status=status))
    await process.measure_rate(0.3)
    server.is_accepted = lambda: rng.random() > probability
    await process.measure_rate(1)
    assert process.request.endpoint.window >= 300


@pytest.mark.parametrize(("probability", "min_ratio"), [(0.01, 0.8), (0.2, 0)])
@run_in_virtual_time
async def test_hedging_hides_slow_replies_with_few_requests(probability, min_ratio):
    rng = random.Random(0)
    server = SimulatedServer()
    process = SimulatedProcess(server, max_requests=100)
    baseline_rate = await process.measure_rate(1)
    assert process.count_extra_requests() == 0
    server.get_latency = lambda: 2 if rng.random() < probability else 0.03
    assert await process.measure_rate(5) > min_ratio * baseline_rate
    assert 0 < process.count_extra_requests() < 0.05 * len(server.request_times)


@pytest.mark.parametrize("earlier_request_count", [0, 1, 500])
@run_in_virtual_time
async def test_stalled_request_pauses_for_under_two_seconds(earlier_request_count):
    latencies = itertools.chain([0.03] * earlier_request_count, [30, 0.03])
    process = SimulatedProcess(
        server := SimulatedServer(latencies.__next__), max_requests=1
    )
    await wait_for_job(process.submit(earlier_request_count))
    start_time = get_time()
    await wait_for_job(process.submit())
    assert get_time() - start_time < 2
    await asyncio.sleep(0.01)
    assert server.in_flight == 0


@run_in_virtual_time
async def test_large_requests_are_not_hedged_by_latency_of_small_ones():
    process = SimulatedProcess(server := SimulatedServer())
    await wait_for_job(process.submit(500))
    server.get_latency = lambda: 0.5
    await wait_for_job(process.submit(16, size=2**22))
    assert len(server.request_times) == 516


@run_in_virtual_time
async def test_oldest_job_is_sent_first_across_endpoints():
    process = SimulatedProcess(server := SimulatedServer(), max_requests=10)
    endpoints = [Endpoint(RetryPolicy()) for _ in range(3)]
    jobs = [process.submit(10, endpoint=endpoints[index % 3]) for index in range(9)]
    for index, job in enumerate(jobs):
        await wait_for_job(job)
        assert sum(other.replies.is_done for other in jobs) == index + 1
    assert server.max_in_flight == 10


@run_in_virtual_time
async def test_outage_of_one_endpoint_does_not_block_another():
    process = SimulatedProcess(
        SimulatedServer(is_accepted=lambda: False), max_requests=8
    )
    process.submit(999)
    job = process.submit(
        80, endpoint=Endpoint(RetryPolicy()), send=SimulatedServer().send
    )
    await wait_for_job(job)
    assert get_time() < 1


@pytest.mark.parametrize("is_accepted", [False, True])
@run_in_virtual_time
async def test_cancelled_job_sends_no_more_requests(is_accepted):
    server = SimulatedServer(is_accepted=lambda: is_accepted)
    process = SimulatedProcess(server)
    job = process.submit(999)
    await asyncio.sleep(0.05)
    process.scheduler.cancel(job)
    request_count = len(server.request_times)
    await asyncio.sleep(60)
    assert len(server.request_times) == request_count
    assert process.request.endpoint.active_count == server.in_flight == 0


@run_in_virtual_time
async def test_many_queued_jobs_can_fail_without_waiting():
    async def raise_error():
        raise ValueError("invalid options")

    process = SimulatedProcess(SimulatedServer(), max_requests=1)
    process.submit()
    for job in [process.submit(send=raise_error) for _ in range(999)]:
        with pytest.raises(ValueError, match="invalid options"):
            await wait_for_job(job)
