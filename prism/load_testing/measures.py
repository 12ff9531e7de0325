"""From the record of a level to its figures."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prism.load_testing.driver import Driver
from prism.load_testing.objective import LATENCIES, Limit, percentiles
from prism.load_testing.report import RANKS, Fault, Level, Request, Spread, Verdict
from prism.load_testing.target import Call

_THROUGHPUT_POINTS = 120


def _spreads(samples: Mapping[str, Sequence[float]]) -> dict[str, Spread]:
    def spread(values: Sequence[float]) -> Spread:
        at = dict(zip(RANKS, percentiles(values, RANKS), strict=True))
        ranks = {"p50": at[50], "p90": at[90], "p95": at[95], "p99": at[99], "max": at[100]}
        return Spread(count=len(values), mean=float(np.mean(values)), **ranks, curve=list(at.items()))

    return {name: spread(values) for name, values in samples.items() if len(values)}


def _column(records: Iterable[Request | Fault], name: str) -> list[float]:
    return [value for record in records if (value := getattr(record, name)) is not None]


def _gaps(call: Call, since: float = 0) -> NDArray[np.float64]:
    """Those that ended after `since`."""
    moments = np.array(call.moments, float)
    between: NDArray[np.float64] = np.diff(moments)[moments[1:] >= since]
    return between


def _samples(calls: Sequence[Call], since: float) -> dict[str, Any]:
    """What each limit of an objective is held against. Victims and retries are left to the times of faults."""
    calls = [call for call in calls if call.request.undisturbed]
    requests = [call.request for call in calls if call.due >= since]
    whole = [request for request in requests if request.outcome == "ok" or request.given_up]
    values: dict[str, Any] = {name: _column(requests, f"{name}_secs") for name in LATENCIES if name != "gap"}
    values |= {
        "gap": np.concatenate([[], *(_gaps(call, since) for call in calls)]),
        "total": _column(whole, "total_secs"),
    }
    return {name: values[name] for name in LATENCIES} | {"errors": [request.failed for request in requests]}


def _is_good(call: Call, objective: list[Limit]) -> bool:
    for limit in objective:
        if limit.measure != "errors":
            own = _gaps(call).tolist() if limit.measure == "gap" else _column([call.request], f"{limit.measure}_secs")
            if (limit.value(own) or 0) > limit.most:
                return False
    return True


def _verdict(limit: Limit, values: Sequence[float]) -> Verdict:
    value = limit.value(values)
    met = value is not None and value <= limit.most
    return Verdict(measure=limit.measure, percentile=limit.percentile, limit=limit.most, value=value, met=met)


def _fairness(requests: Iterable[Request]) -> float | None:
    """Jain's index of the tokens that each session got for a second of waiting: 1 is even, and 1/n is one alone."""
    totals: dict[int, NDArray[np.float64]] = defaultdict(lambda: np.zeros(2))
    for request in requests:
        if request.session is not None and request.undisturbed:
            totals[request.session] += request.generated_tokens, request.total_secs
    rates = np.array([tokens / seconds for tokens, seconds in totals.values()])
    return float(rates.sum() ** 2 / (len(rates) * (rates**2).sum())) if rates.any() else None


def _arrived(calls: Sequence[Call], edges: NDArray[np.float64]) -> NDArray[np.float64]:
    """The tokens between each two moments. A piece of a reply may hold several."""
    moments = np.concatenate([[], *(call.heard for call in calls)])
    sizes = [call.request.generated_tokens / max(len(call.heard), 1) for call in calls]
    return np.histogram(moments, edges, weights=np.repeat(sizes, [len(call.heard) for call in calls]))[0].astype(float)


def _rates(calls: Sequence[Call], since: float, seconds: float) -> tuple[float, float]:
    """Requests that ended well, and tokens that came, in each second of a window."""
    if not seconds:
        return 0.0, 0.0
    ended = sum(call.request.outcome == "ok" and since <= (call.ended or 0) < since + seconds for call in calls)
    return ended / seconds, float(_arrived(calls, np.array([since, since + seconds]))[0]) / seconds


def summarise(driver: Driver, objective: list[Limit]) -> Level:
    calls, faults, since = driver.calls, driver.injector.faults, driver.began + driver.warmup
    seconds = max(0, min(driver.elapsed, driver.end) - driver.warmup)
    measured = [call.request for call in calls if not call.request.warmup]
    finished = [request for request in measured if request.outcome == "ok"]
    values = _samples(calls, since)
    verdicts = [_verdict(limit, values[limit.measure]) for limit in objective]
    requests, tokens = _rates(calls, since, seconds)
    good = _rates(
        [call for call in calls if call.request.outcome == "ok" and _is_good(call, objective)], since, seconds
    )
    edges, step = np.linspace(0, driver.elapsed, int(min(_THROUGHPUT_POINTS, 2 * driver.elapsed)) + 2, retstep=True)
    by_kind = {kind: [fault for fault in faults if fault.kind == kind] for kind in sorted({f.kind for f in faults})}
    return Level(
        sessions=driver.sessions,
        rate=driver.rate,
        warmup_secs=driver.warmup,
        measured_secs=seconds,
        outcomes=dict(Counter(request.outcome for request in measured)),
        errors=dict(Counter(request.outcome for request in measured if request.failed)),
        error_examples=driver.error_examples,
        requests_per_sec=requests,
        tokens_per_sec=tokens,
        good_requests_per_sec=good[0],
        good_tokens_per_sec=good[1],
        fairness=_fairness(measured),
        tester_cpu=driver.cpu_secs / driver.elapsed,
        objective=verdicts,
        objective_met=all(verdict.met for verdict in verdicts) if verdicts and driver.held else None,
        latency=_spreads({name: values[name] for name in LATENCIES}),
        tokens=_spreads({name: _column(finished, f"{name}_tokens") for name in ("prompt", "cached", "generated")}),
        memory=_spreads(driver.memory),
        fault_times={
            kind: _spreads({name: _column(own, f"{name}_secs") for name in ("notice", "stop", "recover")})
            for kind, own in by_kind.items()
        },
        throughput=list(
            zip((edges[1:] - step / 2).tolist(), (_arrived(calls, driver.began + edges) / step).tolist(), strict=True)
        ),
        faults=faults,
        requests=[call.request for call in calls],
    )
