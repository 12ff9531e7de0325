"""A plan on the CPU, with the memory that it uses."""

from functools import partial
from itertools import accumulate

import numpy as np

from prism.kernels.cpu.lowering import Lowering, Places, cache_bytes, state_bytes
from prism.kernels.cpu.machine import spare_memory
from prism.kernels.cpu.store import WeightStore
from prism.kernels.cpu.team import Team
from prism.kernels.memory import Pages
from prism.kernels.operations import Vector
from prism.kernels.plan import MOST_CHECKED, Pace, Plan, cache_blocks

CHUNK = 192


class Passes:
    """The ways to run one plan."""

    def __init__(self, plan: Plan, team: Team, chunk: int, *, checks: bool) -> None:
        self.plan, self.team, self.chunk, self._checks = plan, team, chunk, checks

    def lower(self, store: WeightStore, places: Places, *, in_convoy: bool) -> None:
        self._ids = places.ids

        def lowering(tokens: int, *, tentative: bool = False) -> Lowering:
            few = in_convoy and (tokens == 1 or tentative)
            return Lowering(self.plan, store, self.team, places, tokens, tentative=tentative, in_convoy=few)

        self._latest = self._token = lowering(1)
        self._prompt = lowering(self.chunk)
        self._check = lowering(MOST_CHECKED, tentative=True) if self._checks else self._prompt

    @property
    def logits(self) -> Vector:
        return self._latest.logits[0]  # type: ignore[no-any-return]

    @property
    def hidden(self) -> Vector:
        """The rows of `Plan.hidden` from the last pass, and unused ones after them."""
        assert self.plan.hidden
        return self._latest.array(self.plan.hidden)

    def lowered(self, tokens: int) -> Lowering:
        return self._token if tokens == 1 else self._prompt

    def forward(self, tokens: list[int], start: int, pace: Pace, *, logits: bool, given: Vector | None = None) -> None:
        """`given` has the rows of `Plan.given`."""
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
        if self._check.replay.tasks:
            self.team.run(self._check.replay, pace, count)

    def rest(self) -> None:
        for lowered in {self._prompt, self._check}:
            lowered.scratch.release()


class CpuProgram(Passes):
    """See `prism.kernels.plan.Program`. A drafter's plan shares its weights' pages, its cache blocks and its state."""

    def __init__(
        self,
        plan: Plan,
        team: Team,
        chunk: int = CHUNK,
        *,
        checks: bool = False,
        drafter: Plan | None = None,
        narrow_cache: bool = False,
    ) -> None:
        super().__init__(plan, team, chunk, checks=checks)
        self.drafter = Passes(drafter, team, chunk, checks=drafter.is_recurrent) if drafter else None
        both = Plan([*plan.operations, *(drafter.operations if drafter else ())])
        self._operations, self._narrow_cache = both.operations, narrow_cache
        self._cache_bytes = partial(cache_bytes, narrow=narrow_cache)
        self.store = WeightStore(both, team.compiler.target)
        self.descriptors: list[int] = []
        self.weight_bytes, self.bytes_read = self.store.size, plan.bytes_read(self.store.size_of)
        self.block_bytes = sum(map(self._cache_bytes, both.operations)) or 4096  # budgets count in blocks
        self.state_bytes = sum(map(state_bytes, both.operations))
        self.state = Pages(self.state_bytes, huge=self.state_bytes >= 4 << 20) if self.state_bytes else None

    def spare_memory(self) -> int:
        return spare_memory()

    def load(self, context: int) -> None:
        self.store.load(context, self.team.threads)
        self.cache = Pages(cache_blocks(context) * self.block_bytes, huge=self.block_bytes >= 1 << 20)
        cache_at, state_at = (
            dict(zip(self._operations, accumulate(map(size, self._operations), initial=first), strict=False))
            for size, first in (
                (self._cache_bytes, self.cache.address),
                (state_bytes, self.state.address if self.state else 0),
            )
        )
        places = Places(
            np.zeros(self.chunk, np.int32), cache_at, self.block_bytes, state_at, context, self._narrow_cache
        )
        self.lower(self.store, places, in_convoy=True)
        if self.drafter:
            self.drafter.lower(self.store, places, in_convoy=False)

    def attach(self) -> None:
        """A fork has all that it needs."""

    def forget(self, keep: int) -> None:
        self.cache.release(cache_blocks(keep) * self.block_bytes)

    def rest(self) -> None:
        super().rest()
        if self.drafter:
            self.drafter.rest()

    def export_cache(self, positions: int) -> memoryview:
        return self.cache.bytes[: cache_blocks(positions) * self.block_bytes].data

    def import_cache(self, data: memoryview) -> None:
        self.cache.bytes[: len(data)] = data
