"""Cores pass between actors through a shared table of expiring leases.

The table has a word for each core, which holds an actor's slot and the time at which its lease ends, and a ticket for
each actor that waits: the time at which it began to. A holder renews its leases every few milliseconds, and hands any
beyond its fair share to the longest waiter. The table is a hint: a lease or ticket that is out of date or absurd counts
as none, and no wait is unbounded.

Actors that are generating also pass cores among themselves in mid-pass: see `prism.kernels.cpu.convoy`.
"""

import mmap
import os
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from prism.actors.protocol import SLOTS
from prism.kernels.cpu import convoy
from prism.kernels.cpu.convoy import LEASE, WAKE_SIGNAL
from prism.kernels.cpu.team import Team
from prism.options.supervisor import MAX_THREADS

# Times are in microseconds.
_RENEWAL = 3_000
_TURN = 10_000  # on a core, while more actors want one than there are cores
_CONVOY_TURN = 40_000  # before a member makes way for an actor outside the convoy
_FAR_NAP = 100_000
_PATIENCE = 2_000_000  # beyond the turns of those ahead


def _now() -> int:
    return time.monotonic_ns() // 1000


class Leases:
    """One actor's view of the lease table."""

    def __init__(self, table: mmap.mmap, slot: int, team: Team) -> None:
        words = np.frombuffer(table, np.int64)
        parts = np.split(words, [MAX_THREADS + count * SLOTS for count in range(4)])
        self._cores, self._address = words[: team.threads], words.ctypes.data
        _, self._tickets, self._pids, self._places, self._shared = parts
        self._slot, self._team = slot, team
        self._count = self._renew_at = self._turn_began = 0
        self._tickets[slot] = self._places[slot] = 0
        self.is_alone = True  # no other actor wanted a core when it last looked
        self._words = np.array(
            [*(part.ctypes.data for part in parts), team.threads, SLOTS, slot, 0, 0, 0, 0], np.int64
        ).data

    def join_convoys(self, bell: int, connection: int) -> None:
        """While it sleeps in one, it listens for the wake signal on `bell`, and for the host."""
        self._words[convoy.BELL], self._words[convoy.SOCKET] = bell, connection
        self._team.join_convoys(np.asarray(self._words).ctypes.data)

    def _read(self) -> tuple[int, list[int], list[int | None], list[int]]:
        """The time, each core's word and owner, and the waiters in order."""
        words, tickets = self._cores.tolist(), self._tickets.copy()
        now = _now()
        owners = [word % SLOTS if now < word // SLOTS <= now + LEASE else None for word in words]
        waiting = [(ticket, slot) for slot in tickets.nonzero()[0].tolist() if 0 < (ticket := tickets[slot]) <= now]
        return now, words, owners, [slot for _, slot in sorted(waiting)]

    def _assign(self, core: int, seen: int, slot: int | None) -> bool:
        word = 0 if slot is None else (_now() + LEASE) * SLOTS + slot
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
        self.is_alone = rivals == 1
        if mine and others and rivals > cores and now - self._turn_began > _TURN:
            # The convoy takes its own turns, so its members make way only for the rest.
            others = [slot for slot in others if not (self._team.place >= 0 and self._places[slot] > 0)] or others
            share = int(self._team.place >= 0 and self._places[others[0]] > 0)
        self._team.limit(share)
        for core in mine[share:]:
            self._pass_on(core, words[core], others)
        return sum(self._assign(core, words[core], me) for core in (mine + free)[:share])

    def hold(self, nap: Callable[[float], None]) -> int:
        """The number of cores to use now. While there is none, `nap` is called with the seconds to sleep."""
        words = self._words
        if (began := _now()) < self._renew_at and not words[convoy.LOST]:
            return self._count
        self._count, words[convoy.LOST] = self._count * (not words[convoy.LOST]), 0
        place, cpu = self._team.place + 1, int(self._places[self._slot]) >> convoy.CPU_BIT
        self._pids[self._slot], self._places[self._slot] = os.getpid(), place and place + (cpu << convoy.CPU_BIT)
        self._shared[convoy.HIGHEST_SLOT] = max(self._slot, self._shared[convoy.HIGHEST_SLOT])
        self._count = self._balance()
        while not self._count:
            self._tickets[self._slot] = began
            if count := self._balance():  # a core may have come free before the ticket was there to see
                self._count = count
                break
            now, cores, _, queue = self._read()
            if now - began > _PATIENCE + len(queue) * LEASE:
                self._renew_at, self._count = now + _PATIENCE, 1
                self._team.leave_convoy()
                return 1
            near = self._slot not in queue[2 * len(cores) :]
            nap(min(max(min(cores) // SLOTS - now, 200), LEASE) / 1e6 if near else _FAR_NAP / 1e6)
            self._count = self._balance()
        self._tickets[self._slot], self._renew_at = 0, _now() + _RENEWAL
        words[convoy.DUE] = self._renew_at + _CONVOY_TURN
        return self._count

    def release(self) -> None:
        """Give up every core, each to the longest waiter."""
        self._team.limit(0)
        self._team.leave_convoy()
        self._tickets[self._slot] = self._places[self._slot] = self._count = self._renew_at = 0
        _, words, owners, queue = self._read()
        for core, owner in enumerate(owners):
            if owner == self._slot:
                self._pass_on(core, words[core], queue)
