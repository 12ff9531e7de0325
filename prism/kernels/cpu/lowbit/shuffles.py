"""Look-ups by byte shuffle, with rows as the lanes. They serve a few tokens at a time.

One shuffle looks a whole vector of rows up in a table of sixteen bytes. A sum needs more than a byte, so there are two
tables: a coarse digit and a fine one. A run of look-ups is added as bytes without overflow: the coarse digits because
the run's magnitudes add up to less than 128, and the fine ones because each is small.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from typing_extensions import override

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.layout import BatchKernel, prefetch
from prism.kernels.cpu.lowbit.codes import BitCodes, Codes
from prism.kernels.cpu.lowbit.lanes import LanesKernel
from prism.kernels.cpu.lowbit.lookup import LookupLayout
from prism.kernels.cpu.lowbit.triples import TripleCodes
from prism.kernels.emit import F32, I8, I16, Pointer, Value

_STRIPS = 2
_ENTRIES = 16
_TABLE_BYTES = 2 * _ENTRIES  # both digits
_Indices = Iterator[tuple[Value, Value | None]]


@dataclass(frozen=True)
class ShuffleLayout(LookupLayout):
    """A token's prepared group is a table for each look-up, and then the unit."""

    @property
    def _lookups(self) -> list[range]:
        return self.codes.lookups(_ENTRIES)

    @property
    def _run(self) -> int:
        """Look-ups that are added as bytes. Longer runs would round more coarsely than int8 activations do."""
        return 11 if self.coding.ternary else 8

    @property
    def _radix(self) -> int:
        """A fine digit is at most half of this, so that a run of them fits a byte."""
        return 16 if self.coding.ternary else 32

    @property
    @override
    def codes(self) -> Codes:
        if self.coding.ternary:
            return TripleCodes(self.coding.group, 3, 1)
        return BitCodes(self.coding.group, len(self.coding.levels), 1)

    @property
    @override
    def _room(self) -> tuple[int, int]:
        return self._run * len(self._lookups[0]), self._radix * (127 - self._run // 2)  # a digit may round up by a half

    @property
    @override
    def panel_rows(self) -> int:
        return _STRIPS * self.target.vector_bytes

    @property
    @override
    def prepared_bytes(self) -> int:
        return (len(self._lookups) + 1) * _TABLE_BYTES

    @property
    @override
    def token_tiles(self) -> tuple[int, ...]:
        return (5, 2, 1) if self.target.registers == 32 else (2, 1)

    @property
    @override
    def batch(self) -> BatchKernel:
        return LanesKernel(self)

    def _unit(self, prepared: Pointer) -> Pointer:
        return (prepared + len(self._lookups) * _TABLE_BYTES).view(F32)

    @override
    def write_prepare(self, code: CpuCode, x: Pointer, group: Value, out: Pointer) -> None:
        vectors, unit = self.write_rounding(code, x, group)
        self._unit(out).store(unit)
        numbers = code.stack(I16, self.coding.group)
        for index, vector in enumerate(vectors):
            (numbers + index * vector.lanes).store(vector.to(I16))
        step = len(self._lookups[0])
        for first, count in code.sweep(self.coding.group, step):
            sums = self.write_entries(code, [numbers[first + column] for column in range(count)], _ENTRIES)
            coarse = (sums + self._radix // 2) >> (self._radix.bit_length() - 1)
            fine = sums - coarse * self._radix
            (out + first // step * _TABLE_BYTES).store(fine.shuffle(range(2 * _ENTRIES), coarse).to(I8))

    def _write_run(
        self, code: CpuCode, weights: Pointer, strips: Sequence[_Indices], tables: Sequence[Pointer], first: int
    ) -> list[list[Value]]:
        """For each token, vectors of int16 sums over the run of look-ups from `first` on."""
        sums: dict[tuple[int, int, int], Value] = {}
        for lookup in range(first, min(first + self._run, len(self._lookups))):
            prefetch(code, weights, *(self.group_bytes * at // len(self._lookups) for at in (lookup, lookup + 1)))
            indices = [next(strip) for strip in strips]
            for token, token_tables in enumerate(tables):
                for digit in range(2):
                    table = code.table(token_tables + (lookup * _TABLE_BYTES + _ENTRIES * digit))
                    for strip, (places, signs) in enumerate(indices):
                        found = code.look_up(table, places)
                        if signs is not None:
                            found = code.with_signs(found, signs)
                        key = (token, strip, digit)
                        sums[key] = code.pinned(sums[key] + found if key in sums else found)
        return [
            [
                code.digit_sums(sums[token, strip, 0], sums[token, strip, 1], self._radix, half)
                for strip in range(_STRIPS)
                for half in range(2)
            ]
            for token in range(len(tables))
        ]

    @override
    def write_tile(
        self, code: CpuCode, panel: Pointer, groups: tuple[Value, Value], tokens: Sequence[Pointer], totals: Pointer
    ) -> None:
        lanes = 2 * self.target.lanes
        partial = code.escaped(I16, len(tokens) * self.panel_rows)  # the byte sums fill the registers
        with code.loop(*groups) as group:
            weights = panel + group * self.group_bytes
            tables = [token + group * self.prepared_bytes for token in tokens]
            loaders = [self.word_loader(weights, strip) for strip in range(_STRIPS)]
            strips = [self.codes.write_signed_indices(code, load, self._lookups) for load in loaders]
            for first in range(0, len(self._lookups), self._run):
                run = self._write_run(code, weights, strips, tables, first)
                for token, sums in enumerate(run):
                    for index in range(len(sums)):
                        address = partial + (token * self.panel_rows + index * lanes)
                        if first:
                            sums[index] += address.load(lanes)
                        if first + self._run < len(self._lookups):
                            address.store(sums[index])
            self.write_totals(code, weights, run, [self._unit(x) for x in tables], totals)
