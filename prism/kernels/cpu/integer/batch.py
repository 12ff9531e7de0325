"""The kernel for many tokens, which unpacks the weights once for them all."""

from dataclasses import dataclass

from typing_extensions import override

from prism.kernels.cpu.batch import BlockedKernel
from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.integer.dots import STRIPS, Dots, Fetch
from prism.kernels.cpu.integer.packed import PackedRows, packed_strips
from prism.kernels.cpu.layout import Share
from prism.kernels.emit import F32, I8, Pointer, Value, Variable
from prism.kernels.matrix import RUN

_COLUMNS = 512  # at a time, so that they stay in the L1 cache when unpacked
_ITEM_WEIGHTS = 1 << 21  # keeps an item to about a millisecond, which bounds the time to cancel
_FETCHING_TOKENS = 12  # the tiles of this many tokens prefetch the next panel between them


@dataclass(frozen=True, eq=False)
class _UnpackedRows:
    """`StripWeights` that lie at `first`: a vector for the scale, each operand, each multiplier and each minimum."""

    dots: Dots
    first: Pointer

    @staticmethod
    def size(dots: Dots) -> int:
        coding = dots.coding
        return (1 + coding.runs * dots.steps + coding.parts * coding.scales) * dots.target.vector_bytes

    def _vector(self, number: Value | int) -> Pointer:
        return self.first + number * self.dots.target.vector_bytes

    def _operand(self, run: Value, step: int) -> Pointer:
        return self._vector(run * self.dots.steps + (1 + step))

    def _multiplier(self, part: Value) -> Pointer:
        return self._vector(part + (1 + self.dots.coding.runs * self.dots.steps))

    def _minimum(self, part: Value) -> Pointer:
        return self._multiplier(part + self.dots.coding.parts)

    def _load(self, address: Pointer) -> Value:
        return address.load(self.dots.target.vector_bytes, aligned=True)

    def operand(self, run: Value, step: int) -> Value:
        return self._load(self._operand(run, step))

    def multiplier(self, part: Value) -> Value:
        return self._load(self._multiplier(part))

    def scale(self) -> Value:
        return self._load(self.first).view(F32)

    def minimum(self, part: Value) -> Value:
        return self._load(self._minimum(part)).view(F32)

    def write_unpack(self, code: CpuCode, packed: PackedRows) -> None:
        """Store what `packed` gives."""
        coding = self.dots.coding
        if self.dots.has_integer_factors:
            self.first.store(packed.scale())
        with code.loop(0, coding.runs) as run:
            operands = [packed.operand(run, step) for step in range(self.dots.steps)]
            for step, operand in enumerate(operands):
                self._operand(run, step).store(operand)
            for offset in range(RUN // coding.part):
                part = run * (RUN // coding.part) + offset
                self._multiplier(part).store(packed.multiplier(part))
                if coding.minimum:
                    self._minimum(part).store(packed.minimum(part))


def _fetching(code: CpuCode, weights: Pointer, size: int, fetched: Variable, lines: int) -> Fetch:
    """Each run prefetches the next few lines of `size` bytes, until there are none left."""

    def fetch(run: Value) -> None:
        for line in range(lines):
            code.prefetch(weights + (fetched.value + 64 * line), level=2)
        fetched.value = (fetched.value + 64 * lines).min(size)

    return fetch


@dataclass(frozen=True)
class UnpackingKernel(BlockedKernel):
    """It reads the same prepared activations as its layout's tiles do."""

    dots: Dots
    """The arithmetic."""

    @property
    @override
    def span(self) -> int:
        return 48

    @property
    @override
    def least(self) -> int:
        return 13 if self.dots.takes_words else 9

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

    @override
    def write(self, code: CpuCode, share: Share, first: Value, count: Value) -> None:
        dots = self.dots
        group_bytes = self.layout.group_bytes
        block = _COLUMNS // dots.coding.group
        tiles = (8, 4, 2, 1) if code.target.registers == 32 else (6, 4, 3, 2, 1)
        totals = self.write_zeroed_totals(code, share)
        strip_bytes = _UnpackedRows.size(dots)
        buffer = code.escaped(I8, block * STRIPS * strip_bytes)

        def unpacked(group: Value) -> list[_UnpackedRows]:
            return [_UnpackedRows(dots, buffer + (group * STRIPS + strip) * strip_bytes) for strip in range(STRIPS)]

        with code.loop(0, share.groups, block) as first_group:
            groups = (share.groups - first_group).min(block)
            for panel, weights, later in self.panels(code, share, first_group, 1, block):
                with code.loop(0, groups) as group:
                    sources = packed_strips(code, dots, weights + group * group_bytes)
                    for strip, source in zip(unpacked(group), sources, strict=True):
                        strip.write_unpack(code, source)
                fetched = Variable(code.value(0))
                for token, size in code.tiles(0, count, tiles):
                    inputs = [share.source(first + token + at) for at in range(size)]
                    own_totals = totals + (panel * self.span + token) * dots.panel_rows
                    lines = -(-group_bytes * size // (64 * dots.coding.runs * _FETCHING_TOKENS))
                    fetch = _fetching(code, later, block * group_bytes, fetched, lines)
                    with code.loop(0, groups) as group:
                        prepared = [x + (first_group + group) * self.prepared_bytes for x in inputs]
                        dots.write_group(code, unpacked(group), prepared, own_totals, fetch)
        self.write_results(code, share, totals, first, count)
