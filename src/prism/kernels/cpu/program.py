"""Lower a plan to steps for the thread team, and own the memory that they use."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import assert_never

import numpy as np

from prism.kernels.cpu import attention, layout, rowwise
from prism.kernels.cpu.machine import spare_memory
from prism.kernels.cpu.store import WeightStore
from prism.kernels.cpu.team import Schedule, Task, Team
from prism.kernels.kernel import Kernel, Rotation
from prism.kernels.memory import Pages, round_up
from prism.kernels.plan import (
    CACHE_BLOCK,
    Activations,
    Attend,
    Embed,
    Gate,
    Last,
    Norm,
    Operation,
    Pace,
    Plan,
    Product,
    Vector,
)

CHUNK = 192
_PROMPT_SPAN = 48  # tokens in one item of a product
_PROMPT_ITEM_WEIGHTS = 1 << 20  # keeps an item to about a millisecond, which bounds the time to cancel
_TOKEN_ITEM_BYTES = 384 << 10


def _stride(x: Activations) -> int:
    """Room for whole panels, and a little more so that rows do not compete for the same cache sets."""
    return round_up(x.width, 128) + 16


def _layer_bytes(operation: Attend) -> int:
    return 2 * operation.heads.keys * attention.head_halves(operation.heads)


class CpuProgram:
    """See `prism.kernels.plan.Program`."""

    def __init__(self, plan: Plan, team: Team, chunk: int = CHUNK) -> None:
        self.chunk, self.plan, self.team = chunk, plan, team
        self.store = WeightStore(plan, team.compiler.target)
        self.descriptors: list[int] = []
        self.weight_bytes = self.store.size
        self.block_bytes = sum(_layer_bytes(op) for op in plan.operations if isinstance(op, Attend))

    def spare_memory(self) -> int:
        return spare_memory()

    def load(self, context: int) -> None:
        self.store.load(context, self.team.threads)
        blocks = -(-context // CACHE_BLOCK)
        self.cache = Pages(blocks * self.block_bytes, huge=self.block_bytes >= 1 << 20)
        self.ids = np.zeros(self.chunk, np.int32)
        self._token, self._prompt = _Lowering(self, 1), _Lowering(self, self.chunk)
        self._latest = self._token

    def attach(self) -> None:
        """A fork has all that it needs."""

    @property
    def logits(self) -> Vector:
        return self._latest.logits

    def lowered(self, tokens: int) -> "_Lowering":
        return self._token if tokens == 1 else self._prompt

    def forward(self, tokens: list[int], start: int, pace: Pace, *, logits: bool) -> None:
        self._latest = lowered = self.lowered(len(tokens))
        self.ids[: len(tokens)] = tokens
        self.team.run(lowered.schedule, pace, len(tokens), start, None if logits else lowered.body_steps)

    def forget(self, keep: int) -> None:
        self.cache.release(-(-keep // CACHE_BLOCK) * self.block_bytes)

    def rest(self) -> None:
        self._prompt.scratch.release()

    def export_cache(self, positions: int) -> memoryview:
        return self.cache.bytes[: -(-positions // CACHE_BLOCK) * self.block_bytes].data

    def import_cache(self, data: memoryview) -> None:
        self.cache.bytes[: len(data)] = data


class _Lowering:
    """The steps and working memory for passes of up to `tokens` tokens."""

    def __init__(self, program: CpuProgram, tokens: int) -> None:
        self._program, self._store, self._tokens = program, program.store, tokens
        self._target, self._threads = program.team.compiler.target, program.team.threads
        self._slots = program.plan.slots()
        operations = program.plan.operations
        sizes: dict[Hashable, int] = {
            slot: 4 * _stride(slot) * (1 if slot.last_only else tokens) for slot in self._slots.values()
        }
        for product in (op for op in operations if isinstance(op, Product)):
            key = self._store.layout(product.matrix)
            sizes[key] = max(sizes.get(key, 0), tokens * self._prepared_stride(product))
        starts = np.cumsum([0, *(round_up(size, 128) for size in sizes.values())]).tolist()
        self.scratch = Pages(starts[-1])
        self._addresses = {key: self.scratch.address + start for key, start in zip(sizes, starts, strict=False)}
        logits = self._addresses[self._slots[program.plan.logits]] - self.scratch.address
        self.logits: Vector = self.scratch.array(logits, program.plan.logits.width, np.float32)

        self._tasks: list[Task] = []
        self._read: set[Hashable] = set()
        self._written: set[Hashable] = set()
        self._prepared: dict[layout.Layout, Activations] = {}
        self._cache_offset = 0
        self.body_steps: int | None = None
        for operation in operations:
            self._lower(operation)
        self.schedule = Schedule(program.team.compiler, self._tasks)

    def _rows(self, x: Activations) -> tuple[int, int]:
        return self._addresses[self._slots[x]], _stride(x)

    def _prepared_stride(self, product: Product) -> int:
        return round_up(product.matrix.groups * self._store.layout(product.matrix).prepared_bytes, 128) + 64

    def _add(self, task: Task, reads: Iterable[Hashable], writes: Iterable[Hashable]) -> None:
        """Add a step. It joins the phase before it unless they touch the same memory."""
        read, written = (
            {self._slots[x] if isinstance(x, Activations) else x for x in group} for group in (reads, writes)
        )
        waits = bool(self._written & (read | written) or self._read & written)
        self._read, self._written = (read, written) if waits else (self._read | read, self._written | written)
        self._tasks.append(replace(task, waits=waits))

    def _row_shares(self, x: Activations) -> int:
        """A lone row is split only if that is worth moving it between cores."""
        return min(self._threads, max(1, x.width // 1024)) if self._tokens == 1 or x.last_only else 1

    def _lower(self, op: Operation) -> None:
        store, single = self._store, op.out.last_only
        match op:
            case Embed():
                arguments = store.address(op.table), self._program.ids.ctypes.data, *self._rows(op.out), op.table.groups
                self._add(Task(Kernel(layout.embed, (store.layout(op.table),)), arguments), [], [op.out])
            case Norm():
                kernel = Kernel(rowwise.rms_norm, (op.x.width, op.epsilon))
                task = Task(kernel, (*self._rows(op.x), store.address(op.weight), *self._rows(op.out)), single=single)
                self._add(task, [op.x], [op.out])
            case Gate():
                rows = (*self._rows(op.gate), *self._rows(op.up), *self._rows(op.out))
                vectors, shares = -(-op.out.width // self._target.lanes), self._row_shares(op.out)
                task = Task(Kernel(rowwise.swiglu), (*rows, vectors, shares), shares, single=single)
                self._add(task, [op.gate, op.up], [op.out])
            case Last():
                self.body_steps = len(self._tasks)
                kernel = Kernel(rowwise.last_row, (op.x.width,))
                self._add(Task(kernel, (*self._rows(op.x), *self._rows(op.out)), span=self._tokens), [op.x], [op.out])
            case Product():
                self._product(op)
            case Attend():
                self._attend(op)
            case _:
                assert_never(op)

    def _product(self, op: Product) -> None:
        store, matrix, single = self._store, op.matrix, op.out.last_only
        form = store.layout(matrix)
        source: Hashable = op.x
        x = self._rows(op.x)[0], 4 * _stride(op.x)
        if form.prepared_bytes:
            source, x = form, (self._addresses[form], self._prepared_stride(op))
            if self._prepared.get(form) is not op.x:  # products of one input share the work
                self._prepared[form], shares = op.x, self._row_shares(op.x)
                arguments = *self._rows(op.x), *x, matrix.groups, shares
                self._add(Task(Kernel(layout.prepare, (form,)), arguments, shares, single=single), [op.x], [form])
        panels = -(-matrix.rows // form.panel_rows)
        tiles: tuple[int, ...]
        if self._tokens == 1 or single:
            tiles, span, wanted = (1,), 1, -(-panels * matrix.groups * form.group_bytes // _TOKEN_ITEM_BYTES)
        else:
            tiles, span, wanted = (
                form.token_tiles,
                _PROMPT_SPAN,
                -(-matrix.rows * matrix.columns // _PROMPT_ITEM_WEIGHTS),
            )
        shares = min(panels, round_up(wanted, self._threads))
        residual = self._rows(op.residual) if op.residual else (store.address(None), 0)
        places = store.address(matrix), *x, store.address(op.bias), *residual, *self._rows(op.out)
        task = Task(
            Kernel(layout.multiply, (form, tiles)), (*places, matrix.groups, panels, shares, span), shares, span, single
        )
        self._add(task, [source, op.residual], [op.out])

    def _attend(self, op: Attend) -> None:
        store, heads, span = self._store, op.heads, attention.token_span(op.heads)
        cache = self._program.cache.address + self._cache_offset, self._program.block_bytes // 2
        self._cache_offset += _layer_bytes(op)
        tables = store.address(op.rotary), *map(store.address, op.norms or (None, None))
        arguments = *self._rows(op.q), *self._rows(op.k), *self._rows(op.v), *cache, *tables
        self._add(
            Task(Kernel(attention.remember, (heads, Rotation.of(op))), arguments, heads.keys, span),
            [op.v],
            [op.q, op.k],
        )
        kernel = Kernel(attention.attend, (heads, self._tokens == 1))
        self._add(Task(kernel, (*self._rows(op.q), *cache, *self._rows(op.out)), heads.keys, span), [op.q], [op.out])
