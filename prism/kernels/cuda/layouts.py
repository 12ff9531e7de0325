"""How matrices and activations are laid out on the GPU, and how a warp multiplies one piece of each.

A piece is a tile of 16 rows by a slab of 128 columns. Lane 4g + t of the warp sums rows g and g + 8 for token t of
four, as the tensor cores have it. Activations are prepared as a record for each token and slab.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from prism.kernels.cuda.code import WARP, GpuCode
from prism.kernels.emit import F32, I16, I32, Pointer, Value, Variable
from prism.kernels.matrix import Blocks, Floats

TILE = 16
SLAB = 128
TOKENS = 4
UNIT, SQUARES, SUMS = range(3)  # the floats that a record starts with
_HEADER_WORDS = 4

Sums = Sequence[Sequence[Sequence[Variable]]]  # by tile, group of tokens, and half of the tile


def words(address: Pointer, count: int) -> list[Value]:
    """32-bit words, in the widest aligned loads."""
    width = min(count, 4)
    loads = [(address.view(I32) + first).load(width, aligned=True) for first in range(0, count, width)]
    return [load.lane(index) if width > 1 else load for load in loads for index in range(width)]


def padded(array: NDArray[Any], length: int) -> NDArray[Any]:
    """Flatten each row, and pad it with zeros to `length` elements."""
    rows = array.reshape(len(array), -1)
    return np.pad(rows, ((0, 0), (0, length - rows.shape[1])))


class TileLayout(ABC):
    """How the matrices of one coding lie in GPU memory, and the code that multiplies by them."""

    @property
    @abstractmethod
    def piece_bytes(self) -> int:
        """The bytes of weights in one tile of one slab."""

    @property
    @abstractmethod
    def record_words(self) -> int:
        """The 32-bit words of prepared activations for one slab of one token."""

    @property
    @abstractmethod
    def fetched_words(self) -> int:
        """How many words `write_fetch` keeps in each thread's registers."""

    @abstractmethod
    def pack(self, blocks: Blocks, slabs: int) -> NDArray[np.uint8]:
        """Whole tiles as (tiles, slabs, piece_bytes)."""

    @abstractmethod
    def write_prepare(self, code: GpuCode, read: Callable[[Value], Value], record: Pointer) -> None:
        """Fill a record from the 128 activations that `read` gives by column.

        This is done in a launch of its own, which is faster than doing it again in every block of a product.
        """

    @abstractmethod
    def write_fetch(self, code: GpuCode, piece: Pointer) -> list[Value]:
        """Load this lane's share of a piece into registers."""

    @abstractmethod
    def write_multiply(
        self,
        code: GpuCode,
        pieces: Sequence[tuple[Pointer, list[Value]]],
        record: Callable[[int, Value], Pointer],
        sums: Sums,
    ) -> None:
        """Add fetched pieces times `record(group of tokens, token in it)` to the sums."""

    @abstractmethod
    def write_weight(self, code: GpuCode, piece: Pointer, row: Value, column: Value) -> Value:
        """One weight of a piece, as a float32."""


@dataclass(frozen=True)
class FloatLayout(TileLayout):
    """A piece holds 16 bytes of each row in turn."""

    coding: Floats
    """The floating-point format."""
    record_words = _HEADER_WORDS + SLAB
    fetched_words = 0

    @property
    @override
    def piece_bytes(self) -> int:
        return TILE * SLAB * self.coding.bits // 8

    @property
    def _run(self) -> int:
        return 128 // self.coding.bits

    @override
    def pack(self, blocks: Blocks, slabs: int) -> NDArray[np.uint8]:
        runs = padded(blocks.codes, slabs * 16 * self.coding.bits).reshape(len(blocks.codes) // TILE, TILE, -1, 16)
        return np.ascontiguousarray(runs.transpose(0, 2, 1, 3), np.uint8).reshape(len(runs), slabs, -1)

    @override
    def write_prepare(self, code: GpuCode, read: Callable[[Value], Value], record: Pointer) -> None:
        for first in range(0, SLAB, WARP):
            record.view(F32)[code.lane + (_HEADER_WORDS + first)] = read(code.lane + first)

    @override
    def write_fetch(self, code: GpuCode, piece: Pointer) -> list[Value]:
        return []

    def _load(self, code: GpuCode, address: Pointer, lanes: int) -> Value:
        bits = address.view(I32 if self.coding.bits == 32 else I16).load(lanes, aligned=True)
        return code.half(bits) if self.coding.kind == "f16" else (bits.to(I32) << (32 - self.coding.bits)).view(F32)

    @override
    def write_multiply(
        self,
        code: GpuCode,
        pieces: Sequence[tuple[Pointer, list[Value]]],
        record: Callable[[int, Value], Pointer],
        sums: Sums,
    ) -> None:
        with code.loop(0, code.value(SLAB // self._run, I32)) as run:
            inputs = [
                words(record(n, code.lane % 4) + (run * self._run + _HEADER_WORDS), self._run)
                for n in range(len(sums[0]))
            ]
            for (piece, _), totals in zip(pieces, sums, strict=True):
                for half in range(2):
                    weights = self._load(code, piece + (run * TILE + code.lane // 4 + 8 * half) * 16, self._run)
                    for x, total in zip(inputs, totals, strict=True):
                        for index, word in enumerate(x):
                            total[half].value = weights.lane(index).fma(word.view(F32), total[half].value)

    @override
    def write_weight(self, code: GpuCode, piece: Pointer, row: Value, column: Value) -> Value:
        offset = (column // self._run * TILE + row) * 16 + column % self._run * (16 // self._run)
        return self._load(code, piece + offset, 1)
