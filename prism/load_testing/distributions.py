"""The distributions that lengths and think times are drawn from: `64`, `32-96`, `64~16` and `exp:64`."""

import math
import re
from dataclasses import dataclass
from random import Random
from typing import Literal, TypeAlias

from prism.errors import RejectedInput

_Shape: TypeAlias = Literal["constant", "uniform", "log-normal", "exponential"]

_NUMBER = r"(\d{1,9}(?:\.\d*)?|\.\d+)"
_PATTERNS: dict[_Shape, str] = {
    "constant": _NUMBER,
    "uniform": f"{_NUMBER}-{_NUMBER}",
    "log-normal": f"{_NUMBER}~{_NUMBER}",
    "exponential": f"exp:{_NUMBER}",
}


@dataclass(frozen=True)
class Distribution:
    """A distribution whose samples are clipped to lie between `least` and `most`."""

    shape: _Shape
    parameters: tuple[float, ...]
    """The numbers as they were written: a value, the two ends, a mean and a standard deviation, or a mean."""
    least: float
    most: float

    def sample(self, random: Random) -> float:
        """Draw a real number."""
        return self._sample(random, margin=0)

    def sample_count(self, random: Random) -> int:
        """Draw a whole number."""
        # Without the margin, rounding would give each end of a uniform range only half its share.
        return round(self._sample(random, margin=0.5))

    def _sample(self, random: Random, margin: float) -> float:
        match self.shape, self.parameters:
            case "uniform", (low, high):
                value = random.uniform(low - margin, high + margin)
            case "log-normal", (mean, deviation) if mean > 0:
                variance = math.log1p((deviation / mean) ** 2)
                value = random.lognormvariate(math.log(mean) - variance / 2, math.sqrt(variance))
            case "exponential", (mean,):
                value = mean * random.expovariate(1)
            case _:
                value = self.parameters[0]
        return min(max(value, self.least), self.most)


def _is_in_range(shape: _Shape, parameters: tuple[float, ...], least: float, most: float) -> bool:
    if shape == "uniform":
        low, high = parameters
        return least <= low <= high <= most
    return least <= parameters[0] <= most


def parse_distribution(name: str, value: object, least: float, most: float) -> Distribution:
    """Read the value of the option `name`. Raises `RejectedInput`."""
    text = str(value).lower().replace(" ", "")
    for shape, pattern in _PATTERNS.items():
        if match := re.fullmatch(pattern, text):
            parameters = tuple(map(float, match.groups()))
            if _is_in_range(shape, parameters, least, most):
                return Distribution(shape, parameters, least, most)
    forms = "N, LOW-HIGH, MEAN~DEVIATION or exp:MEAN"
    raise RejectedInput(f"{name} cannot be {value!r:.60}: expected {forms}, from {least} to {most}", name)


def parse_count_distribution(name: str, value: object, most: int) -> Distribution:
    """Read a distribution of counts from 1 to `most`. Only a mean or a deviation may have a fraction."""
    distribution = parse_distribution(name, value, 1, most)
    has_fraction = not all(parameter.is_integer() for parameter in distribution.parameters)
    if has_fraction and distribution.shape in ("constant", "uniform"):
        raise RejectedInput(f"{name} cannot be {value!r:.60}: expected a whole number, or a range of them", name)
    return distribution
