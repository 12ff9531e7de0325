"""Actors that wait for a core go through the weights together, so that each slice comes from memory once for many.

An actor that reaches the end of a slice hands its core to the waiter that is furthest behind, and sleeps until one
comes back. This must take microseconds, so it is machine code. The rest of the lease table's rules are in
`prism.actors.child.leases`. As there, the table is only a hint: every number read from it is bounded before use, and no
sleep outlasts a lease.
"""

import select
import signal
import sys

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.emit import I8, I16, I32, I64, Pointer, Value, Variable

SLICE_BYTES = 4 << 20
WAKE_SIGNAL = signal.SIGURG  # ignored by default, so a wrong pid in the table harms nobody
LEASE = 30_000  # microseconds
_HEARTBEAT = 120_000  # beyond `DUE`, an actor goes back to Python within this, to show that it is alive
_WINDOW = 4  # slices behind the front that still count as a part of the convoy
CPU_BIT = 32  # a place's word is its slice plus one, with the number of the CPU that it last ran on from this bit up
_MOVE = 3  # what it costs to wake an actor from another CPU, in half slices

# An actor's own words. The first five are addresses in the table, and `SHARED` is the front and the highest slot.
CORES, TICKETS, PIDS, PLACES, SHARED, CORE_COUNT, SLOTS, SLOT, BELL, SOCKET, DUE, LOST = range(12)
FRONT, HIGHEST_SLOT = range(2)
LEAVE, CARRY_ON, SLEPT = range(3)  # a kernel that runs to its end gives the first


def _own_core(code: CpuCode, own: Pointer, now: Value) -> Value:
    """The number of a core that this actor holds, or -1."""
    cores, found = code.pointer(own[CORES], I64), Variable(code.value(-1))
    with code.loop(0, own[CORE_COUNT]) as core:
        word = (cores + core).read()
        found.value = core.where((word % own[SLOTS]).equals(own[SLOT]) & (word // own[SLOTS] > now), found.value)
    return found.value


def _sleep(code: CpuCode, own: Pointer, tickets: Pointer) -> None:
    """Until a core comes. A message from the host, or the length of a lease, ends it with none."""
    watched, scrap, began = code.stack(I32, 4), code.stack(I8, 64), code.clock() // 1000
    for index, name in enumerate((BELL, SOCKET)):
        watched[2 * index], watched[2 * index + 1] = own[name].to(I32), select.POLLIN
    waiting = Variable(code.value(1))
    with code.repeat(lambda: waiting.value > 0):
        code.call("poll", I32, watched, code.value(2), code.value(LEASE // 1000, I32))
        with code.when(watched.view(I16)[3].differs(0)):
            code.call("read", I64, watched[0], scrap, code.value(64))
        now = code.clock() // 1000
        with code.when(_own_core(code, own, now) >= 0):
            tickets[own[SLOT]] = 0
            code.finish(SLEPT)
        waiting.value = code.value(0).where(watched.view(I16)[7].differs(0) | (now - began >= LEASE), 1)


def relay(code: CpuCode) -> None:
    """Called with the actor's words, the slice that it is about to read, and the number of slices."""
    own, (place, count) = code.pointer(code.arguments[0], I64), code.arguments[1:3]
    cores, tickets, pids, places, shared = (code.pointer(own[at], I64) for at in (CORES, TICKETS, PIDS, PLACES, SHARED))
    me, now, front = own[SLOT], code.clock() // 1000, (shared + FRONT).read() % count
    cpu = code.call("sched_getcpu", I32).to(I64).max(0) if sys.platform == "linux" else code.value(0)
    places[me] = place + 1 + (cpu << CPU_BIT)
    with code.when(now > own[DUE] + _HEARTBEAT):
        code.finish(LEAVE)

    def lead(slice_: Value) -> Value:
        return (slice_ + count + _WINDOW - front) % count * 2

    heir, least, its_ticket = Variable(code.value(-1)), Variable(lead(place)), Variable(code.value(0))
    chosen = Variable(place)
    with code.loop(0, (shared + HIGHEST_SLOT).read().min(own[SLOTS] - 1) + 1) as slot:
        ticket, its_place = (tickets + slot).read(), (places + slot).read()
        with code.when((ticket > 0) & (its_place <= 0) & (now > own[DUE])):
            code.finish(LEAVE)  # to make way for an actor outside the convoy
        with code.when((ticket > 0) & (its_place > 0) & slot.differs(me)):
            # The system would wake it where it last ran, behind a busy actor, and leave this CPU idle.
            cost = code.value(0).where((its_place >> CPU_BIT).equals(cpu), _MOVE)
            its_slice = (its_place - 1) % 2**CPU_BIT % count
            with code.when(lead(its_slice) + cost < least.value):
                heir.value, its_ticket.value = slot, ticket
                least.value, chosen.value = lead(its_slice) + cost, its_slice
    shared[FRONT] = chosen.value
    with code.when(heir.value < 0):
        code.finish(CARRY_ON)
    core = _own_core(code, own, now)
    with code.when(core >= 0):
        with code.when((tickets + heir.value).swap_if(its_ticket.value, code.value(0)) ^ 1):
            code.finish(CARRY_ON)  # another core has just gone to it
        tickets[me], word = now, (cores + core).read()
        lease = (now + LEASE) * own[SLOTS] + heir.value
        with code.when((word % own[SLOTS]).equals(me)), code.when((cores + core).swap_if(word, lease)):
            pid = (pids + heir.value).read().to(I32)
            with code.when(pid > 1):
                code.call("kill", I32, pid, code.value(WAKE_SIGNAL, I32))
            _sleep(code, own, tickets)
    own[LOST] = 1
