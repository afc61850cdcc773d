"""What the scheduler knows of one bucket or host: its capacity, latency and outages."""

import datetime
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

_OVERLOAD_STATUSES = (429, 503)
_INITIAL_WINDOW = 32
# A rejection takes one slot from the window, and a success adds this fraction of one.
# Halving it would lose most of the throughput to the rare 503s of a healthy service.
_WINDOW_INCREMENT = 1 / 24
# Also added in each round trip, so that processes converge to equal shares of a limit.
_FAIRNESS_INCREMENT = 1 / 6
_MAX_WINDOW_INCREMENT = 1 / 12
# After consecutive rejections, this part of the earlier window is regained quickly.
_SLOW_START_FRACTION = 1 / 3

_LATENCY_SMOOTHING = 1 / 32
_HEDGE_LATENCY_FACTOR = 2.5
_HEDGES_PER_REPLY = 0.04
_MAX_HEDGE_BUDGET = 32
# A stalled request may block all others, so that no reply refills the hedge budget.
# One request of this age is therefore hedged in each such interval, at no charge.
_STALL_SECONDS = 1.0


class RetryPolicy(NamedTuple):
    """The fields of obstore's `retry_config`, with durations in seconds."""

    max_retries: float = math.inf
    retry_timeout: float = 600.0
    init_backoff: float = 0.1
    max_backoff: float = 10.0
    base: float = 2.0

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "RetryPolicy":
        fields = {**config, **config.get("backoff", {})}
        fields.pop("backoff", None)
        for name, value in fields.items():
            if isinstance(value, datetime.timedelta):
                value = fields[name] = value.total_seconds()
            is_valid = isinstance(value, int | float) and value >= 0
            if name not in cls._fields or not is_valid:
                raise ValueError(
                    f"retry_config has {name}={value!r}, but takes only non-negative "
                    f"numbers or timedeltas for {', '.join(cls._fields)}."
                )
        return cls(**fields)


class Endpoint:
    """The adaptive state of one bucket or host. Only the event loop changes it.

    Attributes:
        window: The limit on `active_count`.
        active_count: The requests that are in flight or in backoff.
        has_replied: Whether the server has ever replied, even with an error.
        outage_start: The time of the first failure since the last success, or inf.
        warning_time: The time of the last logged warning.
    """

    def __init__(self, policy: RetryPolicy) -> None:
        self.policy = policy
        self.window: float = _INITIAL_WINDOW
        self.active_count = 0
        self.has_replied = False
        self.outage_start = math.inf
        self.warning_time = -math.inf
        # Below it, the window doubles in each round trip, as in TCP.
        self._slow_start_threshold = math.inf
        self._is_rejecting = False
        self._mean_latencies: dict[int, float] = {}
        self._hedge_budget = 0.0
        self._stall_hedge_time = -math.inf

    def record_success(self, size: int, latency: float) -> None:
        self.has_replied = True
        self._is_rejecting = False
        self.outage_start = math.inf
        # A window that is not in use gives no evidence that a larger one is safe.
        if self.window < self.active_count + 1:
            self.window += self._get_window_increment()
        size_class = _get_size_class(size)
        mean = self._mean_latencies.get(size_class, latency)
        self._mean_latencies[size_class] = mean + (latency - mean) * _LATENCY_SMOOTHING
        if self._hedge_budget < _MAX_HEDGE_BUDGET:
            self._hedge_budget += _HEDGES_PER_REPLY

    def record_failure(self, now: float, status: int | None) -> None:
        self.has_replied |= status is not None
        self.outage_start = min(self.outage_start, now)
        if status in _OVERLOAD_STATUSES:
            if not self._is_rejecting:
                self._slow_start_threshold = self.window * _SLOW_START_FRACTION
            self._is_rejecting = True
            self.window = max(1.0, self.window - 1)

    def _get_window_increment(self) -> float:
        if self.window < self._slow_start_threshold:
            return 1.0
        increment = _WINDOW_INCREMENT + _FAIRNESS_INCREMENT / self.window
        return min(increment, _MAX_WINDOW_INCREMENT)

    def acquire_hedge(self, size: int, age: float, now: float) -> bool:
        """Returns whether to duplicate a request that was sent `age` seconds ago."""
        mean = self._mean_latencies.get(_get_size_class(size))
        delay = _STALL_SECONDS if mean is None else _HEDGE_LATENCY_FACTOR * mean
        if age < delay:
            return False
        if self._hedge_budget >= 1:
            self._hedge_budget -= 1
            return True
        if min(age, now - self._stall_hedge_time) >= _STALL_SECONDS:
            self._stall_hedge_time = now
            return True
        return False


def _get_size_class(size: int) -> int:
    """Groups sizes of similar latency: below 128 KiB, and then by factors of 4."""
    return (size >> 16).bit_length() // 2
