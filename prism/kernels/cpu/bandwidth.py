"""How fast this machine's cores can read memory, which bounds generation."""

import time

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.layout import prefetch
from prism.kernels.cpu.team import Schedule, Step, Team
from prism.kernels.emit import I8, Variable
from prism.kernels.kernel import Kernel
from prism.kernels.memory import Pages

_ITEM_BYTES = 1 << 20


def _read(code: CpuCode, streams: int) -> None:
    """Some CPUs are fastest on one stream of addresses, and some on several."""
    source = code.array(I8) + code.item * _ITEM_BYTES
    width = code.target.vector_bytes
    part = _ITEM_BYTES // streams
    total = Variable(code.zeros(I8, width))
    with code.loop(0, part, 64) as at:
        for first in range(0, _ITEM_BYTES, part):
            prefetch(code, source + (at + first), 0, 64)
            total.value = code.pinned(total.value ^ (source + (at + first)).load(width))


def read_bandwidth(team: Team, size: int) -> float:
    """Bytes a second: the best of several passes over `size` bytes."""
    pages = Pages(size, huge=True)
    best = 0.0
    pages.bytes[:] = 1
    for streams in (1, 2, 4) * 5:
        schedule = Schedule(team.compiler, [Step(Kernel(_read, (streams,)), [pages.address], size // _ITEM_BYTES)])
        began = time.perf_counter()
        team.run(schedule, lambda: team.threads)
        best = max(best, size / (time.perf_counter() - began))
    return best
