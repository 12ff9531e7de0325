"""Admission: a limit on how many callers hold a session at once, with a bounded first-come queue for the rest."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from prism.actors.log import log
from prism.actors.tasks import Deadline
from prism.errors import Overloaded, PrismError


class Admission:
    """A fair semaphore that refuses callers once its queue is full."""

    def __init__(self, limit: int, max_queue: int) -> None:
        self._limit = limit
        self._max_queue = max_queue
        self._in_use = 0
        self._queue: deque[anyio.Event] = deque()
        self._closed = False

    @property
    def free(self) -> int:
        """How many more callers could be admitted without waiting."""
        return self._limit - self._in_use

    @property
    def queued(self) -> int:
        """How many callers are waiting."""
        return len(self._queue)

    @asynccontextmanager
    async def admitted(self, deadline: Deadline) -> AsyncIterator[None]:
        """Count the caller against the limit for the block. Raises `Overloaded` or `DeadlineExceeded`."""
        with deadline.enforced():
            await self._acquire()
        try:
            yield
        finally:
            self._release()

    async def _acquire(self) -> None:
        if self.free > 0:
            self._in_use += 1
            return
        if self.queued >= self._max_queue:
            log().warning("overloaded", short_of="sessions")
            raise Overloaded(f"all {self._limit} sessions are in use, and {self.queued} callers are waiting")
        admitted = anyio.Event()
        self._queue.append(admitted)
        try:
            await admitted.wait()
        except BaseException:
            if admitted.is_set():
                self._release()
            else:
                self._queue.remove(admitted)
            raise
        if self._closed:
            raise PrismError("the supervisor is closed")

    def _release(self) -> None:
        if self._queue:
            self._queue.popleft().set()  # the count stays as it is, so that no newcomer gets in first
        else:
            self._in_use -= 1

    def close(self) -> None:
        """Fail every caller that is waiting."""
        self._closed = True
        while self._queue:
            self._queue.popleft().set()
