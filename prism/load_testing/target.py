"""What a test needs of the thing that it loads, and one request as both of them see it."""

import hashlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Protocol

import anyio

from prism.errors import PrismError
from prism.load_testing.report import Request
from prism.load_testing.work import Turn


class ServerError(PrismError):
    """A request to a URL failed. `kind` is what the report counts it as."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind, self.message = kind, message

    def __str__(self) -> str:
        return self.message


@dataclass(eq=False, slots=True)
class Call:
    """Its moments are `perf_counter`'s."""

    request: Request
    due: float
    heard: "array[float]" = field(default_factory=lambda: array("d"))  # when each piece of the reply came
    ended: float | None = None
    digest: bytes | None = None
    deadline: float | None = None
    pause: float = 0.0  # that the reader owes
    on_piece: Callable[[], None] | None = None  # also called once before the first

    @property
    def moments(self) -> Sequence[float]:
        """The ends of its waits, with the one that it was in if it was given up on."""
        return [*self.heard, self.ended] if self.ended and self.request.given_up else self.heard

    def sent(self) -> None:
        if self.on_piece:
            self.on_piece()

    def hear(self) -> None:
        self.heard.append(perf_counter())
        if self.on_piece:
            self.on_piece()

    async def dawdle(self) -> None:
        pause, self.pause = self.pause, 0.0
        await anyio.sleep(pause)

    def replied(self, *parts: object) -> None:
        self.digest = hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


class Talk(Protocol):
    """One conversation. It opens with its first turn, whose time that is part of."""

    async def say(self, turn: Turn, call: Call) -> None:
        """Fill in the call and its request. A turn that raises is not added to the history."""

    def signal(self, number: int) -> None:
        """Send it to the conversation's actor."""

    async def stopped(self) -> bool:
        """Wait until work on a cancelled turn has stopped. False if that cannot be seen."""

    async def renew(self) -> None:
        """Replace the actor, and keep the history."""

    async def aclose(self) -> None: ...


class Target(Protocol):
    facts: dict[str, Any]

    def talk(self, seed: int) -> Talk: ...

    async def memory(self) -> dict[str, int]:
        """The bytes of one session, by kind, if they can be seen."""
