"""Reading packed integer weights in a kernel.

A panel's group is each word of the coding in turn, for all rows, and then each scale likewise.
"""

from functools import cache

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.integer.dots import STRIPS, Dots
from prism.kernels.emit import F32, I8, I16, I32, Pointer, Value
from prism.kernels.integers import factor, odd_factor, quad_codes, split_signs


class PackedRows:
    """The `StripWeights` of the group at `weights`, for `lanes` rows from `row` on."""

    def __init__(self, code: CpuCode, dots: Dots, weights: Pointer, row: Value | int, lanes: int) -> None:
        self._code = code
        self._dots = dots
        self._coding = dots.coding
        self._words = weights.view(I32) + row
        self._halves = (weights.view(I32) + dots.coding.words * dots.panel_rows).view(I16) + row
        self._lanes = lanes
        # LLVM does not reuse what it loaded before a `pinned`, and these take several instructions.
        self._signs = cache(self._write_signs)
        self._quad_words = cache(lambda run, quad: self.codes(run, quad).view(I16))

    def _word(self, number: Value | int) -> Value:
        return (self._words + number * self._dots.panel_rows).load(self._lanes)

    def _write_signs(self, run: Value) -> tuple[Value, Value]:
        return split_signs(self._word((run + 1) * self._coding.bits - 1))

    def codes(self, run: Value, quad: int) -> Value:
        """A quad's levels plus the offset, a byte each."""
        coding = self._coding
        offset = self._dots.offset

        def word(number: Value | int) -> Value:
            if coding.factors == "in signs" and number == coding.bits - 1:
                return self._signs(run)[0]
            return self._word(run * coding.bits + number)

        codes = quad_codes(coding, word, quad).view(I8)
        if not coding.table:
            return codes ^ -128 if coding.signed and offset else codes
        width = self._dots.target.vector_bytes
        table = self._code.constant(I8, [coding.table[at % len(coding.table)] + offset for at in range(width)])
        found = self._code.look_up(table, codes.shuffle([at % codes.lanes for at in range(width)]))
        return found.shuffle(range(codes.lanes))

    def operand(self, run: Value, step: int) -> Value:
        """A quad's codes, or as int16s, the even ones and then the odd ones."""
        if not self._dots.takes_words:
            return self.codes(run, step)
        words: Value = self._quad_words(run, step // 2)
        return (words if step % 2 else words << 8) >> 8

    def _factor(self, index: Value) -> Value:
        """Factor number `index` of the group, as an int32."""
        coding = self._coding
        if coding.factors == "in signs":
            return self._signs(index)[1]

        def word(number: Value | int) -> Value:
            return self._word(number + coding.runs * coding.bits)

        if coding.factors == "bytes":
            return factor(word, index.to(I32))
        return odd_factor(word, index.to(I32), signed=coding.factors == "signed odd")

    def _half(self, number: int) -> Value:
        bits = (self._halves + number * self._dots.panel_rows).load(self._lanes)
        return (bits.to(I32) << 16).view(F32) if self._coding.bfloat else self._code.from_half(bits)

    def _times_factor(self, half: Value, index: Value) -> Value:
        return half * self._factor(index).to(F32) if self._coding.parts > 1 else half

    def scale(self) -> Value:
        """The group's scale."""
        return self._half(0)

    def part_scale(self, part: Value) -> Value:
        """The group's scale times a part's factor."""
        return self._times_factor(self.scale(), part)

    def multiplier(self, part: Value) -> Value:
        """See `StripWeights`."""
        if not self._dots.has_integer_factors:
            return self.part_scale(part)
        return self._factor(part).view(I16).shuffle([at // 2 * 2 for at in range(2 * self._lanes)])

    def minimum(self, part: Value) -> Value:
        """The minimum times a part's factor for it."""
        return self._times_factor(self._half(1), part + self._coding.parts)


def packed_strips(code: CpuCode, dots: Dots, weights: Pointer) -> list[PackedRows]:
    """Each strip of the panel's group at `weights`."""
    lanes = dots.target.lanes
    return [PackedRows(code, dots, weights, strip * lanes, lanes) for strip in range(STRIPS)]
