"""A plan on the CPU, with the memory that it uses."""

import numpy as np

from prism.kernels.cpu.lowering import Lowering, Places, cache_bytes, state_bytes
from prism.kernels.cpu.machine import spare_memory
from prism.kernels.cpu.store import WeightStore
from prism.kernels.cpu.team import Team
from prism.kernels.memory import Pages
from prism.kernels.operations import Vector
from prism.kernels.plan import Pace, Plan, cache_blocks

CHUNK = 192


class CpuProgram:
    """See `prism.kernels.plan.Program`."""

    def __init__(self, plan: Plan, team: Team, chunk: int = CHUNK) -> None:
        self.chunk, self.plan, self.team = chunk, plan, team
        self.store = WeightStore(plan, team.compiler.target)
        self.descriptors: list[int] = []
        self.weight_bytes = self.store.size
        self.block_bytes = sum(map(cache_bytes, plan.operations)) or 4096  # budgets count in blocks, so one has a size
        self.state_bytes = sum(map(state_bytes, plan.operations))
        self.state = Pages(self.state_bytes, huge=self.state_bytes >= 4 << 20) if self.state_bytes else None

    def spare_memory(self) -> int:
        return spare_memory()

    def load(self, context: int) -> None:
        self.store.load(context, self.team.threads)
        blocks = cache_blocks(context)
        self.cache = Pages(blocks * self.block_bytes, huge=self.block_bytes >= 1 << 20)
        self.ids = np.zeros(self.chunk, np.int32)
        places = Places(
            self.ids.ctypes.data, self.cache.address, self.block_bytes, self.state.address if self.state else 0
        )
        self._token, self._prompt = (Lowering(self.plan, self.store, self.team, places, n) for n in (1, self.chunk))
        self._latest = self._token

    def attach(self) -> None:
        """A fork has all that it needs."""

    @property
    def logits(self) -> Vector:
        return self._latest.logits

    def lowered(self, tokens: int) -> Lowering:
        return self._token if tokens == 1 else self._prompt

    def forward(self, tokens: list[int], start: int, pace: Pace, *, logits: bool) -> None:
        self._latest = lowered = self.lowered(len(tokens))
        self.ids[: len(tokens)] = tokens
        self.team.run(lowered.schedule, pace, len(tokens), start, None if logits else lowered.body_steps)

    def forget(self, keep: int) -> None:
        self.cache.release(cache_blocks(keep) * self.block_bytes)

    def rest(self) -> None:
        self._prompt.scratch.release()

    def export_cache(self, positions: int) -> memoryview:
        return self.cache.bytes[: cache_blocks(positions) * self.block_bytes].data

    def import_cache(self, data: memoryview) -> None:
        self.cache.bytes[: len(data)] = data
