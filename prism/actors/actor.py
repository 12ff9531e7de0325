"""The host's handle on one inference actor. Whatever an actor sends is checked, and any doubt ends it."""

import itertools
import math
import mmap
import signal
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import anyio
import msgspec
import psutil

from prism.actors import protocol
from prism.actors.links import Channel, StderrTail, describe_exit
from prism.actors.loader_handle import Loader
from prism.actors.log import log
from prism.actors.memory import MemoryBudget
from prism.actors.protocol import Delta, Failed, FromActor, Generate, Outcome, ProtocolError, Request, frame
from prism.actors.tasks import TICK_SECONDS, Background, Deadline, Signal
from prism.errors import FaultKind, Overloaded, PrismError, RejectedInput, SessionFault

BUFFERED_EVENTS = 64
GRACE_SECONDS = 1.0  # from the cancel flag to the kill
_SECONDS_PER_BYTE = 4e-6  # of a request: tokenizing neither sees the flag nor shows progress
_EVENTS_PER_TOKEN = 4  # on average, at most
_VOCABULARY_SECONDS = 5.0  # nor does indexing the vocabulary, which an actor's first constrained call may have to
_UNREAD_SECONDS = 1.0  # after which the cache of an unread stream counts as idle


@dataclass(frozen=True)
class Surroundings:
    """What a supervisor's actors have in common."""

    background: Background
    memory: MemoryBudget
    hang_timeout: float
    context: int


@dataclass(eq=False)
class Exchange:
    """One request, and what has come back."""

    request: Request
    deadline: Deadline
    blind_seconds: float
    events: deque[Delta] = field(default_factory=deque)
    outcome: Outcome | None = None
    error: PrismError | None = None
    accepted: bool = False
    stopping: bool = False  # the caller wants the reply ended, but kept
    cancelled: bool = False
    changed: Signal = field(default_factory=Signal)
    event_count: int = 0
    grants: int = 0
    queue_secs: float = 0.0

    @property
    def is_constrained(self) -> bool:
        """Whether the request is for a reply under a constraint."""
        return isinstance(self.request, Generate) and self.request.options.is_constrained


class Actor:
    def __init__(
        self,
        pid: int,
        loader: Loader,
        ends: tuple[socket.socket, int, mmap.mmap],
        around: Surroundings,
        on_gone: Callable[["Actor"], None],
    ) -> None:
        self.pid, self.loader, self._around, self._on_gone = pid, loader, around, on_gone
        self.session: int | None = None  # for the log
        self.error: PrismError | None = None  # why it serves no more
        self.exchange: Exchange | None = None
        self.started = self.released = False
        self._has_had_constraint = False
        self.changed = Signal()
        self.since = 0.0
        self._process: psutil.Process | None = None
        with suppress(psutil.Error):
            self._process = psutil.Process(pid)  # unlike a bare pid, it cannot come to mean another process
        self._channel: Channel[FromActor] = Channel(ends[0], FromActor)
        self._stderr = StderrTail(ends[1], around.background)
        self._map, self._page = ends[2], memoryview(ends[2]).cast("q")
        self._outbox: deque[bytes] = deque()
        self._calls = itertools.count(1)
        self._call, self._unread, self._asked_at = 0, 0.0, 0.0
        self._watcher = anyio.CancelScope()
        self._workers = [around.background.start(work) for work in (self._read, self._write)]

    def shown(self, word: int) -> int:
        """One of the counts on its page."""
        return 0 if self.released else max(0, self._page[word])

    # Calls

    async def begin(self, request: Request, deadline: Deadline) -> Exchange:
        """Send a request, once the one before it has ended."""
        with deadline.enforced():
            await self.changed.until(lambda: self.exchange is None)
        if self.error:
            raise self.failure()
        if isinstance(request, Generate):
            request = msgspec.structs.replace(request, blocks=self._around.memory.held.get(self, 0))
        data = protocol.request_frame(request)
        self.exchange = exchange = Exchange(request, deadline, len(data) * _SECONDS_PER_BYTE)
        if exchange.is_constrained and not self._has_had_constraint:
            exchange.blind_seconds += _VOCABULARY_SECONDS
        exchange.queue_secs = deadline.elapsed
        self._call, self.since, self._unread = next(self._calls), anyio.current_time(), 0.0
        self._post(data)
        self._watcher = self._around.background.start(lambda: self._watch(exchange))
        return exchange

    def cancel(self, exchange: Exchange) -> None:
        """Set the flag and return. The watcher kills an actor that does not obey."""
        exchange.events.clear()
        if exchange is self.exchange and not exchange.cancelled and not self.error:
            exchange.cancelled, self._unread = True, 0.0
            self._page[protocol.CANCELLED_CALL] = self._call
            self._post(frame(protocol.Wake()))
            self._around.memory.settle(self)
            exchange.changed.notify()

    def stop(self, exchange: Exchange) -> None:
        """Cancel a call whose turn will be kept, but only once the actor has found nothing wrong with its prompt."""
        exchange.stopping = True
        if exchange.accepted:
            self.cancel(exchange)

    def end_if_stopped(self) -> bool:
        """A stopped process cannot obey a deadline, so it gets no grace."""
        with suppress(psutil.Error):
            if self.exchange and self._process and self._process.status() == psutil.STATUS_STOPPED:
                self._fault("hung", "the actor was stopped (SIGSTOP) and missed its deadline, so it was killed")
        return self.error is not None

    def failure(self) -> PrismError:
        """A fresh copy of `error`, so that tracebacks do not pile up."""
        assert self.error is not None
        return type(self.error)(*self.error.args)

    # What the memory budget asks of a holder

    @property
    def resting(self) -> bool:
        return self.exchange is None or self._unread >= _UNREAD_SECONDS

    def grant(self, blocks: int) -> None:
        if self.exchange:
            self.exchange.queue_secs += 0 if self.exchange.grants else anyio.current_time() - self._asked_at
            self.exchange.grants += 1
        self._post(frame(protocol.Grant(blocks)))

    def evict(self) -> None:
        log().debug("cache_dropped", session=self.session)
        self._post(frame(protocol.Evict()))

    # Background work

    def _post(self, data: bytes) -> None:
        self._outbox.append(data)
        self.changed.notify()

    async def _write(self) -> None:
        while True:
            await self.changed.until(lambda: self._outbox)
            await self._channel.send(self._outbox.popleft())

    async def _read(self) -> None:
        frames = self._channel.frames
        try:
            while not self.error:
                if (message := frames.pop()) is not None:
                    await self._take(message)
                elif frames.buffer and self.started and not self.exchange:
                    raise ProtocolError("bytes while idle")
                else:
                    await self._channel.read()
        except EOFError:
            self._fault("crashed", None)
        except ProtocolError as error:
            self._fault("protocol", f"the actor broke the protocol with {error}, so it was killed")

    async def _take(self, message: FromActor) -> None:
        exchange = self.exchange
        generating = exchange is not None and isinstance(exchange.request, Generate)
        match message:
            case protocol.Started() if not self.started:
                self.started = True
                self.changed.notify()
            case Failed() if not self.started or isinstance(message.error(), SessionFault):
                self._fault(message.fault_kind, message.text)
            case protocol.Accepted() if exchange and generating and not exchange.accepted:
                exchange.accepted = True
                if exchange.stopping:
                    self.cancel(exchange)
            case Delta() if (
                exchange and generating and exchange.event_count < _EVENTS_PER_TOKEN * (self._around.context + 1)
            ):
                exchange.event_count += 1
                if not exchange.cancelled:
                    exchange.events.append(message)
                    exchange.changed.notify()
                    await exchange.changed.until(lambda: len(exchange.events) < BUFFERED_EVENTS)
            case protocol.Need() if exchange and generating:
                self._need(exchange, message)
            case protocol.Finished() if exchange and generating:
                self._has_had_constraint |= exchange.is_constrained
                self._conclude(exchange, message, message.blocks)
            case protocol.Tokens() if exchange and not generating and len(message.packed) % 4 == 0:
                self._conclude(exchange, message)
            case protocol.Cancelled() | Failed() if exchange and (exchange.cancelled or isinstance(message, Failed)):
                self._conclude(exchange, message)
            case _:
                raise ProtocolError(f"{type(message).__name__} out of turn")

    def _need(self, exchange: Exchange, need: protocol.Need) -> None:
        self._asked_at = anyio.current_time()
        try:
            if not exchange.cancelled:
                self._around.memory.want(self, need.blocks, may_refuse=not exchange.grants and not exchange.event_count)
        except (Overloaded, RejectedInput) as error:
            if isinstance(error, Overloaded):
                log().warning("overloaded", session=self.session, short_of="memory")
            exchange.error = error
            self.cancel(exchange)

    def _conclude(self, exchange: Exchange, outcome: Outcome | None, blocks: int | None = None) -> None:
        exchange.outcome, self.exchange = outcome, None
        self._watcher.cancel()
        self._around.memory.settle(self, blocks)
        exchange.changed.notify()
        self.changed.notify()

    async def _watch(self, exchange: Exchange) -> None:
        """Count ticks rather than time, so that a pause of the host or the machine is not held against the actor."""
        progress, silent, disobeyed = -1, 0.0, 0.0
        while True:
            to_deadline = math.inf if exchange.cancelled else exchange.deadline.remaining
            await anyio.sleep(tick := min(TICK_SECONDS, to_deadline))
            # A sleep can end early, and a reply that was cut short then would pass for one that was in time.
            is_late = not exchange.cancelled and not exchange.deadline.remaining
            if exchange is not self.exchange or self.error or (is_late and self.end_if_stopped()):
                return
            if is_late:
                self.cancel(exchange)
            silent = silent + tick if progress == self._page[protocol.PROGRESS] else 0.0
            progress = self._page[protocol.PROGRESS]
            disobeyed += tick if exchange.cancelled else 0.0
            self._unread = self._unread + tick if len(exchange.events) >= BUFFERED_EVENTS else 0.0
            if self._unread >= _UNREAD_SECONDS:
                self._around.memory.balance()
            elif disobeyed > GRACE_SECONDS + exchange.blind_seconds:
                self._fault(
                    "hung", f"the actor hung: it ignored a cancellation for {disobeyed:.1f} s, so it was killed"
                )
            elif silent > self._around.hang_timeout + exchange.blind_seconds and not self._unread:
                self._fault(
                    "hung", f"the actor hung or was stopped: it made no progress for {silent:.1f} s, so it was killed"
                )

    # The end

    def _fault(self, kind: FaultKind, cause: str | None) -> None:
        """Set the latch now. The caller hears once the exit status and the last words are known."""
        if not self.error:
            self._end(SessionFault(cause or "the actor died", kind=kind), explain=cause is None)

    def close(self, reason: str = "the session is closed") -> None:
        if not self.error:
            self._end(PrismError(reason), explain=False)

    def _end(self, error: PrismError, *, explain: bool) -> None:
        self.error = error
        with suppress(psutil.Error):
            if self._process:
                self._process.send_signal(signal.SIGKILL)
        for worker in self._workers:
            worker.cancel()
        self._around.background.start(lambda: self._bury(explain))

    async def _bury(self, explain: bool) -> None:
        reaped, code = anyio.Event(), None

        async def reap() -> None:
            nonlocal code
            code = await self.loader.reap(self.pid)
            reaped.set()
            await self.changed.until(lambda: self.released)
            self._on_gone(self)

        self._around.background.start(reap)
        with anyio.move_on_after(0.5):  # a stalled loader must not delay the news
            await reaped.wait()
        if isinstance(self.error, SessionFault):
            cause, kind = self.error.cause, self.error.kind
            if explain:
                cause = f"the actor {describe_exit(code)}"
                kind = "killed" if code == -signal.SIGKILL else "crashed"
            self.error = SessionFault(cause, self._stderr.close(), kind)
            log().error("session_fault", session=self.session, pid=self.pid, cause=cause)
        self.release()

    def release(self) -> None:
        """Close the host's ends, and fail the call in hand."""
        self._channel.close()
        self._stderr.close()
        self._page.release()
        self._map.close()
        self.released = True
        if exchange := self.exchange:
            exchange.error = self.failure()
            self._conclude(exchange, None)
        self._around.memory.settle(self, 0)
        self.changed.notify()
