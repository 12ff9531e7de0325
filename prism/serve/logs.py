"""A server's log: a line on stderr for each event, its own and its libraries', and never a traceback."""

import logging
import sys
from contextlib import suppress
from typing import Literal, TypeAlias

import structlog
from structlog.stdlib import ProcessorFormatter
from structlog.typing import EventDict, Processor

LogLevel: TypeAlias = Literal["debug", "info", "warning", "error"]


class _Stderr(logging.Handler):
    """Whatever `sys.stderr` is at the time, since a progress display replaces it to keep lines above its bars."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            sys.stderr.write(self.format(record) + "\n")


def _without_traceback(_: object, __: str, event: EventDict) -> EventDict:
    event.pop("stack_info", None)
    raised = event.pop("exc_info", None)
    if isinstance(raised, tuple) and raised[0]:
        event["kind"] = raised[0].__name__
    return event


def _renderer(*, json: bool) -> Processor:
    if json:
        return structlog.processors.JSONRenderer()
    return structlog.processors.LogfmtRenderer(key_order=["time", "level", "event"], bool_as_flag=False)


def log_to_stderr(level: LogLevel, *, json: bool) -> None:
    """Set up the whole process's logging, as JSON or as logfmt. Other libraries log only warnings and errors."""
    processors: list[Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper("iso", key="time"),
        ProcessorFormatter.remove_processors_meta,
        _without_traceback,
        _renderer(json=json),
    ]
    handler = _Stderr()
    handler.setFormatter(ProcessorFormatter(processors=processors))
    handler.setLevel(level.upper())
    handler.addFilter(lambda record: record.name == "prism" or record.levelno >= logging.WARNING)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("prism").setLevel(level.upper())
    logging.captureWarnings(True)
    structlog.configure(
        processors=[ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.make_filtering_bound_logger(level),
    )
