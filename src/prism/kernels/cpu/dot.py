"""Byte weights times int8 activations: each lane holds four columns of one row, and four activations are broadcast."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from prism.kernels.cpu.compiler import Step
from prism.kernels.cpu.layout import Layout, prefetch
from prism.kernels.emit import F32, I8, I16, I32, Pointer, Value
from prism.kernels.matrix import Blocks

_GROUP = 32  # longer runs of activations under one scale cost accuracy
_STRIPS = 2
_UNIT, _SUM = _GROUP, _GROUP + 4  # where a prepared group keeps its float32 scale and its int32 sum


@dataclass(frozen=True)
class DotLayout(Layout):
    @property
    def panel_rows(self) -> int:
        return _STRIPS * self.target.lanes

    @property
    def group_bytes(self) -> int:
        return (_GROUP + 2) * self.panel_rows

    @property
    def prepared_bytes(self) -> int:
        return _GROUP + 8

    @property
    def token_tiles(self) -> tuple[int, ...]:
        return (8, 3, 1) if self.target.registers == 32 else (4, 2, 1)

    def pack(self, blocks: Blocks, out: NDArray[np.uint8]) -> None:
        assert blocks.scales is not None
        panels, groups, rows = *out.shape[:2], self.panel_rows
        quads = blocks.codes.view(np.uint32).reshape(panels, rows, groups, -1)
        out[..., : _GROUP * rows].view(np.uint32).reshape(panels, groups, -1, rows)[:] = quads.transpose(0, 2, 3, 1)
        out[..., _GROUP * rows :].view(np.float16)[:] = blocks.scales.reshape(panels, rows, -1).transpose(0, 2, 1)

    def write_prepare(self, code: Step, x: Pointer, group: Value, out: Pointer) -> None:
        values = (x + group * _GROUP).load(_GROUP)
        largest = values.abs().view(I32).fold(Value.max).view(F32)  # compared as integers, so that NaN wins
        rounded = (values * (127 / (largest + 1e-30))).rounded()
        out.store(rounded.to(I8))
        (out + _UNIT).view(F32).store(largest * (1 / 127))
        (out + _SUM).view(I32).store(rounded.sum())

    def write_tile(self, code: Step, panel: Pointer, groups: Value, tokens: Sequence[Pointer]) -> list[list[Value]]:
        lanes, rows = self.target.lanes, self.panel_rows
        totals = code.escaped(F32, len(tokens) * rows)
        places = [[totals + (t * rows + strip * lanes) for strip in range(_STRIPS)] for t in range(len(tokens))]
        for place in reduce(list.__add__, places):
            place.store(code.zeros(F32, lanes))
        with code.loop(0, groups) as group:
            weights = panel + group * self.group_bytes
            prepared = [token + group * self.prepared_bytes for token in tokens]
            prefetch(code, weights, 0, self.group_bytes)
            sums = [[code.dot_start((x + _SUM).view(I32).load())] * _STRIPS for x in prepared]
            for quad in range(_GROUP // 4):
                strips = [(weights + 4 * (quad * rows + strip * lanes)).load(4 * lanes) for strip in range(_STRIPS)]
                for token, x in enumerate(prepared):
                    four = x.view(I32)[quad].broadcast(lanes).view(I8)
                    for strip, bytes_ in enumerate(strips):
                        sums[token][strip] = code.pinned(code.dot_quads(sums[token][strip], bytes_, four))
            for strip in range(_STRIPS):
                scale = code.from_half(((weights + _GROUP * rows).view(I16) + strip * lanes).load(lanes))
                for token, x in enumerate(prepared):
                    place, factor = places[token][strip], scale * (x + _UNIT).view(F32).load()
                    place.store(sums[token][strip].to(F32).fma(factor, place.load(lanes)))
        return [[place.load(lanes) for place in row] for row in places]

    def write_decode(self, code: Step, weights: Pointer, row: Value, group: Value, out: Pointer) -> None:
        scale = code.from_half((weights + _GROUP * self.panel_rows).view(I16)[row])
        for quad in range(_GROUP // 4):
            four = (weights + (row + quad * self.panel_rows) * 4).load(4)
            (out + (group * _GROUP + 4 * quad)).store(four.to(F32) * scale)
