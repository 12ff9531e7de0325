"""Cores pass between actors through a shared table of expiring leases.

The table has a word for each core, which holds an actor's slot and the time at which its lease ends, and a ticket for
each actor that waits: the time at which it began to. A holder renews its leases every few milliseconds, and hands any
beyond its fair share to the longest waiter. The table is a hint: a lease or ticket that is out of date or absurd counts
as none, and no wait is unbounded.
"""

import mmap
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from prism.actors.protocol import MAX_CORES, SLOTS
from prism.kernels.cpu.team import Team

WAKE_SIGNAL = signal.SIGURG  # ignored by default, so a wrong pid in the table harms nobody

# Times are in microseconds.
_LEASE = 30_000
_RENEWAL = 3_000
_TURN = 10_000  # on a core, while more actors want one than there are cores
_FAR_NAP = 100_000
_PATIENCE = 2_000_000  # beyond the turns of those ahead


def _now() -> int:
    return time.monotonic_ns() // 1000


class Leases:
    def __init__(self, table: mmap.mmap, slot: int, team: Team) -> None:
        words = np.frombuffer(table, np.int64)
        self._cores, self._address = words[: team.threads], words.ctypes.data
        self._tickets, self._pids = words[MAX_CORES : MAX_CORES + SLOTS], words[MAX_CORES + SLOTS :]
        self._slot, self._team = slot, team
        self._count = self._renew_at = self._turn_began = 0
        self._tickets[slot] = 0

    def _read(self) -> tuple[int, list[int], list[int | None], list[int]]:
        """The time, each core's word and owner, and the waiters in order."""
        words, tickets = self._cores.tolist(), self._tickets.copy()
        now = _now()
        owners = [word % SLOTS if now < word // SLOTS <= now + _LEASE else None for word in words]
        waiting = [(ticket, slot) for slot in tickets.nonzero()[0].tolist() if 0 < (ticket := tickets[slot]) <= now]
        return now, words, owners, [slot for _, slot in sorted(waiting)]

    def _assign(self, core: int, seen: int, slot: int | None) -> bool:
        word = 0 if slot is None else (_now() + _LEASE) * SLOTS + slot
        return self._team.swap(self._address + 8 * core, seen, word)

    def _pass_on(self, core: int, seen: int, queue: list[int]) -> None:
        heir = queue.pop(0) if queue else None
        if self._assign(core, seen, heir) and heir is not None:
            self._tickets[heir] = 0
            with suppress(OSError, OverflowError):
                if heir != self._slot and (pid := int(self._pids[heir])) > 1:
                    os.kill(pid, WAKE_SIGNAL)

    def _balance(self) -> int:
        """Keep, take and hand over cores, and give how many this actor now holds."""
        now, words, owners, queue = self._read()
        me, cores = self._slot, len(words)
        mine = [core for core, owner in enumerate(owners) if owner == me]
        free = [core for core, owner in enumerate(owners) if owner is None]
        if not self._count:
            self._turn_began = now
        if mine and me in queue:
            queue.remove(me)
        rivals = len({*owners, *queue, me} - {None})
        while free and queue and queue[0] != me:
            self._pass_on(free[-1], words[free.pop()], queue)
        others = [slot for slot in queue if slot != me]
        share = max(1, cores // rivals) if others else -(-cores // rivals)
        if mine and others and rivals > cores and now - self._turn_began > _TURN:
            share = 0
        self._team.limit(share)
        for core in mine[share:]:
            self._pass_on(core, words[core], others)
        return sum(self._assign(core, words[core], me) for core in (mine + free)[:share])

    def hold(self, nap: Callable[[float], None]) -> int:
        """The number of cores to use now. While there is none, `nap` is called with the seconds to sleep."""
        if (began := _now()) < self._renew_at:
            return self._count
        self._count = self._balance()
        while not self._count:
            self._pids[self._slot], self._tickets[self._slot] = os.getpid(), began
            if count := self._balance():  # a core may have come free before the ticket was there to see
                self._count = count
                break
            now, words, _, queue = self._read()
            if now - began > _PATIENCE + len(queue) * _LEASE:
                self._renew_at, self._count = now + _PATIENCE, 1
                return 1
            near = self._slot not in queue[2 * len(words) :]
            nap(min(max(min(words) // SLOTS - now, 200), _LEASE) / 1e6 if near else _FAR_NAP / 1e6)
            self._count = self._balance()
        self._tickets[self._slot], self._renew_at = 0, _now() + _RENEWAL
        return self._count

    def release(self) -> None:
        self._team.limit(0)
        self._tickets[self._slot] = self._count = self._renew_at = 0
        _, words, owners, queue = self._read()
        for core, owner in enumerate(owners):
            if owner == self._slot:
                self._pass_on(core, words[core], queue)
