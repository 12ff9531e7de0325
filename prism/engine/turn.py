"""One reply of an engine: made in the loop's thread, and read in the caller's."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeAlias

import msgspec

from prism.actors.session import Session
from prism.actors.stream import Stream
from prism.engine.loop_thread import LoopThread, relayed
from prism.options.calls import CallOptions
from prism.replies import Event, ReasoningDelta, Reply, TextDelta, joined

Listener: TypeAlias = Callable[[str, bool], object]
"""It gets each piece of text, and whether that is reasoning. A true result ends the reply."""


class Turn:
    """The actor runs ahead of the listener, so a cancelled reply is cut back to what the listener has heard."""

    def __init__(self) -> None:
        self._news: SimpleQueue[tuple[TextDelta | ReasoningDelta, int] | Future[Any] | None] = SimpleQueue()
        self._events: Stream | None = None
        self._cancelled = False

    def cancel(self) -> None:
        """It takes no lock, so any thread or signal handler may call it."""
        self._cancelled = True
        self._news.put(None)

    async def _obey(self) -> None:
        if self._cancelled and self._events:
            self._events.stop()

    async def _make(self, session: Session, prompt: list[int], options: CallOptions) -> Reply:
        if session.fault:  # the prompt is the whole conversation, so nothing was lost with the actor
            await session.reset()
        async with session.stream_complete(prompt, **options) as self._events:
            await self._obey()
            async for event in self._events:
                assert isinstance(event, TextDelta | ReasoningDelta)
                self._news.put((event, self._events.generated_tokens))
        return self._events.reply

    def run(
        self,
        loop_thread: LoopThread[Any],
        session: Session,
        prompt: list[int],
        options: CallOptions,
        listener: Listener | None,
    ) -> Reply:
        heard: list[Event] = []
        count, work = 0, loop_thread.start(self._make(session, prompt, options))
        try:
            for news in relayed(self._news, work):
                if news is None or self._cancelled:
                    break
                event, count = news
                heard.append(event)
                if listener and listener(event.text, isinstance(event, ReasoningDelta)):
                    self.cancel()
        finally:
            if not work.done():
                self.cancel()
                loop_thread.call(self._obey())
                wait([work])
        reply = work.result()
        if not self._cancelled:
            return reply
        stats = msgspec.structs.replace(
            reply.stats,
            prompt_tokens=len(prompt),
            generated_tokens=count,
            reasoning_tokens=min(count, reply.stats.reasoning_tokens),
            context_tokens=len(prompt) + count,
        )
        return joined(heard, reply.token_ids[:count], "cancelled", stats)
