"""What a server counts, for Prometheus and for `prism top`."""

import time
from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from prism.errors import FaultKind
from prism.status import Status

_WAITS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_GAPS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)
_STATES = ("idle", "running", "waiting", "cancelling", "faulted")


class Metrics:
    """Requests to routes that use the model are counted. Health checks and scrapes are not."""

    def __init__(self, status: Callable[[], Status | None]) -> None:
        self._status, self._began = status, time.monotonic()
        self.successful = self.failed = self.in_flight = 0
        self.generated_tokens = self.prompt_tokens = self.cached_tokens = 0
        self.inference_secs = self._request_secs = 0.0
        self.faults = dict.fromkeys(sorted(get_args(FaultKind)), 0)
        self.registry = registry = CollectorRegistry()
        self._responses = Counter("prism_responses", "Requests by outcome.", ["route", "status"], registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"prism_{name}_seconds", meaning, buckets=buckets, registry=registry)

        self.queue = histogram("queue", "The wait for a session and for memory.", _WAITS)
        self.first_token = histogram("time_to_first_token", "From a request's arrival to its first token.", _WAITS)
        self.token_gap = histogram("inter_token", "The gap between two tokens of a reply.", _GAPS)
        self._duration = histogram("request", "From a request's arrival to its end.", _WAITS)
        ProcessCollector(registry=registry)
        registry.register(self)

    @property
    def uptime(self) -> float:
        return time.monotonic() - self._began

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self.successful += status < 400
        self.failed += status >= 400
        self._request_secs += seconds
        self._responses.labels(route, status).inc()
        self._duration.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        uptime, requests, status = self.uptime, self.successful + self.failed, self._status()
        counters = [
            ("requests", "Requests that have ended.", requests),
            ("requests_successful", "Requests that were answered in full.", self.successful),
            ("requests_failed", "Requests that were refused, failed or were given up by the client.", self.failed),
            ("tokens_generated", "Tokens generated.", self.generated_tokens),
            ("prompt_tokens", "Tokens in the prompts of finished replies.", self.prompt_tokens),
            ("cached_tokens", "Those of them that were not computed again.", self.cached_tokens),
            ("inference_seconds", "Time spent on finished replies, without queueing.", self.inference_secs),
            ("uptime_seconds", "Time since the server started.", uptime),
        ]
        gauges = [
            ("requests_per_second", "The mean since the server started.", requests / uptime),
            ("tokens_per_second", "The mean since the server started.", self.generated_tokens / uptime),
            ("mean_latency_seconds", "The mean time of a request.", self._request_secs / max(requests, 1)),
            ("error_rate", "The share of requests that failed.", self.failed / max(requests, 1)),
            ("requests_in_flight", "Requests that are running or waiting.", self.in_flight),
            ("queued", "Calls that wait for a session.", status.queued if status else 0),
            ("memory_used_bytes", "Weights and caches.", status.memory_used if status else 0),
        ]
        yield from (CounterMetricFamily(f"prism_{name}", meaning, value) for name, meaning, value in counters)
        yield from (GaugeMetricFamily(f"prism_{name}", meaning, value) for name, meaning, value in gauges)
        faults = CounterMetricFamily("prism_faults", "Requests that a fault ended.", labels=["cause"])
        for cause, count in self.faults.items():
            faults.add_metric([cause], count)
        sessions = GaugeMetricFamily("prism_sessions", "Open sessions.", labels=["state"])
        for state in _STATES:
            sessions.add_metric([state], sum(one.state == state for one in status.sessions) if status else 0)
        yield from (faults, sessions)
