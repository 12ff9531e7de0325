"""Prism's log. Events never hold a prompt, a reply or an actor's stderr."""

import json
import logging
import sys
from functools import partialmethod
from typing import Any

_standard = logging.getLogger("prism")
_standard.addHandler(logging.NullHandler())


class _Standard:
    """The same calls, as logfmt on the standard logger. Importing structlog would double the time to import Prism."""

    def _write(self, level: int, event: str, **fields: object) -> None:
        if _standard.isEnabledFor(level):
            shown = {name: json.dumps(value) if " " in str(value) else value for name, value in fields.items()}
            _standard.log(level, " ".join(f"{name}={value}" for name, value in {"event": event, **shown}.items()))

    debug = partialmethod(_write, logging.DEBUG)
    info = partialmethod(_write, logging.INFO)
    warning = partialmethod(_write, logging.WARNING)
    error = partialmethod(_write, logging.ERROR)


def log() -> Any:
    """The host's structlog if it has set one up. Left alone, structlog would print to stdout."""
    structlog = sys.modules.get("structlog")
    return structlog.get_logger("prism") if structlog and structlog.is_configured() else _Standard()
