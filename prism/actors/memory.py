"""The budget for KV caches, counted in blocks.

When it runs short, idle caches are dropped first. Then calls wait, oldest first. If waiting calls hold what an older
one needs, they drop their caches and compute them again later, which changes no result. So the oldest always proceeds.
"""

from typing import Protocol

from prism.errors import Overloaded, RejectedInput


class Holder(Protocol):
    """What the budget needs of an actor."""

    @property
    def is_idle(self) -> bool:
        """Whether it has no call, or nobody is reading its stream."""

    @property
    def call_began(self) -> float:
        """When its latest call began."""

    def grant(self, blocks: int) -> None:
        """It may now hold this many blocks in all."""

    def evict(self) -> None:
        """It must drop its KV cache."""


class MemoryBudget:
    """The blocks that each actor holds, and those that it waits for."""

    def __init__(self, blocks: int, max_waiting: int) -> None:
        self._blocks = blocks
        self._max_waiting = max_waiting
        self.held: dict[Holder, int] = {}
        self.wanted: dict[Holder, int] = {}

    def want(self, holder: Holder, blocks: int, *, may_refuse: bool) -> None:
        """Ask for `blocks` in all. A call that has begun is never refused for a full queue."""
        if blocks > self._blocks:
            raise RejectedInput("the conversation's KV cache alone needs more than the supervisor's memory budget")
        self.wanted[holder] = blocks
        self.balance()
        if may_refuse and holder in self.wanted and len(self.wanted) > self._max_waiting:
            self.release(holder)
            raise Overloaded(f"memory is short, and {self._max_waiting} calls are already waiting for it")

    def release(self, holder: Holder, keep: int | None = None) -> None:
        """The holder waits for nothing more. It keeps at most `keep` blocks, or by default all that it has."""
        self.wanted.pop(holder, None)
        if keep is not None:
            kept = min(keep, self.held.pop(holder, 0))
            if kept:
                self.held[holder] = kept
        self.balance()

    def balance(self) -> None:
        """Grant what is wanted, oldest call first, until one cannot be satisfied."""
        for holder in sorted(self.wanted, key=lambda holder: holder.call_began):
            free = self._blocks - sum(self.held.values())
            missing = self.wanted[holder] - self.held.get(holder, 0) - free
            if missing > 0 and not self._evict_for(holder, missing):
                return
            self.held[holder] = self.wanted.pop(holder)
            holder.grant(self.held[holder])

    def _evict_for(self, asker: Holder, missing: int) -> bool:
        """Free that many blocks, or else evict nobody and give False."""
        others = sorted((holder for holder in self.held if holder is not asker), key=lambda holder: holder.call_began)
        idle = [holder for holder in others if holder.is_idle and holder not in self.wanted]
        waiting = [holder for holder in reversed(others) if holder in self.wanted]
        victims = idle + waiting
        if sum(self.held[victim] for victim in victims) < missing:
            return False
        for victim in victims:
            if missing <= 0:
                break
            missing -= self.held.pop(victim)
            victim.evict()
        return True
