"""Seeded faults, aimed at the test's own requests and their actors."""

import signal
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from time import perf_counter

import anyio

from prism.load_testing.plan import FaultKind
from prism.load_testing.report import Fault
from prism.load_testing.target import Call, Talk

SIGNALS = {"kill": signal.SIGKILL, "hang": signal.SIGSTOP}
SLOW_SECONDS = 2.0  # longer than a supervisor takes to count an unread stream as idle


def schedule(kinds: list[FaultKind], rate: float, seconds: float, random: Random) -> Iterator[tuple[float, FaultKind]]:
    """One fault somewhere in each equal share of the time, and every kind once before any comes again."""
    count, left = max(1, round(rate * seconds)), list[FaultKind]()
    for index in range(count):
        left = left or random.sample(kinds, len(kinds))
        yield (index + random.uniform(0, 0.75)) * seconds / count, left.pop()


@dataclass(eq=False)
class Exposure:
    """A running request that a fault may hit."""

    call: Call
    talk: Talk
    scope: anyio.CancelScope
    kind: FaultKind | None = None
    after_pieces: int = 0
    fault: Fault | None = None


class Injector:
    """A fault hits a running request when it is due. If there is none, it waits for the next."""

    def __init__(self, random: Random, began: float) -> None:
        self._random, self._began = random, began
        self._waiting: deque[FaultKind] = deque()
        self._running: list[Exposure] = []
        self._usual_secs = 0.1  # of a request
        self.faults: list[Fault] = []

    def inject(self, kind: FaultKind) -> None:
        if kind == "deadline" or not self._running:  # a deadline is given when a call begins
            self._waiting.append(kind)
        else:
            self._strike(self._running.pop(self._random.randrange(len(self._running))), kind)

    def _note(self, victim: Exposure, kind: FaultKind, at: float) -> None:
        victim.call.request.fault = victim.kind = kind
        victim.fault = Fault(kind=kind, session=victim.call.request.session, at=at - self._began)
        self.faults.append(victim.fault)

    def _strike(self, victim: Exposure, kind: FaultKind) -> None:
        self._note(victim, kind, perf_counter())
        if kind in SIGNALS:
            victim.talk.signal(SIGNALS[kind])
        elif kind == "cancel":
            victim.scope.cancel()
        else:
            victim.call.pause = SLOW_SECONDS

    def expose(self, victim: Exposure, max_tokens: int) -> None:
        call = victim.call

        def on_piece() -> None:
            if len(call.heard) < victim.after_pieces:
                return
            call.on_piece = None
            if victim.kind is None:
                self._running.append(victim)
            elif victim.kind != "deadline":
                self._strike(victim, victim.kind)

        call.on_piece = on_piece
        if self._waiting:
            victim.kind = self._waiting.popleft()
            victim.after_pieces = max(0, self._random.randint(-max_tokens // 8, max_tokens // 2))
            if victim.kind == "deadline":
                call.deadline = self._usual_secs * self._random.uniform(0.05, 0.7)

    def settle(self, victim: Exposure) -> Fault | None:
        """The fault that the ended request suffered. One that came too late waits for another request."""
        call, request = victim.call, victim.call.request
        call.on_piece = None
        if victim in self._running:
            self._running.remove(victim)
        if request.outcome == "ok" and victim.kind != "slow":
            self._usual_secs = request.total_secs - request.queue_secs
        if call.deadline and request.outcome == "DeadlineExceeded":
            self._note(victim, "deadline", call.due + request.queue_secs + call.deadline)
        if victim.fault and (call.pause or (request.outcome == "ok" and victim.kind != "slow")):
            self.faults.remove(victim.fault)
            victim.fault = request.fault = None
        if victim.kind and not victim.fault:
            self._waiting.append(victim.kind)
        expected = victim.kind in SIGNALS or request.outcome in ("cancelled", "DeadlineExceeded")
        if victim.fault and expected and request.outcome != "unfinished":
            request.outcome = "faulted"
            victim.fault.notice_secs = max(0, request.due + request.total_secs - victim.fault.at)
        return victim.fault
