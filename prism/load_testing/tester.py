"""A whole load test: its levels, the check of their replies, and the verdict."""

import os
import platform
import re
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict
from datetime import datetime
from importlib.metadata import version
from typing import Any

import anyio
import psutil

from prism.actors.supervisor import Supervisor
from prism.errors import ModelError, PrismError, RejectedInput
from prism.load_testing.driver import Driver
from prism.load_testing.faults import SIGNALS
from prism.load_testing.local import Local
from prism.load_testing.measures import summarise
from prism.load_testing.objective import parse_objective
from prism.load_testing.plan import as_plan, fault_kinds, loads
from prism.load_testing.report import VERSION, Level, Report
from prism.load_testing.solo import SoloCheck, ask
from prism.load_testing.target import ServerError, Target
from prism.load_testing.work import Work

# Load explains these without any fault.
_REFUSALS = re.compile(r"Overloaded|RejectedInput|ContextOverflow|timeout|http_4\d\d|http_503")


def is_url(target: object) -> bool:
    return isinstance(target, str) and target.lower().startswith(("http://", "https://"))


def _machine() -> dict[str, Any]:
    return {
        "prism": version("prism-supervised-inference"),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpus": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
    }


class LoadTest:
    """The options are those of `prism load`, which `docs/load.md` explains. A bad one raises `RejectedInput`.

    While it runs, `levels` has the figures so far, `driver` is the level in hand, and `solo` is the check of it.
    """

    def __init__(self, **options: Any) -> None:
        self.plan = plan = as_plan(options)
        self._loads, self._faults, self._objective = loads(plan), fault_kinds(plan), parse_objective(plan.slo)
        self._work = Work(plan)
        self.levels: list[Level] = []
        self.driver: Driver | None = None
        self.solo: SoloCheck | None = None
        self._scope: anyio.CancelScope | None = None
        self._stopped, self._reproducible = False, True
        self._problems: list[str] = []

    @property
    def supervisor_options(self) -> dict[str, Any]:
        """What a supervisor needs to seat every session, and to compute the shared prefix once."""
        return {"max_sessions": self._loads[-1][0], "system": self._work.prefix}

    def stop(self) -> None:
        """Make `run` return now, with a report of what it has measured."""
        self._stopped = True
        if self._scope:
            self._scope.cancel()

    async def run(self, target: Supervisor | str | os.PathLike[str], *, api_key: str | None = None) -> Report:
        """Load a running supervisor, a model in a supervisor of its own, or a URL, which needs asyncio.

        A target that cannot answer a first request raises its error. Later errors are counted.
        """
        if self._scope:
            raise PrismError("a load test runs only once")
        started, facts = datetime.now().astimezone().isoformat(timespec="seconds"), {}
        self._scope = anyio.CancelScope()
        if self._stopped:
            self._scope.cancel()
        with self._scope:
            async with self._opened(target, api_key) as opened:
                facts = opened.facts
                if self.plan.search:
                    await self._search(opened, self._loads[0][0])
                else:
                    for sessions, rate in self._loads:
                        await self._level(opened, sessions, rate)
        return self._report(started, facts)

    async def _greet(self, target: Target) -> Target:
        async with aclosing(target.talk(0)) as talk:
            await ask(talk, self._work.greeting(), self.plan.timeout)
        return target

    @asynccontextmanager
    async def _opened(self, target: Supervisor | str | os.PathLike[str], api_key: str | None) -> AsyncIterator[Target]:
        if isinstance(target, Supervisor):
            yield await self._greet(Local(target))
        elif not is_url(target):
            async with Supervisor(target, **self.supervisor_options) as supervisor:
                yield await self._greet(Local(supervisor))
        else:
            from prism.load_testing.remote import connected  # aiohttp takes a while to import

            if refused := [kind for kind in self._faults if kind in SIGNALS]:
                raise RejectedInput(
                    f"a {refused[0]} is aimed only at the test's own actors, so it needs a model, not a URL"
                )
            async with connected(str(target), api_key) as server:
                try:
                    with anyio.fail_after(self.plan.timeout):
                        server.facts["model"] = self.plan.model_name or await server.first_model()
                    await self._greet(server)
                except (ServerError, TimeoutError) as error:
                    raise ModelError(f"{server.facts['url']}: {str(error) or 'it did not answer'}") from None
                yield server

    async def _search(self, target: Target, most: int) -> None:
        """Double until the objective is missed, and then halve the difference."""
        met, missed = 0, most + 1
        while missed - met > 1:
            sessions = min(max(1, 2 * met), most) if missed > most else (met + missed) // 2
            level = await self._level(target, sessions, None)
            met, missed = (sessions, missed) if level.objective_met else (met, sessions)

    async def _level(self, target: Target, sessions: int, rate: float | None) -> Level:
        self.driver = driver = Driver(target, self._work, self.plan, sessions, rate)
        try:
            await driver.run()
            if self.plan.check == "on" or (self.plan.check == "auto" and self._faults):
                await self._check(target, driver)
        finally:
            self._find_harm(driver)
            self.levels.append(summarise(driver, self._objective))
            self.driver = self.solo = None
        return self.levels[-1]

    async def _check(self, target: Target, driver: Driver) -> None:
        self.solo = SoloCheck(target, self._work, self.plan.timeout, driver)
        try:
            await self.solo.run()
        except PrismError as error:
            self._problems.append(f"a solo run failed: {getattr(error, 'cause', error)}")
        if self._reproducible and not isinstance(target, Local):  # which promises the same bits under any load
            self._reproducible = await self.solo.reproducible()

    def _find_harm(self, driver: Driver) -> None:
        first_fault = min((fault.at for fault in driver.injector.faults), default=float("inf"))
        for request in (call.request for call in driver.calls):
            broke = request.failed and not _REFUSALS.fullmatch(request.outcome)
            wrong = request.solo == "different" and self._reproducible
            request.harmed = wrong or (broke and request.due + request.total_secs >= first_fault)

    def _report(self, started: str, facts: dict[str, Any]) -> Report:
        levels = sorted(self.levels, key=lambda level: level.rate or level.sessions)
        requests = [request for level in levels for request in level.requests]
        harmed, problems = sum(request.harmed for request in requests), list(dict.fromkeys(self._problems))
        missed = [level.load for level in levels if level.objective_met is False]
        most = max((level.sessions for level in levels if level.objective_met), default=0)
        met = None if not (missed or most) else most > 0 if self.plan.search else not missed
        if harmed:
            problems.append(f"{harmed} bystander{' was' if harmed == 1 else 's were'} harmed")
        if met is False:
            problems.append(f"the objective was missed at {', '.join(missed)}")
        if self._stopped:
            problems.append("it was interrupted")
        elif not any(request.outcome == "ok" for request in requests):
            problems.append("no request finished")
        return Report(
            version=VERSION,
            passed=not problems,
            problems=problems,
            interrupted=self._stopped,
            faults_injected=sum(len(level.faults) for level in levels),
            bystanders_harmed=harmed,
            replies_checked=sum(request.solo is not None for request in requests),
            replies_different=sum(request.solo == "different" for request in requests),
            reproducible=self._reproducible,
            objective_met=met,
            most_sessions=None if met is None or self.plan.rate else most,
            started=started,
            target=facts,
            machine=_machine(),
            plan=asdict(self.plan),
            levels=levels,
        )
