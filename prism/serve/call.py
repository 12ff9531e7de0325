"""One request, as its handler sees it."""

import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TypeAlias, TypeVar

import anyio
import msgspec
from starlette.requests import Request
from starlette.types import Message, Send

from prism.errors import SessionFault
from prism.replies import Event, Reply
from prism.serve.backend import Events
from prism.serve.service import Service

T = TypeVar("T")
R = TypeVar("R")
Listener: TypeAlias = Callable[[Event, Events], Awaitable[None]]

_PIECE_BYTES = 64 << 10
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold tokens back
}


def sse(data: object, name: str = "") -> bytes:
    """A server-sent event. Some clients cut lines wherever Unicode has a line break, so those are escaped too."""
    text = msgspec.json.encode(data)
    if not text.isascii():
        for character in "\x85\u2028\u2029":
            text = text.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"event: %s\ndata: %s\n\n" % (name.encode(), text) if name else b"data: %s\n\n" % text


class Call:
    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self.service, self.backend, self.request = service, service.backend, request
        self._send_to_client = send
        self.id, self.began = secrets.token_hex(12), time.perf_counter()
        self.tenant = ""
        self.is_admin = False
        self.started = self.is_stream = self.ended = False

    def salt(self, chosen: str | None) -> str:
        return self.tenant if chosen is None else f"{self.tenant}:{chosen}"

    def owns(self, salt: str | None) -> bool:
        """Whether `salt` was made for this caller's key."""
        return salt is not None and salt.partition(":")[0] == self.tenant

    async def _send(self, message: Message) -> None:
        with self.service.capacity.waiting_for_client(self.id):
            await self._send_to_client(message)

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.started = True
        pairs = [(name.encode(), value.encode()) for name, value in {**headers, "x-request-id": self.id}.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def respond(self, body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> None:
        """The whole response: bytes, or anything else as JSON."""
        data = body if isinstance(body, bytes) else msgspec.json.encode(body)
        self.service.capacity.hold(self.id, len(data))  # the work is done, so it is sent even if it does not fit
        usual = {"content-type": "application/json", "x-content-type-options": "nosniff"}
        await self._start(status, {**usual, "content-length": str(len(data)), **(headers or {})})
        # In pieces, so that a reply that nobody reads stays in this request, which is counted and can be ended.
        starts = range(0, len(data), _PIECE_BYTES)
        for start in starts[:-1]:
            await self.write(data[start : start + _PIECE_BYTES])
        await self.write(data[starts[-1] :], last=True)

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Headers wait for a stream's first event, so whatever goes wrong before it is a plain HTTP error."""
        if not self.started:
            self.is_stream = True
            await self._start(200, _STREAM_HEADERS)
        self.ended = last
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def generate(self, stream: AbstractAsyncContextManager[Events], listener: Listener | None = None) -> Reply:
        """Run one reply to its end. It is read as a stream even if the client wants none, so that metrics are live."""
        metrics, counted, last = self.service.metrics, 0, self.began
        try:
            async with stream as events:
                async for event in events:
                    now = time.perf_counter()
                    if listener:
                        await listener(event, events)
                    if fresh := events.generated_tokens - counted:
                        if counted:
                            for _ in range(fresh):
                                metrics.token_gap.observe((now - last) / fresh)
                        else:
                            metrics.first_token.observe(now - last)
                        metrics.generated_tokens += fresh
                        counted, last = counted + fresh, now
        except SessionFault as fault:
            metrics.faults[fault.kind] += 1
            raise
        stats = events.reply.stats
        metrics.generated_tokens += stats.generated_tokens - counted
        metrics.prompt_tokens += stats.prompt_tokens
        metrics.cached_tokens += stats.cached_tokens
        metrics.inference_secs += stats.prefill_secs + stats.decode_secs
        metrics.queue.observe(stats.queue_secs)
        return events.reply

    async def side_by_side(self, work: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
        """A batch takes no more sessions than there are, so that its size alone cannot fill the queue."""
        results: dict[int, R] = {}
        waiting = enumerate(items)

        async def take_turns() -> None:
            for index, item in waiting:
                results[index] = await work(item)

        async with anyio.create_task_group() as group:
            for _ in range(min(len(items), self.backend.info.max_sessions) - 1):
                group.start_soon(take_turns)
            await take_turns()
        return [results[index] for index in range(len(items))]
