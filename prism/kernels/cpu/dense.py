"""Floating-point weights times float32 activations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.layout import PanelLayout, prefetch
from prism.kernels.emit import F32, I16, I32, Pointer, Value, Variable
from prism.kernels.matrix import Blocks, Floats

_STRIPS = 4


def accumulate(
    code: CpuCode,
    start: Sequence[Sequence[Value]],
    count: Value | int,
    scalars: Sequence[Pointer],
    vectors: Callable[[Value], Sequence[Value]],
) -> list[list[Value]]:
    """start[r][c] plus the sum, over i below `count` and in that order, of scalars[r][i] * vectors(i)[c]."""
    tile = [[Variable(value) for value in row] for row in start]
    with code.loop(0, count) as index:
        loaded = vectors(index)
        for row, source in zip(tile, scalars, strict=True):
            for total, factor in zip(row, loaded, strict=True):
                total.value = factor.fma(source[index], total.value)
    return [[total.value for total in row] for row in tile]


def store_tile(addresses: Sequence[Sequence[Pointer]], tile: Sequence[Sequence[Value]]) -> None:
    """Store each vector of a tile at the matching address."""
    for row, sums in zip(addresses, tile, strict=True):
        for address, total in zip(row, sums, strict=True):
            address.store(total)


@dataclass(frozen=True)
class DenseLayout(PanelLayout):
    """A panel holds each column in turn, for all its rows."""

    coding: Floats
    """The floating-point format."""

    @property
    @override
    def panel_rows(self) -> int:
        return _STRIPS * self.target.lanes

    @property
    @override
    def group_bytes(self) -> int:
        return self.panel_rows * self.coding.bits // 8

    @property
    @override
    def prepared_bytes(self) -> int:
        return 0

    @property
    @override
    def token_tiles(self) -> tuple[int, ...]:
        return (6, 2, 1) if self.target.registers == 32 else (3, 1)

    @override
    def pack(self, blocks: Blocks, out: NDArray[np.uint8]) -> None:
        word = f"u{self.coding.bits // 8}"
        out.view(word)[:] = blocks.codes.view(word).reshape(len(out), self.panel_rows, -1).transpose(0, 2, 1)

    def write_prepare(self, code: CpuCode, x: Pointer, group: Value, out: Pointer) -> None:
        """Products read the activations as they are."""

    def _load(self, code: CpuCode, weights: Pointer, row: Value | int, lanes: int) -> Value:
        if self.coding.kind == "f32":
            return (weights.view(F32) + row).load(lanes)
        bits = (weights.view(I16) + row).load(lanes)
        return code.from_half(bits) if self.coding.kind == "f16" else (bits.to(I32) << 16).view(F32)

    @override
    def write_tile(
        self, code: CpuCode, panel: Pointer, groups: tuple[Value, Value], tokens: Sequence[Pointer], totals: Pointer
    ) -> None:
        lanes = self.target.lanes
        first, end = groups

        def column(index: Value) -> list[Value]:
            weights = panel + (first + index) * self.group_bytes
            prefetch(code, weights, 0, self.group_bytes)
            return [self._load(code, weights, strip * lanes, lanes) for strip in range(_STRIPS)]

        addresses = [[totals + (t * _STRIPS + strip) * lanes for strip in range(_STRIPS)] for t in range(len(tokens))]
        start = [[address.load(lanes) for address in row] for row in addresses]
        store_tile(
            addresses, accumulate(code, start, end - first, [token.view(F32) + first for token in tokens], column)
        )

    @override
    def write_decode(self, code: CpuCode, weights: Pointer, row: Value, group: Value, out: Pointer) -> None:
        out[group] = self._load(code, weights, row, 1)
