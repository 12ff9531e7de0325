"""The service-level objective: limits on percentiles of the latencies, and on the share of requests that fail."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from prism.errors import RejectedInput

Samples: TypeAlias = Sequence[float] | NDArray[np.float64]

LATENCIES = {
    "queue": "Queue time",
    "first_token": "First token",
    "gap": "Gap between tokens",
    "longest_gap": "A reply's longest gap",
    "per_token": "A reply's mean gap",
    "total": "Whole request",
}
_ALIASES = {"ttft": "first_token", "itl": "gap", "tpot": "per_token", "e2e": "total", "latency": "total"}
_MAX_LIMIT_LENGTH = 79  # the pattern backtracks, so it must not see long text
_STATISTIC = r"p(?:100|\d\d?(?:\.\d+)?)|max"
_LIMIT = re.compile(
    rf"(?:(?P<before>{_STATISTIC})[ :._-]+)?(?P<measure>\w[\w-]*?)(?:[ :._-]+(?P<after>{_STATISTIC}))?"
    r" *(?:<=|<|=) *(?P<number>\d{1,9}(?:\.\d*)?|\.\d+) *(?P<unit>ms|s|%)"
)


def percentiles(samples: Samples, ranks: Sequence[float]) -> list[float]:
    """The percentiles by nearest rank. Each is a sample, so a rare stall is not blended with its neighbours."""
    ordered = np.sort(np.asarray(samples, float))
    positions = np.round(np.asarray(ranks) * len(ordered) / 100, 6)  # or a float's error could add a whole rank
    indices = np.maximum(np.ceil(positions).astype(int) - 1, 0)
    return [float(value) for value in ordered[indices]]


@dataclass(frozen=True)
class Limit:
    """One limit of an objective."""

    measure: str
    """A key of `LATENCIES`, or `errors`."""
    percentile: float
    """The percentile of a latency that is limited."""
    most: float
    """The most that is allowed, in seconds or as a share of the requests."""

    def statistic(self, samples: Samples) -> float | None:
        """The figure to compare with `most`, or None with no samples. A sample of `errors` is 1 for a failure."""
        if len(samples) == 0:
            return None
        if self.measure == "errors":
            return float(np.mean(samples))
        return percentiles(samples, [self.percentile])[0]


def _percentile(statistic: str) -> float:
    return 100 if statistic == "max" else float(statistic.removeprefix("p"))


def _bad_limit(text: str) -> RejectedInput:
    examples = "first_token:p99=2s, gap:max=500ms or errors=1%"
    measures = ", ".join(LATENCIES)
    reason = f"slo cannot have {text!r:.60}: expected limits such as {examples}, on {measures} or errors"
    return RejectedInput(reason, "slo")


def _parse_limit(text: str) -> Limit:
    match = _LIMIT.fullmatch(text.lower()) if len(text) <= _MAX_LIMIT_LENGTH else None
    if not match or (match["before"] and match["after"]):
        raise _bad_limit(text)
    name = match["measure"].replace("-", "_")
    measure = _ALIASES.get(name, name)
    statistic = match["before"] or match["after"]
    number = float(match["number"])
    if measure == "errors" and match["unit"] == "%" and not statistic:
        return Limit(measure, 100, number / 100)
    if measure in LATENCIES and match["unit"] != "%":
        seconds = number / 1000 if match["unit"] == "ms" else number
        return Limit(measure, _percentile(statistic or "p99"), seconds)
    raise _bad_limit(text)


def parse_objective(text: str) -> list[Limit]:
    """The limits of an objective such as `first_token:p99=2s,errors=1%`. Raises `RejectedInput`."""
    limits = [_parse_limit(item.strip()) for item in text.split(",") if item.strip()]
    if limits and all(limit.measure != "errors" for limit in limits):
        limits.append(Limit("errors", 100, 0))  # or a target could meet the objective by refusing requests
    return limits
