"""The host's handle on one inference actor. Whatever an actor sends is checked, and any doubt ends it."""

import itertools
import mmap
import signal
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio
import msgspec
import psutil

from prism.actors import protocol
from prism.actors.links import Channel, StderrTail, describe_exit
from prism.actors.loader_handle import LoaderHandle
from prism.actors.log import log
from prism.actors.memory import MemoryBudget
from prism.actors.protocol import Delta, Failed, FromActor, Generate, Outcome, ProtocolError, Request, frame
from prism.actors.tasks import TICK_SECONDS, Background, Deadline, Notifier
from prism.errors import FaultKind, Overloaded, PrismError, RejectedInput, SessionFault

BUFFERED_EVENTS = 64
GRACE_SECONDS = 1.0  # from the cancel flag to the kill
_EVENTS_PER_TOKEN = 4  # on average, at most
# Two kinds of work neither see the cancel flag nor show progress, so they get extra time.
_SECONDS_PER_BYTE = 4e-6  # to tokenize a request
_VOCABULARY_SECONDS = 5.0  # to index the vocabulary, in an actor's first constrained call
_UNREAD_SECONDS = 1.0  # after which the cache of an unread stream counts as idle


@dataclass(frozen=True)
class ActorServices:
    """What a supervisor's actors have in common."""

    background: Background
    memory: MemoryBudget
    hang_timeout: float
    context: int


class ActorLinks(NamedTuple):
    """The host's ends of what joins it to one actor."""

    connection: socket.socket
    stderr: int
    page: mmap.mmap


@dataclass(eq=False)
class Exchange:
    """One request, and what has come back."""

    request: Request
    deadline: Deadline
    unresponsive_seconds: float  # for which the actor may rightly show no progress
    events: deque[Delta] = field(default_factory=deque)
    outcome: Outcome | None = None
    error: PrismError | None = None
    accepted: bool = False
    stopping: bool = False  # the caller wants the reply ended, but kept
    cancelled: bool = False
    changed: Notifier = field(default_factory=Notifier)
    event_count: int = 0
    grants: int = 0
    queue_secs: float = 0.0

    @property
    def is_constrained(self) -> bool:
        """Whether the request is for a reply under a constraint."""
        return isinstance(self.request, Generate) and self.request.options.is_constrained


class Actor:
    """Sends one request at a time to an actor, watches its progress, and kills it if it misbehaves."""

    def __init__(
        self,
        pid: int,
        loader: LoaderHandle,
        links: ActorLinks,
        services: ActorServices,
        on_gone: Callable[["Actor"], None],
    ) -> None:
        self.pid = pid
        self.loader = loader
        self._services = services
        self._on_gone = on_gone
        self.session: int | None = None  # for the log
        self.error: PrismError | None = None  # why it serves no more
        self.exchange: Exchange | None = None
        self.started = False
        self.released = False  # whether the host has closed its links
        self._has_had_constraint = False
        self.changed = Notifier()
        self.call_began = 0.0
        self._process: psutil.Process | None = None
        with suppress(psutil.Error):
            self._process = psutil.Process(pid)  # unlike a bare pid, it cannot come to mean another process
        self._channel: Channel[FromActor] = Channel(links.connection, FromActor)
        self._stderr = StderrTail(links.stderr, services.background)
        self._map = links.page
        self._page = memoryview(links.page).cast("q")
        self._outbox: deque[bytes] = deque()
        self._call_numbers = itertools.count(1)
        self._call_number = 0
        self._unread_seconds = 0.0  # for which the buffer of events has been full
        self._memory_asked_at = 0.0
        self._watcher = anyio.CancelScope()
        self._io_tasks = [services.background.start(work) for work in (self._read, self._write)]

    @property
    def fault(self) -> SessionFault | None:
        """The fault that ended it, if one did."""
        return self.error if isinstance(self.error, SessionFault) else None

    def counter(self, word: int) -> int:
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
            request = msgspec.structs.replace(request, blocks=self._services.memory.held.get(self, 0))
        data = protocol.request_frame(request)
        self.exchange = exchange = Exchange(request, deadline, len(data) * _SECONDS_PER_BYTE)
        if exchange.is_constrained and not self._has_had_constraint:
            exchange.unresponsive_seconds += _VOCABULARY_SECONDS
        exchange.queue_secs = deadline.elapsed
        self._call_number = next(self._call_numbers)
        self.call_began = anyio.current_time()
        self._unread_seconds = 0.0
        self._send(data)
        self._watcher = self._services.background.start(lambda: self._watch(exchange))
        return exchange

    def cancel(self, exchange: Exchange) -> None:
        """Set the flag and return. The watcher kills an actor that does not obey."""
        exchange.events.clear()
        if exchange is self.exchange and not exchange.cancelled and not self.error:
            exchange.cancelled = True
            self._unread_seconds = 0.0
            self._page[protocol.CANCELLED_CALL] = self._call_number
            self._send(frame(protocol.Wake()))
            self._services.memory.release(self)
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
    def is_idle(self) -> bool:
        """Whether its KV cache may be dropped without holding up a reader."""
        return self.exchange is None or self._unread_seconds >= _UNREAD_SECONDS

    def grant(self, blocks: int) -> None:
        """Let it hold this many blocks of KV cache in all."""
        if self.exchange:
            if not self.exchange.grants:  # only the wait before the call begins is time in a queue
                self.exchange.queue_secs += anyio.current_time() - self._memory_asked_at
            self.exchange.grants += 1
        self._send(frame(protocol.Grant(blocks)))

    def evict(self) -> None:
        """Make it drop its KV cache."""
        log().debug("cache_dropped", session=self.session)
        self._send(frame(protocol.Evict()))

    # Background work

    def _send(self, data: bytes) -> None:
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
                    await self._handle(message)
                elif frames.buffer and self.started and not self.exchange:
                    raise ProtocolError("bytes while idle")
                else:
                    await self._channel.read()
        except EOFError:
            self._fault("crashed", None)
        except ProtocolError as error:
            self._fault("protocol", f"the actor broke the protocol with {error}, so it was killed")

    async def _handle(self, message: FromActor) -> None:
        exchange = self.exchange
        generating = exchange is not None and isinstance(exchange.request, Generate)
        most_events = _EVENTS_PER_TOKEN * (self._services.context + 1)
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
            case Delta() if exchange and generating and exchange.event_count < most_events:
                exchange.event_count += 1
                if not exchange.cancelled:
                    exchange.events.append(message)
                    exchange.changed.notify()
                    await exchange.changed.until(lambda: len(exchange.events) < BUFFERED_EVENTS)
            case protocol.Need() if exchange and generating:
                self._need(exchange, message)
            case protocol.Finished() if exchange and generating:
                self._has_had_constraint |= exchange.is_constrained
                self._end_exchange(exchange, message, message.blocks)
            case protocol.Tokens() if exchange and not generating and len(message.packed) % 4 == 0:
                self._end_exchange(exchange, message)
            case protocol.Cancelled() if exchange and exchange.cancelled:
                self._end_exchange(exchange, message)
            case Failed() if exchange:
                self._end_exchange(exchange, message)
            case _:
                raise ProtocolError(f"{type(message).__name__} out of turn")

    def _need(self, exchange: Exchange, need: protocol.Need) -> None:
        self._memory_asked_at = anyio.current_time()
        try:
            if not exchange.cancelled:
                has_begun = exchange.grants or exchange.event_count
                self._services.memory.want(self, need.blocks, may_refuse=not has_begun)
        except (Overloaded, RejectedInput) as error:
            if isinstance(error, Overloaded):
                log().warning("overloaded", session=self.session, short_of="memory")
            exchange.error = error
            self.cancel(exchange)

    def _end_exchange(self, exchange: Exchange, outcome: Outcome | None, blocks: int | None = None) -> None:
        exchange.outcome = outcome
        self.exchange = None
        self._watcher.cancel()
        self._services.memory.release(self, keep=blocks)
        exchange.changed.notify()
        self.changed.notify()

    async def _watch(self, exchange: Exchange) -> None:
        """Count ticks rather than time, so that a pause of the host or the machine is not held against the actor."""
        progress = -1
        stalled_seconds = 0.0
        cancelled_seconds = 0.0
        while True:
            tick = TICK_SECONDS if exchange.cancelled else min(TICK_SECONDS, exchange.deadline.remaining)
            await anyio.sleep(tick)
            if exchange is not self.exchange or self.error:
                return
            # A sleep can end early, and a reply that was cut short then would pass for one that was in time.
            if not exchange.cancelled and not exchange.deadline.remaining:
                if self.end_if_stopped():
                    return
                self.cancel(exchange)
            earlier_progress = progress
            progress = self._page[protocol.PROGRESS]
            stalled_seconds = stalled_seconds + tick if progress == earlier_progress else 0.0
            if exchange.cancelled:
                cancelled_seconds += tick
            is_unread = len(exchange.events) >= BUFFERED_EVENTS
            self._unread_seconds = self._unread_seconds + tick if is_unread else 0.0
            if self._unread_seconds >= _UNREAD_SECONDS:
                self._services.memory.balance()
            else:
                self._fault_if_hung(exchange, stalled_seconds, cancelled_seconds)

    def _fault_if_hung(self, exchange: Exchange, stalled_seconds: float, cancelled_seconds: float) -> None:
        allowance = exchange.unresponsive_seconds
        if cancelled_seconds > GRACE_SECONDS + allowance:
            cause = f"the actor hung: it ignored a cancellation for {cancelled_seconds:.1f} s, so it was killed"
            self._fault("hung", cause)
        elif stalled_seconds > self._services.hang_timeout + allowance and not self._unread_seconds:
            cause = f"the actor hung or was stopped: it made no progress for {stalled_seconds:.1f} s, so it was killed"
            self._fault("hung", cause)

    # The end

    def _fault(self, kind: FaultKind, cause: str | None) -> None:
        """Set the latch now. The caller hears once the exit status and the stderr are known.

        With no `cause`, the actor has ended by itself, and its exit status will give the cause and the kind.
        """
        if not self.error:
            self._end(SessionFault(cause or "the actor died", kind=kind), has_exited=cause is None)

    def close(self, reason: str = "the session is closed") -> None:
        """Kill the actor without a fault. A running call fails with `reason`."""
        if not self.error:
            self._end(PrismError(reason), has_exited=False)

    def _end(self, error: PrismError, *, has_exited: bool) -> None:
        self.error = error
        with suppress(psutil.Error):
            if self._process:
                self._process.send_signal(signal.SIGKILL)
        for task in self._io_tasks:
            task.cancel()
        self._services.background.start(lambda: self._reap_and_report(has_exited))

    async def _reap_and_report(self, has_exited: bool) -> None:
        reaped = anyio.Event()
        code = None

        async def reap() -> None:
            nonlocal code
            code = await self.loader.reap(self.pid)
            reaped.set()
            await self.changed.until(lambda: self.released)
            self._on_gone(self)

        self._services.background.start(reap)
        with anyio.move_on_after(0.5):  # a stalled loader must not delay the error
            await reaped.wait()
        if self.fault:
            cause = self.fault.cause
            kind = self.fault.kind
            if has_exited:
                cause = f"the actor {describe_exit(code)}"
                kind = "killed" if code == -signal.SIGKILL else "crashed"
            self.error = SessionFault(cause, self._stderr.close(), kind)
            log().error("session_fault", session=self.session, pid=self.pid, cause=cause)
        self.release()

    def release(self) -> None:
        """Close the host's ends, and fail the running call."""
        self._channel.close()
        self._stderr.close()
        self._page.release()
        self._map.close()
        self.released = True
        if exchange := self.exchange:
            exchange.error = self.failure()
            self._end_exchange(exchange, None)
        self._services.memory.release(self, keep=0)
        self.changed.notify()
