"""Lower a plan to steps for the thread team."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple, assert_never

import numpy as np

from prism.cache_shape import Kind
from prism.kernels import operations as ops
from prism.kernels.arena import Arena
from prism.kernels.cpu import attention, experts, kv, products, recurrent, rowwise
from prism.kernels.cpu.division import divide, equal_shares
from prism.kernels.cpu.frame import Frame, Unit
from prism.kernels.cpu.layout import BatchKernel, PanelLayout
from prism.kernels.cpu.placement import CachePlacement, StatePlacement, kind_of
from prism.kernels.cpu.store import WeightStore
from prism.kernels.cpu.team import Schedule, Step, Team
from prism.kernels.kernel import Kernel, Rotation
from prism.kernels.matrix import Matrix
from prism.kernels.memory import Pages, round_up
from prism.kernels.operations import Activations, Vector, padded
from prism.kernels.plan import Plan
from prism.kernels.program import MOST_CHECKED


class Placement(NamedTuple):
    """Where everything lies that a plan's passes of every size share."""

    store: WeightStore
    """The weights."""
    frame: Frame
    """The tables that describe the current pass."""
    cache: CachePlacement
    """Each attention layer's part of a block."""
    states: StatePlacement
    """Each recurrent layer's part of a state."""
    arena: Arena
    """The blocks."""
    context: int
    """The most positions in a sequence."""


def _stride(x: Activations) -> int:
    """A little more than the padding, so that rows do not compete for the same cache sets."""
    return padded(x.width) + 16


def _unit(x: Activations) -> Unit:
    return Unit.OUTPUTS if x.last_only else Unit.ROWS


def _matrix(op: ops.Product | ops.ExpertProduct) -> Matrix:
    return op.matrix if isinstance(op, ops.Product) else op.matrices[0]


class CpuLowering:
    """The steps and working memory for passes of up to `most_rows` rows."""

    def __init__(self, plan: Plan, team: Team, placement: Placement, most_rows: int) -> None:
        self.most_rows = most_rows
        self._placement = placement
        self._store = placement.store
        self._frame = placement.frame
        self._lanes = team.compiler.target.lanes
        self._threads = team.threads
        self._slots = plan.slots()
        sizes = self._sizes(plan)
        starts = list(accumulate((round_up(size, 128) for size in sizes.values()), initial=0))
        self.scratch = Pages(starts[-1])
        self._addresses = {key: self.scratch.address + start for key, start in zip(sizes, starts, strict=False)}
        self.logits = self.array(plan.logits)
        self._steps: list[Step] = []
        self._replayed: list[Step] = []
        self._read: set[Hashable] = set()
        self._written: set[Hashable] = set()
        self._prepared: dict[PanelLayout, tuple[Activations, BatchKernel | None]] = {}
        self.body_steps: int | None = None
        for operation in plan.operations:
            self._lower(operation)
        self.schedule = Schedule(team.compiler, self._steps)
        self.replay = Schedule(team.compiler, self._replayed)

    def array(self, x: Activations) -> Vector:
        """A result's rows."""
        rows = self.scratch.array(self._rows(x)[0] - self.scratch.address, self.most_rows * _stride(x), np.float32)
        return rows.reshape(-1, _stride(x))[:, : x.width]

    def _sizes(self, plan: Plan) -> dict[Hashable, int]:
        """Bytes for each slot, for the prepared activations of each layout, the routing, and attention's segments."""
        sizes: dict[Hashable, int] = {x: 4 * _stride(x) * self.most_rows for x in self._slots.values()}
        for op in plan.operations:
            if isinstance(op, ops.Product | ops.ExpertProduct):
                key = self._store.layout(_matrix(op))
                sizes[key] = max(sizes.get(key, 0), self.most_rows * self._prepared_stride(op.x, _matrix(op)))
            elif isinstance(op, ops.Routing):
                size = experts.routing_bytes(op.logits.width, op.chosen, self.most_rows)
                sizes[ops.Routing] = max(sizes.get(ops.Routing, 0), size)
            elif isinstance(op, ops.Attend) and self._segment_shares(op) > 1:
                size = 4 * self._partials_stride(op) * -(-self._placement.context // attention.SEGMENT)
                sizes[ops.Attend] = max(sizes.get(ops.Attend, 0), size)
        return sizes

    def _rows(self, *results: Activations) -> tuple[int, ...]:
        return tuple(word for x in results for word in (self._addresses[self._slots[x]], _stride(x)))

    def _groups(self, columns: int, matrix: Matrix) -> int:
        return columns // self._store.stored(matrix).coding.group

    def _prepared_stride(self, x: Activations, matrix: Matrix) -> int:
        return round_up(self._groups(x.width, matrix) * self._store.layout(matrix).prepared_bytes, 128) + 64

    def _add(self, step: Step, reads: Iterable[Hashable], writes: Iterable[Hashable]) -> None:
        """Add a step. It joins the phase before it unless they touch the same memory."""
        read, written = ({self._slots[x] if isinstance(x, Activations) else x for x in xs} for xs in (reads, writes))
        waits = bool(self._written & (read | written) or self._read & written)
        if waits:
            self._read.clear()
            self._written.clear()
        self._read |= read
        self._written |= written
        self._steps.append(replace(step, waits=waits))

    def _add_rowwise(
        self, op: ops.Operation, kernel: Kernel, arguments: Sequence[int], pieces: int | None = None
    ) -> None:
        """With `pieces`, the kernel takes that count and the number of shares to cut them into."""
        shares = self._row_shares(op.out) if pieces else 1
        step = Step(kernel, (*arguments, pieces or 0, shares), shares, unit=_unit(op.out))
        self._add(step, [*ops.inputs(op), ops.Routing if isinstance(op, ops.Combine) else None], [op.out])

    def _row_shares(self, x: Activations) -> int:
        """A lone row is split only if that is worth moving it between cores."""
        return min(self._threads, max(1, x.width // 1024)) if self.most_rows == 1 else 1

    def _routing(self, route: ops.Routing) -> tuple[int, int]:
        return self._addresses[ops.Routing], route.chosen * self.most_rows

    def _lower(self, op: ops.Operation) -> None:
        address = self._store.address
        rows = self._rows
        match op:
            case ops.Embed():
                kernel = Kernel(products.embed, (self._store.layout(op.table),))
                groups = self._store.stored(op.table).groups
                self._add_rowwise(op, kernel, (address(op.table), self._frame.ids.ctypes.data, *rows(op.out), groups))
            case ops.Given():
                pass
            case ops.Join():
                self._add_rowwise(op, Kernel(rowwise.join, ((op.x.width, op.y.width),)), rows(op.x, op.y, op.out))
            case ops.Norm():
                kernel = Kernel(rowwise.rms_norm, (op.x.width, len(op.weight), op.epsilon))
                self._add_rowwise(op, kernel, (*rows(op.x), address(op.weight), *rows(op.out)))
            case ops.Pointwise():
                arguments = int(np.float32(op.number).view(np.int32)), *rows(op.x, op.y, op.out)
                self._add_rowwise(
                    op, Kernel(rowwise.pointwise, (op.formula,)), arguments, -(-op.out.width // self._lanes)
                )
            case ops.Select():
                kernel = Kernel(rowwise.select, (len(op.numbers), op.out.width // len(op.numbers)))
                self._add_rowwise(op, kernel, (*rows(op.x), address(op.numbers), *rows(op.out)))
            case ops.Hadamard():
                kernel = Kernel(rowwise.hadamard, (op.block, op.inverse))
                self._add_rowwise(op, kernel, (*rows(op.x), address(op.signs), *rows(op.out)), op.x.width // op.block)
            case ops.Routing():
                kernel = Kernel(experts.route, (op.logits.width, op.chosen, self.most_rows))
                step = Step(kernel, (*rows(op.logits), address(op.scales), *self._routing(op)), span=self.most_rows)
                self._add(step, [op.logits], [ops.Routing])
            case ops.Combine():
                kernel = Kernel(experts.combine, (op.route.logits.width, op.route.chosen, op.out.width))
                self._add_rowwise(op, kernel, (*rows(op.x, op.out), *self._routing(op.route), padded(op.out.width)))
            case ops.Last():
                self.body_steps = self.body_steps or len(self._steps)
                picked = self._frame.output_rows.ctypes.data
                self._add_rowwise(op, Kernel(rowwise.gather, (op.x.width,)), (*rows(op.x), picked, *rows(op.out)))
            case ops.Product():
                self._product(op)
            case ops.ExpertProduct():
                self._expert_product(op)
            case ops.Attend():
                self._attend(op)
            case ops.DeltaNet():
                self._delta(op)
            case _:
                assert_never(op)

    def _prepare(self, x: Activations, matrix: Matrix, batch: BatchKernel | None) -> tuple[Hashable, int, int]:
        """What a product reads, with its address and its stride in bytes. Products of one input share the work."""
        packing = self._store.layout(matrix)
        if not packing.prepared_bytes:
            return x, self._rows(x)[0], 4 * _stride(x)
        prepared_rows = self._addresses[packing], self._prepared_stride(x, matrix)
        if self._prepared.get(packing) != (x, batch):
            self._prepared[packing] = x, batch
            shares = self._row_shares(x)
            arguments = *self._rows(x), *prepared_rows, self._groups(x.width, matrix), shares
            kernel = Kernel(products.prepare, (packing, batch))
            self._add(Step(kernel, arguments, shares, unit=_unit(x)), [x], [packing])
        return packing, *prepared_rows

    def _tiles(self, packing: PanelLayout) -> tuple[int, ...]:
        return tuple(tile for tile in packing.token_tiles if tile <= self.most_rows)

    def _product(self, op: ops.Product) -> None:
        store = self._store
        matrix = op.matrix
        packing = store.layout(matrix)
        batch = packing.batch if packing.batch and packing.batch.least <= self.most_rows else None
        source, *x = self._prepare(op.x, matrix, batch)
        tiles = self._tiles(packing)
        if batch:
            tiles = tuple(tile for tile in tiles if tile < batch.least)
        panels, groups, _ = store.shape(matrix)
        division = divide(matrix, panels, batch, self._threads, is_prompt=self.most_rows > MOST_CHECKED)
        residual = self._rows(op.residual) if op.residual else (store.address(None), 0)
        addresses = store.address(matrix), *x, store.address(op.bias), *residual, *self._rows(op.out)
        kernel = Kernel(products.multiply, (packing, tiles, batch))
        span = batch.span if batch else products.SPAN
        sizes = groups, panels, *division, self._threads
        step = Step(kernel, (*addresses, *sizes), division.shares, span, _unit(op.out))
        self._add(step, [source, op.residual], [op.out])

    def _expert_product(self, op: ops.ExpertProduct) -> None:
        store = self._store
        matrix = op.matrices[0]
        route = op.route
        packing = store.layout(matrix)
        source, *x = self._prepare(op.x, matrix, None)
        panels, groups, _ = store.shape(matrix)
        shares = equal_shares(matrix, panels, -(-self._threads // route.chosen))
        x_step = 0  # in bytes, from one chosen expert's input to the next
        if op.x.width > matrix.columns:
            x_step = self._groups(padded(matrix.columns), matrix) * (packing.prepared_bytes or 4)
        expert_stride = store.address(op.matrices[1]) - store.address(matrix) if len(op.matrices) > 1 else 0
        weights = store.address(matrix), expert_stride
        sizes = x_step, padded(matrix.rows), groups, panels, shares
        kernel = Kernel(experts.multiply_experts, (packing, self._tiles(packing), len(op.matrices), route.chosen))
        items = shares * min(len(op.matrices), route.chosen * self.most_rows)
        step = Step(kernel, (*weights, *x, *self._rows(op.out), *self._routing(route), *sizes), items, self.most_rows)
        self._add(step, [source, ops.Routing], [op.out])

    def _segment_shares(self, op: ops.Attend) -> int:
        is_short = self.most_rows <= MOST_CHECKED and op.heads.keys < 3 * self._threads
        return self._threads // math.gcd(self._threads, op.heads.keys) if is_short else 1

    def _partials_stride(self, op: ops.Attend) -> int:
        packing = kv.CacheLayout(op.heads, self._placement.cache.int8)
        return self.most_rows * op.heads.queries * attention.record_floats(packing)

    def _span_cache(self, op: ops.Attend) -> tuple[int, ...]:
        """The arguments of a `kv.SpanCache`."""
        arena = self._placement.arena
        kind = kind_of(op)
        first = arena.address(kind, 0) + self._placement.cache.offsets[op.cache_of or op]
        return self._frame.spans.ctypes.data, first, arena.shape.size_of(kind), kind == Kind.WINDOW

    def _attend(self, op: ops.Attend) -> None:
        store = self._store
        keys = op.heads.keys
        packing = kv.CacheLayout(op.heads, self._placement.cache.int8)
        cache = self._span_cache(op)
        shape = (packing, self.most_rows)
        tables = store.address(op.rotary), *map(store.address, op.norms or (None, None))
        kernel = Kernel(kv.store_kv, (packing, Rotation.of(op), op.cache_of is None, op.ahead))
        arguments = *self._rows(op.q, op.k or op.q, op.v or op.q), *cache, *tables
        self._add(Step(kernel, arguments, keys, unit=Unit.SPANS), [op.k, op.v], [op.q])
        q = self._rows(op.q)
        out = self._rows(op.out)
        shares = self._segment_shares(op)

        def step(write: Callable[..., None], arguments: Sequence[int], items: int) -> Step:
            return Step(Kernel(write, shape), (*arguments, *cache), items, unit=Unit.SPANS)

        if shares == 1:
            self._add(step(attention.attend, (*q, *out), keys), [op.q], [op.out])
            return
        partials = self._addresses[ops.Attend], self._partials_stride(op)
        self._add(step(attention.attend_in_shares, (*q, *partials, shares), keys * shares), [op.q], [ops.Attend])
        self._add(step(attention.merge, (*partials, *out), keys), [ops.Attend], [op.out])

    def _delta(self, op: ops.DeltaNet) -> None:
        address = self._store.address
        states = self._placement.states
        inputs = op.qkv, op.alpha, op.beta
        widths = tuple(padded(x.width) for x in inputs)
        taps, channels = op.taps.shape

        def step(kernel: Kernel, arguments: Sequence[int], items: int) -> Step:
            return Step(kernel, (self._frame.members.ctypes.data, *arguments), items, unit=Unit.MEMBERS)

        def move_inputs(*, saves: bool) -> Step:
            kernel = Kernel(recurrent.move_inputs, (widths, saves))
            return step(kernel, (states.saved_offsets[op], *self._rows(*inputs)), 1)

        convolve = step(
            Kernel(recurrent.convolve, (taps, op.qkv.width)),
            (states.offsets[op], *self._rows(op.qkv), address(op.taps)),
            channels // recurrent.CHANNELS_IN_AN_ITEM,
        )
        mix = step(
            Kernel(recurrent.delta_rule, (op.shape, op.epsilon)),
            (states.offsets[op] + op.taps[1:].size, *self._rows(*inputs, op.out), address(op.rate), address(op.bias)),
            op.shape.value_heads,
        )
        if self.most_rows > 1:  # a lone row has no guesses to take back
            self._add(move_inputs(saves=True), inputs, [])
        self._add(convolve, [], [op.qkv])
        self._add(mix, inputs, [op.out])
        if self.most_rows == MOST_CHECKED:
            self._replayed += [move_inputs(saves=False), convolve, mix]
