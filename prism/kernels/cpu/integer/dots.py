"""The arithmetic of one run of columns, which is the same wherever the weights come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.targets import CpuTarget
from prism.kernels.emit import F32, I8, I16, I32, Pointer, Value
from prism.kernels.matrix import RUN, Integers

STRIPS = 2
"""The vectors of rows in a panel."""

Operand = Callable[[int, int], Value]
"""Gives the weights that a strip multiplies in one of the run's steps."""
Scales = Callable[[int, int], Sequence[Value]]
"""Gives a strip's scale for one of the run's parts, and then its minimum if it has one."""


@dataclass(frozen=True)
class Dots:
    """How one target multiplies by one coding.

    A step is one multiplication of vectors, and a chain is the steps that are added up in one register. A prepared
    run is a float32 unit, the start of each chain, each part's sum if there are minimums, and the rounded activations.
    """

    target: CpuTarget
    """The instruction set."""
    coding: Integers
    """How the integers are packed and scaled."""

    @property
    def panel_rows(self) -> int:
        """The rows in a panel."""
        return STRIPS * self.target.lanes

    @property
    def takes_words(self) -> bool:
        """Whether operands are int16s. Before VNNI, x86 multiplies bytes exactly only if one has seven bits."""
        levels = self.coding.levels
        return not self.target.byte_quads and max(levels) - min(levels) > 127

    @property
    def offset(self) -> int:
        """What is added to a level to make an operand. Each chain starts from a sum that takes it out again."""
        takes_signs = self.takes_words or (self.target.byte_quads and not self.target.unsigned_weights)
        if takes_signs and (self.coding.signed or self.coding.table):
            return 0
        return -min(self.coding.levels)

    @property
    def steps(self) -> int:
        """The steps in a run."""
        return RUN // 2 if self.takes_words else RUN // 4

    @property
    def parts(self) -> int:
        """The parts in a run."""
        return RUN // self.coding.part

    @property
    def _adds_words(self) -> bool:
        """Whether a chain's sums are int16s, two for each row."""
        return not self.takes_words and not self.target.byte_quads

    @property
    def _chain(self) -> int:
        """The steps in a chain. Its int16s may wrap around on the way, so only the final sum has to fit."""
        steps = self.steps // self.parts
        largest = 2 * 127 * max(map(abs, self.coding.levels))
        while self._adds_words and steps * largest >= 2**15:
            steps //= 2
        return steps

    @property
    def _sums_at(self) -> int:
        """Where the parts' sums lie in a prepared run, in 32-bit words."""
        return 1 + (self.steps // self._chain if self.offset else 0)

    @property
    def _numbers_at(self) -> int:
        return self._sums_at + (self.parts if self.coding.minimum else 0)

    @property
    def run_bytes(self) -> int:
        """The size of a prepared run."""
        return 4 * (self._numbers_at + self.steps)

    def operands(self, codes: Value) -> list[Value]:
        """The operand of each step of a quad, from its levels plus `offset`, as bytes."""
        if not self.takes_words:
            return [codes]
        words = codes.view(I16)
        return [(words << 8) >> 8, words >> 8]

    def _write_start(self, rounded: Value) -> Value:
        """The 32 bits that a chain over these activations starts from."""
        if not self._adds_words:
            return rounded.sum() * -self.offset
        while rounded.lanes > 4:
            half = rounded.lanes // 2
            rounded = rounded.shuffle(range(half)) + rounded.shuffle(range(half, 2 * half))
        pairs = rounded.shuffle([0, 2]) + rounded.shuffle([1, 3])
        return (pairs * -self.offset).to(I16).view(I32)

    def write_prepare(self, x: Pointer, out: Pointer) -> None:
        """Round a run of activations. Longer runs under one unit would cost accuracy."""
        words = out.view(I32)
        values = x.load(RUN)
        most = 2**15 - 1 if self.takes_words else 127
        largest = values.abs().view(I32).fold(Value.max).view(F32)  # compared as integers, so that NaN wins
        rounded = (values * (most / (largest + 1e-30))).rounded()
        unit = largest * (self.coding.unit / most)
        words.view(F32).store(unit)
        if self.offset:
            size = 4 * self._chain
            for chain in range(RUN // size):
                words[1 + chain] = self._write_start(rounded.shuffle(range(chain * size, (chain + 1) * size)))
        if self.coding.minimum:
            size = self.coding.part
            for part in range(self.parts):
                total = rounded.shuffle(range(part * size, (part + 1) * size)).sum()
                words.view(F32)[self._sums_at + part] = total.to(F32) * unit
        if self.takes_words:
            even_then_odd = [quad + at for quad in range(0, RUN, 4) for at in (0, 2, 1, 3)]
            (words + self._numbers_at).view(I16).store(rounded.to(I16).shuffle(even_then_odd))
        else:
            (words + self._numbers_at).view(I8).store(rounded.to(I8))

    def _write_step(self, code: CpuCode, total: Value | None, operand: Value, numbers: Value) -> Value:
        if self.target.byte_quads:
            start = code.zeros(I32, numbers.lanes) if total is None else total
            return code.call(self.target.byte_quads, start.ir.type, start, operand, numbers.view(I8))
        if self.takes_words:
            products = code.word_pairs(operand, numbers.view(I16))
        else:
            products = code.byte_pairs(operand, numbers.view(I8))
        return products if total is None else total.view(products.element) + products

    def _write_chain(
        self, code: CpuCode, operand: Operand, inputs: Sequence[Pointer], first: int
    ) -> dict[tuple[int, int], Value]:
        """The sums of the chain from step `first` on, by token and strip."""
        lanes = self.target.lanes
        sums: dict[tuple[int, int], Value] = {}
        for step in range(first, first + self._chain):
            strips = [operand(strip, step) for strip in range(STRIPS)]
            for token, words in enumerate(inputs):
                start = words[1 + step // self._chain].broadcast(lanes) if self.offset and step == first else None
                if self.target.by_lane:
                    four = (words + (self._numbers_at + step // 4 * 4)).load(4)
                    numbers = four.shuffle([step % 4] * lanes)
                else:
                    numbers = words[self._numbers_at + step].broadcast(lanes)
                for strip, weights in enumerate(strips):
                    total = self._write_step(code, sums.get((token, strip), start), weights, numbers)
                    sums[token, strip] = code.pinned(total)
        return sums

    def write_run(
        self, code: CpuCode, operand: Operand, scales: Scales, inputs: Sequence[Pointer], totals: Pointer
    ) -> None:
        """Add a panel's run times some tokens' prepared runs to `totals`, a float32 for each token and row."""
        lanes = self.target.lanes
        inputs = [prepared.view(I32) for prepared in inputs]
        steps = self.steps // self.parts

        def widened(total: Value) -> Value:
            return code.word_pairs(total, total.like(1)) if self._adds_words else total

        for part in range(self.parts):
            *earlier_chains, last_chain = range(part * steps, (part + 1) * steps, self._chain)
            earlier: dict[tuple[int, int], Value] = {}
            for first in earlier_chains:
                for key, total in self._write_chain(code, operand, inputs, first).items():
                    earlier[key] = code.pinned(earlier[key] + widened(total) if key in earlier else widened(total))
            sums = self._write_chain(code, operand, inputs, last_chain)
            for token, words in enumerate(inputs):
                unit = words.view(F32).load()
                part_sum = words.view(F32)[self._sums_at + part] if self.coding.minimum else None
                for strip in range(STRIPS):
                    exact = widened(sums[token, strip])
                    if earlier:
                        exact += earlier[token, strip]
                    scale, *minimum = scales(strip, part)
                    address = totals + (token * STRIPS + strip) * lanes
                    total = exact.to(F32).fma(scale * unit, address.load(lanes))
                    if part_sum is not None:
                        total = minimum[0].fma(part_sum, total)
                    address.store(code.pinned(total))
