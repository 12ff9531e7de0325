"""Hands out actors under `max_sessions`: to sessions for their life, and to pooled calls for one call."""

import itertools
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from prism.actors.actor import Actor
from prism.actors.admission import Seats
from prism.actors.log import log
from prism.actors.protocol import CACHED_TOKENS, GENERATED_TOKENS, Generate
from prism.actors.spawner import Spawner
from prism.actors.tasks import Deadline
from prism.errors import PrismError, SessionFault
from prism.options.calls import CallConfig
from prism.prompts import Prompt
from prism.status import Info, SessionStatus, Status

IDLE_SESSIONS = 16  # the pool grows no further just to keep more conversations cached


@dataclass(eq=False)
class Place:
    """A session's actor. For a pooled session, also whose text its cache holds."""

    id: int
    actor: Actor
    pooled: bool
    salt: str | None = None
    prompt: Prompt = field(default_factory=Prompt)

    def worth(self, prompt: Prompt) -> tuple[int, int]:
        """Roughly how much text a call with `prompt` would reuse here, and how much it would push out."""
        held, shared = self.prompt, self.prompt.overlap(prompt)
        sizes = [16 + len(message.text) for message in held.messages] or [len(held.text or held.tokens)]
        asked = len(sizes) - (len(sizes) > 1 and held.messages[-1].role == "assistant")  # replies get regenerated
        return sum(sizes[:shared]), sum(sizes[shared:asked])


class Pool:
    def __init__(self, spawner: Spawner, info: Info, block_bytes: int) -> None:
        self._spawner, self.info, self._block_bytes = spawner, info, block_bytes
        self._seats = Seats(info.max_sessions, info.max_queue)
        self._places: list[Place] = []
        self._idle: list[Place] = []  # pooled and not lent, least recently used first
        self._ids = itertools.count(1)
        # Counting tokens has an actor of its own, so that it never waits for the session that it is trimming for.
        self._counter_seat = Seats(1, max(info.max_queue, info.max_sessions))
        self._counter: Actor | None = None
        self._pid, self._closed = os.getpid(), False

    def check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise PrismError("this supervisor belongs to the process that this one was forked from; start another")
        if self._closed:
            raise PrismError("the supervisor is closed")

    def request(
        self, prompt: Prompt, options: CallConfig, random_state: tuple[int, int], *, borrowed: bool, streamed: bool
    ) -> Generate:
        self._spawner.expects_constraints |= options.is_constrained
        return Generate(prompt, options, random_state, borrowed, streamed or options.logprobs is not None)

    def _discard(self, place: Place) -> None:
        place.actor.close()
        self._places.remove(place)
        log().debug("session_closed", session=place.id)

    async def _new_place(self, *, pooled: bool, salt: str | None = None) -> Place:
        while self._idle and len(self._idle) > min(IDLE_SESSIONS, self._seats.count - self._seats.taken):
            self._discard(self._idle.pop(0))
        number = next(self._ids)
        self._places.append(place := Place(number, await self._spawner.take(number), pooled, salt))
        log().debug("session_opened", session=number, pid=place.actor.pid, pooled=pooled)
        return place

    async def _pooled_place(self, prompt: Prompt, salt: str | None) -> Place:
        for place in [place for place in self._idle if place.actor.error]:
            self._idle.remove(place)
            self._discard(place)
        candidates = {place: place.worth(prompt) for place in self._idle if place.salt == salt}
        # One that is still winding up a cancelled call is worth the wait only for its cache.
        candidates = {place: worth for place, worth in candidates.items() if worth[0] or not place.actor.exchange}
        if candidates:
            best = max(candidates, key=lambda place: candidates[place][0])
            kept, lost = candidates[best]
            if kept >= lost or len(self._idle) >= min(IDLE_SESSIONS, self._seats.count - self._seats.taken + 1):
                self._idle.remove(best)
                return best
        return await self._new_place(pooled=True, salt=salt)

    @asynccontextmanager
    async def _seated(self, seats: Seats, deadline: Deadline) -> AsyncIterator[None]:
        with deadline.enforced():
            await seats.take()
        try:
            yield
        finally:
            seats.give_back()

    @asynccontextmanager
    async def own(self, deadline: Deadline) -> AsyncIterator[Place]:
        async with self._seated(self._seats, deadline):
            with deadline.enforced():
                place = await self._new_place(pooled=False)
            try:
                yield place
            finally:
                if os.getpid() == self._pid:
                    self._discard(place)
            await place.actor.changed.until(lambda: place.actor.released)

    async def renew(self, place: Place) -> None:
        """Give a session a fresh actor. If there is none to be had, it keeps the old one."""
        fresh = await self._spawner.take(place.id)
        old, place.actor = place.actor, fresh
        old.close()
        self._spawner.memory.settle(old, 0)
        if place not in self._places:  # it was closed meanwhile
            fresh.close()

    @asynccontextmanager
    async def borrow(self, prompt: Prompt, salt: str | None, deadline: Deadline) -> AsyncIterator[Place]:
        async with self._seated(self._seats, deadline):
            with deadline.enforced():
                place = await self._pooled_place(prompt, salt)
            try:
                with deadline.enforced():
                    await place.actor.changed.until(lambda: place.actor.exchange is None)
                    if place.actor.error:  # the last borrower's fault is not this one's
                        await self.renew(place)
                place.prompt = prompt
                yield place
            finally:
                self._idle.append(place)

    @asynccontextmanager
    async def counter(self, deadline: Deadline) -> AsyncIterator[Actor]:
        async with self._seated(self._counter_seat, deadline):
            if self._counter is None or self._counter.error or self._counter.exchange:
                if self._counter:
                    self._counter.close()
                with deadline.enforced():
                    self._counter = await self._spawner.take(0)
            yield self._counter

    def _status(self, place: Place) -> SessionStatus:
        actor, memory = place.actor, self._spawner.memory
        fault = actor.error if isinstance(actor.error, SessionFault) else None
        busy = "waiting" if actor in memory.wanted else "running"
        state = (
            "faulted" if fault else "idle" if not actor.exchange else "cancelling" if actor.exchange.cancelled else busy
        )
        return SessionStatus(
            id=place.id,
            state=state,  # type: ignore[arg-type]
            pooled=place.pooled,
            pid=actor.pid,
            tokens=actor.shown(CACHED_TOKENS),
            generated_tokens=actor.shown(GENERATED_TOKENS),
            memory=memory.held.get(actor, 0) * self._block_bytes,
            fault=fault.cause if fault else None,
            fault_kind=fault.kind if fault else None,
            cache_salt=place.salt,
        )

    def status(self) -> Status:
        sessions = [self._status(place) for place in self._places if not (place in self._idle and place.actor.error)]
        return Status(
            sessions=sessions,
            queued=len(self._seats.queue),
            memory_used=self.info.weight_bytes + sum(session.memory for session in sessions),
            loader_pid=self._spawner.loader_pid,
            problem=self._spawner.problem,
        )

    def close(self) -> None:
        self._closed = True
        self._seats.close()
        self._counter_seat.close()
