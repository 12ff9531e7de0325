"""Integer weights times 16-bit activations, whose two bytes go through the tensor cores as two columns.

For each of its two rows, a lane has eight registers of four weights. Sums within a part of a slab are exact.
"""

import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from prism.kernels.cuda.code import WARP, GpuCode
from prism.kernels.cuda.layouts import SLAB, SUMS, TILE, UNIT, Sums, TileLayout, padded, words
from prism.kernels.emit import F32, I8, I16, I32, Pointer, Value
from prism.kernels.integers import Word, factor, quad_codes
from prism.kernels.matrix import RUN, Blocks, Integers, Levels
from prism.kernels.memory import round_up

_LARGEST = 32639  # whose rounded high byte still fits
_REGISTERS = 8

Scaling = Callable[[Value, Value, Value, Value], Value]
"""From a part's sum of code * activation, its sum of activations, their unit and a total, to the new total."""


class _CodedLayout(TileLayout):
    @property
    @abstractmethod
    def _parts(self) -> int: ...

    @abstractmethod
    def _columns(self, register: Value, lane: Value) -> tuple[list[Value], Value]:
        """Those that a register covers in lane `lane` of a row's four, and the bits by which its codes are raised."""

    @abstractmethod
    def _weights(self, code: GpuCode, fetched: list[Value], half: int) -> tuple[list[Value], list[Scaling]]:
        """A row's registers, and each part's scaling."""

    @property
    def _header_words(self) -> int:
        return round_up(SUMS + self._parts, 4)

    @property
    @override
    def record_words(self) -> int:
        return self._header_words + 2 * WARP

    @override
    def write_prepare(self, code: GpuCode, read: Callable[[Value], Value], record: Pointer) -> None:
        register = code.lane // 4
        lane = code.lane % 4
        columns, shift = self._columns(register, lane)
        values = list(map(read, columns))
        # Compared as integers, so that NaN wins.
        largest = code.warp_fold("max", reduce(Value.max, (value.abs().view(I32) for value in values))).view(F32)
        rounded = [
            (value * (_LARGEST / (largest + 1e-30) * ((127 - shift) << 23).view(F32))).rounded() for value in values
        ]
        for digit, numbers in enumerate((rounded, [(number + 128) >> 8 for number in rounded])):
            packed = reduce(operator.or_, ((number & 255) << (8 * byte) for byte, number in enumerate(numbers)))
            record[self._header_words + digit * WARP + lane * _REGISTERS + register] = packed
        record.view(F32)[UNIT] = largest * (1 / _LARGEST)
        total = reduce(Value.__add__, rounded) << shift
        for part in range(self._parts):
            within = total.where((register * self._parts // _REGISTERS).equals(part), 0)
            record.view(F32)[SUMS + part] = code.warp_fold("add", within).to(F32)

    @override
    def write_multiply(
        self,
        code: GpuCode,
        pieces: Sequence[tuple[Pointer, list[Value]]],
        record: Callable[[int, Value], Pointer],
        sums: Sums,
    ) -> None:
        column = code.lane // 4
        lane = code.lane % 4
        each = _REGISTERS // self._parts
        zero = code.zeros(I32)
        rows = [[self._weights(code, fetched, half) for half in range(2)] for _, fetched in pieces]
        for tokens in range(len(sums[0])):
            x = words(
                record(tokens, column // 2) + (column % 2 * WARP + lane * _REGISTERS + self._header_words), _REGISTERS
            )
            header = [word.view(F32) for word in words(record(tokens, lane), self._header_words)]
            for halves, totals in zip(rows, sums, strict=True):
                for part in range(self._parts):
                    digits = [zero] * 4
                    for first in range(part * each, (part + 1) * each, 2):
                        if each > 1:
                            pair = [first, first + 1]
                            inputs = [x[first], x[first + 1]]
                        else:  # a part of one register leaves half of the product empty
                            pair = [first, first]
                            inputs = [x[first], zero]
                        digits = code.tile_product(digits, [row[0][index] for index in pair for row in halves], inputs)
                    for half, total in enumerate(totals[tokens]):
                        exact = (digits[2 * half] + digits[2 * half + 1] * 256).to(F32)
                        total.value = halves[half][1][part](exact, header[SUMS + part], header[UNIT], total.value)


@dataclass(frozen=True)
class LevelLayout(_CodedLayout):
    """Masking a word of codes gives a register, times a power of two that the activations were divided by."""

    coding: Levels
    """The levels that codes stand for."""

    @property
    def _parts(self) -> int:
        return SLAB // self.coding.span

    @property
    def _groups(self) -> int:
        return SLAB // self.coding.group

    @property
    def _code_bytes(self) -> int:
        return TILE * SLAB * self.coding.bits // 8

    @property
    @override
    def piece_bytes(self) -> int:
        return self._code_bytes + 2 * TILE * self._groups

    @property
    @override
    def fetched_words(self) -> int:
        return 2 * self.coding.bits + self._groups

    @override
    def pack(self, blocks: Blocks, slabs: int) -> NDArray[np.uint8]:
        assert blocks.scales is not None
        bits = self.coding.bits
        tiles = len(blocks.codes) // TILE
        codes = padded(blocks.codes, slabs * 16 * bits).view(np.uint32).reshape(tiles, 2, 8, slabs, bits, 4)
        scales = padded(blocks.scales, slabs * self._groups).reshape(tiles, 2, 8, slabs, self._groups)
        parts = codes.transpose(0, 3, 2, 5, 1, 4), scales.transpose(0, 3, 2, 4, 1)
        return np.concatenate(
            [np.ascontiguousarray(part).reshape(tiles, slabs, -1).view(np.uint8) for part in parts], 2
        )

    def _columns(self, register: Value, lane: Value) -> tuple[list[Value], Value]:
        bits = self.coding.bits
        each = 8 // bits  # registers that one word of codes gives
        first = (register // each * 4 + lane) * (32 // bits) + register % each
        return [first + byte * each for byte in range(4)], register % each * bits % 4

    @override
    def write_fetch(self, code: GpuCode, piece: Pointer) -> list[Value]:
        codes = words(piece + code.lane * (8 * self.coding.bits), 2 * self.coding.bits)
        return codes + words(piece + (code.lane // 4 * (4 * self._groups) + self._code_bytes), self._groups)

    def _weights(self, code: GpuCode, fetched: list[Value], half: int) -> tuple[list[Value], list[Scaling]]:
        bits = self.coding.bits
        (lowest, second, *_) = self.coding.levels

        def register(index: int) -> Value:
            word = fetched[half * bits + index * bits // 8]
            shift = index * bits % 8
            return word.shifted_down(shift // 4 * 4) & (0x01010101 * ((1 << bits) - 1) << shift % 4)

        def scaling(part: int) -> Scaling:
            scale = code.half(fetched[2 * bits + part * self._groups // self._parts]).lane(half)
            return lambda dot, x, unit, total: dot.fma(second - lowest, x * lowest).fma(scale * unit, total)

        return list(map(register, range(_REGISTERS))), list(map(scaling, range(self._parts)))

    @override
    def write_weight(self, code: GpuCode, piece: Pointer, row: Value, column: Value) -> Value:
        bits = self.coding.bits
        word = column * self.coding.bits // 32
        (lowest, second, *_) = self.coding.levels
        codes = piece.view(I32)[((row % 8 * 4 + word % 4) * 2 + row // 8) * bits + word // 4]
        level: Value = (codes.shifted_down(column * bits % 32) & (2**bits - 1)) * (second - lowest) + lowest
        scales = (piece + self._code_bytes).view(I16)
        return level.to(F32) * code.half(scales[(row % 8 * self._groups + column // self.coding.group) * 2 + row // 8])


@dataclass(frozen=True)
class IntegerLayout(_CodedLayout):
    """A row of a piece is the words of four runs, then its factors, then its scales. Rows g and g + 8 lie together."""

    coding: Integers
    """How the integers are packed and scaled."""

    @property
    def _parts(self) -> int:
        return SLAB // self.coding.part

    @property
    def _factors_at(self) -> int:
        return SLAB // RUN * self.coding.bits

    @property
    def _scales_at(self) -> int:
        factor_words = self._parts // 4 * self.coding.scales if self.coding.parts > 1 else 0
        return self._factors_at + factor_words

    @property
    def _words(self) -> int:
        return self._scales_at + -(-max(1, SLAB // self.coding.group) * self.coding.scales // 2)

    @property
    @override
    def piece_bytes(self) -> int:
        return 4 * TILE * self._words

    @property
    @override
    def fetched_words(self) -> int:
        return 2 * (_REGISTERS + self._words - self._factors_at)

    @override
    def pack(self, blocks: Blocks, slabs: int) -> NDArray[np.uint8]:
        assert blocks.scales is not None
        coding = self.coding
        rows = len(blocks.codes)
        codes, factors = np.split(blocks.codes, [4 * coding.runs * coding.bits], 2)
        fields = [padded(codes, 4 * slabs * self._factors_at).reshape(rows, slabs, -1)]
        if coding.parts > 1:  # a group covers several slabs, and each gets its share of the factors
            each = coding.group // SLAB
            fields.append(
                factors.reshape(rows, -1, coding.scales, each, self._parts).swapaxes(2, 3).reshape(rows, slabs, -1)
            )
            scales = blocks.scales.reshape(rows, -1, coding.scales).repeat(each, 1)
        else:
            scales = padded(blocks.scales, slabs * self._parts * coding.scales).reshape(rows, slabs, -1)
        fields.append(np.pad(scales, ((0, 0), (0, 0), (0, scales.shape[2] % 2))).view(np.uint8))
        joined = np.ascontiguousarray(np.concatenate(fields, 2))  # (rows, slabs, bytes)
        row_words = joined.view(np.uint32).reshape(-1, 2, 8, slabs, self._words)  # (tiles, halves, rows, slabs, words)
        pieces = np.ascontiguousarray(row_words.transpose(0, 3, 4, 2, 1))  # (tiles, slabs, words, rows, halves)
        return pieces.reshape(len(pieces), slabs, -1).view(np.uint8)

    def _columns(self, register: Value, lane: Value) -> tuple[list[Value], Value]:
        return [register * 16 + lane * 4 + byte for byte in range(4)], lane.like(0)

    def _levels(self, code: GpuCode, word: Word, run: Value | int, quad: Value) -> Value:
        codes = quad_codes(self.coding, lambda number: word(number + run * self.coding.bits), quad)
        return code.look_up(self.coding.table, codes) if self.coding.table else codes

    def _scales(self, code: GpuCode, word: Word, part: Value | int) -> list[Value]:
        """A part's scale, and its minimum if it has one."""
        coding = self.coding
        scales = []
        for kind in range(coding.scales):
            index = kind if coding.parts > 1 else part * coding.scales + kind
            scale = code.half(word(index // 2 + self._scales_at).shifted_down(index % 2 * 16).to(I16))
            if coding.parts > 1:
                scale *= factor(lambda number: word(number + self._factors_at), part + kind * self._parts).to(F32)
            scales.append(scale)
        return scales

    def write_fetch(self, code: GpuCode, piece: Pointer) -> list[Value]:
        """For each row, its registers and then the words that follow its codes."""
        fetched = []
        for half in range(2):

            def word(number: Value | int, half: int = half) -> Value:
                return words(piece.view(I32) + (code.lane // 4 * 2 + number * TILE), 2)[half]

            fetched += [
                self._levels(code, word, index // 2, code.lane % 4 + index % 2 * 4) for index in range(_REGISTERS)
            ]
            fetched += map(word, range(self._factors_at, self._words))
        return fetched

    def _weights(self, code: GpuCode, fetched: list[Value], half: int) -> tuple[list[Value], list[Scaling]]:
        row = fetched[half * len(fetched) // 2 :]
        zero = self.coding.zero

        def word(number: Value | int) -> Value:
            assert isinstance(number, int)
            return row[_REGISTERS + number - self._factors_at]

        def scaling(part: int) -> Scaling:
            scale, *minimum = self._scales(code, word, part)

            def apply(dot: Value, x: Value, unit: Value, total: Value) -> Value:
                total = (x.fma(-zero, dot) if zero else dot).fma(scale * unit, total)
                return minimum[0].fma(x * unit, total) if minimum else total

            return apply

        return row[:_REGISTERS], list(map(scaling, range(self._parts)))

    @override
    def write_weight(self, code: GpuCode, piece: Pointer, row: Value, column: Value) -> Value:
        def word(number: Value | int) -> Value:
            return piece.view(I32)[row % 8 * 2 + row // 8 + number * TILE]

        level = self._levels(code, word, column // RUN, column % RUN // 4).shifted_down(column % 4 * 8).to(I8)
        scale, *minimum = self._scales(code, word, column // self.coding.part)
        weight = (level - self.coding.zero).to(F32) * scale
        return weight + minimum[0] if minimum else weight
