"""A plan on the CPU, with the memory that it uses."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import numpy as np
from typing_extensions import override

from prism.kernels.cpu.lowering import CpuLowering, SequenceMemory, cache_bytes, state_bytes
from prism.kernels.cpu.machine import spare_memory
from prism.kernels.cpu.store import WeightStore
from prism.kernels.cpu.team import Team
from prism.kernels.memory import Pages
from prism.kernels.operations import Operation, Vector
from prism.kernels.plan import MOST_CHECKED, Pace, Plan, cache_blocks

CHUNK = 192


class Passes:
    """The passes of one plan: for one token, for a chunk of a prompt and, with `checks`, a tentative one."""

    def __init__(self, plan: Plan, team: Team, chunk: int, *, checks: bool) -> None:
        self.plan = plan
        self.team = team
        self.chunk = chunk
        self._checks = checks

    def lower(self, store: WeightStore, memory: SequenceMemory, *, in_convoy: bool) -> None:
        """Compile the passes, once the weights and the sequence's memory have addresses."""
        self._ids = memory.ids

        def lowering(tokens: int, *, tentative: bool = False) -> CpuLowering:
            joins_convoy = in_convoy and (tokens == 1 or tentative)
            return CpuLowering(self.plan, store, self.team, memory, tokens, tentative=tentative, in_convoy=joins_convoy)

        self._latest = self._token = lowering(1)
        self._prompt = lowering(self.chunk)
        self._check = lowering(MOST_CHECKED, tentative=True) if self._checks else self._prompt

    @property
    def logits(self) -> Vector:
        """The logits after the last token of the latest pass that asked for them."""
        return self._latest.logits[0]  # type: ignore[no-any-return]

    @property
    def hidden(self) -> Vector:
        """The rows of `Plan.hidden` from the last pass, and unused ones after them."""
        assert self.plan.hidden
        return self._latest.array(self.plan.hidden)

    def lowered(self, tokens: int) -> CpuLowering:
        """The steps that a pass of this many tokens runs."""
        return self._token if tokens == 1 else self._prompt

    def forward(self, tokens: list[int], start: int, pace: Pace, *, logits: bool, given: Vector | None = None) -> None:
        """Run tokens at positions from `start` on. `given` has the rows of `Plan.given`."""
        self._latest = lowered = self.lowered(len(tokens))
        self._ids[: len(tokens)] = tokens
        if self.plan.given:
            lowered.array(self.plan.given)[: len(tokens)] = given
        self.team.run(lowered.schedule, pace, len(tokens), start, None if logits else lowered.body_steps)

    def check(self, tokens: list[int], start: int, pace: Pace) -> Vector:
        """The logits after each of a few tokens. A recurrent state stays as it was, until `accept`."""
        self._latest = self._check
        self._ids[: len(tokens)] = tokens
        self.team.run(self._check.schedule, pace, len(tokens), start)
        return self._check.logits[: len(tokens)]

    def accept(self, count: int, pace: Pace) -> None:
        """Move the recurrent state past the first tokens of the last check."""
        if self._check.replay.steps:
            self.team.run(self._check.replay, pace, count)

    def release_scratch(self) -> None:
        """Give back working memory until the next pass."""
        for lowered in {self._prompt, self._check}:
            lowered.scratch.release()


class CpuProgram(Passes):
    """A `Program` on the CPU. A drafter's plan shares the pages of its weights, its cache blocks and its state."""

    def __init__(
        self,
        plan: Plan,
        team: Team,
        chunk: int = CHUNK,
        *,
        checks: bool = False,
        drafter: Plan | None = None,
        int8_cache: bool = False,
    ) -> None:
        super().__init__(plan, team, chunk, checks=checks)
        self.drafter = Passes(drafter, team, chunk, checks=drafter.is_recurrent) if drafter else None
        both = Plan([*plan.operations, *(drafter.operations if drafter else ())])
        self._operations = both.operations
        self._int8_cache = int8_cache
        self._cache_bytes = partial(cache_bytes, int8=int8_cache)
        self.store = WeightStore(both, team.compiler.target)
        self.descriptors: list[int] = []
        self.weight_bytes = self.store.size
        self.bytes_read = plan.bytes_read(self.store.size_of)
        self.block_bytes = sum(map(self._cache_bytes, both.operations)) or 4096  # budgets count in blocks
        self.state_bytes = sum(map(state_bytes, both.operations))
        self.state = Pages(self.state_bytes, huge=self.state_bytes >= 4 << 20) if self.state_bytes else None

    @property
    def speculative(self) -> Passes | None:
        """The model's passes, if the program was made with `checks` or a drafter."""
        return self if self._checks or self.drafter else None

    def spare_memory(self) -> int:
        """The bytes of this machine's memory that weights and caches may take by default."""
        return spare_memory()

    def _addresses(self, first: int, size_of: Callable[[Operation], int]) -> dict[Operation, int]:
        """Lay the operations' parts of a region end to end."""
        starts = accumulate(map(size_of, self._operations), initial=first)
        return dict(zip(self._operations, starts, strict=False))

    def load(self, context: int) -> None:
        """Repack the weights, reserve addresses for a KV cache of `context` positions, and compile the kernels."""
        self.store.load(context, self.team.threads)
        self.cache = Pages(cache_blocks(context) * self.block_bytes, huge=self.block_bytes >= 1 << 20)
        cache_at = self._addresses(self.cache.address, self._cache_bytes)
        state_at = self._addresses(self.state.address if self.state else 0, state_bytes)
        memory = SequenceMemory(
            np.zeros(self.chunk, np.int32), cache_at, self.block_bytes, state_at, context, self._int8_cache
        )
        self.lower(self.store, memory, in_convoy=True)
        if self.drafter:
            self.drafter.lower(self.store, memory, in_convoy=False)

    def attach(self) -> None:
        """A fork has all that it needs."""

    def truncate_cache(self, keep: int) -> None:
        """Give back the KV cache's memory beyond `keep` positions."""
        self.cache.release(cache_blocks(keep) * self.block_bytes)

    @override
    def release_scratch(self) -> None:
        super().release_scratch()
        if self.drafter:
            self.drafter.release_scratch()

    def export_cache(self, positions: int) -> memoryview:
        """A view of the KV cache's first `positions`, in whole blocks."""
        return self.cache.bytes[: cache_blocks(positions) * self.block_bytes].data

    def import_cache(self, data: memoryview) -> None:
        """Copy in the start of the KV cache. Later forks share those pages."""
        self.cache.bytes[: len(data)] = data
