"""Matrix products. A norm or gate before one is done while its input is prepared, which saves a launch.

The warps of a block share out the slabs in one fixed way and add their sums in one fixed order, so one token and a
whole prompt give the same bits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from prism.kernels.cuda.code import WARP, GpuCode
from prism.kernels.cuda.layouts import SLAB, SQUARES, TILE, TOKENS, Sums, TileLayout
from prism.kernels.emit import F32, I8, I32, I64, Pointer, Value, Variable
from prism.kernels.kernel import norm_factor

WARPS = 8
THREADS = WARPS * WARP
PREPARING_WARPS = 4
MOST_TILES = 4  # in a block
MOST_MATRICES = 3  # in a launch
PROMPT_TOKENS = 2 * TOKENS  # in a block
_FETCHED_WORDS = 24  # of weights that a thread holds at once

# What a pass's frame holds, as int32.
FRAME_TOKENS, FRAME_START, FRAME_IDS = range(3)


@dataclass(frozen=True)
class ProductInput:
    """What a product multiplies: x, x times a norm's weights, or silu(x) times another row."""

    width: int
    """The columns of x."""
    epsilon: float | None = None
    """The epsilon of a norm, whose factor is applied to the product, or None if there is no norm."""
    gated: bool = False
    """Whether the input is silu(x) times another row."""

    @property
    def slabs(self) -> int:
        """The slabs that cover a row."""
        return -(-self.width // SLAB)


def prepare(code: GpuCode, layout: TileLayout, source: ProductInput) -> None:
    """Turn activations into the records that products read, with a warp for each slab of each token."""
    first = code.rows()
    second = code.rows()
    records = code.array(I32)
    token = code.token_block.to(I64)
    slab = code.block * PREPARING_WARPS + code.warp
    squares = code.zeros(F32)

    def read(offset: Value) -> Value:
        nonlocal squares
        column = slab * SLAB + offset
        x = first[token][column].where(column < source.width, 0)
        squares = x.fma(x, squares)
        if source.epsilon is None and not source.gated:
            return x
        return (code.silu(x) if source.gated else x) * second[token][column].where(column < source.width, 0)

    code.await_inputs()
    with code.when(slab < source.slabs):
        record = records + (token * source.slabs + slab.to(I64)) * layout.record_words
        layout.write_prepare(code, read, record)
        if source.epsilon is not None:
            record.view(F32)[SQUARES] = code.warp_sum(squares)


class _Block:
    """The tiles of one block. A launch covers several matrices that have the same input."""

    def __init__(
        self, code: GpuCode, layout: TileLayout, source: ProductInput, tiles: int, tokens: int, matrices: int
    ) -> None:
        self._code = code
        self._layout = layout
        self._source = source
        self._tokens = tokens
        chosen = [code.integer() for _ in range(7)]
        for _ in range(matrices - 1):
            later = [code.integer() for _ in range(7)]
            chosen = [new.where(code.block.to(I64) >= later[0], old) for new, old in zip(later, chosen, strict=True)]
        first_block, weights, self._bias, self._residual, self._residual_stride, self._out, self._out_stride = chosen
        self._first_row = (code.block.to(I64) - first_block) * (tiles * TILE)
        self._tile_bytes = source.slabs * layout.piece_bytes
        self._weights = code.pointer(weights, I8) + self._first_row // TILE * self._tile_bytes
        groups = range(-(-tokens // TOKENS))
        self.sums: Sums = [[[Variable(code.zeros(F32)) for _ in range(2)] for _ in groups] for _ in range(tiles)]
        self._squares = [Variable(code.zeros(F32)) for _ in groups]

    def prefetch(self) -> None:
        """Only this launch's own weights. Prefetching later matrices into the L2 cache gains nothing."""
        with self._code.when(self._code.thread < len(self.sums)):
            self._code.prefetch(self._weights + self._code.thread * self._tile_bytes, self._tile_bytes)

    def fetch(self, slab: Value) -> list[tuple[Pointer, list[Value]]]:
        pieces = [
            self._weights + (slab * self._layout.piece_bytes + tile * self._tile_bytes)
            for tile in range(len(self.sums))
        ]
        return [(piece, self._layout.write_fetch(self._code, piece)) for piece in pieces]

    def add(self, pieces: list[tuple[Pointer, list[Value]]], record: Callable[[int, Value], Pointer]) -> None:
        self._layout.write_multiply(self._code, pieces, record, self.sums)
        if self._source.epsilon is None:
            return
        for group, total in enumerate(self._squares):
            total.value += record(group, self._code.lane % TOKENS).view(F32)[SQUARES]

    def finish(self, first_token: Value, tokens: Value) -> None:
        code = self._code
        source = self._source
        rows = len(self.sums) * TILE
        stride = rows + 8  # a token's sums, and then its squares
        partial = code.shared(F32, WARPS * self._tokens * stride)
        with code.when(code.lane % TOKENS < self._tokens):
            for group, squares in enumerate(self._squares):
                own_sums = partial + (code.warp * self._tokens + code.lane % TOKENS + group * TOKENS) * stride
                own_sums[rows] = squares.value
                for tile, sums in enumerate(self.sums):
                    for half, kept in enumerate(sums[group]):
                        own_sums[code.lane // TOKENS + (tile * TILE + 8 * half)] = kept.value
        code.sync_block()
        with code.loop(code.thread, (tokens - first_token).min(self._tokens) * rows, THREADS) as index:

            def summed(offset: Value | int) -> Value:
                first = partial + (index // rows * stride + offset)
                return reduce(Value.__add__, (first[warp * self._tokens * stride] for warp in range(WARPS)))

            token = (first_token + index // rows).to(I64)
            row = self._first_row + (index % rows).to(I64)
            total = summed(index % rows)
            if source.epsilon is not None:
                total *= norm_factor(summed(rows), source.width, source.epsilon)
            extra = (
                code.pointer(self._bias, F32)[row]
                + code.pointer(self._residual, F32)[token * self._residual_stride + row]
            )
            code.pointer(self._out, F32)[token * self._out_stride + row] = total + extra


def multiply_token(code: GpuCode, layout: TileLayout, source: ProductInput, tiles: int, matrices: int) -> None:
    """The product for one token. The first weights are fetched while earlier launches still run."""
    records = code.array(I32)
    block = _Block(code, layout, source, tiles, 1, matrices)
    rounds = -(-source.slabs // WARPS)
    batch = max(1, _FETCHED_WORDS // max(1, tiles * layout.fetched_words))
    for first in range(0, rounds, batch):
        turns = range(first, min(first + batch, rounds))
        fetched = [block.fetch((code.warp + turn * WARPS).min(source.slabs - 1)) for turn in turns]
        if not first:
            if batch < rounds or not layout.fetched_words:
                block.prefetch()
            code.await_inputs()
        for turn, pieces in zip(turns, fetched, strict=True):
            slab = code.warp + turn * WARPS
            record = records + slab * layout.record_words
            with code.when((slab < source.slabs) | ((turn + 1) * WARPS <= source.slabs)):
                block.add(pieces, lambda *_, record=record: record)
    block.finish(code.value(0, I32), code.value(1, I32))


def multiply_prompt(code: GpuCode, layout: TileLayout, source: ProductInput, tiles: int, matrices: int) -> None:
    """The product for several tokens. A block multiplies its tiles by `PROMPT_TOKENS` of them."""
    frame = code.array(I32)
    records = code.array(I32)
    block = _Block(code, layout, source, tiles, PROMPT_TOKENS, matrices)
    first = code.token_block * PROMPT_TOKENS
    code.await_inputs()
    tokens = frame[FRAME_TOKENS]
    with code.loop(code.warp, code.value(source.slabs, I32), WARPS) as slab:

        def record(group: int, token: Value) -> Pointer:
            row = (first + token + group * TOKENS).min(tokens - 1)
            return records + (row * source.slabs + slab) * layout.record_words

        block.add(block.fetch(slab), record)
    block.finish(first, tokens)


def embed(code: GpuCode, layout: TileLayout, width: int) -> None:
    """Decode each token's row of a packed matrix, with a thread for each column."""
    frame = code.array(I32)
    weights = code.array(I8)
    out = code.rows()
    code.await_inputs()
    row = frame[code.token_block + FRAME_IDS]
    column = code.block * THREADS + code.thread
    with code.when(column < width):
        piece = weights + (row // TILE * -(-width // SLAB) + column // SLAB).to(I64) * layout.piece_bytes
        out[code.token_block.to(I64)][column] = layout.write_weight(code, piece, row % TILE, column % SLAB)


def last_row(code: GpuCode, width: int) -> None:
    """Copy the last token's row, with a thread for each column."""
    frame = code.array(I32)
    x = code.rows()
    out = code.rows()
    column = code.block * THREADS + code.thread
    code.await_inputs()
    with code.when(column < width):
        out[0][column] = x[(frame[FRAME_TOKENS] - 1).to(I64)][column]
