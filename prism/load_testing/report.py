"""What a load test finds, as `report.json` holds it. Times are seconds, and moments count from their level's start."""

import os
from pathlib import Path
from typing import Any, Literal

import msgspec

from prism.errors import RejectedInput
from prism.load_testing.plan import FaultKind

VERSION = 1
RANKS = (0, 5, 10, 20, 30, 40, 50, 60, 70, 80, 85, 90, 93, 95, 97, 98, 99, 99.5, 99.8, 99.9, 99.95, 99.99, 100)


class Request(msgspec.Struct, kw_only=True, gc=False):
    session: int | None = None  # None if it was never sent
    conversation: int | None = None
    turn: int | None = None
    due: float
    warmup: bool
    outcome: str = "unfinished"  # or "ok", "faulted" or a kind of error
    fault: FaultKind | None = None
    retry: bool = False
    queue_secs: float = 0.0
    first_token_secs: float | None = None
    longest_gap_secs: float | None = None
    per_token_secs: float | None = None
    total_secs: float = 0.0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    generated_tokens: int = 0
    solo: Literal["same", "different"] | None = None
    harmed: bool = False

    @property
    def failed(self) -> bool:
        return self.outcome not in ("ok", "faulted", "unfinished")

    @property
    def given_up(self) -> bool:
        """It was still waiting, so its times are the least that they would have been."""
        return self.outcome in ("unfinished", "timeout")

    @property
    def undisturbed(self) -> bool:
        return self.fault is None and not self.retry


class Fault(msgspec.Struct, kw_only=True):
    kind: FaultKind
    session: int | None
    at: float
    notice_secs: float | None = None  # until the caller had control back
    stop_secs: float | None = None  # until a cancelled actor had stopped computing
    recover_secs: float | None = None  # until the first token of the turn, sent again


class Spread(msgspec.Struct, frozen=True, kw_only=True):
    count: int
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float
    curve: list[tuple[float, float]]  # percentiles, and their values


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    measure: str
    percentile: float
    limit: float
    value: float | None  # None if there was nothing to measure
    met: bool


class Level(msgspec.Struct, frozen=True, kw_only=True):
    """The figures for one load."""

    sessions: int
    rate: float | None
    warmup_secs: float
    measured_secs: float
    outcomes: dict[str, int]
    errors: dict[str, int]
    error_examples: dict[str, str]
    requests_per_sec: float
    tokens_per_sec: float
    good_requests_per_sec: float
    good_tokens_per_sec: float
    fairness: float | None
    tester_cpu: float  # a share of one core
    objective: list[Verdict]
    objective_met: bool | None  # None with no objective, or if the level was interrupted
    latency: dict[str, Spread]
    tokens: dict[str, Spread]
    memory: dict[str, Spread]  # bytes
    fault_times: dict[str, dict[str, Spread]]
    throughput: list[tuple[float, float]]  # moments, and tokens a second
    faults: list[Fault]
    requests: list[Request]

    @property
    def load(self) -> str:
        return load_name(self.sessions, self.rate)


def load_name(sessions: int, rate: float | None) -> str:
    return f"{sessions} session{'s' * (sessions != 1)}" if rate is None else f"{rate:g} requests/s"


class Report(msgspec.Struct, frozen=True, kw_only=True):
    version: int
    passed: bool
    problems: list[str]  # why it did not
    interrupted: bool
    faults_injected: int
    bystanders_harmed: int
    replies_checked: int
    replies_different: int
    reproducible: bool  # false for a server whose replies change under load, even with no faults
    objective_met: bool | None
    most_sessions: int | None  # of those tried, that met the objective
    started: str
    target: dict[str, Any]
    machine: dict[str, Any]
    plan: dict[str, Any]
    levels: list[Level]


class _Versioned(msgspec.Struct):
    version: int


def read_report(place: str | os.PathLike[str]) -> Report:
    """From a `report.json`, or the folder that it is in."""
    path = Path(place) / "report.json" if Path(place).is_dir() else Path(place)
    try:
        text = path.read_text("utf-8-sig")
        if (version := msgspec.json.decode(text, type=_Versioned).version) > VERSION:
            raise RejectedInput(f"{path} has version {version}, so it needs a later release of Prism")
        return msgspec.json.decode(text, type=Report)
    except OSError as error:
        raise RejectedInput(f"{path}: {error.strerror}") from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise RejectedInput(f"{path} is not a report of a load test: {error}") from None
