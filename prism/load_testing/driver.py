"""Hold one load on a target, and record every request."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import aclosing, suppress
from itertools import count, pairwise
from time import perf_counter, process_time

import anyio
from anyio.abc import TaskGroup

from prism.errors import PrismError, SessionFault
from prism.load_testing.faults import SIGNALS, Exposure, Injector, schedule
from prism.load_testing.plan import Plan, fault_kinds
from prism.load_testing.report import Request
from prism.load_testing.target import Call, ServerError, Talk, Target
from prism.load_testing.work import Turn, Work

_SAMPLE_SECONDS = 0.5
_AFTER_ERROR_SECONDS = 0.1  # or a server that refuses at once would be asked without end


def _conclude(call: Call) -> None:
    request, heard = call.request, call.heard
    call.ended = perf_counter()
    request.total_secs = call.ended - call.due
    if request.outcome != "ok":
        request.generated_tokens = len(heard)
    if moments := call.moments:
        request.first_token_secs = moments[0] - call.due
        request.longest_gap_secs = max((later - earlier for earlier, later in pairwise(moments)), default=None)
    if len(heard) > 1:
        request.per_token_secs = (heard[-1] - heard[0]) / (max(request.generated_tokens, len(heard)) - 1)


class Driver:
    """Its moments count from `began`."""

    def __init__(self, target: Target, work: Work, plan: Plan, sessions: int, rate: float | None) -> None:
        self._target, self._work, self._plan = target, work, plan
        self.sessions, self.rate, self.name = sessions, rate, rate or sessions
        self.warmup = min(plan.duration / 10, 5) if plan.warmup is None else plan.warmup
        self.end = self.warmup + plan.duration
        self.began, self.elapsed, self.cpu_secs = perf_counter(), 0.0, 0.0
        self.held = False  # for the whole duration
        self.calls: list[Call] = []
        self.latest: dict[int, Call] = {}  # of each session
        self.error_examples: dict[str, str] = {}
        self.memory: dict[str, list[float]] = defaultdict(list)
        self.injector = Injector(work.random("victims", self.name), self.began)
        self._conversations = count()

    @property
    def now(self) -> float:
        return perf_counter() - self.began

    @property
    def backlog(self) -> int:
        """Requests that are due, and have no session yet."""
        return self._arrive.statistics().current_buffer_used

    async def _until(self, moment: float) -> None:
        await anyio.sleep(max(0, moment - self.now))

    async def run(self) -> None:
        cpu = process_time()
        self._arrive, self._arrivals = anyio.create_memory_object_stream[float](math.inf)
        try:
            with anyio.move_on_after(self.end + self._plan.drain):
                async with anyio.create_task_group() as group:
                    group.start_soon(self._watch_memory)
                    group.start_soon(self._inject)
                    if self.rate:
                        await self._dispatch(group, self.rate)
                    else:
                        for session in range(self.sessions):
                            group.start_soon(self._converse, session)
                    await self._until(self.end)
            self.held = True
        finally:
            self.elapsed, self.cpu_secs = self.now, process_time() - cpu
            with self._arrive, self._arrivals, suppress(anyio.WouldBlock, anyio.EndOfStream):
                while True:
                    _conclude(call := self._call(self._arrivals.receive_nowait()))
                    call.request.queue_secs = call.request.total_secs

    async def _watch_memory(self) -> None:
        await self._until(self.warmup)
        while self.now < self.end:
            for kind, size in (await self._target.memory()).items():
                self.memory[kind].append(size)
            await self._until(min(self.now + _SAMPLE_SECONDS, self.end))

    async def _inject(self) -> None:
        if kinds := fault_kinds(self._plan):
            rate = self._plan.fault_rate or max(1 / 3, len(kinds) / self._plan.duration)
            for moment, kind in schedule(kinds, rate, self._plan.duration, self._work.random("faults", self.name)):
                await self._until(self.warmup + moment)
                self.injector.inject(kind)

    def _schedule(self, rate: float) -> Iterator[float]:
        random, moment = self._work.random("arrivals", self.name), 0.0
        for index in count(1):
            if moment >= self.end:
                return
            yield moment
            moment = moment + random.expovariate(rate) if self._plan.arrivals == "poisson" else index / rate

    async def _dispatch(self, group: TaskGroup, rate: float) -> None:
        """Each arrival goes to a session that is ready for a turn, or to a new one, or else waits for one."""
        opened = 0
        with self._arrive:
            for moment in self._schedule(rate):
                await self._until(moment)
                if opened < self.sessions and not self._arrive.statistics().tasks_waiting_receive:
                    group.start_soon(self._converse, opened)
                    opened += 1
                self._arrive.send_nowait(moment)

    async def _due(self, think_secs: float) -> float | None:
        """Wait for a session's next request, and give the moment that it is timed from."""
        due = self.now + think_secs
        if think_secs:
            await self._until(min(due, self.end))
        if self.rate:
            return await anext(self._arrivals, None)
        return due if due < self.end else None

    async def _converse(self, session: int) -> None:
        share = 0.0 if self.rate else session / self.sessions  # of the first pause, so that sessions are out of step
        for number in self._conversations:
            seed, turns = self._work.conversation(self.name, number)
            async with aclosing(self._target.talk(seed)) as talk:
                for index, turn in enumerate(turns):
                    if (due := await self._due(share * turn.think_secs)) is None:
                        return
                    share, call = 1.0, self._call(due, session, number, index)
                    if not await self._take_turn(talk, turn, call):
                        await anyio.sleep(0 if self.rate else _AFTER_ERROR_SECONDS)
                        break

    def _call(
        self, due: float, session: int | None = None, conversation: int | None = None, turn: int | None = None
    ) -> Call:
        request = Request(session=session, conversation=conversation, turn=turn, due=due, warmup=due < self.warmup)
        self.calls.append(call := Call(request, self.began + due))
        if session is not None:
            self.latest[session] = call
        return call

    async def _take_turn(self, talk: Talk, turn: Turn, call: Call) -> bool:
        """Whether the conversation can go on. A turn that a fault ended is sent again."""
        victim = Exposure(call, talk, anyio.CancelScope())
        if self._plan.faults:
            self.injector.expose(victim, turn.options["max_tokens"] or 0)
        try:
            await self._attempt(talk, turn, call, victim.scope)
        finally:
            signalled = call.request.fault in SIGNALS
            fault = self.injector.settle(victim)
        if signalled:
            with suppress(PrismError):  # the latch stays, and the next request reports it
                await talk.renew()
        if not fault or call.request.outcome != "faulted":
            return call.request.outcome == "ok"
        if not signalled and await talk.stopped():
            fault.stop_secs = self.now - fault.at
        again = self._call(self.now, call.request.session, call.request.conversation, call.request.turn)
        again.request.retry = True
        try:
            await self._attempt(talk, turn, again, anyio.CancelScope())
        finally:
            if again.heard or again.request.outcome == "ok":
                fault.recover_secs = again.request.due + (again.request.first_token_secs or 0) - fault.at
        return again.request.outcome == "ok"

    async def _attempt(self, talk: Talk, turn: Turn, call: Call, scope: anyio.CancelScope) -> None:
        request, scope.deadline = call.request, anyio.current_time() + self._plan.timeout
        try:
            with scope:
                await talk.say(turn, call)
            request.outcome = "ok" if call.digest else "cancelled" if request.fault == "cancel" else "timeout"
            problem = f"the reply took over {self._plan.timeout:g} s"
        except PrismError as error:
            request.outcome = error.kind if isinstance(error, ServerError) else type(error).__name__
            problem = error.cause if isinstance(error, SessionFault) else str(error)  # stderr could quote a prompt
        finally:
            _conclude(call)
        if request.failed and request.outcome not in ("cancelled", "DeadlineExceeded") and request.fault not in SIGNALS:
            self.error_examples.setdefault(request.outcome, problem)
