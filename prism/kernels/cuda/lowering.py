"""Lower a plan to kernel launches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import NamedTuple, TypeAlias

import numpy as np

from prism.cache_shape import CACHE_BLOCK
from prism.errors import ModelError
from prism.kernels.blocks import BlockPart
from prism.kernels.cuda import attention, products
from prism.kernels.cuda.code import WARP
from prism.kernels.cuda.coded import IntegerLayout, LevelLayout
from prism.kernels.cuda.layouts import SLAB, TILE, FloatLayout, TileLayout
from prism.kernels.cuda.products import MOST_MATRICES, MOST_TILES, PROMPT_TOKENS, THREADS, ProductInput
from prism.kernels.kernel import Kernel, Rotation
from prism.kernels.matrix import Floats, Levels, Matrix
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


class GpuAddresses(NamedTuple):
    """Where a program's memory lies on the GPU."""

    weights: Weights
    """Gives the address of a matrix or a constant. `None` gives a row of zeros."""
    frame: int
    """The current pass's token count, first position and token ids."""
    scratch: int
    """Working memory."""
    cache: int
    """The KV cache."""


@dataclass(frozen=True, eq=False)
class KernelLaunch:
    """A kernel with its arguments and its grid."""

    kernel: Kernel
    """The code that each thread runs."""
    arguments: Sequence[int]
    """The 64-bit words that the kernel takes, in order."""
    blocks: int
    """The blocks for each span of tokens."""
    span: int | None
    """The tokens in a block, or None if it sees one token however many the pass has."""
    threads: int = THREADS
    """The threads in a block."""


def stored(matrix: Matrix) -> Matrix:
    """A matrix in the coding in which the GPU keeps it."""
    return matrix.widened or matrix


def layout_for(matrix: Matrix) -> TileLayout:
    """The layout in which the GPU keeps a matrix."""
    coding = stored(matrix).coding
    if isinstance(coding, Floats):
        return FloatLayout(coding)
    return LevelLayout(coding) if isinstance(coding, Levels) else IntegerLayout(coding)


def check_supported(plan: Plan) -> None:
    """Raise `ModelError` if the plan has an operation for which the GPU has no kernel."""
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


def attention_shape(operation: Attend) -> attention.AttentionShape:
    """What the attention kernels of this layer are specialised for."""
    return attention.AttentionShape(operation.heads, Rotation.of(operation))


def block_parts(plan: Plan) -> list[BlockPart]:
    """What lies where in a block of the KV cache. Each position of a KV head has its key and then its value."""
    parts = []
    offset = 0
    for shape, alike in groupby(attention_shape(op) for op in plan.operations if isinstance(op, Attend)):
        layers = len(list(alike))
        numbers = 2 * shape.held * WARP
        parts.append(
            BlockPart(
                np.float16,
                offset,
                heads=layers * shape.heads.keys,
                head_stride=2 * numbers * CACHE_BLOCK,
                position_stride=2 * numbers,
                numbers=numbers,
                number_stride=2,
            )
        )
        offset += layers * 2 * shape.layer_halves
    return parts


def block_bytes(plan: Plan) -> int:
    """The size of one block of the KV cache, for all layers."""
    return sum(2 * attention_shape(op).layer_halves for op in plan.operations if isinstance(op, Attend))


def _stride(x: Activations) -> int:
    return round_up(x.width, SLAB)


def _launch_key(op: Operation) -> object:
    """Neighbouring products with the same input and coding share a launch."""
    return (op.x, stored(op.matrix).coding) if isinstance(op, Product) else op


class CudaLowering:
    """The launches for passes of up to `tokens` tokens."""

    def __init__(self, plan: Plan, tokens: int, addresses: GpuAddresses) -> None:
        self._tokens = tokens
        self._addresses = addresses
        self._block_bytes = block_bytes(plan)
        self._folded = {op.out: op for op in plan.operations if isinstance(op, Norm | Pointwise)}
        self._slots = plan.slots(self._reads)
        sizes = {slot: 4 * _stride(slot) * (1 if slot.last_only else tokens) for slot in self._slots.values()}
        starts = list(accumulate(sizes.values(), initial=addresses.scratch))
        self._slot_addresses = dict(zip(sizes, starts, strict=False))
        self._records = starts[-1]
        self.scratch_bytes = self._records - addresses.scratch
        self.logits = self._rows(plan.logits)[0]
        self.launches: list[KernelLaunch] = []
        self.body_launches: int | None = None
        self._cache_offset = 0
        for _, group in groupby(plan.operations, _launch_key):
            self._lower(list(group))

    def _reads(self, operation: Operation) -> list[Activations]:
        """An operation's inputs, and those of any norm or gate that is folded into it."""
        reads = []
        for x in inputs(operation):
            reads.append(x)
            if x in self._folded:
                reads += inputs(self._folded[x])
        return reads

    def _rows(self, x: Activations) -> tuple[int, int]:
        assert x not in self._folded, "only a product can read a norm or a gate"
        return self._slot_addresses[self._slots[x]], _stride(x)

    def _lower(self, group: list[Operation]) -> None:
        frame = self._addresses.frame
        op = group[0]
        arguments: tuple[int, ...]
        match op:
            case Embed():
                kernel = Kernel(products.embed, (layout_for(op.table), op.out.width))
                arguments = frame, self._addresses.weights(op.table), *self._rows(op.out)
                self.launches.append(KernelLaunch(kernel, arguments, -(-op.out.width // THREADS), 1))
            case Last():
                self.body_launches = len(self.launches)
                kernel = Kernel(products.last_row, (op.x.width,))
                arguments = (frame, *self._rows(op.x), *self._rows(op.out))
                self.launches.append(KernelLaunch(kernel, arguments, -(-op.out.width // THREADS), None))
            case Norm() | Pointwise():
                pass  # the products that follow do it
            case Product():
                together = [product for product in group if isinstance(product, Product)]
                for first in range(0, len(together), MOST_MATRICES):
                    self._products(together[first : first + MOST_MATRICES])
            case Attend():
                self._attend(op)

    def _source(self, x: Activations) -> tuple[ProductInput, list[int]]:
        match self._folded.get(x):
            case Norm() as norm:
                return ProductInput(x.width, norm.epsilon), [
                    *self._rows(norm.x),
                    self._addresses.weights(norm.weight),
                    0,
                ]
            case Pointwise() as gate:
                return ProductInput(x.width, gated=True), [*self._rows(gate.x), *self._rows(gate.y)]
        return ProductInput(x.width), [*self._rows(x), 0, 0]

    def _products(self, group: list[Product]) -> None:
        weights = self._addresses.weights
        layout = layout_for(group[0].matrix)
        source, reading = self._source(group[0].x)
        one_token = self._tokens == 1 or group[0].x.last_only
        rows = sum(op.matrix.rows for op in group)
        tiles = next((n for n in (MOST_TILES, 2) if not one_token or rows >= _ENOUGH_BLOCKS * n * TILE), 1)
        blocks = 0
        matrices = []
        for op in group:
            residual = self._rows(op.residual) if op.residual else (weights(None), 0)
            matrices += [blocks, weights(op.matrix), weights(op.bias), *residual, *self._rows(op.out)]
            blocks += -(-op.matrix.rows // (tiles * TILE))
        constants = layout, source, tiles, len(group)
        end = self._records + 4 * self._tokens * source.slabs * layout.record_words
        self.scratch_bytes = max(self.scratch_bytes, end - self._addresses.scratch)
        kernel = Kernel(products.prepare, (layout, source))
        warps = products.PREPARING_WARPS
        self.launches.append(
            KernelLaunch(
                kernel, [*reading, self._records], -(-source.slabs // warps), None if one_token else 1, warps * WARP
            )
        )
        if one_token:
            self.launches.append(
                KernelLaunch(Kernel(products.multiply_token, constants), [self._records, *matrices], blocks, None)
            )
        else:
            arguments = [self._addresses.frame, self._records, *matrices]
            self.launches.append(
                KernelLaunch(Kernel(products.multiply_prompt, constants), arguments, blocks, PROMPT_TOKENS)
            )

    def _attend(self, op: Attend) -> None:
        assert op.k and op.v
        shape = attention_shape(op)
        addresses = self._addresses
        arguments = [addresses.frame, *self._rows(op.q), *self._rows(op.k), *self._rows(op.v)]
        arguments += [addresses.cache + self._cache_offset, self._block_bytes // 2]
        arguments += map(addresses.weights, (op.rotary, *(op.norms or (None, None))))
        self._cache_offset += 2 * shape.layer_halves
        if self._tokens > 1:
            self.launches.append(KernelLaunch(Kernel(attention.store_kv, (shape,)), arguments, op.heads.keys, 1, WARP))
        kernel = Kernel(attention.attend, (shape, self._tokens == 1))
        self.launches.append(
            KernelLaunch(kernel, [*arguments, *self._rows(op.out)], op.heads.queries, 1, shape.warps * WARP)
        )
