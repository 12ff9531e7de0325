"""Integer weights times int8 activations: a lane holds four columns of one row, and four activations are broadcast."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.layout import PanelLayout, prefetch
from prism.kernels.cpu.targets import Dots
from prism.kernels.emit import F32, I8, I16, I32, Pointer, Value
from prism.kernels.integers import factor, quad_codes
from prism.kernels.matrix import RUN, Blocks, Integers

_STRIPS = 2
# A prepared run is a float32 unit, for each part its int32 sum and that sum times the unit, and the rounded numbers.
# Longer runs under one unit cost accuracy.
_UNIT = 0
_SUMS = 4
_TOTALS = 12
_NUMBERS = 20


@dataclass(frozen=True)
class DotLayout(PanelLayout):
    """A panel's group is each word of the coding in turn, for all rows, and then each scale likewise."""

    coding: Integers
    """How the integers are packed and scaled."""

    @property
    @override
    def panel_rows(self) -> int:
        return _STRIPS * self.target.lanes

    @property
    def _word_bytes(self) -> int:
        return 4 * self.coding.words * self.panel_rows

    @property
    @override
    def group_bytes(self) -> int:
        return self._word_bytes + 2 * self.coding.scales * self.panel_rows

    @property
    def _is_signed(self) -> bool:
        return self.coding.signed or bool(self.coding.table)

    @property
    def _number_bytes(self) -> int:
        return 2 if Dots.takes_words(self.target, self._is_signed) else 1

    @property
    def _run_bytes(self) -> int:
        return _NUMBERS + RUN * self._number_bytes

    @property
    @override
    def prepared_bytes(self) -> int:
        return self.coding.runs * self._run_bytes

    @property
    @override
    def token_tiles(self) -> tuple[int, ...]:
        return (8, 3, 1) if self.target.registers == 32 else (4, 2, 1)

    @override
    def pack(self, blocks: Blocks, out: NDArray[np.uint8]) -> None:
        assert blocks.scales is not None
        panels, groups = out.shape[:2]
        fields = np.split(out, [self._word_bytes], 2)
        for field, source in zip(fields, (blocks.codes.view("u4"), blocks.scales), strict=True):
            # (panels, rows, groups, words) to (panels, groups, words, rows)
            transposed = source.reshape(panels, self.panel_rows, groups, -1).transpose(0, 2, 3, 1)
            field.view(source.dtype).reshape(transposed.shape)[:] = transposed

    @override
    def write_prepare(self, code: CpuCode, x: Pointer, group: Value, out: Pointer) -> None:
        size = self.coding.part
        with code.loop(0, self.coding.runs) as run:
            values = (x + (group * self.coding.group + run * RUN)).load(RUN)
            address = out + run * self._run_bytes
            largest = values.abs().view(I32).fold(Value.max).view(F32)  # compared as integers, so that NaN wins
            rounded = (values * (127 / (largest + 1e-30))).rounded()
            unit = largest * (1 / 127)
            if self._number_bytes == 1:
                (address + _NUMBERS).store(rounded.to(I8))
            else:
                words = rounded.to(I16).shuffle([quad + at for quad in range(0, RUN, 4) for at in (0, 2, 1, 3)])
                (address + _NUMBERS).view(I16).store(words)
            (address + _UNIT).view(F32).store(unit)
            for part in range(RUN // size):
                total = rounded.shuffle(range(part * size, (part + 1) * size)).sum()
                scaled_total = total.to(F32) * unit
                (address + _SUMS).view(I32)[part] = total
                (address + _TOTALS).view(F32)[part] = scaled_total

    def _scales(self, code: CpuCode, rows: Pointer, row: Value | int, lanes: int, part: Value) -> list[Value]:
        """A part's scale, and its minimum if it has one, for `lanes` rows of a group."""
        coding = self.coding
        scales = []

        def word(number: Value | int) -> Value:
            return (rows.view(I32) + (number + coding.runs * coding.bits) * self.panel_rows + row).load(lanes)

        for kind in range(coding.scales):
            scale = code.from_half(((rows + self._word_bytes).view(I16) + (kind * self.panel_rows + row)).load(lanes))
            scales.append(scale * factor(word, (part + kind * coding.parts).to(I32)) if coding.parts > 1 else scale)
        return scales

    def _codes(self, code: CpuCode, run: Pointer, row: Value | int, lanes: int, quad: int) -> Value:
        coding = self.coding
        codes = quad_codes(coding, lambda number: (run + (number * self.panel_rows + row)).load(lanes), quad).view(I8)
        if not coding.table:
            return codes
        width = self.target.vector_bytes
        table = code.constant(I8, coding.table * (width // 16))
        return code.look_up(table, codes.shuffle([at % codes.lanes for at in range(width)])).shuffle(range(codes.lanes))

    def _write_sums(self, code: CpuCode, run: Pointer, inputs: Sequence[Pointer], part: int) -> list[list[Value]]:
        """Exact sums over one part of a run, by token and strip."""
        coding = self.coding
        lanes = self.target.lanes
        quads = self.coding.part // 4
        largest = None if self._is_signed else 2**coding.bits - 1
        starts = [(x + _SUMS).view(I32)[part] for x in inputs]
        sums = [[Dots(code, start, coding.zero, largest) for _ in range(_STRIPS)] for start in starts]
        for quad in range(part * quads, (part + 1) * quads):
            strips = [self._codes(code, run, strip * lanes, lanes, quad) for strip in range(_STRIPS)]
            if self.target.by_lane and quad % 4 == 0:
                fours = [(x + (_NUMBERS + 4 * quad)).view(I32).load(4) for x in inputs]
            for token, (x, totals) in enumerate(zip(inputs, sums, strict=True)):
                numbers = (x + (_NUMBERS + 4 * quad * self._number_bytes)).view(I32)
                first, second = (numbers[at].broadcast(lanes) for at in (0, self._number_bytes - 1))
                first = fours[token].shuffle([quad % 4] * lanes) if self.target.by_lane else first
                for total, codes in zip(totals, strips, strict=True):
                    total.add(codes, first, second)
        return [[total.sum() for total in totals] for totals in sums]

    @override
    def write_tile(
        self, code: CpuCode, panel: Pointer, groups: tuple[Value, Value], tokens: Sequence[Pointer], totals: Pointer
    ) -> None:
        coding = self.coding
        lanes = self.target.lanes
        rows = self.panel_rows
        addresses = [[totals + (t * rows + strip * lanes) for strip in range(_STRIPS)] for t in range(len(tokens))]
        with code.loop(*groups) as group, code.loop(0, coding.runs) as run:
            weights = panel + group * self.group_bytes
            share = self.group_bytes // coding.runs
            inputs = [token + (group * self.prepared_bytes + run * self._run_bytes) for token in tokens]
            prefetch(code, weights + run * share, 0, share)
            for part in range(RUN // coding.part):
                sums = self._write_sums(code, weights.view(I32) + run * (coding.bits * rows), inputs, part)
                for strip in range(_STRIPS):
                    scale, *minimum = self._scales(
                        code, weights, strip * lanes, lanes, run * (RUN // coding.part) + part
                    )
                    for token, x in enumerate(inputs):
                        address = addresses[token][strip]
                        unit = (x + _UNIT).view(F32).load()
                        total = sums[token][strip].to(F32).fma(scale * unit, address.load(lanes))
                        address.store(minimum[0].fma((x + _TOTALS).view(F32)[part], total) if minimum else total)

    @override
    def write_decode(self, code: CpuCode, weights: Pointer, row: Value, group: Value, out: Pointer) -> None:
        coding = self.coding
        with code.loop(0, coding.runs) as run:
            for quad in range(RUN // 4):
                codes = self._codes(code, weights.view(I32) + run * (coding.bits * self.panel_rows), row, 1, quad)
                scale, *minimum = self._scales(code, weights, row, 1, (run * RUN + 4 * quad) // coding.part)
                values = (codes - coding.zero).to(F32) * scale
                (out + (group * coding.group + run * RUN + 4 * quad)).store(values + minimum[0] if minimum else values)
