"""What the look-up kernels share: how weights lie in memory, how activations are rounded, and how sums are scaled."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.layout import PanelLayout
from prism.kernels.cpu.lowbit.codes import Codes
from prism.kernels.emit import F32, I16, I32, Pointer, Value
from prism.kernels.matrix import Blocks, Levels
from prism.kernels.memory import round_up


@dataclass(frozen=True)
class LookupLayout(PanelLayout):
    """A panel's group is each word of the codes in turn, for all rows, and then each row's scale."""

    coding: Levels
    """The levels that codes stand for."""

    @property
    @abstractmethod
    def codes(self) -> Codes:
        """How each row's codes are packed."""

    @property
    @abstractmethod
    def _room(self) -> tuple[int, int]:
        """A number of columns, and the most that the products of so many may add up to."""

    @property
    def levels(self) -> tuple[int, ...]:
        """The level of each code that can occur."""
        return self.coding.levels[: self.codes.base]

    @property
    def code_bytes(self) -> int:
        """The bytes of a panel's group that come before its scales."""
        return self.codes.words * self.codes.word_bytes * self.panel_rows

    @property
    @override
    def group_bytes(self) -> int:
        return self.code_bytes + 2 * self.panel_rows

    @property
    def lane_rows(self) -> list[int]:
        """The row that each lane of a panel's words holds.

        The order makes widening cheap: bytes unpack within each sixteen, and int16s split into even and odd ones.
        """
        lanes = self.target.lanes
        rows = [at // (2 * lanes) * 2 * lanes + at % 2 * lanes + at % (2 * lanes) // 2 for at in range(self.panel_rows)]
        if self.codes.word == I16:
            return rows
        width = self.target.vector_bytes
        unpacked = [at // 16 * 8 + at % 16 // 8 * (width // 2) + at % 8 for at in range(width)]
        return [rows[at // width * width + unpacked[at % width]] for at in range(self.panel_rows)]

    @override
    def pack(self, blocks: Blocks, out: NDArray[np.uint8]) -> None:
        assert blocks.scales is not None
        panels, groups = out.shape[:2]
        rows = self.panel_rows
        words = self.codes.pack(blocks.codes).reshape(panels, rows, groups, -1)
        words = words.take(self.lane_rows, 1)  # indexing would give a slow memory order
        stored = out[..., : self.code_bytes].view(words.dtype).reshape(panels, groups, -1, rows)
        stored[:] = words.transpose(0, 2, 3, 1)
        out[..., self.code_bytes :].view(np.float16)[:] = blocks.scales.reshape(panels, rows, -1).transpose(0, 2, 1)

    def write_rounding(self, code: CpuCode, x: Pointer, group: Value) -> tuple[list[Value], Value]:
        """A group of activations as vectors of int32s, and the unit that `write_scaling` takes.

        The integers are as large as the kernels' sums have room for, whatever the weights.
        """
        size = self.coding.group
        lanes = self.target.lanes
        run, most = self._room
        room = most / max(map(abs, self.levels)) - run / 2 - 1  # each number may round up by a half
        values = [(x + (group * size + at)).load(lanes) for at in range(0, size, lanes)]
        runs = [(x + (group * size + at)).load(min(run, size - at)) for at in range(0, size, run)]
        totals = [_magnitude(numbers, lanes).view(I32) for numbers in runs]
        largest = reduce(Value.max, totals).view(F32)  # compared as integers, so that NaN wins
        factor = room / (largest + 1e-30)
        return [(value * factor).rounded() for value in values], largest * (1 / room / 65536)

    def write_entries(self, code: CpuCode, numbers: Sequence[Value], entries: int) -> Value:
        """A look-up's table as a vector of int16s, from the rounded activation of each of its columns."""
        terms = []
        first = self.codes.first_index(len(numbers))
        for number, place in zip(numbers, self.codes.place_values(len(numbers)), strict=True):
            levels = [self.levels[index // place % self.codes.base] for index in range(first, first + entries)]
            terms.append(code.constant(I16, levels) * number)
        return reduce(Value.__add__, terms)

    def word_loader(self, weights: Pointer, strip: int) -> Callable[[int], Value]:
        """What loads a group's words by number, for one vector of rows, which is called a strip."""
        lanes = self.target.vector_bytes // self.codes.word_bytes
        words = weights.view(self.codes.word) + strip * lanes
        return lambda word: (words + word * self.panel_rows).load(lanes)

    def write_scales(self, code: CpuCode, weights: Pointer, row: Value | int, lanes: int) -> Value:
        """The scales of some rows of a panel's group."""
        return code.from_half(((weights + self.code_bytes).view(I16) + row).load(lanes))

    def write_totals(
        self,
        code: CpuCode,
        weights: Pointer,
        sums: Sequence[Sequence[Value]],
        units: Sequence[Pointer],
        totals: Pointer,
    ) -> None:
        """Add a group's int16 sums, which are by token and then by vector of rows, to a panel's totals."""
        lanes = self.target.lanes
        for row in range(0, self.panel_rows, lanes):
            scale = self.write_scales(code, weights, row, lanes)
            strip, half = divmod(row // lanes, 2)
            for token, unit in enumerate(units):
                address = totals + (token * self.panel_rows + row)
                write_scaling(code, sums[token][strip], half, scale * unit.load(), address)

    @override
    def write_decode(self, code: CpuCode, weights: Pointer, row: Value, group: Value, out: Pointer) -> None:
        lanes_of_rows = np.argsort(self.lane_rows).tolist()
        words = weights.view(self.codes.word) + code.constant(I32, lanes_of_rows).lane(row)
        scale = self.write_scales(code, weights, row, 1)
        lowest, second, *_ = self.levels
        codes = self.codes
        lookups = codes.lookups(codes.base)
        indices = codes.write_indices(code, lambda word: words[word * self.panel_rows], lookups)
        for columns, index in zip(lookups, indices, strict=True):
            for column, place in zip(columns, codes.place_values(len(columns)), strict=True):
                level = index // place % codes.base * (second - lowest) + lowest
                out[group * self.coding.group + column] = level.to(F32) * scale


def _magnitude(numbers: Value, lanes: int) -> Value:
    """The sum of the magnitudes of any number of lanes."""
    padded = [min(at, numbers.lanes) for at in range(round_up(numbers.lanes, lanes))]
    vectors = [numbers.shuffle(padded[at : at + lanes], numbers.like(0)) for at in range(0, len(padded), lanes)]
    return reduce(Value.__add__, map(Value.abs, vectors)).sum()


def write_scaling(code: CpuCode, sums: Value, half: int, factor: Value, total: Pointer) -> None:
    """Add the even or the odd int16s of `sums`, times a scale and a unit, to float32 totals."""
    pairs = sums.view(I32)
    wide = pairs & -65536 if half else pairs << 16  # the unit takes the 65536 out again
    total.store(code.pinned(wide.to(F32).fma(factor, total.load(wide.lanes))))
