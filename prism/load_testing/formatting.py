"""Write figures with about three significant digits, and their units."""

from collections.abc import Callable
from typing import TypeAlias

Formatter: TypeAlias = Callable[[float], str]

MISSING = "\N{EN DASH}"


def number(value: float) -> str:
    """Write a number such as `1,234`, `12.3` or `0.12`."""
    if value >= 99.95:  # which rounds to 100
        return f"{value:,.0f}"
    if value >= 1:
        return f"{value:.3g}"
    if value >= 0.001:
        return f"{value:.2g}"
    return "0"


def duration(seconds: float) -> str:
    """Write a time in seconds or in milliseconds."""
    if seconds >= 0.9995:  # which rounds to 1
        return f"{number(seconds)} s"
    return f"{number(1000 * seconds)} ms"


def mebibytes(size: float) -> str:
    """Write a number of bytes in MiB."""
    return f"{number(size / 2**20)} MiB"


def percentage(share: float) -> str:
    """Write a share of 1 as a percentage."""
    return f"{number(100 * share)}%"


def optional(value: float | None, formatter: Formatter) -> str:
    """Write a value that may be missing."""
    return MISSING if value is None else formatter(value)
