"""Reading packed integer weights in a kernel.

A panel's group is each word of the coding in turn, for all rows, and then each scale likewise.
"""

from dataclasses import dataclass
from functools import cache

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.integer.dots import STRIPS, Dots, Operand, Scales
from prism.kernels.emit import F32, I8, I16, I32, Pointer, Value
from prism.kernels.integers import factor, odd_factor, quad_codes, split_signs
from prism.kernels.matrix import RUN


@dataclass(frozen=True, eq=False)
class RunReader:
    """Reads one run of the group at `weights`, for `lanes` rows from `row` on."""

    code: CpuCode
    dots: Dots
    weights: Pointer
    run: Value
    row: Value | int
    lanes: int

    def _word(self, number: Value | int) -> Value:
        return (self.weights.view(I32) + self.row + number * self.dots.panel_rows).load(self.lanes)

    def _run_word(self, number: Value | int) -> Value:
        return self._word(self.run * self.dots.coding.bits + number)

    def _code_word(self, number: Value | int) -> Value:
        coding = self.dots.coding
        word = self._run_word(number)
        return split_signs(word)[0] if coding.factors == "in signs" and number == coding.bits - 1 else word

    def _factor_word(self, number: Value | int) -> Value:
        return self._word(number + self.dots.coding.runs * self.dots.coding.bits)

    def codes(self, quad: int) -> Value:
        """A quad's levels plus the offset, a byte each."""
        coding = self.dots.coding
        offset = self.dots.offset
        codes = quad_codes(coding, self._code_word, quad).view(I8)
        if not coding.table:
            return codes ^ -128 if coding.signed and offset else codes
        width = self.dots.target.vector_bytes
        table = self.code.constant(I8, [coding.table[at % len(coding.table)] + offset for at in range(width)])
        found = self.code.look_up(table, codes.shuffle([at % codes.lanes for at in range(width)]))
        return found.shuffle(range(codes.lanes))

    def _factor(self, index: Value) -> Value:
        coding = self.dots.coding
        if coding.factors == "bytes":
            return factor(self._factor_word, index)
        if coding.factors == "in signs":
            return split_signs(self._run_word(coding.bits - 1))[1]
        return odd_factor(self._factor_word, index, signed=coding.factors == "signed odd")

    def scales(self, part: int) -> list[Value]:
        """The scale of one of the run's parts, and its minimum if it has one."""
        coding = self.dots.coding
        rows = self.dots.panel_rows
        halves = (self.weights.view(I32) + coding.words * rows).view(I16) + self.row
        scales = []
        for kind in range(coding.scales):
            bits = (halves + kind * rows).load(self.lanes)
            scale = (bits.to(I32) << 16).view(F32) if coding.bfloat else self.code.from_half(bits)
            if coding.parts > 1:
                scale *= self._factor((self.run * self.dots.parts + (part + kind * coding.parts)).to(I32))
            scales.append(scale)
        return scales


def read_run(code: CpuCode, dots: Dots, weights: Pointer, run: Value) -> tuple[Operand, Scales]:
    """What `Dots.write_run` takes, for one run of a panel's group."""
    lanes = dots.target.lanes
    strips = [RunReader(code, dots, weights, run, strip * lanes, lanes) for strip in range(STRIPS)]
    steps_in_a_quad = dots.steps // (RUN // 4)

    @cache
    def quad_operands(strip: int, quad: int) -> list[Value]:
        return dots.operands(strips[strip].codes(quad))

    def operand(strip: int, step: int) -> Value:
        return quad_operands(strip, step // steps_in_a_quad)[step % steps_in_a_quad]

    @cache
    def scales(strip: int, part: int) -> list[Value]:
        return strips[strip].scales(part)

    return operand, scales
