"""Seeded faults, which affect only the test's own requests and their actors."""

import signal
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from time import perf_counter

import anyio

from prism.load_testing.live_request import LiveRequest
from prism.load_testing.plan import InjectedFault
from prism.load_testing.report import FaultRecord
from prism.load_testing.target import TargetClient

SIGNALS = {"kill": signal.SIGKILL, "hang": signal.SIGSTOP}
SLOW_SECONDS = 2.0  # longer than a supervisor takes to count an unread stream as idle


def schedule(
    kinds: list[InjectedFault], rate: float, seconds: float, random: Random
) -> Iterator[tuple[float, InjectedFault]]:
    """The time and the kind of each fault.

    There is one somewhere in each equal share of the time, and every kind comes once before any comes again.
    """
    count = max(1, round(rate * seconds))
    unused: list[InjectedFault] = []
    for index in range(count):
        if not unused:
            unused = random.sample(kinds, len(kinds))
        yield (index + random.uniform(0, 0.75)) * seconds / count, unused.pop()


@dataclass(eq=False)
class FaultCandidate:
    """A running request that a fault may hit."""

    request: LiveRequest
    client: TargetClient
    scope: anyio.CancelScope
    """The scope that the request runs in."""
    kind: InjectedFault | None = None
    """The fault that has been chosen for it."""
    after_pieces: int = 0
    """How many pieces of the reply must arrive before that fault."""
    fault: FaultRecord | None = None
    """The record of that fault, once it has happened."""


class Injector:
    """Applies each fault to a running request. If none is running, the fault waits for the next one."""

    def __init__(self, random: Random, level_began: float) -> None:
        self._random = random
        self._level_began = level_began
        self._waiting: deque[InjectedFault] = deque()
        self._running: list[FaultCandidate] = []
        self._last_reply_secs = 0.1  # a guess, until a reply has finished
        self.faults: list[FaultRecord] = []
        """The faults that have hit a request."""

    def inject(self, kind: InjectedFault) -> None:
        """Apply a fault now if that is possible, and otherwise keep it for the next request."""
        if kind == "deadline" or not self._running:  # a deadline can only be given when a call begins
            self._waiting.append(kind)
        else:
            candidate = self._running.pop(self._random.randrange(len(self._running)))
            self._apply(candidate, kind)

    def add(self, candidate: FaultCandidate, max_tokens: int) -> None:
        """Make a request that is about to be sent available to faults. It gets the first that is waiting."""
        request = candidate.request
        request.on_progress = lambda: self._on_progress(candidate)
        if self._waiting:
            candidate.kind = self._waiting.popleft()
            # The negative part of the range makes about one fault in five come before the first token.
            candidate.after_pieces = max(0, self._random.randint(-max_tokens // 8, max_tokens // 2))
            if candidate.kind == "deadline":
                request.deadline_secs = self._last_reply_secs * self._random.uniform(0.05, 0.7)

    def remove(self, candidate: FaultCandidate) -> FaultRecord | None:
        """Take back a request that has ended, and return the fault that hit it, if one did."""
        request = candidate.request
        record = request.record
        request.on_progress = None
        if candidate in self._running:
            self._running.remove(candidate)

        finished_normally = record.outcome == "ok" and candidate.kind != "slow"
        if finished_normally:
            self._last_reply_secs = record.total_secs - record.queue_secs
        if request.deadline_secs and record.outcome == "DeadlineExceeded":
            self._record(candidate, "deadline", request.due + record.queue_secs + request.deadline_secs)

        came_too_late = finished_normally or request.pause_secs > 0
        if candidate.fault and came_too_late:
            self.faults.remove(candidate.fault)
            candidate.fault = None
            record.fault = None
        if candidate.fault is None:
            if candidate.kind:
                self._waiting.append(candidate.kind)
            return None

        ended_by_fault = candidate.kind in SIGNALS or record.outcome in ("cancelled", "DeadlineExceeded")
        if ended_by_fault and record.outcome != "unfinished":
            record.outcome = "faulted"
            candidate.fault.notice_secs = max(0, record.ended - candidate.fault.at)
        return candidate.fault

    def _on_progress(self, candidate: FaultCandidate) -> None:
        if len(candidate.request.piece_times) < candidate.after_pieces:
            return
        candidate.request.on_progress = None
        if candidate.kind is None:
            self._running.append(candidate)
        elif candidate.kind != "deadline":
            self._apply(candidate, candidate.kind)

    def _apply(self, candidate: FaultCandidate, kind: InjectedFault) -> None:
        self._record(candidate, kind, perf_counter())
        if kind in SIGNALS:
            candidate.client.signal_actor(SIGNALS[kind])
        elif kind == "cancel":
            candidate.scope.cancel()
        else:
            candidate.request.pause_secs = SLOW_SECONDS

    def _record(self, candidate: FaultCandidate, kind: InjectedFault, at: float) -> None:
        record = candidate.request.record
        record.fault = kind
        candidate.kind = kind
        candidate.fault = FaultRecord(kind=kind, session=record.session, at=at - self._level_began)
        self.faults.append(candidate.fault)
