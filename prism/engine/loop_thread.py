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

DownloadCallback: TypeAlias = Callable[[Progress], object]
"""Receives a download's progress. A true result cancels the download."""

_CRASH_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


def items_until_done(queue: "SimpleQueue[T | Future[Any]]", work: Future[Any]) -> Iterator[T]:
    """Yield what `work` puts in the queue, until it is done."""
    work.add_done_callback(queue.put)
    while True:
        item = queue.get()
        if isinstance(item, Future):
            return
        yield item


async def _keep_open(resource: AbstractAsyncContextManager[T], opened: Future[T]) -> None:
    """Runs until it is cancelled, even after a failure, so that `close` always finds the loop running."""
    try:
        async with resource as value:
            opened.set_result(value)
            await asyncio.Event().wait()
    except Exception as error:
        opened.set_exception(error)
        await asyncio.Event().wait()


def _run_loop(loop: asyncio.AbstractEventLoop, main_task: asyncio.Task[None]) -> None:
    # The host's signals belong to the host's threads, and a write to a dead actor must not raise SIGPIPE in it.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _CRASH_SIGNALS)
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(asyncio.wait([main_task]))


class LoopThread(Generic[T]):
    """Keeps an asynchronous context manager open in its own thread, until this is closed or garbage-collected.

    `open_resource` makes that context manager, given a function to report its progress to.
    """

    resource: T
    """The value that the context manager gave."""

    def __init__(
        self,
        open_resource: Callable[[ProgressCallback], AbstractAsyncContextManager[T]],
        on_download: DownloadCallback | None,
    ) -> None:
        steps: SimpleQueue[Progress | Future[Any]] = SimpleQueue()
        opened: Future[T] = Future()
        loop = asyncio.new_event_loop()
        # An empty context, since the caller's may say that another async library is running.
        main_task = loop.create_task(_keep_open(open_resource(steps.put), opened), context=Context())
        self._loop = loop
        self._thread = threading.Thread(target=_run_loop, args=(loop, main_task), name="prism-engine", daemon=True)
        self._thread.start()
        self._cancel_main_task = weakref.finalize(self, lambda: loop.call_soon_threadsafe(main_task.cancel))
        self._cancel_main_task.atexit = False  # the children end with the host in any case
        try:
            for step in items_until_done(steps, opened):
                if on_download and step.stage == "download" and on_download(step):
                    raise PrismError("the download was cancelled; a later call resumes it")
            self.resource = opened.result()
        except BaseException:
            self.close()
            raise

    def start(self, work: Coroutine[Any, Any, R]) -> Future[R]:
        """Start a coroutine in the loop, and return at once."""
        return Context().run(asyncio.run_coroutine_threadsafe, work, self._loop)

    def call(self, work: Coroutine[Any, Any, R]) -> R:
        """Run a coroutine in the loop, and wait for its result."""
        future = self.start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C must not leave it running

    def call_soon(self, function: Callable[[], object]) -> None:
        """Have the loop call a function, and return at once."""
        self._loop.call_soon_threadsafe(function, context=Context())

    def close(self) -> None:
        """Close the resource, and wait for the thread to end."""
        self._cancel_main_task()
        self._thread.join()
