"""Turn the timings of a level into its figures."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from prism.load_testing.driver import Driver
from prism.load_testing.live_request import LiveRequest
from prism.load_testing.objective import Limit, Samples, percentiles
from prism.load_testing.report import FaultRecord, Level, RequestRecord, Spread, Verdict

_CURVE_RANKS = (0, 5, 10, 20, 30, 40, 50, 60, 70, 80, 85, 90, 93, 95, 97, 98, 99, 99.5, 99.8, 99.9, 99.95, 99.99, 100)
_MAX_THROUGHPUT_STEPS = 120
_THROUGHPUT_STEPS_PER_SECOND = 2


def _spread(samples: Samples) -> Spread:
    curve = dict(zip(_CURVE_RANKS, percentiles(samples, _CURVE_RANKS), strict=True))
    return Spread(
        count=len(samples),
        mean=float(np.mean(samples)),
        p50=curve[50],
        p90=curve[90],
        p95=curve[95],
        p99=curve[99],
        max=curve[100],
        curve=list(curve.items()),
    )


def _spreads(samples_by_name: Mapping[str, Samples]) -> dict[str, Spread]:
    return {name: _spread(samples) for name, samples in samples_by_name.items() if len(samples)}


def _column(records: Iterable[RequestRecord | FaultRecord], field: str) -> list[float]:
    """The values of a field, in the records that have one."""
    values = (getattr(record, field) for record in records)
    return [value for value in values if value is not None]


def _gaps(request: LiveRequest, since: float = 0) -> NDArray[np.float64]:
    """The gaps between the pieces of a reply, of those that ended after `since`."""
    ends = np.array(request.wait_ends, float)
    gaps: NDArray[np.float64] = np.diff(ends)[ends[1:] >= since]
    return gaps


def _latencies(requests: Sequence[LiveRequest], since: float) -> dict[str, Samples]:
    records = [request.record for request in requests if request.due >= since]
    # An error cuts a request short, and its total time would flatter the target.
    not_cut_short = [record for record in records if record.outcome == "ok" or record.given_up]
    return {
        "queue": _column(records, "queue_secs"),
        "first_token": _column(records, "first_token_secs"),
        "gap": np.concatenate([[], *(_gaps(request, since) for request in requests)]),
        "longest_gap": _column(records, "longest_gap_secs"),
        "per_token": _column(records, "per_token_secs"),
        "total": _column(not_cut_short, "total_secs"),
    }


def _meets(request: LiveRequest, limit: Limit) -> bool:
    """Whether a request that finished is within a limit when it is taken alone."""
    if limit.measure == "errors":
        return True
    samples = _gaps(request) if limit.measure == "gap" else _column([request.record], f"{limit.measure}_secs")
    value = limit.statistic(samples)
    return value is None or value <= limit.most


def _is_good(request: LiveRequest, objective: list[Limit]) -> bool:
    return request.record.outcome == "ok" and all(_meets(request, limit) for limit in objective)


def _verdict(limit: Limit, samples: Samples) -> Verdict:
    value = limit.statistic(samples)
    met = value is not None and value <= limit.most
    return Verdict(measure=limit.measure, percentile=limit.percentile, limit=limit.most, value=value, met=met)


def _fairness(records: Iterable[RequestRecord]) -> float | None:
    """Jain's index of the tokens that each session got for each second that it waited."""
    tokens: dict[int, int] = defaultdict(int)
    seconds: dict[int, float] = defaultdict(float)
    for record in records:
        if record.session is not None and record.is_bystander:
            tokens[record.session] += record.generated_tokens
            seconds[record.session] += record.total_secs
    speeds = [tokens[session] / seconds[session] for session in tokens if seconds[session]]
    if not any(speeds):
        return None
    return sum(speeds) ** 2 / (len(speeds) * sum(speed**2 for speed in speeds))


def _tokens_between(requests: Sequence[LiveRequest], edges: NDArray[np.float64]) -> NDArray[np.float64]:
    """The tokens that arrived between each two neighbouring times. A reply's are shared evenly among its pieces."""
    answered = [request for request in requests if request.piece_times]
    times = np.concatenate([[], *(request.piece_times for request in answered)])
    piece_counts = [len(request.piece_times) for request in answered]
    piece_sizes = [request.record.generated_tokens / len(request.piece_times) for request in answered]
    tokens, _ = np.histogram(times, edges, weights=np.repeat(piece_sizes, piece_counts))
    return tokens.astype(float)


def _requests_per_sec(requests: Sequence[LiveRequest], since: float, seconds: float) -> float:
    if not seconds:
        return 0.0
    ends = [request.ended for request in requests if request.ended and request.record.outcome == "ok"]
    return sum(since <= end < since + seconds for end in ends) / seconds


def _tokens_per_sec(requests: Sequence[LiveRequest], since: float, seconds: float) -> float:
    if not seconds:
        return 0.0
    (tokens,) = _tokens_between(requests, np.array([since, since + seconds]))
    return float(tokens) / seconds


def _throughput(driver: Driver) -> list[tuple[float, float]]:
    """The middle of each step of time, and the tokens a second in that step."""
    steps = 1 + int(min(_MAX_THROUGHPUT_STEPS, _THROUGHPUT_STEPS_PER_SECOND * driver.elapsed_secs))
    edges, step_secs = np.linspace(0, driver.elapsed_secs, steps + 1, retstep=True)
    middles = edges[1:] - step_secs / 2
    rates = _tokens_between(driver.requests, driver.began + edges) / step_secs
    return list(zip(middles.tolist(), rates.tolist(), strict=True))


def _fault_times(faults: list[FaultRecord]) -> dict[str, dict[str, Spread]]:
    times: dict[str, dict[str, Spread]] = {}
    for kind in sorted({fault.kind for fault in faults}):
        of_kind = [fault for fault in faults if fault.kind == kind]
        times[kind] = _spreads({name: _column(of_kind, f"{name}_secs") for name in ("notice", "stop", "recover")})
    return times


def summarise(driver: Driver, objective: list[Limit]) -> Level:
    """The figures of a level that has ended or was interrupted."""
    since = driver.began + driver.warmup_secs
    seconds = max(0, min(driver.elapsed_secs, driver.measuring_ends) - driver.warmup_secs)
    measured = [request.record for request in driver.requests if not request.record.warmup]
    finished = [record for record in measured if record.outcome == "ok"]
    good = [request for request in driver.requests if _is_good(request, objective)]

    # The objective applies only to bystanders. What a fault costs its own request is in the fault's times.
    latencies = _latencies([request for request in driver.requests if request.record.is_bystander], since)
    samples = latencies | {"errors": [record.failed for record in measured if record.is_bystander]}
    verdicts = [_verdict(limit, samples[limit.measure]) for limit in objective]

    return Level(
        sessions=driver.load.sessions,
        rate=driver.load.rate,
        warmup_secs=driver.warmup_secs,
        measured_secs=seconds,
        outcomes=dict(Counter(record.outcome for record in measured)),
        errors=dict(Counter(record.outcome for record in measured if record.failed)),
        error_examples=driver.error_examples,
        requests_per_sec=_requests_per_sec(driver.requests, since, seconds),
        tokens_per_sec=_tokens_per_sec(driver.requests, since, seconds),
        good_requests_per_sec=_requests_per_sec(good, since, seconds),
        good_tokens_per_sec=_tokens_per_sec(good, since, seconds),
        fairness=_fairness(measured),
        tester_cpu=driver.cpu_secs / driver.elapsed_secs,
        objective=verdicts,
        objective_met=all(verdict.met for verdict in verdicts) if verdicts and driver.completed else None,
        latency=_spreads(latencies),
        tokens=_spreads({name: _column(finished, f"{name}_tokens") for name in ("prompt", "cached", "generated")}),
        memory=_spreads(driver.memory_samples),
        fault_times=_fault_times(driver.injector.faults),
        throughput=_throughput(driver),
        faults=driver.injector.faults,
        requests=[request.record for request in driver.requests],
    )
