"""An event loop in a thread of its own, for callers that block. Their callbacks still run on their own threads."""

import asyncio
import signal
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from contextvars import Context
from queue import SimpleQueue
from typing import Any, Generic, TypeAlias, TypeVar

from prism.errors import PrismError
from prism.status import Progress, ProgressCallback

T = TypeVar("T")
R = TypeVar("R")

Watcher: TypeAlias = Callable[[Progress], object]
"""It hears of a download's progress. A true result cancels the download."""

_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


def relayed(news: "SimpleQueue[T | Future[Any]]", work: Future[Any]) -> Iterator[T]:
    """What `work` puts in the queue, until it is done."""
    work.add_done_callback(news.put)
    while not isinstance(item := news.get(), Future):
        yield item


async def _hold(resource: AbstractAsyncContextManager[T], opened: Future[T]) -> None:
    try:
        async with resource as value:
            opened.set_result(value)
            await asyncio.Event().wait()
    except Exception as error:
        opened.set_exception(error)
        await asyncio.Event().wait()  # the loop must be there to hear of its end


def _run(loop: asyncio.AbstractEventLoop, holding: asyncio.Task[None]) -> None:
    # The host's signals belong to the host's threads, and a write to a dead actor must not raise SIGPIPE in it.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _CRASHES)
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(asyncio.wait([holding]))


class LoopThread(Generic[T]):
    """Holds a resource open, as `held`, until this is closed or collected."""

    def __init__(self, opening: Callable[[ProgressCallback], AbstractAsyncContextManager[T]], watch: Watcher | None):
        news: SimpleQueue[Progress | Future[Any]] = SimpleQueue()
        opened: Future[T] = Future()
        self._loop = asyncio.new_event_loop()
        # An empty context, since the caller's may say that another async library is running.
        holding = self._loop.create_task(_hold(opening(news.put), opened), context=Context())
        self._thread = threading.Thread(target=_run, args=(self._loop, holding), name="prism-engine", daemon=True)
        self._thread.start()
        self._end = weakref.finalize(self, lambda: holding.get_loop().call_soon_threadsafe(holding.cancel))
        self._end.atexit = False  # the children end with the host in any case
        try:
            for step in relayed(news, opened):
                if watch and step.stage == "download" and watch(step):
                    raise PrismError("the download was cancelled; a later call resumes it")
            self.held = opened.result()
        except BaseException:
            self.close()
            raise

    def start(self, work: Coroutine[Any, Any, R]) -> Future[R]:
        return Context().run(asyncio.run_coroutine_threadsafe, work, self._loop)

    def call(self, work: Coroutine[Any, Any, R]) -> R:
        future = self.start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C must not leave it running

    def close(self) -> None:
        self._end()
        self._thread.join()
