"""Look-ups from memory, with tokens as the lanes. They serve sixteen tokens at a time.

A table's entry is an int16 for each token. One add from the L1 cache then does a few weights of one row for them all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import override

from prism.kernels.cpu.batch import BlockedKernel
from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.layout import Share
from prism.kernels.cpu.lowbit.lookup import LookupLayout, write_scaling
from prism.kernels.emit import F32, I8, I16, I32, I64, Pointer, Value

_TOKENS = 16
_ROWS = 4  # at a time, whose indices are one load
_ENTRY_BYTES = 2 * _TOKENS
_INDEX_STEP = 8  # the most that x86 scales an index by. The rest of an entry's size is in the stored index.
_TABLES_BYTES = 26 << 10  # at once, which leaves some of a 32 KiB L1 cache for the weights and the totals
_MOST_ENTRIES = 256 * _INDEX_STEP // _ENTRY_BYTES  # since a stored index is a byte
_UNIT_BYTES = 16


@dataclass(frozen=True)
class LanesKernel(BlockedKernel):
    """A token's prepared group is its rounded activations as int16s, and then the unit.

    An item builds each group's tables itself, so the more rows it has, the less they cost.
    """

    layout: LookupLayout

    @property
    @override
    def span(self) -> int:
        return _TOKENS

    @property
    @override
    def least(self) -> int:
        return 11 if self.layout.codes.base == 2 else 9

    @property
    @override
    def prepared_bytes(self) -> int:
        return 2 * self.layout.coding.group + _UNIT_BYTES

    @property
    def _entries(self) -> int:
        """The entries in a table."""
        codes = self.layout.codes
        return int(codes.base ** codes.most_columns(_MOST_ENTRIES))

    @property
    def _parts(self) -> list[list[range]]:
        """A group's look-ups, in parts whose tables fit the L1 cache together."""
        lookups = self.layout.codes.lookups(self._entries)
        parts = -(-len(lookups) * self._entries * _ENTRY_BYTES // _TABLES_BYTES)
        size = -(-len(lookups) // parts)
        return [lookups[first : first + size] for first in range(0, len(lookups), size)]

    def _unit(self, prepared: Pointer) -> Pointer:
        return (prepared + 2 * self.layout.coding.group).view(F32)

    @override
    def write_prepare(self, code: CpuCode, x: Pointer, group: Value, out: Pointer) -> None:
        vectors, unit = self.layout.write_rounding(code, x, group)
        self._unit(out).store(unit)
        for index, vector in enumerate(vectors):
            (out.view(I16) + index * vector.lanes).store(vector.to(I16))

    def _token_order(self, code: CpuCode) -> list[int]:
        """The token of each of a row's totals. Widening takes a vector's even int16s first, and then its odd ones."""
        width = 2 * code.target.lanes
        return [first + at for first in range(0, _TOKENS, width) for half in range(2) for at in range(half, width, 2)]

    def _write_gather(self, code: CpuCode, tokens: Sequence[Pointer], numbers: Pointer, units: Pointer) -> None:
        """Turn one group of each token's numbers into a vector of tokens for each column."""
        width = 2 * code.target.lanes
        with code.loop(0, self.layout.coding.group, 8) as column:
            for first in range(0, _TOKENS, width):
                sources = [token.view(I16) + column for token in tokens[first : first + width]]
                for offset, vector in enumerate(code.transposed(sources)):
                    (numbers + ((column + offset) * _TOKENS + first)).store(vector)
        for at, token in enumerate(self._token_order(code)):
            units[at] = self._unit(tokens[token]).load()

    def _write_entries(
        self, code: CpuCode, columns: list[tuple[Value, int]], total: Value | None, out: Pointer
    ) -> None:
        """Store `total` plus each sum of some columns, which come with their place values."""
        if not columns:
            out.store(code.zeros(I16, 2 * code.target.lanes) if total is None else total)
            return
        (number, place), *others = columns
        for digit, level in enumerate(self.layout.levels):
            more = total
            if level:
                more = code.pinned(number * level if total is None else total + number * level)
            self._write_entries(code, others, more, out + digit * place * _TOKENS)

    def _write_tables(self, code: CpuCode, numbers: Pointer, lookups: Sequence[range], tables: Pointer) -> None:
        width = 2 * code.target.lanes
        step = self.layout.codes.most_columns(self._entries)
        for column, count in code.sweep(lookups[-1].stop - lookups[0].start, step):
            table = tables + column // step * (self._entries * _TOKENS)
            places = self.layout.codes.place_values(count)
            for first in range(0, _TOKENS, width):
                source = numbers + ((column + lookups[0].start) * _TOKENS + first)
                columns = [((source + at * _TOKENS).load(width), place) for at, place in enumerate(places)]
                self._write_entries(code, sorted(columns, key=lambda column: -column[1]), None, table + first)

    def _write_unpack(self, code: CpuCode, weights: Pointer, lookups: Sequence[range], indices: Pointer) -> None:
        """Store a byte for each look-up and each row of a panel."""
        rows = self.layout.panel_rows
        width = code.target.vector_bytes
        for strip in range(rows // width):
            load = self.layout.word_loader(weights, strip)
            for lookup, vector in enumerate(self.layout.codes.write_indices(code, load, lookups)):
                scaled = vector.view(I16) * (_ENTRY_BYTES // _INDEX_STEP)  # no byte carries into the next
                (indices + (lookup * rows + strip * width)).store(scaled.view(I8))

    def _write_scales(self, code: CpuCode, weights: Pointer, scales: Pointer) -> None:
        """Store a panel's scales as float32, in the order of its indices."""
        lanes = code.target.lanes
        width = code.target.vector_bytes
        order = self.layout.lane_rows[:width]
        for strip in range(0, self.layout.panel_rows, width):
            halves = ((weights + self.layout.code_bytes).view(I16) + strip).load(width).shuffle(order)
            for at in range(0, width, lanes):
                (scales + (strip + at)).store(code.from_half(halves.shuffle(range(at, at + lanes))))

    def _write_sums(
        self, code: CpuCode, indices: Pointer, tables: Pointer, lookups: int, start: Pointer | None
    ) -> Iterator[tuple[int, Value]]:
        """Add up some look-ups for a few rows. Each vector of sums comes with its offset among those rows' tokens."""
        width = 2 * code.target.lanes
        offsets = range(0, _ROWS * _TOKENS, width)
        sums = {at: (start + at).load(width) for at in offsets} if start else {}
        for lookup in range(lookups):
            table = (tables + lookup * self._entries * _TOKENS).view(I8)
            for row, index in enumerate(code.four_bytes(indices + lookup * self.layout.panel_rows)):
                entry = (table + index.to(I64, signed=False) * _INDEX_STEP).view(I16)
                for first in range(0, _TOKENS, width):
                    at = row * _TOKENS + first
                    found = (entry + first).load(width, aligned=True)
                    sums[at] = code.pinned(sums[at] + found if at in sums else found)
        return iter(sums.items())

    def _write_results(self, code: CpuCode, share: Share, totals: Pointer, first: Value, count: Value) -> None:
        """Turn the totals into vectors of rows, and store those of the tokens that are there."""
        rows = self.layout.panel_rows
        lanes = code.target.lanes
        places = np.argsort(self.layout.lane_rows).tolist()
        tokens = code.constant(I32, self._token_order(code))
        turned = code.stack(F32, _TOKENS * rows)
        with code.loop(*share.panels) as panel:
            own = totals + (panel - share.panels[0]) * (rows * _TOKENS)
            with code.loop(0, _TOKENS, 4) as at:
                for row in range(0, rows, lanes):
                    sources = [own + (place * _TOKENS + at) for place in places[row : row + lanes]]
                    for offset, vector in enumerate(code.transposed(sources)):
                        (turned + (tokens.lane(at + offset).to(I64) * rows + row)).store(vector)
            with code.loop(0, count) as token:
                for row in range(0, rows, lanes):
                    share.store(first + token, panel * rows + row, (turned + (token * rows + row)).load(lanes))

    @override
    def write(self, code: CpuCode, share: Share, first: Value, count: Value) -> None:
        rows = self.layout.panel_rows
        lanes = code.target.lanes
        parts = self._parts
        inputs = [share.source(first + (count - 1).min(token)) for token in range(_TOKENS)]  # the last fills the rest
        totals = self.write_zeroed_totals(code, share)
        partial = code.escaped(I16, self.most_rows * _TOKENS if len(parts) > 1 else 1)
        numbers = code.escaped(I16, self.layout.coding.group * _TOKENS)
        tables = code.escaped(I16, len(parts[0]) * self._entries * _TOKENS)
        indices = code.escaped(I8, len(parts[0]) * rows)
        units = code.escaped(F32, _TOKENS)
        scales = code.escaped(F32, rows)
        with code.loop(0, share.groups) as group:
            self._write_gather(code, [x + group * self.prepared_bytes for x in inputs], numbers, units)
            for number, lookups in enumerate(parts):
                is_last = lookups is parts[-1]
                self._write_tables(code, numbers, lookups, tables)
                unit_vectors = [(units + at).load(lanes) for at in range(0, _TOKENS, lanes)] if is_last else []
                for panel, weights, later in self.panels(code, share, group, 2):
                    self._write_unpack(code, weights, lookups, indices)
                    if is_last:
                        self._write_scales(code, weights, scales)
                    with code.loop(0, rows, _ROWS) as row:
                        bytes_a_row = self.layout.group_bytes // rows
                        if number == 0 or is_last:
                            for line in range(0, _ROWS * bytes_a_row, 64):
                                code.prefetch(later + (row * bytes_a_row + line), level=2)
                        place = (panel * rows + row) * _TOKENS
                        start = partial + place if number else None
                        for at, sums in self._write_sums(code, indices + row, tables, len(lookups), start):
                            if not is_last:
                                (partial + (place + at)).store(sums)
                                continue
                            scale = scales[row + at // _TOKENS]
                            for half in range(2):
                                factor = scale * unit_vectors[at % _TOKENS // lanes + half]
                                write_scaling(code, sums, half, factor, totals + (place + at + half * lanes))
        self._write_results(code, share, totals, first, count)
