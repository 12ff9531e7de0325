"""Load a supervisor in this process. Each conversation has a session, and so a process, of its own."""

import os
from contextlib import AsyncExitStack, suppress
from itertools import count
from time import perf_counter

import anyio
import msgspec
import psutil

from prism.actors.session import Session
from prism.actors.supervisor import Supervisor
from prism.load_testing.target import Call
from prism.load_testing.work import Turn


class LocalTalk:
    _session: Session

    def __init__(self, supervisor: Supervisor, seed: int, own: set[int]) -> None:
        self._supervisor, self._seed, self._own = supervisor, seed, own
        self._stack: AsyncExitStack | None = None

    async def _open(self) -> None:
        stack = AsyncExitStack()
        self._session = await stack.enter_async_context(self._supervisor.session(seed=self._seed, system=""))
        self._own.add(self._session.id)
        stack.callback(self._own.remove, self._session.id)
        self._stack = stack

    async def say(self, turn: Turn, call: Call) -> None:
        request = call.request
        try:
            if self._stack is None:
                await self._open()
        finally:
            request.queue_secs = perf_counter() - call.due
        async with self._session.stream(turn.messages, **turn.options | {"timeout": call.deadline}) as events:
            call.sent()
            async for _ in events:
                call.hear()
                if call.pause:
                    await call.dawdle()
        stats = events.reply.stats
        request.queue_secs += stats.queue_secs
        request.prompt_tokens, request.cached_tokens = stats.prompt_tokens, stats.cached_tokens
        request.generated_tokens = stats.generated_tokens
        call.replied(events.reply.message, events.reply.token_ids)

    def signal(self, number: int) -> None:
        if self._session.fault is None:  # until then the actor is not reaped, so its pid cannot be another's
            with suppress(ProcessLookupError):
                os.kill(self._session.pid, number)

    async def stopped(self) -> bool:
        mine = (self._session.id, "cancelling")
        while any((other.id, other.state) == mine for other in self._supervisor.status().sessions):
            await anyio.sleep(0.001)
        return True

    async def renew(self) -> None:
        await self._session.reset(keep_history=True)

    async def aclose(self) -> None:
        if self._stack:
            await self._stack.aclose()


class Local:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._samples = supervisor, count()
        self._own: set[int] = set()  # the caller may have other sessions
        info = msgspec.structs.asdict(supervisor.info)
        names = ("model", "fingerprint", "architecture", "quant", "kernels", "speculation", "kv_cache", "threads")
        self.facts = {name: info[name] for name in (*names, "context", "max_sessions", "hang_timeout", "memory")}

    def talk(self, seed: int) -> LocalTalk:
        return LocalTalk(self._supervisor, seed, self._own)

    async def memory(self) -> dict[str, int]:
        """Sessions take turns, since counting a process's private pages takes milliseconds."""
        sessions = [session for session in self._supervisor.status().sessions if session.id in self._own]
        if sessions := [session for session in sessions if session.memory]:
            session = sessions[next(self._samples) % len(sessions)]
            with suppress(psutil.Error):
                if own := (await anyio.to_thread.run_sync(psutil.Process(session.pid).memory_full_info)).uss:
                    return {"session": own, "cache": session.memory}
            return {"cache": session.memory}
        return {}
