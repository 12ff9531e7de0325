"""Lower a plan to steps for the thread team."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple, assert_never

import numpy as np
from numpy.typing import NDArray

from prism.kernels import operations as ops
from prism.kernels.cpu import attention, experts, kv, layout, recurrent, rowwise
from prism.kernels.cpu.store import WeightStore
from prism.kernels.cpu.team import Schedule, Step, Team
from prism.kernels.kernel import Kernel, Rotation
from prism.kernels.matrix import Matrix
from prism.kernels.memory import Pages, round_up
from prism.kernels.operations import Activations, Vector, padded
from prism.kernels.plan import Plan

_PROMPT_SPAN = 48  # tokens in one item of a product
_PROMPT_ITEM_WEIGHTS = 1 << 20  # keeps an item to about a millisecond, which bounds the time to cancel
_TOKEN_ITEM_BYTES = 384 << 10


class SequenceMemory(NamedTuple):
    """The memory of one sequence, which passes of every size share."""

    ids: NDArray[np.int32]
    """The token ids of the current pass."""
    cache: dict[ops.Operation, int]
    """The address of each layer's part of the KV cache's first block."""
    block_bytes: int
    """The distance from one block of the KV cache to the next."""
    state: dict[ops.Operation, int]
    """The address of each layer's recurrent state."""
    context: int
    """The most positions that the cache holds."""
    int8_cache: bool
    """Whether the cache holds bytes rather than half floats."""


def cache_bytes(op: ops.Operation, int8: bool) -> int:
    """The bytes that an operation takes in one block of the KV cache."""
    if isinstance(op, ops.Attend) and op.k:
        return op.heads.keys * kv.CacheLayout(op.heads, int8).head_bytes
    return 0


def state_bytes(op: ops.Operation) -> int:
    """The bytes of an operation's recurrent state: its last inputs, and a matrix for each V head."""
    if isinstance(op, ops.DeltaNet):
        return op.taps[1:].nbytes + 4 * op.shape.value_heads * op.shape.size**2
    return 0


def _stride(x: Activations) -> int:
    """A little more than the padding, so that rows do not compete for the same cache sets."""
    return padded(x.width) + 16


def _matrix(op: ops.Product | ops.ExpertProduct) -> Matrix:
    return op.matrix if isinstance(op, ops.Product) else op.matrices[0]


class CpuLowering:
    """The steps and working memory for passes of up to `tokens` tokens.

    A `tentative` pass gives the logits of every token, and leaves recurrent state for `replay` to move on.
    """

    def __init__(
        self,
        plan: Plan,
        store: WeightStore,
        team: Team,
        memory: SequenceMemory,
        tokens: int,
        *,
        tentative: bool,
        in_convoy: bool,
    ) -> None:
        self._store = store
        self._memory = memory
        self._tokens = tokens
        self._tentative = tentative
        self._lanes = team.compiler.target.lanes
        self._threads = team.threads
        self._slots = plan.slots()
        if tentative:  # what `replay` reads must outlast the pass
            deltas = [op for op in plan.operations if isinstance(op, ops.DeltaNet)]
            self._slots |= {x: Activations(x.width) for op in deltas for x in ops.inputs(op)}
            self._convolved = Activations(max((op.qkv.width for op in deltas), default=1))
            self._slots[self._convolved] = self._convolved
        sizes = self._sizes(plan)
        starts = list(accumulate((round_up(size, 128) for size in sizes.values()), initial=0))
        self.scratch = Pages(starts[-1])
        self._addresses = {key: self.scratch.address + start for key, start in zip(sizes, starts, strict=False)}
        self.logits = self.array(plan.logits)
        self._steps: list[Step] = []
        self._replayed: list[Step] = []
        self._read: set[Hashable] = set()
        self._written: set[Hashable] = set()
        self._prepared: dict[layout.PanelLayout, Activations] = {}
        self.body_steps: int | None = None
        for operation in plan.operations:
            self._lower(operation)
        self.schedule = Schedule(team.compiler, self._steps, in_convoy=in_convoy, is_long=tokens > 1 and not tentative)
        self.replay = Schedule(team.compiler, self._replayed)

    def _is_single(self, x: Activations) -> bool:
        return x.last_only and not self._tentative

    def _count(self, x: Activations) -> int:
        return 1 if self._is_single(x) else self._tokens

    def array(self, x: Activations) -> Vector:
        """A result's rows."""
        rows = self.scratch.array(self._rows(x)[0] - self.scratch.address, self._count(x) * _stride(x), np.float32)
        return rows.reshape(-1, _stride(x))[:, : x.width]

    def _sizes(self, plan: Plan) -> dict[Hashable, int]:
        """Bytes for each slot, for the prepared activations of each layout, the routing, and attention's segments."""
        sizes: dict[Hashable, int] = {x: 4 * _stride(x) * self._count(x) for x in self._slots.values()}
        for op in plan.operations:
            if isinstance(op, ops.Product | ops.ExpertProduct):
                key = self._store.layout(_matrix(op))
                sizes[key] = max(sizes.get(key, 0), self._tokens * self._prepared_stride(op.x, _matrix(op)))
            elif isinstance(op, ops.Routing):
                size = experts.routing_bytes(op.logits.width, op.chosen, self._tokens)
                sizes[ops.Routing] = max(sizes.get(ops.Routing, 0), size)
            elif isinstance(op, ops.Attend) and self._segment_shares(op) > 1:
                size = 4 * self._partials_stride(op) * -(-self._memory.context // attention.SEGMENT)
                sizes[ops.Attend] = max(sizes.get(ops.Attend, 0), size)
        return sizes

    def _rows(self, *results: Activations) -> tuple[int, ...]:
        return tuple(word for x in results for word in (self._addresses[self._slots[x]], _stride(x)))

    def _prepared_stride(self, x: Activations, matrix: Matrix) -> int:
        return round_up(x.width // matrix.coding.group * self._store.layout(matrix).prepared_bytes, 128) + 64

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
        step = Step(kernel, (*arguments, pieces or 0, shares), shares, single=self._is_single(op.out))
        self._add(step, [*ops.inputs(op), ops.Routing if isinstance(op, ops.Combine) else None], [op.out])

    def _row_shares(self, x: Activations) -> int:
        """A lone row is split only if that is worth moving it between cores."""
        return min(self._threads, max(1, x.width // 1024)) if self._count(x) == 1 else 1

    def _routing(self, route: ops.Routing) -> tuple[int, int]:
        return self._addresses[ops.Routing], route.chosen * self._tokens

    def _lower(self, op: ops.Operation) -> None:
        address = self._store.address
        rows = self._rows
        match op:
            case ops.Embed():
                kernel = Kernel(layout.embed, (self._store.layout(op.table),))
                self._add_rowwise(
                    op, kernel, (address(op.table), self._memory.ids.ctypes.data, *rows(op.out), op.table.groups)
                )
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
                kernel = Kernel(experts.route, (op.logits.width, op.chosen, self._tokens))
                step = Step(kernel, (*rows(op.logits), address(op.scales), *self._routing(op)), span=self._tokens)
                self._add(step, [op.logits], [ops.Routing])
            case ops.Combine():
                kernel = Kernel(experts.combine, (op.route.logits.width, op.route.chosen, op.out.width))
                self._add_rowwise(op, kernel, (*rows(op.x, op.out), *self._routing(op.route), padded(op.out.width)))
            case ops.Last() if self._tentative:
                self._add_rowwise(op, Kernel(rowwise.join, ((op.x.width,),)), rows(op.x, op.out))
            case ops.Last():
                self.body_steps = len(self._steps)
                kernel = Kernel(rowwise.last_row, (op.x.width,))
                self._add(Step(kernel, rows(op.x, op.out), span=self._tokens), [op.x], [op.out])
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

    def _prepare(self, x: Activations, matrix: Matrix) -> tuple[Hashable, int, int]:
        """What a product reads, with its address and its stride in bytes. Products of one input share the work."""
        packing = self._store.layout(matrix)
        if not packing.prepared_bytes:
            return x, self._rows(x)[0], 4 * _stride(x)
        prepared_rows = self._addresses[packing], self._prepared_stride(x, matrix)
        if self._prepared.get(packing) is not x:
            self._prepared[packing] = x
            shares = self._row_shares(x)
            arguments = *self._rows(x), *prepared_rows, x.width // matrix.coding.group, shares
            self._add(
                Step(Kernel(layout.prepare, (packing,)), arguments, shares, single=self._is_single(x)), [x], [packing]
            )
        return packing, *prepared_rows

    def _division(self, matrix: Matrix, one_token: bool, multiple: int) -> tuple[tuple[int, ...], int, int]:
        """The tiles of tokens, the panels, and the shares to cut the panels into."""
        packing = self._store.layout(matrix)
        panels = -(-matrix.rows // packing.panel_rows)
        if one_token:
            wanted = -(-panels * matrix.groups * packing.group_bytes // _TOKEN_ITEM_BYTES)
        else:
            wanted = -(-matrix.rows * matrix.columns // _PROMPT_ITEM_WEIGHTS)
        tiles = (1,) if one_token else packing.token_tiles
        return tiles, panels, min(panels, round_up(wanted, multiple))

    def _product(self, op: ops.Product) -> None:
        store = self._store
        matrix = op.matrix
        single = self._is_single(op.out)
        source, *x = self._prepare(op.x, matrix)
        tiles, panels, shares = self._division(matrix, self._tokens == 1 or single, self._threads)
        residual = self._rows(op.residual) if op.residual else (store.address(None), 0)
        addresses = store.address(matrix), *x, store.address(op.bias), *residual, *self._rows(op.out)
        kernel = Kernel(layout.multiply, (store.layout(matrix), tiles))
        sizes = (matrix.groups, panels, shares, _PROMPT_SPAN)
        step = Step(kernel, (*addresses, *sizes), shares, _PROMPT_SPAN, single, weight_bytes=store.size_of(matrix))
        self._add(step, [source, op.residual], [op.out])

    def _expert_product(self, op: ops.ExpertProduct) -> None:
        store = self._store
        matrix = op.matrices[0]
        route = op.route
        packing = store.layout(matrix)
        (source, *x) = self._prepare(op.x, matrix)
        tiles, panels, shares = self._division(matrix, self._tokens == 1, -(-self._threads // route.chosen))
        x_step = 0  # in bytes, from one chosen expert's input to the next
        if op.x.width > matrix.columns:
            x_step = padded(matrix.columns) // matrix.coding.group * (packing.prepared_bytes or 4)
        expert_stride = store.address(op.matrices[1]) - store.address(matrix) if len(op.matrices) > 1 else 0
        weights = store.address(matrix), expert_stride
        sizes = x_step, padded(matrix.rows), matrix.groups, panels, shares
        kernel = Kernel(experts.multiply_experts, (packing, tiles, len(op.matrices), route.chosen))
        items = shares * min(len(op.matrices), route.chosen * self._tokens)
        step = Step(kernel, (*weights, *x, *self._rows(op.out), *self._routing(route), *sizes), items, self._tokens)
        self._add(step, [source, ops.Routing], [op.out])

    def _segment_shares(self, op: ops.Attend) -> int:
        is_short = (self._tokens == 1 or self._tentative) and op.heads.keys < 3 * self._threads
        return self._threads // math.gcd(self._threads, op.heads.keys) if is_short else 1

    def _partials_stride(self, op: ops.Attend) -> int:
        packing = kv.CacheLayout(op.heads, self._memory.int8_cache)
        return self._tokens * op.heads.queries * attention.record_floats(packing)

    def _attend(self, op: ops.Attend) -> None:
        store = self._store
        keys = op.heads.keys
        packing = kv.CacheLayout(op.heads, self._memory.int8_cache)
        cache = (self._memory.cache[op.cache_of or op], self._memory.block_bytes)
        shape = (packing, self._tokens)
        tables = store.address(op.rotary), *map(store.address, op.norms or (None, None))
        kernel = Kernel(kv.store_kv, (packing, Rotation.of(op), op.cache_of is None, op.ahead))
        arguments = *self._rows(op.q, op.k or op.q, op.v or op.q), *cache, *tables
        self._add(Step(kernel, arguments, keys, packing.span), [op.k, op.v], [op.q])
        q = self._rows(op.q)
        out = self._rows(op.out)
        shares = self._segment_shares(op)
        if shares == 1:
            self._add(Step(Kernel(attention.attend, shape), (*q, *cache, *out), keys, packing.span), [op.q], [op.out])
            return
        partials = self._addresses[ops.Attend], self._partials_stride(op)
        step = Step(
            Kernel(attention.attend_in_shares, shape), (*q, *cache, *partials, shares), keys * shares, packing.span
        )
        self._add(step, [op.q], [ops.Attend])
        self._add(Step(Kernel(attention.merge, shape), (*partials, *out), keys, packing.span), [ops.Attend], [op.out])

    def _delta(self, op: ops.DeltaNet) -> None:
        address = self._store.address
        state = self._memory.state[op]
        taps, channels = op.taps.shape
        convolved = self._convolved if self._tentative else op.qkv
        filtering = *self._rows(op.qkv, convolved), address(op.taps), channels, state, channels
        gates = address(op.rate), address(op.bias)
        mixing = *self._rows(convolved, op.alpha, op.beta, op.out), *gates, state + op.taps[1:].nbytes

        def steps(*, tentative: bool) -> tuple[Step, Step]:
            first = Kernel(recurrent.convolve, (taps, tentative))
            second = Kernel(recurrent.delta_rule, (op.shape, op.epsilon, tentative))
            return (
                Step(first, filtering, channels // recurrent.CHANNELS_IN_AN_ITEM, self._tokens),
                Step(second, mixing, op.shape.value_heads, self._tokens),
            )

        convolve, mix = steps(tentative=self._tentative)
        self._add(convolve, [op.qkv], [convolved])
        self._add(mix, [convolved, op.alpha, op.beta], [op.out])
        if self._tentative:
            self._replayed += steps(tentative=False)
