"""A plan on the CPU."""

from collections.abc import Sequence

from prism.cache_shape import CacheShape
from prism.kernels.arena import Arena
from prism.kernels.cpu.frame import Frame, Unit
from prism.kernels.cpu.lowering import CpuLowering, Placement
from prism.kernels.cpu.placement import CachePlacement, StatePlacement, attention_span
from prism.kernels.cpu.store import WeightStore
from prism.kernels.cpu.team import Team
from prism.kernels.hoisting import with_last_hoisted
from prism.kernels.operations import Vector
from prism.kernels.plan import Plan
from prism.kernels.program import MOST_CHECKED, Member, Pace
from prism.machine import spare_memory

CHUNK = 192


class CpuPasses:
    """The `Passes` of one plan. It is lowered for one row, for a few and for a chunk, since each divides work anew."""

    def __init__(self, plan: Plan, team: Team) -> None:
        self.plan = with_last_hoisted(plan)
        self._team = team
        self._states = StatePlacement(plan)
        self.state_bytes = self._states.state_bytes
        self.saved_bytes = self._states.saved_bytes
        self.frame = Frame(CHUNK, attention_span(plan))

    def lower(self, store: WeightStore, cache: CachePlacement, arena: Arena, context: int) -> None:
        """Compile the passes, once the weights and the arena have addresses."""
        placement = Placement(store, self.frame, cache, self._states, arena, context)
        self._lowerings = [CpuLowering(self.plan, self._team, placement, rows) for rows in (1, MOST_CHECKED, CHUNK)]
        self._latest = self._lowerings[0]

    def lowered(self, rows: int) -> CpuLowering:
        """The steps that a pass of this many rows runs."""
        return next(lowering for lowering in self._lowerings if rows <= lowering.most_rows)

    def run(self, members: Sequence[Member], pace: Pace, given: Vector | None = None) -> None:
        """Run one pass. `given` has the rows of `Plan.given`."""
        counts = self.frame.fill(members)
        self._latest = lowered = self.lowered(counts[Unit.ROWS])
        if self.plan.given:
            lowered.array(self.plan.given)[: counts[Unit.ROWS]] = given
        self._team.run(lowered.schedule, pace, counts, None if counts[Unit.OUTPUTS] else lowered.body_steps)

    @property
    def logits(self) -> Vector:
        """A row for each output of the latest pass, in order, and unused ones after them."""
        return self._latest.logits

    @property
    def hidden(self) -> Vector:
        """The rows of `Plan.hidden` from the latest pass, and unused ones after them."""
        assert self.plan.hidden
        return self._latest.array(self.plan.hidden)

    def replay(self, member: Member, pace: Pace) -> None:
        """Write the recurrent state after the member's tokens, from the inputs that an earlier pass saved."""
        self._team.run(self.lowered(MOST_CHECKED).replay, pace, self.frame.fill([member]))

    def release_scratch(self) -> None:
        """Give back working memory until the next pass."""
        for lowered in self._lowerings[1:]:
            lowered.scratch.release()


class CpuProgram:
    """A `Program` on the CPU. A drafter's plan shares the pages of its weights, and its items of the arena."""

    def __init__(self, plan: Plan, team: Team, *, drafter: Plan | None = None, int8_cache: bool = False) -> None:
        self._team = team
        self.passes = CpuPasses(plan, team)
        self.drafter = CpuPasses(drafter, team) if drafter else None
        self._all_passes = [self.passes, self.drafter] if self.drafter else [self.passes]
        operations = [operation for passes in self._all_passes for operation in passes.plan.operations]
        self.store = WeightStore(Plan(operations), team.compiler.target)
        self._cache = CachePlacement(plan, drafter, int8=int8_cache)
        self.descriptors: list[int] = []
        self._measure()
        self.parts = self._cache.parts
        self.shape = CacheShape(
            block_bytes=self._cache.block_bytes,
            window_bytes=self._cache.window_bytes,
            window=self._cache.window,
            state_bytes=sum(passes.state_bytes for passes in self._all_passes),
            chunk=CHUNK,
        )

    def _measure(self) -> None:
        """The sizes can shrink when the weights are loaded."""
        self.weight_bytes = self.store.size
        self.bytes_read = self.passes.plan.bytes_read(self.store.size_of)

    def spare_memory(self) -> int:
        """The bytes of this machine's memory that weights and caches may take by default."""
        return spare_memory()

    def load(self, context: int, arena: Arena) -> None:
        """Repack the weights, and compile the kernels for sequences of up to `context` positions."""
        self.store.load(context, self._team.threads)
        self._measure()
        for passes in self._all_passes:
            passes.lower(self.store, self._cache, arena, context)

    def attach(self) -> None:
        """A fork has all that it needs."""

    def upload(self, blocks: Sequence[int]) -> None:
        """Passes read the arena itself."""

    def download(self, index: int, block: int) -> None:
        """Passes write the arena itself."""

    def release_scratch(self) -> None:
        """Give back working memory until the next pass."""
        for passes in self._all_passes:
            passes.release_scratch()
