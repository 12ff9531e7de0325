"""Try a request to the hub again after a failure that is likely to pass."""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from huggingface_hub import errors

T = TypeVar("T")

_PAUSES = (0.25, 0.5, 1, 2, 4)  # in seconds, before each further try
_MOST_WAITING = 120  # in seconds, for all of them together
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


def asked_pause(headers: Mapping[str, str]) -> float:
    """How many seconds a response asks its client to wait, by `Retry-After` or by the hub's own `RateLimit`."""
    value = headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    used_up = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(used_up[1]) if used_up else 0


def _least_pause(error: Exception) -> float | None:
    """None if trying again will not help."""
    if isinstance(error, errors.HfHubHTTPError):
        response = error.response
        return asked_pause(response.headers) if response.status_code in _PASSING_STATUSES else None
    if isinstance(error, errors.OfflineModeIsEnabled):
        return None
    # The hub's client uses httpx or httpx2, depending on its version, and lets their errors through.
    in_transport = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    return 0 if in_transport or isinstance(error, ConnectionError) else None


def retried(request: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
    """The result of `request`, or its last error. The tries start afresh whenever `progress` reaches a new height."""
    furthest = progress()
    pauses: list[float] = []
    while True:
        try:
            return request()
        except Exception as error:
            if progress() > furthest:
                furthest = progress()
                pauses.clear()
            least = _least_pause(error)
            if least is None or len(pauses) == len(_PAUSES):
                raise
            pauses.append(max(least, _PAUSES[len(pauses)]))
            if sum(pauses) > _MOST_WAITING:
                raise
        time.sleep(pauses[-1])
