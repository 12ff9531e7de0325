"""One reply of an engine. The event loop's thread reads it from the session, and the caller's thread gets its text."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeAlias

import anyio

from prism.actors.session import Session
from prism.actors.stream import Stream
from prism.engine.loop_thread import LoopThread, items_until_done
from prism.errors import PrismError
from prism.options.calls import CallOptions
from prism.replies import ReasoningDelta, Reply, TextDelta

TokenCallback: TypeAlias = Callable[[str, bool], object]
"""Receives each piece of text, and whether that is reasoning. A true result ends the reply."""


class RunningReply:
    """Makes one call on a session, for a caller that blocks.

    The stream is read no further than the callback has got, though the actor may run ahead. So the session itself cuts
    a cancelled reply back to what was delivered, and rolls back a reply whose callback raises.
    """

    def __init__(self, loop_thread: LoopThread[Any], session: Session, on_token: TokenCallback | None) -> None:
        self._loop_thread = loop_thread
        self._session = session
        self._on_token = on_token
        # None wakes the caller's thread after a `cancel`.
        self._pieces: SimpleQueue[TextDelta | ReasoningDelta | Future[Any] | None] = SimpleQueue()
        self._piece_delivered = asyncio.Event()
        self._cancelled = False
        self._stream: Stream | None = None
        self._scope: anyio.CancelScope | None = None

    # In any thread

    def cancel(self) -> None:
        """End the reply and keep what was delivered. It takes no lock, so even a signal handler may call it."""
        self._cancelled = True
        self._pieces.put(None)

    # In the caller's thread

    def run(self, prompt: list[int], options: CallOptions) -> Reply:
        """Generate the reply, and pass each piece of it to the callback."""
        reading = self._loop_thread.start(self._read(prompt, options))
        try:
            for piece in items_until_done(self._pieces, reading):
                if piece is None:
                    self._loop_thread.call_soon(self._stop_if_cancelled)
                else:
                    self._deliver(piece)
        except BaseException:
            self._loop_thread.call(self._roll_back())
            wait([reading])  # the session is busy until then
            raise
        return reading.result()

    def _deliver(self, piece: TextDelta | ReasoningDelta) -> None:
        assert self._on_token is not None
        if self._on_token(piece.text, isinstance(piece, ReasoningDelta)):
            self._cancelled = True
        self._loop_thread.call_soon(self._piece_delivered.set)

    # In the event loop's thread

    async def _read(self, prompt: list[int], options: CallOptions) -> Reply:
        with anyio.CancelScope() as self._scope:
            if self._session.fault:  # the prompt is the whole conversation, so nothing was lost with the actor
                await self._session.reset(keep_history=True)  # which keeps the random state too
            async with self._session.stream_complete(prompt, **options) as self._stream:
                self._stop_if_cancelled()
                async for event in self._stream:
                    if self._on_token and isinstance(event, TextDelta | ReasoningDelta):
                        await self._hand_over(event)
            return self._stream.reply
        raise PrismError("the reply was rolled back")

    async def _hand_over(self, piece: TextDelta | ReasoningDelta) -> None:
        self._piece_delivered.clear()
        self._pieces.put(piece)
        await self._piece_delivered.wait()
        self._stop_if_cancelled()

    def _stop_if_cancelled(self) -> None:
        if self._cancelled and self._stream:
            self._stream.stop()

    async def _roll_back(self) -> None:
        assert self._scope is not None  # the loop starts its tasks in order, so `_read` has begun
        self._scope.cancel()
