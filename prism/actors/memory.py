"""The budget for KV caches, counted in blocks.

When it runs short, idle caches are dropped first. Then calls wait, oldest first. If waiting calls hold what an older
one needs, they drop their caches and compute them again later, which changes no result. So the oldest always gets on.
"""

from typing import Protocol

from prism.errors import Overloaded, RejectedInput


class Holder(Protocol):
    @property
    def resting(self) -> bool:
        """It has no call, or nobody is reading its stream."""

    @property
    def since(self) -> float:
        """When its latest call began."""

    def grant(self, blocks: int) -> None: ...

    def evict(self) -> None: ...


class MemoryBudget:
    def __init__(self, blocks: int, max_waiting: int) -> None:
        self._blocks, self._max_waiting = blocks, max_waiting
        self.held: dict[Holder, int] = {}
        self.wanted: dict[Holder, int] = {}

    def want(self, holder: Holder, blocks: int, *, may_refuse: bool) -> None:
        """Ask for `blocks` in all. A call that has begun is never refused for a full queue."""
        if blocks > self._blocks:
            raise RejectedInput("the conversation's KV cache alone needs more than the supervisor's memory budget")
        self.wanted[holder] = blocks
        self.balance()
        if may_refuse and holder in self.wanted and len(self.wanted) > self._max_waiting:
            self.settle(holder)
            raise Overloaded(f"memory is short, and {self._max_waiting} calls are already waiting for it")

    def settle(self, holder: Holder, blocks: int | None = None) -> None:
        """The holder wants nothing more, and keeps at most `blocks`."""
        self.wanted.pop(holder, None)
        if blocks is not None and (kept := min(blocks, self.held.pop(holder, 0))):
            self.held[holder] = kept
        self.balance()

    def balance(self) -> None:
        for holder in sorted(self.wanted, key=lambda holder: holder.since):
            short = self.wanted[holder] - self.held.get(holder, 0) - (self._blocks - sum(self.held.values()))
            if short > 0 and not self._free(short, holder):
                return
            self.held[holder] = self.wanted.pop(holder)
            holder.grant(self.held[holder])

    def _free(self, short: int, asker: Holder) -> bool:
        others = sorted((holder for holder in self.held if holder is not asker), key=lambda holder: holder.since)
        victims = [holder for holder in others if holder.resting and holder not in self.wanted]
        victims += [holder for holder in reversed(others) if holder in self.wanted]
        if sum(self.held[victim] for victim in victims) < short:
            return False
        for victim in victims:
            if short > 0:
                short -= self.held.pop(victim)
                victim.evict()
        return True
