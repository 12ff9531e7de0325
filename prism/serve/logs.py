"""A server's log: a line on stderr for each event, its own and its libraries', and never a traceback."""

import logging
import sys
from contextlib import suppress
from typing import Literal, TypeAlias

import structlog
from structlog.typing import EventDict, Processor

Level: TypeAlias = Literal["debug", "info", "warning", "error"]


class _Stderr(logging.Handler):
    """Whatever `sys.stderr` is at the time, since a progress display replaces it to keep lines above its bars."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            sys.stderr.write(self.format(record) + "\n")


def _without_traceback(_: object, __: str, event: EventDict) -> EventDict:
    event.pop("stack_info", None)
    if isinstance(raised := event.pop("exc_info", None), tuple) and raised[0]:
        event["kind"] = raised[0].__name__
    return event


def log_to_stderr(level: Level, *, json: bool) -> None:
    stamps: list[Processor] = [structlog.stdlib.add_log_level, structlog.processors.TimeStamper("iso", key="time")]
    render: Processor = structlog.processors.LogfmtRenderer(key_order=["time", "level", "event"], bool_as_flag=False)
    formatter = structlog.stdlib.ProcessorFormatter
    handler = _Stderr()
    render = structlog.processors.JSONRenderer() if json else render
    handler.setFormatter(formatter(processors=[*stamps, formatter.remove_processors_meta, _without_traceback, render]))
    handler.setLevel(level.upper())
    handler.addFilter(lambda record: record.name == "prism" or record.levelno >= logging.WARNING)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("prism").setLevel(level.upper())
    logging.captureWarnings(True)
    structlog.configure(
        processors=[formatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.make_filtering_bound_logger(level),
    )
