"""Ternary weights at 1.75 bits each. The look-ups, and so the results, are those of two-bit weights.

An index covers two weights and is below nine. Five indices are the base-9 digits of a 16-bit fraction, and multiplying
that by nine brings out the next one.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.layout import prefetch
from prism.kernels.cpu.lookup import STRIPS, LookupLayout
from prism.kernels.emit import I8, I16, I32, I64, Pointer, Value, Variable

_INDICES = 5  # in a word


def _top_digit(fraction: Value, nine: Value) -> Value:
    return (fraction.to(I32, signed=False) * nine.to(I32, signed=False)).shifted_down(16).to(I16)


@dataclass(frozen=True)
class TernaryLayout(LookupLayout):
    """For each word, a panel has those of the even byte lanes and then those of the odd ones."""

    @property
    def _base(self) -> int:
        return 3

    @property
    def _words(self) -> int:
        return -(-self._steps // _INDICES)

    @property
    def _code_bytes(self) -> int:
        return 2 * self._words * self.panel_rows

    def _arrange(self, codes: NDArray[np.uint8], out: NDArray[np.uint8]) -> None:
        codes = np.ascontiguousarray(codes)
        both = (codes & 0x33) + (codes >> 2 & 0x33) * 3
        numbers = np.zeros((*codes.shape[:2], self._words, self.panel_rows), np.uint16)
        indices = np.zeros((*codes.shape[:2], self._words * _INDICES, self.panel_rows), np.uint8)
        indices[:, :, 0 : self._steps : 2] = both & 15
        indices[:, :, 1 : self._steps : 2] = both >> 4
        for digit in range(_INDICES):
            numbers = numbers * np.uint16(9) + indices[:, :, digit::_INDICES]
        fractions = ((numbers.astype(np.uint32) << 16) + (9**_INDICES - 1)) // 9**_INDICES
        halves = fractions.reshape(*numbers.shape[:3], -1, 2).swapaxes(3, 4)
        out.view(np.uint16).reshape(halves.shape)[:] = halves

    def _write_indices(self, code: CpuCode, weights: Pointer) -> Iterator[list[Value]]:
        lanes = self.target.vector_bytes // 2
        rows = self.panel_rows
        nine = code.pinned(code.constant(I16, [9] * lanes))  # or LLVM would multiply by shifts, in 32 bits
        for word in range(self._words):
            prefetch(code, weights, 2 * word * rows, 2 * (word + 1) * rows)
            fractions = [(weights.view(I16) + (word * rows + at)).load(lanes) for at in range(0, rows, lanes)]
            for index in range(_INDICES):
                fractions = [code.pinned(fraction * nine) for fraction in fractions] if index else fractions
                digits = [code.pinned(_top_digit(fraction, nine)) for fraction in fractions]
                yield [(digits[strip] | digits[STRIPS + strip] << 8).view(I8) for strip in range(STRIPS)]

    def _write_index(self, code: CpuCode, weights: Pointer, byte_lane: Value, step: Value) -> Value:
        rows = self.panel_rows
        fraction = Variable(weights.view(I16)[step // _INDICES * rows + byte_lane % 2 * (rows // 2) + byte_lane // 2])
        with code.loop(0, step % _INDICES):
            fraction.value *= 9
        return _top_digit(fraction.value, code.value(9, I16)).to(I64)
