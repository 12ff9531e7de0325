"""What each session was doing over time, as the bars of a timeline."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from prism.load_testing.report import Level, RequestRecord

Activity: TypeAlias = Literal["queued", "before first token", "streaming", "hit by a fault", "failed"]


@dataclass(slots=True)
class Bar:
    """A stretch of time that a session spent in one activity."""

    session: int
    start: float
    end: float


def _phases(record: RequestRecord) -> Iterator[tuple[Activity, float, float]]:
    """The three phases of a request, each with its start and its end."""
    first_token_secs = record.total_secs if record.first_token_secs is None else record.first_token_secs
    sent = record.due + min(record.queue_secs, first_token_secs)
    first_token = record.due + first_token_secs
    yield "queued", record.due, sent
    yield "before first token", sent, first_token
    yield "streaming", first_token, record.ended


def _problem(record: RequestRecord) -> Activity | None:
    if record.failed or record.harmed:
        return "failed"
    return "hit by a fault" if record.fault else None


def _add_bar(bars: list[Bar], bar: Bar, resolution: float) -> None:
    if bars and bars[-1].session == bar.session and bar.start - bars[-1].end < resolution:
        bars[-1].end = bar.end
    elif bar.end - bar.start > resolution / 100:
        bars.append(bar)


def activity_bars(level: Level, resolution: float) -> dict[Activity, list[Bar]]:
    """The bars of each activity. Those that are closer than `resolution` seconds are joined."""
    records_by_session: dict[int, list[RequestRecord]] = defaultdict(list)
    for record in level.requests:
        if record.session is not None:
            records_by_session[record.session].append(record)

    bars: dict[Activity, list[Bar]] = defaultdict(list)
    for session, records in sorted(records_by_session.items()):
        # A request may have queued while its session was busy with the one before, and must not be drawn over it.
        busy_until = 0.0
        for record in records:
            problem = _problem(record)
            for phase, start, end in _phases(record):
                bar = Bar(session, max(start, busy_until), max(end, busy_until))
                if problem:  # it must be visible, however short it was
                    bar.end = max(bar.end, bar.start + resolution)
                _add_bar(bars[problem or phase], bar, resolution)
            busy_until = max(busy_until, record.ended)
    return bars
