"""Lower a plan to kernel launches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import NamedTuple, TypeAlias

from prism.errors import ModelError
from prism.kernels.cuda import attention, products
from prism.kernels.cuda.code import WARP
from prism.kernels.cuda.coded import IntegerLayout, LevelLayout
from prism.kernels.cuda.layouts import SLAB, TILE, FloatLayout, Layout
from prism.kernels.cuda.products import MOST_MATRICES, MOST_TILES, PROMPT_TOKENS, THREADS, Source
from prism.kernels.kernel import Kernel, Rotation
from prism.kernels.matrix import Coding, Floats, Levels, Matrix
from prism.kernels.memory import round_up
from prism.kernels.operations import (
    Activations,
    Attend,
    Embed,
    Last,
    Norm,
    Operation,
    Pointwise,
    Product,
    Rotary,
    Vector,
    inputs,
)
from prism.kernels.plan import Plan

ROW_MULTIPLE = MOST_TILES * TILE
_ENOUGH_BLOCKS = 128  # about one for each multiprocessor

Weights: TypeAlias = Callable[[Matrix | Vector | Rotary | None], int]


class Places(NamedTuple):
    """Addresses on the GPU."""

    weights: Weights
    frame: int
    scratch: int
    cache: int


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    arguments: Sequence[int]
    blocks: int
    span: int | None  # tokens in a block, or None if it sees one token however many the pass has
    threads: int = THREADS


def layout_for(coding: Coding) -> Layout:
    if isinstance(coding, Floats):
        return FloatLayout(coding)
    return LevelLayout(coding) if isinstance(coding, Levels) else IntegerLayout(coding)


def check_supported(plan: Plan) -> None:
    folded = {op.out for op in plan.operations if isinstance(op, Norm | Pointwise)}
    for op in plan.operations:
        match op:
            case Product():
                known = op.residual not in folded
            case Pointwise():
                known = op.formula == "silu"
            case Norm():
                known = len(op.weight) == op.x.width
            case Attend():
                known = not (op.heads.window or op.heads.norm_values or op.cache_of)
            case _:
                known = isinstance(op, Embed | Last)
        if not known or (not isinstance(op, Product) and folded.intersection(inputs(op))):
            raise ModelError("the GPU runs only dense llama, qwen2 and qwen3 models with no Hadamard transform")


def attention_shape(operation: Attend) -> attention.Shape:
    return attention.Shape(operation.heads, Rotation.of(operation))


def block_bytes(plan: Plan) -> int:
    return sum(2 * attention_shape(op).layer_halves for op in plan.operations if isinstance(op, Attend))


def _stride(x: Activations) -> int:
    return round_up(x.width, SLAB)


class Lowering:
    """The launches for passes of up to `tokens` tokens."""

    def __init__(self, plan: Plan, tokens: int, places: Places) -> None:
        self._tokens, self._places, self._block_bytes = tokens, places, block_bytes(plan)
        self._folded = {op.out: op for op in plan.operations if isinstance(op, Norm | Pointwise)}
        self._slots = plan.slots(self._reads)
        sizes = {slot: 4 * _stride(slot) * (1 if slot.last_only else tokens) for slot in self._slots.values()}
        starts = list(accumulate(sizes.values(), initial=places.scratch))
        self._addresses, self._records = dict(zip(sizes, starts, strict=False)), starts[-1]
        self.scratch_bytes = self._records - places.scratch
        self.logits = self._rows(plan.logits)[0]
        self.launches: list[Launch] = []
        self.body_launches: int | None = None
        self._cache_offset = 0
        for _, group in groupby(
            plan.operations, lambda op: (op.x, op.matrix.coding) if isinstance(op, Product) else op
        ):
            self._lower(list(group))

    def _reads(self, operation: Operation) -> list[Activations]:
        return [y for x in inputs(operation) for y in (x, *(inputs(self._folded[x]) if x in self._folded else ()))]

    def _rows(self, x: Activations) -> tuple[int, int]:
        assert x not in self._folded, "only a product can read a norm or a gate"
        return self._addresses[self._slots[x]], _stride(x)

    def _lower(self, group: list[Operation]) -> None:
        frame, op = self._places.frame, group[0]
        arguments: tuple[int, ...]
        match op:
            case Embed():
                kernel = Kernel(products.embed, (layout_for(op.table.coding), op.out.width))
                arguments = frame, self._places.weights(op.table), *self._rows(op.out)
                self.launches.append(Launch(kernel, arguments, -(-op.out.width // THREADS), 1))
            case Last():
                self.body_launches = len(self.launches)
                kernel, arguments = (
                    Kernel(products.last_row, (op.x.width,)),
                    (frame, *self._rows(op.x), *self._rows(op.out)),
                )
                self.launches.append(Launch(kernel, arguments, -(-op.out.width // THREADS), None))
            case Norm() | Pointwise():
                pass  # the products that follow do it
            case Product():
                together = [product for product in group if isinstance(product, Product)]
                for first in range(0, len(together), MOST_MATRICES):
                    self._products(together[first : first + MOST_MATRICES])
            case Attend():
                self._attend(op)

    def _source(self, x: Activations) -> tuple[Source, list[int]]:
        match self._folded.get(x):
            case Norm() as norm:
                return Source(x.width, norm.epsilon), [*self._rows(norm.x), self._places.weights(norm.weight), 0]
            case Pointwise() as gate:
                return Source(x.width, gated=True), [*self._rows(gate.x), *self._rows(gate.y)]
        return Source(x.width), [*self._rows(x), 0, 0]

    def _products(self, group: list[Product]) -> None:
        weights, layout = self._places.weights, layout_for(group[0].matrix.coding)
        source, reading = self._source(group[0].x)
        one_token, rows = self._tokens == 1 or group[0].x.last_only, sum(op.matrix.rows for op in group)
        tiles = next((n for n in (MOST_TILES, 2) if not one_token or rows >= _ENOUGH_BLOCKS * n * TILE), 1)
        blocks, matrices = 0, []
        for op in group:
            residual = self._rows(op.residual) if op.residual else (weights(None), 0)
            matrices += [blocks, weights(op.matrix), weights(op.bias), *residual, *self._rows(op.out)]
            blocks += -(-op.matrix.rows // (tiles * TILE))
        constants = layout, source, tiles, len(group)
        end = self._records + 4 * self._tokens * source.slabs * layout.record_words
        self.scratch_bytes = max(self.scratch_bytes, end - self._places.scratch)
        kernel, warps = Kernel(products.prepare, (layout, source)), products.PREPARING_WARPS
        self.launches.append(
            Launch(kernel, [*reading, self._records], -(-source.slabs // warps), None if one_token else 1, warps * WARP)
        )
        if one_token:
            self.launches.append(
                Launch(Kernel(products.multiply_token, constants), [self._records, *matrices], blocks, None)
            )
        else:
            arguments = [self._places.frame, self._records, *matrices]
            self.launches.append(Launch(Kernel(products.multiply_prompt, constants), arguments, blocks, PROMPT_TOKENS))

    def _attend(self, op: Attend) -> None:
        assert op.k and op.v
        shape, places = attention_shape(op), self._places
        arguments = [places.frame, *self._rows(op.q), *self._rows(op.k), *self._rows(op.v)]
        arguments += [places.cache + self._cache_offset, self._block_bytes // 2]
        arguments += map(places.weights, (op.rotary, *(op.norms or (None, None))))
        self._cache_offset += 2 * shape.layer_halves
        if self._tokens > 1:
            self.launches.append(Launch(Kernel(attention.remember, (shape,)), arguments, op.heads.keys, 1, WARP))
        kernel = Kernel(attention.attend, (shape, self._tokens == 1))
        self.launches.append(Launch(kernel, [*arguments, *self._rows(op.out)], op.heads.queries, 1, shape.warps * WARP))
