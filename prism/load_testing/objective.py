"""The service-level objective: limits on percentiles of the latencies, and on the share of requests that fail."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from prism.errors import RejectedInput

LATENCIES = {
    "queue": "Queue time",
    "first_token": "First token",
    "gap": "Gap between tokens",
    "longest_gap": "A reply's longest gap",
    "per_token": "A reply's mean gap",
    "total": "Whole request",
}
_ALIASES = {"ttft": "first_token", "itl": "gap", "tpot": "per_token", "e2e": "total", "latency": "total"}
_STATISTIC = r"p(?:100|\d\d?(?:\.\d+)?)|max"
_LIMIT = re.compile(
    rf"(?:(?P<before>{_STATISTIC})[ :._-]+)?(?P<measure>\w[\w-]*?)(?:[ :._-]+(?P<after>{_STATISTIC}))?"
    r" *(?:<=|<|=) *(?P<number>\d{1,9}(?:\.\d*)?|\.\d+) *(?P<unit>ms|s|%)"
)


def percentiles(values: ArrayLike, ranks: Sequence[float]) -> list[float]:
    """By nearest rank, so each is a value that was seen, and a rare stall is not blended with its neighbours."""
    ordered = np.sort(np.asarray(values, float))
    places = np.ceil(np.round(np.asarray(ranks) * len(ordered) / 100, 6)).astype(int)
    return list(map(float, ordered[np.maximum(places, 1) - 1]))


@dataclass(frozen=True)
class Limit:
    measure: str  # one of LATENCIES, or "errors"
    percentile: float
    most: float  # seconds, or a share

    def value(self, values: Sequence[float]) -> float | None:
        if not len(values):
            return None
        return float(np.mean(values)) if self.measure == "errors" else percentiles(values, [self.percentile])[0]


def _limit(text: str) -> Limit:
    if len(text) < 80 and (match := _LIMIT.fullmatch(text.lower())) and not (match["before"] and match["after"]):
        measure, statistic = match["measure"].replace("-", "_"), match["before"] or match["after"]
        measure, most = _ALIASES.get(measure, measure), float(match["number"])
        if measure == "errors" and match["unit"] == "%" and not statistic:
            return Limit(measure, 100, most / 100)
        if measure in LATENCIES and match["unit"] != "%":
            percentile = 100 if statistic == "max" else float((statistic or "p99")[1:])
            return Limit(measure, percentile, most / 1000 if match["unit"] == "ms" else most)
    raise RejectedInput(
        f"slo cannot have {text!r:.60}: expected limits such as first_token:p99=2s, gap:max=500ms or errors=1%, "
        f"on {', '.join(LATENCIES)} or errors"
    )


def parse_objective(text: str) -> list[Limit]:
    """Unless it says otherwise, an objective allows no errors: refusing requests is no way to meet it."""
    limits = [_limit(item.strip()) for item in text.split(",") if item.strip()]
    if limits and all(limit.measure != "errors" for limit in limits):
        limits.append(Limit("errors", 100, 0))
    return limits
