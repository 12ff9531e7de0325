"""Play conversations again with no faults, to see whether the replies under load were the right ones."""

from collections import defaultdict
from contextlib import aclosing, suppress
from itertools import islice
from time import perf_counter

import anyio

from prism.errors import DeadlineExceeded, PrismError
from prism.load_testing.driver import Driver
from prism.load_testing.live_request import LiveRequest
from prism.load_testing.report import RequestRecord
from prism.load_testing.target import Target, TargetClient
from prism.load_testing.workload import UserTurn, Workload

_CONTROL_CONVERSATIONS_PER_SESSION = 4


async def send_unmeasured(client: TargetClient, turn: UserTurn, timeout: float) -> bytes | None:
    """Send a turn that is no part of any level, and return the hash of its reply. Raises the target's errors."""
    request = LiveRequest(RequestRecord(due=0, warmup=True), perf_counter())
    with anyio.move_on_after(timeout):
        await client.send(turn, request)
        return request.reply_digest
    raise DeadlineExceeded(f"no whole reply came in {timeout:g} s")


class SoloCheck:
    """The check of the replies of a level that has ended."""

    def __init__(self, target: Target, workload: Workload, driver: Driver, timeout: float) -> None:
        self._target = target
        self._workload = workload
        self._driver = driver
        self._timeout = timeout
        # These two are by the number of the conversation.
        self._answered: dict[int, list[LiveRequest]] = defaultdict(list)
        self._solo_digests: dict[int, list[bytes | None]] = {}
        for request in driver.requests:
            if request.reply_digest and request.record.conversation is not None:
                self._answered[request.record.conversation].append(request)

    @property
    def total(self) -> int:
        """The number of conversations to check."""
        return len(self._answered)

    @property
    def done(self) -> int:
        """The number of conversations that have been checked."""
        return len(self._solo_digests)

    async def run(self) -> None:
        """Play each conversation alone, and write into its records whether the replies were the same."""
        for conversation, requests in self._answered.items():
            digests = await self._play(conversation)
            self._solo_digests[conversation] = digests
            for request, digest in zip(requests, digests, strict=True):
                if request.reply_digest != digest:
                    request.record.solo = "different"
                    break  # the later turns had another history
                request.record.solo = "same"

    async def is_reproducible(self) -> bool:
        """Whether load alone leaves replies as they are. On a server that batches requests, it often does not.

        If any reply differed from its solo run, this plays conversations together once more, without faults.
        """
        records = [request.record for request in self._driver.requests]
        differing = {record.conversation for record in records if record.solo == "different"}
        if not differing:
            return True
        sessions = len(self._driver.latest_requests)
        differing_first = sorted(self._solo_digests, key=lambda conversation: conversation not in differing)
        remaining = islice(differing_first, _CONTROL_CONVERSATIONS_PER_SESSION * sessions)
        all_same = True

        async def play_remaining() -> None:
            nonlocal all_same
            for conversation in remaining:
                with suppress(PrismError):
                    if await self._play(conversation) != self._solo_digests[conversation]:
                        all_same = False
                        group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            for _ in range(sessions):
                group.start_soon(play_remaining)
        return all_same

    async def _play(self, conversation: int) -> list[bytes | None]:
        """The hashes of a conversation's replies, for as many turns as were answered under load."""
        seed, turns = self._workload.conversation(self._driver.level_key, conversation)
        answered_turns = islice(turns, len(self._answered[conversation]))
        async with aclosing(self._target.client(seed)) as client:
            return [await send_unmeasured(client, turn, self._timeout) for turn in answered_turns]
