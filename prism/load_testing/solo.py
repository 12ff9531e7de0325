"""Play conversations again with no faults, to see whether the replies under load were the right ones."""

from collections import defaultdict
from contextlib import aclosing, suppress
from dataclasses import dataclass
from time import perf_counter

import anyio

from prism.errors import DeadlineExceeded, PrismError
from prism.load_testing.driver import Driver
from prism.load_testing.report import Request
from prism.load_testing.target import Call, Talk, Target
from prism.load_testing.work import Turn, Work

_CONTROL_ROUNDS = 4


async def ask(talk: Talk, turn: Turn, timeout: float) -> bytes | None:
    """The digest of a reply that is not measured."""
    call = Call(Request(due=0, warmup=True), perf_counter())
    with anyio.move_on_after(timeout):
        await talk.say(turn, call)
        return call.digest
    raise DeadlineExceeded(f"no whole reply came in {timeout:g} s")


@dataclass
class SoloCheck:
    target: Target
    work: Work
    timeout: float
    driver: Driver
    done: int = 0

    def __post_init__(self) -> None:
        self._replies: dict[int, list[Call]] = defaultdict(list)  # of each conversation
        self._solo: dict[int, list[bytes | None]] = {}
        for call in self.driver.calls:
            if call.digest and call.request.conversation is not None:
                self._replies[call.request.conversation].append(call)
        self.total = len(self._replies)

    async def _play(self, number: int) -> list[bytes | None]:
        seed, turns = self.work.conversation(self.driver.name, number)
        async with aclosing(self.target.talk(seed)) as talk:
            return [await ask(talk, turn, self.timeout) for _, turn in zip(self._replies[number], turns, strict=False)]

    async def run(self) -> None:
        for number, calls in self._replies.items():
            self._solo[number] = await self._play(number)
            for call, digest in zip(calls, self._solo[number], strict=True):
                call.request.solo = "same" if call.digest == digest else "different"
                if call.digest != digest:
                    break  # the later turns had another history
            self.done += 1

    async def reproducible(self) -> bool:
        """Whether load alone leaves replies as they are. On a server that batches requests, it often does not."""
        differing = {call.request.conversation for call in self.driver.calls if call.request.solo == "different"}
        sessions, same = len(self.driver.latest), True
        numbers = iter(sorted(self._solo, key=lambda number: number not in differing)[: _CONTROL_ROUNDS * sessions])

        async def play() -> None:
            nonlocal same
            for number in numbers:
                with suppress(PrismError):
                    if await self._play(number) != self._solo[number]:
                        same = False
                        group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            for _ in range(sessions if differing else 0):
                group.start_soon(play)
        return same
