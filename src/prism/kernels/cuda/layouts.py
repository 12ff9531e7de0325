"""How matrices and activations are laid out on the GPU, and how a warp multiplies one piece of each.

A piece is a tile of 16 rows by a slab of 128 columns. Lane 4g + t of the warp sums rows g and g + 8 for token t of
four, as the tensor cores have it. Activations are prepared as a record for each token and slab.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from prism.kernels.cuda.code import WARP, Launch
from prism.kernels.emit import F32, I8, I16, I32, Pointer, Value, Variable
from prism.kernels.matrix import Blocks, Bytes, Coding, Floats, Levels

TILE, SLAB, TOKENS = 16, 128, 4
UNIT, OFFSETS, SQUARES, FACTS = 0, 1, 3, 4  # the floats that a record starts with
_LARGEST = 32639  # whose rounded high byte still fits

Sums = Sequence[Sequence[Sequence[Variable]]]  # by tile, group of tokens, and half of the tile


def words(place: Pointer, count: int) -> list[Value]:
    """32-bit words, in the widest aligned loads."""
    width = min(count, 4)
    loads = [(place.view(I32) + first).load(width, aligned=True) for first in range(0, count, width)]
    return [load.lane(index) if width > 1 else load for load in loads for index in range(width)]


def _padded(array: NDArray[np.generic], length: int) -> NDArray[np.generic]:
    rows = array.reshape(len(array), -1)
    return np.pad(rows, ((0, 0), (0, length - rows.shape[1])))


class Layout(ABC):
    piece_bytes: int
    record_words: int
    fetched_words: int  # what `write_fetch` keeps in each thread's registers

    @abstractmethod
    def pack(self, blocks: Blocks, slabs: int) -> NDArray[np.uint8]:
        """Whole tiles as (tiles, slabs, piece_bytes)."""

    @abstractmethod
    def write_prepare(self, code: Launch, read: Callable[[Value], Value], record: Pointer) -> None:
        """Fill a record from the 128 activations that `read` gives by column."""

    @abstractmethod
    def write_fetch(self, code: Launch, piece: Pointer) -> list[Value]: ...

    @abstractmethod
    def write_multiply(
        self,
        code: Launch,
        pieces: Sequence[tuple[Pointer, list[Value]]],
        record: Callable[[int, Value], Pointer],
        sums: Sums,
    ) -> None:
        """Add fetched pieces times `record(group of tokens, token in it)` to the sums."""

    @abstractmethod
    def write_weight(self, code: Launch, piece: Pointer, row: Value, column: Value) -> Value: ...


@dataclass(frozen=True)
class CodedLayout(Layout):
    """Integer weights times 16-bit activations, whose two bytes go through the tensor cores as two columns.

    A lane has eight registers of four weights for each of its rows. Masking a word of codes gives one such register,
    times a power of two that the activations were divided by. Sums within a group are exact.
    """

    coding: Levels | Bytes
    record_words = FACTS + 2 * WARP

    @property
    def _groups(self) -> int:
        return SLAB // self.coding.group

    @property
    def _line(self) -> tuple[int, int]:
        """level = slope * code + intercept"""
        levels = self.coding.levels if isinstance(self.coding, Levels) else (0, 1)
        return levels[1] - levels[0], levels[0]

    @property
    def _code_bytes(self) -> int:
        return TILE * SLAB * self.coding.bits // 8

    @property
    def piece_bytes(self) -> int:  # type: ignore[override]
        return self._code_bytes + 2 * TILE * self._groups

    @property
    def fetched_words(self) -> int:  # type: ignore[override]
        return 2 * self.coding.bits + self._groups

    def pack(self, blocks: Blocks, slabs: int) -> NDArray[np.uint8]:
        assert blocks.scales is not None
        bits, tiles = self.coding.bits, len(blocks.codes) // TILE
        codes = _padded(blocks.codes, slabs * 16 * bits).view(np.uint32).reshape(tiles, 2, 8, slabs, bits, 4)
        scales = _padded(blocks.scales, slabs * self._groups).reshape(tiles, 2, 8, slabs, self._groups)
        parts = codes.transpose(0, 3, 2, 5, 1, 4), scales.transpose(0, 3, 2, 4, 1)
        return np.concatenate(
            [np.ascontiguousarray(part).reshape(tiles, slabs, -1).view(np.uint8) for part in parts], 2
        )

    def write_prepare(self, code: Launch, read: Callable[[Value], Value], record: Pointer) -> None:
        bits, register, part = self.coding.bits, code.lane // 4, code.lane % 4
        each = 8 // bits  # registers that one word of codes gives
        first = (register // each * 4 + part) * (32 // bits) + register % each
        values, shift = [read(first + byte * each) for byte in range(4)], register % each * bits % 4
        # Compared as integers, so that NaN wins.
        largest = code.warp_fold("max", reduce(Value.max, (value.abs().view(I32) for value in values))).view(F32)
        factor = _LARGEST / (largest + 1e-30) * ((127 - shift) << 23).view(F32)
        rounded = [(value * factor).rounded() for value in values]
        for digit, numbers in enumerate((rounded, [(number + 128) >> 8 for number in rounded])):
            packed = reduce(operator.or_, ((number & 255) << (8 * byte) for byte, number in enumerate(numbers)))
            record[FACTS + digit * WARP + part * 8 + register] = packed
        slope, intercept = self._line
        record.view(F32)[UNIT] = largest * (slope / _LARGEST)
        total = reduce(Value.__add__, rounded) << shift
        for group in range(self._groups if intercept else 0):
            within = total.where((register * self._groups // 8).equals(group), 0)
            record.view(F32)[OFFSETS + group] = code.warp_fold("add", within).to(F32) * (intercept / slope)

    def write_fetch(self, code: Launch, piece: Pointer) -> list[Value]:
        codes = words(piece + code.lane * (8 * self.coding.bits), 2 * self.coding.bits)
        return codes + words(piece + (code.lane // 4 * (4 * self._groups) + self._code_bytes), self._groups)

    def _register(self, fetched: list[Value], half: int, index: int) -> Value:
        bits = self.coding.bits
        word, shift = fetched[half * bits + index * bits // 8], index * bits % 8
        return word if bits == 8 else word.shifted_down(shift // 4 * 4) & (0x01010101 * (2**bits - 1) << shift % 4)

    def write_multiply(
        self,
        code: Launch,
        pieces: Sequence[tuple[Pointer, list[Value]]],
        record: Callable[[int, Value], Pointer],
        sums: Sums,
    ) -> None:
        column, part, steps = code.lane // 4, code.lane % 4, 4 // self._groups
        for tokens in range(len(sums[0])):
            x = words(record(tokens, column // 2) + (column % 2 * WARP + part * 8 + FACTS), 8)
            facts = [word.view(F32) for word in words(record(tokens, part), FACTS)]
            for (_, fetched), totals in zip(pieces, sums, strict=True):
                for group in range(self._groups):
                    digits = [code.zeros(I32)] * 4
                    for step in range(group * steps, (group + 1) * steps):
                        weights = [
                            self._register(fetched, half, 2 * step + index) for index in (0, 1) for half in (0, 1)
                        ]
                        digits = code.tile_product(digits, weights, x[2 * step : 2 * step + 2])
                    scales = code.half(fetched[2 * self.coding.bits + group])
                    for half, total in enumerate(totals[tokens]):
                        exact = (digits[2 * half] + digits[2 * half + 1] * 256).to(F32)
                        exact = exact + facts[OFFSETS + group] if self._line[1] else exact
                        total.value = exact.fma(scales.lane(half) * facts[UNIT], total.value)

    def write_weight(self, code: Launch, piece: Pointer, row: Value, column: Value) -> Value:
        bits, word = self.coding.bits, column * self.coding.bits // 32
        codes = piece.view(I32)[((row % 8 * 4 + word % 4) * 2 + row // 8) * bits + word // 4]
        number = codes.shifted_down(column * bits % 32) & (2**bits - 1)
        level: Value = number.to(I8).to(I32) * self._line[0] + self._line[1]
        scales = (piece + self._code_bytes).view(I16)
        return level.to(F32) * code.half(scales[(row % 8 * self._groups + column // self.coding.group) * 2 + row // 8])


@dataclass(frozen=True)
class FloatLayout(Layout):
    """A piece holds 16 bytes of each row in turn."""

    coding: Floats
    record_words = FACTS + SLAB
    fetched_words = 0

    @property
    def piece_bytes(self) -> int:  # type: ignore[override]
        return TILE * SLAB * self.coding.bits // 8

    @property
    def _run(self) -> int:
        return 128 // self.coding.bits

    def pack(self, blocks: Blocks, slabs: int) -> NDArray[np.uint8]:
        runs = _padded(blocks.codes, slabs * 16 * self.coding.bits).reshape(len(blocks.codes) // TILE, TILE, -1, 16)
        return np.ascontiguousarray(runs.transpose(0, 2, 1, 3), np.uint8).reshape(len(runs), slabs, -1)

    def write_prepare(self, code: Launch, read: Callable[[Value], Value], record: Pointer) -> None:
        for first in range(0, SLAB, WARP):
            record.view(F32)[code.lane + (FACTS + first)] = read(code.lane + first)

    def write_fetch(self, code: Launch, piece: Pointer) -> list[Value]:
        return []

    def _load(self, code: Launch, place: Pointer, lanes: int) -> Value:
        bits = place.view(I32 if self.coding.bits == 32 else I16).load(lanes, aligned=True)
        return code.half(bits) if self.coding.kind == "f16" else (bits.to(I32) << (32 - self.coding.bits)).view(F32)

    def write_multiply(
        self,
        code: Launch,
        pieces: Sequence[tuple[Pointer, list[Value]]],
        record: Callable[[int, Value], Pointer],
        sums: Sums,
    ) -> None:
        with code.loop(0, code.value(SLAB // self._run, I32)) as run:
            inputs = [
                words(record(n, code.lane % 4) + (run * self._run + FACTS), self._run) for n in range(len(sums[0]))
            ]
            for (piece, _), totals in zip(pieces, sums, strict=True):
                for half in range(2):
                    weights = self._load(code, piece + (run * TILE + code.lane // 4 + 8 * half) * 16, self._run)
                    for x, total in zip(inputs, totals, strict=True):
                        for index, word in enumerate(x):
                            total[half].value = weights.lane(index).fma(word.view(F32), total[half].value)

    def write_weight(self, code: Launch, piece: Pointer, row: Value, column: Value) -> Value:
        return self._load(
            code, piece + ((column // self._run * TILE + row) * 16 + column % self._run * (16 // self._run)), 1
        )


def layout_for(coding: Coding) -> Layout:
    return FloatLayout(coding) if isinstance(coding, Floats) else CodedLayout(coding)
