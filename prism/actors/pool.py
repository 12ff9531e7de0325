"""Hands out actors under `max_sessions`: to sessions for their life, and to pooled calls for one call."""

import itertools
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from prism.actors.actor import Actor
from prism.actors.admission import Admission
from prism.actors.log import log
from prism.actors.protocol import CACHED_TOKENS, GENERATED_TOKENS, Generate
from prism.actors.spawner import Spawner
from prism.actors.tasks import Deadline
from prism.errors import PrismError
from prism.options.calls import CallConfig
from prism.prompts import Prompt
from prism.status import Info, SessionState, SessionStatus, Status

IDLE_SESSIONS = 16  # the pool grows no further just to keep more conversations cached
_MARKUP_CHARACTERS = 16  # about what a chat template puts around each message


class CacheEstimate(NamedTuple):
    """What a call would do to a pooled session's KV cache, in characters of text or in token ids."""

    reused: int
    overwritten: int


@dataclass(eq=False)
class PoolEntry:
    """A session's actor. For a pooled session, also whose text its KV cache holds."""

    id: int
    actor: Actor
    pooled: bool
    salt: str | None = None
    prompt: Prompt = field(default_factory=Prompt)

    def estimate(self, prompt: Prompt) -> CacheEstimate:
        """Roughly how much of the cache a call with `prompt` would reuse, and how much it would overwrite."""
        cached = self.prompt
        if cached.messages:
            sizes = [_MARKUP_CHARACTERS + len(message.text) for message in cached.messages]
        else:
            sizes = [len(cached.text or cached.tokens)]
        worth_keeping = len(sizes)
        if worth_keeping > 1 and cached.messages[-1].role == "assistant":
            worth_keeping -= 1  # a caller who asks for another reply has no more use for this one
        shared = cached.overlap(prompt)
        return CacheEstimate(reused=sum(sizes[:shared]), overwritten=sum(sizes[shared:worth_keeping]))


class Pool:
    """Every session of one supervisor."""

    def __init__(self, spawner: Spawner, info: Info, block_bytes: int) -> None:
        self.info = info
        self._spawner = spawner
        self._block_bytes = block_bytes
        self._admission = Admission(info.max_sessions, info.max_queue)
        self._entries: list[PoolEntry] = []
        self._idle: list[PoolEntry] = []  # pooled and not lent, least recently used first
        self._ids = itertools.count(1)
        # Tokenizing has an actor of its own, so that it never waits for the session that it is trimming for.
        self._tokenizing_admission = Admission(1, max(info.max_queue, info.max_sessions))
        self._tokenizing_actor: Actor | None = None
        self._host_pid = os.getpid()
        self._closed = False

    def check_usable(self) -> None:
        """Raise `PrismError` if the supervisor has been closed, or if this process is a fork of its host."""
        if os.getpid() != self._host_pid:
            raise PrismError("this supervisor belongs to the process that this one was forked from; start another")
        if self._closed:
            raise PrismError("the supervisor is closed")

    def request(
        self, prompt: Prompt, options: CallConfig, random_state: tuple[int, int], *, borrowed: bool, streamed: bool
    ) -> Generate:
        """The message for a call. Once a call has had a constraint, new actors are prepared for constraints."""
        self._spawner.expects_constraints |= options.is_constrained
        sends_events = streamed or options.logprobs is not None  # log-probabilities travel in events
        return Generate(prompt, options, random_state, borrowed, sends_events)

    def _discard(self, entry: PoolEntry) -> None:
        entry.actor.close()
        self._entries.remove(entry)
        log().debug("session_closed", session=entry.id)

    async def _new_entry(self, *, pooled: bool, salt: str | None = None) -> PoolEntry:
        while self._idle and len(self._idle) > min(IDLE_SESSIONS, self._admission.free):
            self._discard(self._idle.pop(0))
        number = next(self._ids)
        entry = PoolEntry(number, await self._spawner.take(number), pooled, salt)
        self._entries.append(entry)
        log().debug("session_opened", session=number, pid=entry.actor.pid, pooled=pooled)
        return entry

    def _idle_candidates(self, prompt: Prompt, salt: str | None) -> dict[PoolEntry, CacheEstimate]:
        candidates = {}
        for entry in self._idle:
            if entry.salt == salt:
                estimate = entry.estimate(prompt)
                # One that is still ending a cancelled call is worth the wait only for its cache.
                if estimate.reused or not entry.actor.exchange:
                    candidates[entry] = estimate
        return candidates

    async def _pooled_entry(self, prompt: Prompt, salt: str | None) -> PoolEntry:
        for entry in [entry for entry in self._idle if entry.actor.error]:
            self._idle.remove(entry)
            self._discard(entry)
        if candidates := self._idle_candidates(prompt, salt):
            best = max(candidates, key=lambda entry: candidates[entry].reused)
            is_full = len(self._idle) >= min(IDLE_SESSIONS, self._admission.free + 1)
            if is_full or candidates[best].reused >= candidates[best].overwritten:
                self._idle.remove(best)
                return best
        return await self._new_entry(pooled=True, salt=salt)

    @asynccontextmanager
    async def own(self, deadline: Deadline) -> AsyncIterator[PoolEntry]:
        """A new session, whose actor ends with the block."""
        async with self._admission.admitted(deadline):
            with deadline.enforced():
                entry = await self._new_entry(pooled=False)
            try:
                yield entry
            finally:
                if os.getpid() == self._host_pid:
                    self._discard(entry)
            await entry.actor.changed.until(lambda: entry.actor.released)

    async def renew(self, entry: PoolEntry) -> None:
        """Give a session a fresh actor. If there is none to be had, it keeps the old one."""
        fresh = await self._spawner.take(entry.id)
        old = entry.actor
        entry.actor = fresh
        old.close()
        self._spawner.memory.release(old, keep=0)
        if entry not in self._entries:  # it was closed meanwhile
            fresh.close()

    @asynccontextmanager
    async def borrow(self, prompt: Prompt, salt: str | None, deadline: Deadline) -> AsyncIterator[PoolEntry]:
        """A pooled session for one call. If possible, it is one whose KV cache holds the start of `prompt`."""
        async with self._admission.admitted(deadline):
            with deadline.enforced():
                entry = await self._pooled_entry(prompt, salt)
            try:
                with deadline.enforced():
                    await entry.actor.changed.until(lambda: entry.actor.exchange is None)
                    if entry.actor.error:  # the last borrower's fault is not this one's
                        await self.renew(entry)
                entry.prompt = prompt
                yield entry
            finally:
                self._idle.append(entry)

    @asynccontextmanager
    async def tokenizing_actor(self, deadline: Deadline) -> AsyncIterator[Actor]:
        """The actor that tokenizes, for one request."""
        async with self._tokenizing_admission.admitted(deadline):
            actor = self._tokenizing_actor
            if actor is None or actor.error or actor.exchange:
                if actor:
                    actor.close()
                with deadline.enforced():
                    actor = await self._spawner.take(0)
                self._tokenizing_actor = actor
            yield actor

    def _state(self, actor: Actor) -> SessionState:
        if actor.fault:
            return "faulted"
        if not actor.exchange:
            return "idle"
        if actor.exchange.cancelled:
            return "cancelling"
        return "waiting" if actor in self._spawner.memory.wanted else "running"

    def _status(self, entry: PoolEntry) -> SessionStatus:
        actor = entry.actor
        return SessionStatus(
            id=entry.id,
            state=self._state(actor),
            pooled=entry.pooled,
            pid=actor.pid,
            tokens=actor.counter(CACHED_TOKENS),
            generated_tokens=actor.counter(GENERATED_TOKENS),
            memory=self._spawner.memory.held.get(actor, 0) * self._block_bytes,
            fault=actor.fault.cause if actor.fault else None,
            fault_kind=actor.fault.kind if actor.fault else None,
            cache_salt=entry.salt,
        )

    def status(self) -> Status:
        """Every session, except idle pooled ones that have failed and are about to be replaced."""
        sessions = [self._status(entry) for entry in self._entries if not (entry.actor.error and entry in self._idle)]
        return Status(
            sessions=sessions,
            queued=self._admission.queued,
            memory_used=self.info.weight_bytes + sum(session.memory for session in sessions),
            loader_pid=self._spawner.loader_pid,
            problem=self._spawner.problem,
        )

    def close(self) -> None:
        """Refuse new callers, and fail those that are waiting."""
        self._closed = True
        self._admission.close()
        self._tokenizing_admission.close()
