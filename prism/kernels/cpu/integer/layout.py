"""How integer weights lie in memory, and the tiles that multiply a few tokens straight from there."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.integer.batch import UnpackingKernel
from prism.kernels.cpu.integer.dots import Dots
from prism.kernels.cpu.integer.packed import PackedRows, packed_strips
from prism.kernels.cpu.layout import BatchKernel, PanelLayout, prefetch
from prism.kernels.emit import F32, Pointer, Value
from prism.kernels.matrix import RUN, Blocks, Integers


@dataclass(frozen=True)
class DotLayout(PanelLayout):
    """Panels as `PackedRows` reads them."""

    coding: Integers
    """How the integers are packed and scaled."""

    @property
    def dots(self) -> Dots:
        """The arithmetic."""
        return Dots(self.target, self.coding)

    @property
    @override
    def panel_rows(self) -> int:
        return self.dots.panel_rows

    @property
    def _word_bytes(self) -> int:
        return 4 * self.coding.words * self.panel_rows

    @property
    @override
    def group_bytes(self) -> int:
        return self._word_bytes + 2 * self.coding.scales * self.panel_rows

    @property
    @override
    def prepared_bytes(self) -> int:
        return self.dots.prepared_bytes

    @property
    @override
    def token_tiles(self) -> tuple[int, ...]:
        return (8, 4, 3, 2, 1) if self.target.registers == 32 else (4, 3, 2, 1)

    @property
    @override
    def batch(self) -> BatchKernel:
        return UnpackingKernel(self, self.dots)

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
        self.dots.write_prepare(code, x + group * self.coding.group, out)

    @override
    def write_tile(
        self, code: CpuCode, panel: Pointer, groups: tuple[Value, Value], tokens: Sequence[Pointer], totals: Pointer
    ) -> None:
        run_bytes = self.group_bytes // self.coding.runs
        with code.loop(*groups) as group:
            weights = panel + group * self.group_bytes

            def fetch(run: Value) -> None:
                prefetch(code, weights + run * run_bytes, 0, run_bytes)

            prepared = [token + group * self.prepared_bytes for token in tokens]
            self.dots.write_group(code, packed_strips(code, self.dots, weights), prepared, totals, fetch)

    @override
    def write_decode(self, code: CpuCode, weights: Pointer, row: Value, group: Value, out: Pointer) -> None:
        coding = self.coding
        packed = PackedRows(code, self.dots, weights, row, 1)
        with code.loop(0, coding.runs) as run:
            for quad in range(RUN // 4):
                column = run * RUN + 4 * quad
                levels = packed.codes(run, quad) - self.dots.offset
                values = levels.to(F32) * coding.unit * packed.part_scale(column // coding.part)
                if coding.minimum:
                    values += packed.minimum(column // coding.part)
                (out + (group * coding.group + column)).store(values)
