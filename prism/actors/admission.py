"""A limited number of seats, with a bounded first-come queue."""

from collections import deque

import anyio

from prism.actors.log import log
from prism.errors import Overloaded, PrismError


class Seats:
    def __init__(self, count: int, max_queue: int) -> None:
        self.count, self.taken, self._max_queue = count, 0, max_queue
        self.queue: deque[anyio.Event] = deque()
        self._closed = False

    async def take(self) -> None:
        if self.taken < self.count:
            self.taken += 1
            return
        if len(self.queue) >= self._max_queue:
            log().warning("overloaded", short_of="sessions")
            raise Overloaded(f"all {self.count} sessions are in use, and {len(self.queue)} callers are waiting")
        self.queue.append(turn := anyio.Event())
        try:
            await turn.wait()
        except BaseException:
            if turn.is_set():
                self.give_back()
            else:
                self.queue.remove(turn)
            raise
        if self._closed:
            raise PrismError("the supervisor is closed")

    def give_back(self) -> None:
        if self.queue:
            self.queue.popleft().set()  # the seat passes straight on, so no newcomer can jump the queue
        else:
            self.taken -= 1

    def close(self) -> None:
        self._closed = True
        while self.queue:
            self.queue.popleft().set()
