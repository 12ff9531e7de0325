"""Look-ups by permuting int16s, with rows as the lanes. AVX-512 looks 32 rows up in a table of 32 sums at once."""

from collections.abc import Sequence
from dataclasses import dataclass

from typing_extensions import override

from prism.kernels.cpu.batch import BlockedKernel
from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.layout import BatchKernel, Share
from prism.kernels.cpu.lowbit.codes import BitCodes, Codes, FractionCodes
from prism.kernels.cpu.lowbit.lookup import LookupLayout
from prism.kernels.emit import F32, I8, I16, I32, Pointer, Value

_STRIPS = 2
_ENTRIES = 32
_TABLE_BYTES = 2 * _ENTRIES
_UNIT_BYTES = 64  # so that what follows starts a cache line


@dataclass(frozen=True)
class PermuteLayout(LookupLayout):
    """A token's prepared group is the unit, and then a table for each look-up."""

    @property
    def _lookups(self) -> list[range]:
        return self.codes.lookups(_ENTRIES)

    @property
    @override
    def codes(self) -> Codes:
        if self.coding.ternary:
            return FractionCodes(self.coding.group, 3, 2)
        return BitCodes(self.coding.group, len(self.coding.levels), 2)

    @property
    @override
    def _room(self) -> tuple[int, int]:
        return self.coding.group, 2**15 - 1

    @property
    @override
    def panel_rows(self) -> int:
        return _STRIPS * _ENTRIES

    @property
    @override
    def prepared_bytes(self) -> int:
        return _UNIT_BYTES + len(self._lookups) * _TABLE_BYTES

    @property
    @override
    def token_tiles(self) -> tuple[int, ...]:
        return 4, 3, 2, 1

    @property
    @override
    def batch(self) -> BatchKernel:
        return PermuteKernel(self)

    @property
    def rounded_bytes(self) -> int:
        """The size of what `write_rounded` stores."""
        return _UNIT_BYTES + 4 * self.coding.group

    def write_rounded(self, code: CpuCode, x: Pointer, group: Value, out: Pointer) -> None:
        """Store a group's unit, and then each rounded activation twice, since a load alone can broadcast 32 bits."""
        vectors, unit = self.write_rounding(code, x, group)
        out.view(F32).store(unit)
        for index, vector in enumerate(vectors):
            ((out + _UNIT_BYTES).view(I32) + index * vector.lanes).store(vector << 16 | vector & 0xFFFF)

    def write_tables(self, code: CpuCode, rounded: Pointer, out: Pointer) -> None:
        """Turn what `write_rounded` stored into a prepared group."""
        out.view(F32).store(rounded.view(F32).load())
        step = len(self._lookups[0])
        numbers = (rounded + _UNIT_BYTES).view(I32)
        for first, count in code.sweep(self.coding.group, step):
            columns = [numbers[first + column].broadcast(_ENTRIES // 2).view(I16) for column in range(count)]
            (out + (_UNIT_BYTES + first // step * _TABLE_BYTES)).store(self.write_entries(code, columns, _ENTRIES))

    @override
    def write_prepare(self, code: CpuCode, x: Pointer, group: Value, out: Pointer) -> None:
        rounded = code.escaped(I8, self.rounded_bytes)
        self.write_rounded(code, x, group, rounded)
        self.write_tables(code, rounded, out)

    def write_group(
        self, code: CpuCode, weights: Pointer, later: Pointer, tokens: Sequence[Pointer], totals: Pointer
    ) -> None:
        """Add one group of a panel times some tokens' prepared groups to `totals`, and prefetch the group `later`."""
        lookups = self._lookups
        lines = range(0, self.group_bytes, 64)
        sums: list[list[Value]] = [[] for _ in tokens]
        strips = [self.codes.write_indices(code, self.word_loader(weights, strip), lookups) for strip in range(_STRIPS)]
        for lookup, indices in enumerate(zip(*strips, strict=True)):
            for line in lines[lookup :: len(lookups)]:
                code.prefetch(later + line)
            for token, prepared in enumerate(tokens):
                table = code.pinned((prepared + (_UNIT_BYTES + lookup * _TABLE_BYTES)).view(I16).load(_ENTRIES))
                found = [code.permute(table, index) for index in indices]
                if lookup:
                    found = [total + more for total, more in zip(sums[token], found, strict=True)]
                sums[token] = [code.pinned(total) for total in found]
        self.write_totals(code, weights, sums, [prepared.view(F32) for prepared in tokens], totals)

    @override
    def write_tile(
        self, code: CpuCode, panel: Pointer, groups: tuple[Value, Value], tokens: Sequence[Pointer], totals: Pointer
    ) -> None:
        with code.loop(*groups) as group:
            weights = panel + group * self.group_bytes
            prepared = [token + group * self.prepared_bytes for token in tokens]
            self.write_group(code, weights, weights + code.target.prefetch_bytes, prepared, totals)


@dataclass(frozen=True)
class PermuteKernel(BlockedKernel):
    """The same look-ups for eight tokens, whose prepared groups hold only the rounded activations."""

    layout: PermuteLayout

    @property
    @override
    def span(self) -> int:
        return 8

    @property
    @override
    def least(self) -> int:
        return 5

    @property
    @override
    def prepared_bytes(self) -> int:
        return self.layout.rounded_bytes

    @override
    def write_prepare(self, code: CpuCode, x: Pointer, group: Value, out: Pointer) -> None:
        self.layout.write_rounded(code, x, group, out)

    @override
    def write(self, code: CpuCode, share: Share, first: Value, count: Value) -> None:
        layout = self.layout
        rows = layout.panel_rows
        totals = self.write_zeroed_totals(code, share)
        tables = code.escaped(I8, self.span * layout.prepared_bytes)
        tokens = [tables + token * layout.prepared_bytes for token in range(self.span)]
        with code.loop(0, share.groups) as group:
            with code.loop(0, self.span) as token:
                source = share.source(first + token.min(count - 1))  # the last token fills the rest of the tile
                layout.write_tables(code, source + group * self.prepared_bytes, tables + token * layout.prepared_bytes)
            for panel, weights, later in self.panels(code, share, group, 3):
                layout.write_group(code, weights, later, tokens, totals + panel * (self.span * rows))
        self.write_results(code, share, totals, first, count)
