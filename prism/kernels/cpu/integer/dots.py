"""The arithmetic of one group of columns, which is the same wherever the weights come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.dense import accumulate, store_tile
from prism.kernels.cpu.targets import CpuTarget
from prism.kernels.emit import F32, I8, I16, I32, Pointer, Value, Variable
from prism.kernels.matrix import RUN, Integers

STRIPS = 2
"""The vectors of rows in a panel."""
Fetch = Callable[[Value], None]
"""Prefetches a run's share of some later weights. Asking for a whole group's at once would stall the core."""


class StripWeights(Protocol):
    """One group of a strip's weights."""

    def operand(self, run: Value, step: int) -> Value:
        """What one step of a run multiplies by."""

    def multiplier(self, part: Value) -> Value:
        """A part's scale times its factor. Where factors stay integers, it is the factor alone, as two int16s."""

    def scale(self) -> Value:
        """The group's scale."""

    def minimum(self, part: Value) -> Value:
        """The minimum times a part's factor for it."""


@dataclass(frozen=True)
class Dots:
    """How one target multiplies by one coding.

    A step is one multiplication of vectors, and a chain is the steps that are added up in one register. A prepared run
    is a float32 unit, the start of each chain, and the rounded activations. If there are minimums, a group's runs are
    followed by the sum of each part.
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
    def _adds_words(self) -> bool:
        """Whether a chain's sums are int16s, two for each row."""
        return not self.takes_words and not self.target.byte_quads

    @property
    def has_integer_factors(self) -> bool:
        """Whether a whole group is summed as integers, for which its activations must share one unit.

        The instruction that widens int16 sums multiplies them by the factors at no cost. Elsewhere nothing would be
        gained, and each run keeps a unit of its own, which is more accurate.
        """
        return self._adds_words and self.coding.parts > 1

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
    def _part_steps(self) -> int:
        return self.steps * self.coding.part // RUN

    @property
    def _chain(self) -> int:
        """The steps in a chain. Its int16s may wrap around on the way, so only the final sum has to fit."""
        steps = self._part_steps
        largest = 2 * 127 * max(map(abs, self.coding.levels))
        while self._adds_words and steps * largest >= 2**15:
            steps //= 2
        return steps

    @property
    def _numbers_at(self) -> int:
        """Where the rounded activations lie in a prepared run, in 32-bit words."""
        return 1 + (self.steps // self._chain if self.offset else 0)

    @property
    def prepared_bytes(self) -> int:
        """The size of a prepared group."""
        sums = self.coding.parts if self.coding.minimum else 0
        return 4 * (self.coding.runs * (self._numbers_at + self.steps) + sums)

    def _run(self, prepared: Pointer, run: Value | int) -> Pointer:
        return prepared.view(I32) + run * (self._numbers_at + self.steps)

    def _part_sums(self, prepared: Pointer) -> Pointer:
        return self._run(prepared, self.coding.runs).view(F32)

    def _write_start(self, rounded: Value) -> Value:
        """The 32 bits that a chain over these activations starts from."""
        if not self._adds_words:
            return rounded.sum() * -self.offset
        while rounded.lanes > 4:
            half = rounded.lanes // 2
            rounded = rounded.shuffle(range(half)) + rounded.shuffle(range(half, 2 * half))
        pairs = rounded.shuffle([0, 2]) + rounded.shuffle([1, 3])
        return (pairs * -self.offset).to(I16).view(I32)

    def _write_largest(self, code: CpuCode, x: Pointer, count: int) -> Value:
        largest = Variable(code.zeros(I32, RUN))
        with code.loop(0, count, RUN) as at:  # compared as integers, so that NaN wins
            largest.value = largest.value.max((x + at).load(RUN).abs().view(I32))
        return largest.value.fold(Value.max).view(F32)

    def write_prepare(self, code: CpuCode, x: Pointer, out: Pointer) -> None:
        """Round a group of activations."""
        coding = self.coding
        most = 2**15 - 1 if self.takes_words else 127
        shared = self._write_largest(code, x, coding.group) if self.has_integer_factors else None
        with code.loop(0, coding.runs) as run:
            words = self._run(out, run)
            largest = self._write_largest(code, x + run * RUN, RUN) if shared is None else shared
            rounded = ((x + run * RUN).load(RUN) * (most / (largest + 1e-30))).rounded()
            unit = largest * (coding.unit / most)
            words.view(F32).store(unit)
            if self.offset:
                for chain, numbers in enumerate(_pieces(rounded, 4 * self._chain)):
                    words[1 + chain] = self._write_start(numbers)
            if coding.minimum:
                for part, numbers in enumerate(_pieces(rounded, coding.part)):
                    self._part_sums(out)[run * (RUN // coding.part) + part] = numbers.sum().to(F32) * unit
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
            products = code.word_pairs(operand.view(I16), numbers.view(I16))
        else:
            products = code.byte_pairs(operand, numbers.view(I8))
        return products if total is None else total.view(products.element) + products

    def _write_chain(
        self, code: CpuCode, strips: Sequence[StripWeights], tokens: Sequence[Pointer], run: Value, first: int
    ) -> dict[tuple[int, int], Value]:
        """The sums of a run's chain from step `first` on, by token and strip."""
        lanes = self.target.lanes
        sums: dict[tuple[int, int], Value] = {}
        for step in range(first, first + self._chain):
            operands = [weights.operand(run, step) for weights in strips]
            for token, prepared in enumerate(tokens):
                words = self._run(prepared, run)
                start = words[1 + step // self._chain].broadcast(lanes) if self.offset and step == first else None
                if self.target.by_lane:
                    four = (words + (self._numbers_at + step // 4 * 4)).load(4)
                    numbers = four.shuffle([step % 4] * lanes)
                else:
                    numbers = words[self._numbers_at + step].broadcast(lanes)
                for strip, operand in enumerate(operands):
                    total = self._write_step(code, sums.get((token, strip), start), operand, numbers)
                    sums[token, strip] = code.pinned(total)
        return sums

    def _write_runs(
        self, code: CpuCode, strips: Sequence[StripWeights], tokens: Sequence[Pointer], totals: Pointer, fetch: Fetch
    ) -> None:
        """Add each chain times its multiplier to `totals`, which are int32s if the factors are integers."""
        lanes = self.target.lanes
        with code.loop(0, self.coding.runs) as run:
            fetch(run)
            parts = [run * (RUN // self.coding.part) + part for part in range(RUN // self.coding.part)]
            for first in range(0, self.steps, self._chain):
                chain = self._write_chain(code, strips, tokens, run, first)
                multipliers = [weights.multiplier(parts[first // self._part_steps]) for weights in strips]
                for (token, strip), sums in chain.items():
                    address = totals + (token * STRIPS + strip) * lanes
                    if self.has_integer_factors:
                        total = code.word_pairs(sums, multipliers[strip].view(I16)) + address.load(lanes)
                    else:
                        exact = code.word_pairs(sums, sums.like(1)) if self._adds_words else sums
                        unit = self._run(tokens[token], run).view(F32).load()
                        total = exact.to(F32).fma(multipliers[strip].view(F32) * unit, address.load(lanes))
                    address.store(code.pinned(total))

    def write_group(
        self, code: CpuCode, strips: Sequence[StripWeights], tokens: Sequence[Pointer], totals: Pointer, fetch: Fetch
    ) -> None:
        """Add a panel's group times some tokens' prepared groups to `totals`, a float32 for each token and row."""
        lanes = self.target.lanes
        offsets = [[(token * STRIPS + strip) * lanes for strip in range(STRIPS)] for token in range(len(tokens))]
        if self.has_integer_factors:
            exact = code.escaped(I32, len(tokens) * self.panel_rows)
            exact.store(code.zeros(I32, len(tokens) * self.panel_rows))
            self._write_runs(code, strips, tokens, exact, fetch)
            scales = [weights.scale() for weights in strips]
            tile = [
                [
                    (exact + at).load(lanes).to(F32).fma(scale * prepared.view(F32).load(), (totals + at).load(lanes))
                    for at, scale in zip(row, scales, strict=True)
                ]
                for row, prepared in zip(offsets, tokens, strict=True)
            ]
        else:
            self._write_runs(code, strips, tokens, totals, fetch)
            tile = [[(totals + at).load(lanes) for at in row] for row in offsets]
        if self.coding.minimum:
            sums = [self._part_sums(prepared) for prepared in tokens]
            tile = accumulate(code, tile, self.coding.parts, sums, lambda part: [one.minimum(part) for one in strips])
        store_tile([[totals + at for at in row] for row in offsets], tile)


def _pieces(numbers: Value, size: int) -> list[Value]:
    return [numbers.shuffle(range(first, first + size)) for first in range(0, numbers.lanes, size)]
