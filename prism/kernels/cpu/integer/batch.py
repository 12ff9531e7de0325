"""The kernel for many tokens, which unpacks the weights once for them all."""

from collections.abc import Sequence
from dataclasses import dataclass

from typing_extensions import override

from prism.kernels.cpu.batch import BlockedKernel
from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.integer.dots import STRIPS, Dots
from prism.kernels.cpu.integer.reading import read_run
from prism.kernels.cpu.layout import Share
from prism.kernels.emit import F32, I8, I16, Pointer, Value, Variable
from prism.kernels.matrix import RUN

_COLUMNS = 256  # at a time, so that all the tokens' activations stay in the L1 cache
_ITEM_WEIGHTS = 1 << 21  # keeps an item to about a millisecond, which bounds the time to cancel
_FETCHING_TOKENS = 12  # the tiles of this many tokens prefetch the next panel between them
_SPAN = 48
_TILES = (6, 4, 2, 1)
_LEAST = 5


@dataclass(frozen=True)
class UnpackingKernel(BlockedKernel):
    """An unpacked run is a vector for each strip of each step, and then for each strip of each scale."""

    dots: Dots
    """The arithmetic, and what prepared activations hold."""

    @property
    @override
    def span(self) -> int:
        return _SPAN

    @property
    @override
    def least(self) -> int:
        return _LEAST

    @property
    @override
    def prepared_bytes(self) -> int:
        return self.layout.prepared_bytes

    @override
    def fewest_shares(self, rows: int, columns: int) -> int:
        return max(super().fewest_shares(rows, columns), -(-rows * columns // _ITEM_WEIGHTS))

    @override
    def write_prepare(self, code: CpuCode, x: Pointer, group: Value, out: Pointer) -> None:
        self.layout.write_prepare(code, x, group, out)

    @property
    def _run_bytes(self) -> int:
        vectors = self.dots.steps + self.dots.parts * self.dots.coding.scales
        return vectors * STRIPS * self.dots.target.vector_bytes

    def _operand(self, unpacked: Pointer, strip: int, step: int) -> Pointer:
        return unpacked + (step * STRIPS + strip) * self.dots.target.vector_bytes

    def _scales(self, unpacked: Pointer, strip: int, part: int) -> list[Pointer]:
        count = self.dots.coding.scales
        first = self.dots.steps + part * count
        return [self._operand(unpacked, strip, first + kind).view(F32) for kind in range(count)]

    def _write_unpack(self, code: CpuCode, weights: Pointer, run: Value, unpacked: Pointer) -> None:
        operand, scales = read_run(code, self.dots, weights, run)
        for strip in range(STRIPS):
            for step in range(self.dots.steps):
                self._operand(unpacked, strip, step).store(operand(strip, step).view(I8))
            for part in range(self.dots.parts):
                for address, scale in zip(self._scales(unpacked, strip, part), scales(strip, part), strict=True):
                    address.store(scale)

    def _write_run(self, code: CpuCode, unpacked: Pointer, inputs: Sequence[Pointer], totals: Pointer) -> None:
        def operand(strip: int, step: int) -> Value:
            loaded = self._operand(unpacked, strip, step).load(code.target.vector_bytes, aligned=True)
            return loaded.view(I16) if self.dots.takes_words else loaded

        def scales(strip: int, part: int) -> list[Value]:
            return [address.load(code.target.lanes, aligned=True) for address in self._scales(unpacked, strip, part)]

        self.dots.write_run(code, operand, scales, inputs, totals)

    @override
    def write(self, code: CpuCode, share: Share, first: Value, count: Value) -> None:
        layout = self.layout
        coding = self.dots.coding
        rows = layout.panel_rows
        block = _COLUMNS // coding.group
        block_bytes = block * layout.group_bytes
        tiles = (8, 4, 2, 1) if code.target.registers == 32 else _TILES
        totals = self.write_zeroed_totals(code, share)
        unpacked = code.escaped(I8, _COLUMNS // RUN * self._run_bytes)
        with code.loop(0, share.groups, block) as first_group:
            groups = (share.groups - first_group).min(block)
            for panel, weights, later in self.panels(code, share, first_group, 1, block):
                with code.loop(0, groups) as group, code.loop(0, coding.runs) as run:
                    out = unpacked + (group * coding.runs + run) * self._run_bytes
                    self._write_unpack(code, weights + group * layout.group_bytes, run, out)
                fetched = Variable(code.value(0))
                for token, size in code.tiles(0, count, tiles):
                    inputs = [
                        share.source(first + token + at) + first_group * self.prepared_bytes for at in range(size)
                    ]
                    lines = -(-block_bytes * size // (64 * _COLUMNS // RUN * _FETCHING_TOKENS))
                    with code.loop(0, groups * coding.runs) as run:
                        for line in range(lines):
                            code.prefetch(later + (fetched.value + 64 * line), level=2)
                        fetched.value = (fetched.value + 64 * lines).min(block_bytes)
                        sources = [x + run * self.dots.run_bytes for x in inputs]
                        own_totals = totals + (panel * self.span + token) * rows
                        self._write_run(code, unpacked + run * self._run_bytes, sources, own_totals)
        self.write_results(code, share, totals, first, count)
