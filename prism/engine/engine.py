"""`Engine`: one model and one conversation, behind calls that block."""

import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, Self

from prism.actors.loader_handle import fetch
from prism.actors.protocol import Fetch
from prism.actors.session import Session
from prism.actors.supervisor import Supervisor
from prism.actors.tasks import Background
from prism.engine.loop_thread import LoopThread, Watcher
from prism.engine.reports import EngineInfo, EngineStats
from prism.engine.settings import Settings, load_options
from prism.engine.turn import Listener, Turn
from prism.errors import ContextOverflow, ModelError, PrismError, RejectedInput, SessionBusy
from prism.messages import as_messages, with_system
from prism.options.calls import CallOptions
from prism.replies import Reply
from prism.status import ProgressCallback


class ConversationFull(ContextOverflow):
    def __str__(self) -> str:
        return f"{super().__str__()}; reset the conversation, or send less"


def _text(text: object) -> str:
    if not isinstance(text, str):
        raise RejectedInput(f"text must be a str, not a {type(text).__name__}")
    return text


def _shared_end(one: list[int], other: list[int]) -> list[int]:
    pairs = enumerate(zip(reversed(one), reversed(other), strict=False))
    return one[len(one) - next((length for length, (mine, theirs) in pairs if mine != theirs), len(one)) :]


class Engine:
    """For scripts and notebooks. Any thread may call it, and calls wait for each other. `docs/engine.md` explains it.

    Load options come as text, such as `"threads=4; max_context=4096"`, or as keywords. Loading raises `RejectedInput`
    or `ModelError`. A turn that raises changes nothing, and the engine stays usable even after a `SessionFault`.
    """

    def __init__(
        self, model: str | os.PathLike[str], options: str = "", *, progress: Watcher | None = None, **keywords: object
    ) -> None:
        given = load_options(options, keywords)
        max_context = given.pop("max_context", None)

        @asynccontextmanager
        async def opening(report: ProgressCallback) -> AsyncIterator[tuple[Supervisor, Session]]:
            async with Supervisor(model, progress=report, **given) as supervisor, supervisor.session() as session:
                yield supervisor, session

        self._loop_thread = LoopThread(opening, progress)
        self._supervisor, self._session = self._loop_thread.held
        self._context = min(self._supervisor.info.context, max_context or self._supervisor.info.context)
        self._settings, self._stats, self._turn = Settings(), EngineStats(), Turn()
        self._tokens: list[int] = []
        self._replies = 0  # since the random stream started
        self._pid, self._lock, self._busy, self._closed = os.getpid(), threading.RLock(), False, False

    @staticmethod
    def download(
        model: str | os.PathLike[str],
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        progress: Watcher | None = None,
    ) -> Path:
        """The model's GGUF file, found in the cache or else fetched."""
        request = Fetch(os.fspath(model), os.fspath(cache_dir) if cache_dir else None, None, runnable=False)

        @asynccontextmanager
        async def fetching(report: ProgressCallback) -> AsyncIterator[Path]:
            await (background := Background()).open()
            try:
                yield Path(await fetch(request, background, report))
            finally:
                await background.close()

        (loop_thread := LoopThread(fetching, progress)).close()
        if not loop_thread.held.is_file():
            raise ModelError(f"{model}: there is no such file or folder")
        return loop_thread.held

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Reap every process. An engine that is collected does the same."""
        if os.getpid() == self._pid:
            with self._exclusive(even_closed=True):
                self._closed = True
                self._loop_thread.close()

    @contextmanager
    def _exclusive(self, *, even_closed: bool = False) -> Iterator[None]:
        if os.getpid() != self._pid:
            raise PrismError("this engine belongs to the process that this one was forked from; load another")
        with self._lock:
            if self._busy:
                raise SessionBusy("a callback may cancel its engine's reply, but may make no other call on the engine")
            if self._closed and not even_closed:
                raise PrismError("the engine is closed")
            try:
                self._busy = True
                yield
            finally:
                self._busy = False

    @property
    def info(self) -> EngineInfo:
        with self._exclusive():
            return EngineInfo.of(self._supervisor.info, self._session.pid)

    @property
    def stats(self) -> EngineStats:
        """Of the last turn that finished or was cancelled."""
        with self._exclusive():
            return self._stats

    def set(self, key: str, value: str | float | None) -> None:
        """Change `system`, `think`, `max_tokens`, `temperature`, `top_k`, `top_p` or `seed`."""
        with self._exclusive():
            settings = self._settings.changed(key, value)
            if settings.randomness != self._settings.randomness:
                self._replies = 0
            self._settings = settings

    def send(self, text: str, on_token: Listener | None = None) -> Reply:
        """Add a user's turn through the chat template, and the reply to it."""
        return self._reply(self._chat_tokens, _text(text), on_token, parse=True)

    def extend(self, text: str, on_token: Listener | None = None) -> Reply:
        """Append text to the conversation, with no template, and continue it."""
        # Parsing takes the text for a chat prompt, which could open the reasoning or cost the reply its first space.
        parse = not _text(text).rstrip().endswith("<think>") and self._supervisor.info.reasons
        return self._reply(self._raw_tokens, text, on_token, parse=parse)

    def cancel(self) -> None:
        """End the running reply, which keeps what was said. This never waits."""
        self._turn.cancel()

    def reset(self) -> None:
        """Start a new conversation. The settings, the statistics and the random state stay."""
        with self._exclusive():
            self._loop_thread.call(self._session.reset())
            self._tokens = []

    async def _chat_tokens(self, text: str) -> list[int]:
        tokenize, turn = self._supervisor.tokenize, [{"role": "user", "content": text}]
        think = self._settings.think and self._supervisor.info.reasons
        if not self._tokens:
            return await tokenize(with_system(self._settings.system_prompt(), as_messages(turn)), think=think)
        # What the template puts after a reply is what two conversations share that differ only in that reply.
        ask = {"role": "user", "content": "?"}
        talks = ([ask, {"role": "assistant", "content": reply}, *turn] for reply in "a0")
        return _shared_end(*[await tokenize(talk, think=think) for talk in talks])

    async def _raw_tokens(self, text: str) -> list[int]:
        if not text:
            raise RejectedInput("the text is empty, so it gives no tokens")
        tokenize = self._supervisor.tokenize
        if not self._tokens:
            return self._supervisor.info.opening_tokens + await tokenize(text)
        # SentencePiece puts a space before a text. After a line break, which joins with nothing there, it does not.
        lead, whole = await tokenize("\n"), await tokenize(f"\n{text}")
        return whole[len(lead) :] if whole[: len(lead)] == lead else await tokenize(text)

    def _reply(
        self,
        tokenize: Callable[[str], Coroutine[Any, Any, list[int]]],
        text: str,
        listener: Listener | None,
        *,
        parse: bool,
    ) -> Reply:
        with self._exclusive():
            self._turn = Turn()
            prompt = self._tokens + (new := self._loop_thread.call(tokenize(text)))
            if (room := self._context - len(prompt)) < 0:
                raise ConversationFull(len(prompt), self._context)
            options = self._settings.sampling(self._replies)
            options.update(CallOptions(max_tokens=min(room, self._settings.max_tokens), parse=parse))
            reply = self._turn.run(self._loop_thread, self._session, prompt, options, listener)
            self._tokens, self._replies = prompt + reply.token_ids, self._replies + 1
            self._stats = EngineStats.of(reply.stats, len(new))
            return reply
