"""One-bit and two-bit products by table look-up.

Four bits of weights cover four activations (or two). A table holds their sixteen possible sums, and one byte shuffle
then serves a whole vector of rows. A sum needs more than a byte, so there are two tables: a coarse digit and a fine
one. Activations are scaled so that a run of look-ups can be added as bytes without overflow: the coarse digits because
the run's magnitudes add up to less than 128, the fine ones because each is small. Sums within a span are exact.

Tables of 256 sums in the L1 cache, with 16 tokens as lanes, were only a fifth faster on AVX2, even before the other
costs of a pass.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.layout import PanelLayout, prefetch
from prism.kernels.emit import F32, I8, I16, I32, I64, Pointer, Value
from prism.kernels.matrix import Blocks, Levels

STRIPS = 2  # vectors of rows in a panel
_TABLE_BYTES = 32  # both digits


@dataclass(frozen=True)
class LookupLayout(PanelLayout):
    """A panel's group holds two four-bit indices a byte for each row, and then each row's scale."""

    coding: Levels
    """The levels that codes stand for."""
    streams: ClassVar[int] = 1
    """One is enough, since the look-ups take as long as one stream of memory does."""

    @property
    def _digits(self) -> int:
        """Weights in a look-up."""
        return 4 // self.coding.bits

    @property
    def _steps(self) -> int:
        """Look-ups in a group."""
        return self.coding.group // self._digits

    @property
    def _run(self) -> int:
        """Look-ups added as bytes. Longer runs would round more coarsely than int8 activations do."""
        return 16 // self.coding.bits

    @property
    def _radix(self) -> int:
        return 256 // self._run

    @property
    def _base(self) -> int:
        """The base in which an index has a digit for each weight."""
        return len(self.coding.levels)

    @property
    def _code_bytes(self) -> int:
        return self._steps // 2 * self.panel_rows

    @property
    @override
    def panel_rows(self) -> int:
        return STRIPS * self.target.vector_bytes

    @property
    @override
    def group_bytes(self) -> int:
        return self._code_bytes + 2 * self.panel_rows

    @property
    @override
    def prepared_bytes(self) -> int:
        return (self._steps + 1) * _TABLE_BYTES

    @property
    @override
    def token_tiles(self) -> tuple[int, ...]:
        return (6, 2, 1) if self.target.registers == 32 else (2, 1)

    def _byte_lane(self, row: "Value | NDArray[np.intp]") -> "Value | NDArray[np.intp]":
        """The byte lane of a row, chosen so that widening to float32 leaves rows in order."""
        width = self.target.vector_bytes
        lanes = self.target.lanes
        quarter = row % width // lanes
        lane = row % lanes
        return row // width * width + lane // 4 * 16 + quarter // 2 * 8 + lane % 4 * 2 + quarter % 2  # type: ignore

    def _arrange(self, codes: NDArray[np.uint8], out: NDArray[np.uint8]) -> None:
        """Store codes of shape (panels, groups, bytes, byte lanes)."""
        out.reshape(codes.shape)[:] = codes

    @override
    def pack(self, blocks: Blocks, out: NDArray[np.uint8]) -> None:
        assert blocks.scales is not None
        panels, groups = out.shape[:2]
        rows = self.panel_rows
        order = np.argsort(np.asarray(self._byte_lane(np.arange(rows))))
        codes = blocks.codes.reshape(panels, rows, groups, -1).take(order, 1)  # indexing would give a slow memory order
        self._arrange(codes.transpose(0, 2, 3, 1), out[..., : self._code_bytes])
        out[..., self._code_bytes :].view(np.float16)[:] = blocks.scales.reshape(panels, rows, -1).transpose(0, 2, 1)

    def _units(self, prepared: Pointer) -> Pointer:
        return (prepared + self._steps * _TABLE_BYTES).view(F32)

    @override
    def write_prepare(self, code: CpuCode, x: Pointer, group: Value, out: Pointer) -> None:
        size = self.coding.span
        lanes = self.target.lanes
        run = self._run * self._digits
        levels = self.coding.levels
        rounded = code.stack(I16, self.coding.group)
        # Tables are built in 256ths of a coarse digit. Each coarse digit may round up by a little over a half.
        room = 256 * (126 - self._run // 2) / max(map(abs, levels))
        for first in range(0, self.coding.group, size):
            values = [(x + (group * self.coding.group + (first + at))).load(lanes) for at in range(0, size, lanes)]
            runs = [values[at // lanes : (at + run) // lanes] for at in range(0, size, run)]
            totals = [reduce(Value.__add__, map(Value.abs, vectors)).sum().view(I32) for vectors in runs]
            largest = reduce(Value.max, totals).view(F32)  # compared as integers, so that NaN wins
            factor = room / (largest + 1e-30)
            for index, value in enumerate(values):
                (rounded + (first + index * lanes)).store((value * factor).rounded().to(I16))
            self._units(out)[first // size] = largest * (self._run / room / 65536)
        with code.loop(0, self._steps) as step:
            sums = code.constant(I16, [self._run // 2] * 16)
            for digit in range(self._digits):
                signs = [levels[entry // self._base**digit % self._base] for entry in range(16)]
                sums += code.constant(I16, signs) * rounded[step * self._digits + digit]
            coarse = (sums + 128) >> 8
            fine = (sums >> (self._run.bit_length() - 1)) - coarse * self._radix
            (out + step * _TABLE_BYTES).store(fine.shuffle(range(32), coarse).to(I8))

    def _write_indices(self, code: CpuCode, weights: Pointer) -> Iterator[list[Value]]:
        """For each look-up of a group, each strip's indices."""
        width = self.target.vector_bytes
        for step in range(self._steps):
            at = step // 2 * self.panel_rows
            if step % 2 == 0:
                prefetch(code, weights, at, at + self.panel_rows)
            packed = [(weights + (at + strip * width)).load(width) for strip in range(STRIPS)]
            yield [pair.view(I16).shifted_down(step % 2 * 4).view(I8) & 15 for pair in packed]

    def _write_run(
        self, code: CpuCode, steps: Iterator[list[Value]], tables: Sequence[Pointer], first: int
    ) -> list[list[Value]]:
        """For each token, int16 sums over the run of look-ups from `first` on."""
        sums: dict[tuple[int, int, int], Value] = {}
        for step, indices in zip(range(first, first + self._run), steps, strict=False):
            for token, token_tables in enumerate(tables):
                for digit in range(2):
                    table = code.table(token_tables + (step * _TABLE_BYTES + 16 * digit))
                    for strip in range(STRIPS):
                        found = code.look_up(table, indices[strip])
                        key = (token, strip, digit)
                        sums[key] = code.pinned(sums[key] + found if key in sums else found)
        return [
            [
                code.digit_sums(sums[token, strip, 0], sums[token, strip, 1], self._radix, half)
                for strip in range(STRIPS)
                for half in range(2)
            ]
            for token in range(len(tables))
        ]

    @override
    def write_tile(
        self, code: CpuCode, panel: Pointer, groups: tuple[Value, Value], tokens: Sequence[Pointer], totals: Pointer
    ) -> None:
        lanes = self.target.lanes
        rows = self.panel_rows
        partial = code.escaped(I16, len(tokens) * rows)  # the byte sums fill the registers
        with code.loop(*groups) as group:
            weights = panel + group * self.group_bytes
            tables = [token + group * self.prepared_bytes for token in tokens]
            steps = self._write_indices(code, weights)
            span = self.coding.span // self._digits
            prefetch(code, weights, self._code_bytes, self.group_bytes)
            for first in range(0, self._steps, self._run):
                run = self._write_run(code, steps, tables, first)
                ends_span = (first + self._run) % span == 0
                for token, sums in enumerate(run):
                    for index in range(len(sums)):
                        address = partial + (token * rows + index * 2 * lanes)
                        if first % span:
                            sums[index] += address.load(2 * lanes)
                        if not ends_span:
                            address.store(sums[index])
                if ends_span:
                    self._write_scaling(code, weights, run, [self._units(x)[first // span] for x in tables], totals)

    def _write_scaling(
        self, code: CpuCode, weights: Pointer, sums: list[list[Value]], units: list[Value], totals: Pointer
    ) -> None:
        lanes = self.target.lanes
        rows = self.panel_rows
        for index in range(rows // lanes):
            scale = code.from_half(((weights + self._code_bytes).view(I16) + index * lanes).load(lanes))
            for token, unit in enumerate(units):
                pair = sums[token][index // 2].view(I32)
                wide = pair & -65536 if index % 2 else pair << 16  # the unit takes the 65536 out again
                address = totals + (token * rows + index * lanes)
                address.store(code.pinned(wide.to(F32).fma(scale * unit, address.load(lanes))))

    def _write_index(self, code: CpuCode, weights: Pointer, byte_lane: Value, step: Value) -> Value:
        """One row's index for one look-up."""
        return (weights[step // 2 * self.panel_rows + byte_lane].to(I64) >> step % 2 * 4) & 15

    @override
    def write_decode(self, code: CpuCode, weights: Pointer, row: Value, group: Value, out: Pointer) -> None:
        levels = self.coding.levels
        byte_lane = self._byte_lane(row)
        assert isinstance(byte_lane, Value)
        scale = code.from_half((weights + self._code_bytes).view(I16)[row])
        with code.loop(0, self._steps) as step:
            index = self._write_index(code, weights, byte_lane, step)
            for digit in range(self._digits):
                level = index // self._base**digit % self._base * (levels[1] - levels[0]) + levels[0]
                out[group * self.coding.group + step * self._digits + digit] = level.to(F32) * scale
