"""Prism's log. Events never hold a prompt, a reply or an actor's stderr."""

import logging
from typing import Any

import structlog

_standard = logging.getLogger("prism")
_standard.addHandler(logging.NullHandler())
_fallback = structlog.wrap_logger(
    _standard,
    processors=[structlog.stdlib.filter_by_level, structlog.processors.LogfmtRenderer(key_order=["event"])],
    wrapper_class=structlog.stdlib.BoundLogger,
)


def log() -> Any:
    """The host's structlog if it has set one up. Left alone, structlog would print to stdout."""
    return structlog.get_logger("prism") if structlog.is_configured() else _fallback
