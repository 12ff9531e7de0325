"""Weight matrices as files give them to devices. Every block format is decoded to one of a few codings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

RUN = 32
"""The columns whose integer codes are packed together, and whose activations share a scale."""
_PIECE_BYTES = 256 << 10


@dataclass(frozen=True)
class Levels:
    """Codes of one or two bits, lowest bits first, that pick a level. A group shares a half-precision scale."""

    levels: tuple[int, ...]
    """The level of each code, in rising order and evenly spaced."""
    group: int
    """The columns that share a scale."""
    ternary: bool = False
    """Whether the fourth code never occurs, so that a device may store the codes more tightly."""

    @property
    def bits(self) -> int:
        """The bits in a code."""
        return len(self.levels).bit_length() - 1

    @property
    def span(self) -> int:
        """Columns that are summed exactly. It ignores the group, so that packings of the same weights agree."""
        return 128 // self.bits


Factors: TypeAlias = Literal["bytes", "odd", "signed odd", "in signs"]
"""How factors are stored: as signed bytes, or as four-bit numbers n that stand for 2n + 1, the lowest bits first.

"in signs" takes no room. The codes' highest plane then holds signs, of which each eight columns have an even number.
Bit i of a run's n inverts the sign of its column 8i.
"""


@dataclass(frozen=True)
class Integers:
    """weight = unit * (scale * factor * level + minimum * its factor), where a code picks one of `levels`.

    A group has a half-precision scale, and perhaps a minimum. If it has several parts, each has factors of its own.
    Its 32-bit words hold the codes of each run of 32 columns, then the scale's factors, then the minimum's.
    A run is cut into planes of bits, the lowest first. In a plane of p bits, the codes of columns 4q to 4q + 3 are in
    word q % p, one in each byte, at bit q // p * p. One plane of 8 bits holds signed bytes.
    """

    planes: tuple[int, ...]
    """The bits in each plane, the lowest first."""
    group: int = RUN
    """The columns that share a half-precision scale."""
    part: int = RUN
    """The columns that share a factor."""
    zero: int = 0
    """The code whose level is zero."""
    minimum: bool = False
    """Whether a minimum is added to each weight."""
    table: tuple[int, ...] = ()
    """The level of each code, if levels are not evenly spaced."""
    factors: Factors = "bytes"
    """How the parts' factors are stored."""
    unit: float = 1
    """A power of two that multiplies every weight. A half-precision scale could not always take it exactly."""
    bfloat: bool = False
    """Whether scales are bfloat16 rather than half floats."""

    @property
    def levels(self) -> Sequence[int]:
        """All the levels that a code can stand for."""
        lowest = -128 if self.signed else -self.zero
        return self.table or range(lowest, lowest + 2**self.bits)

    @property
    def bits(self) -> int:
        """The bits in a code."""
        return sum(self.planes)

    @property
    def signed(self) -> bool:
        """Whether codes are signed bytes."""
        return self.bits == 8

    @property
    def runs(self) -> int:
        """The runs of 32 columns in a group."""
        return self.group // RUN

    @property
    def parts(self) -> int:
        """The parts in a group."""
        return self.group // self.part

    @property
    def scales(self) -> int:
        """The half floats in a group: its scale, and its minimum if it has one."""
        return 2 if self.minimum else 1

    @property
    def words(self) -> int:
        """The 32-bit words that hold one row's codes and factors for a group."""
        factor_bits = {"bytes": 8, "odd": 4, "signed odd": 4, "in signs": 0}[self.factors]
        return self.runs * self.bits + self.parts * factor_bits // 32 * self.scales


@dataclass(frozen=True)
class Floats:
    """Plain numbers, with no scale."""

    kind: Literal["f16", "bf16", "f32"]
    """The floating-point format."""
    group: int = 1
    """Each column is a group of its own."""

    @property
    def bits(self) -> int:
        """The bits in a weight."""
        return 32 if self.kind == "f32" else 16


Coding: TypeAlias = Levels | Integers | Floats


class Blocks(NamedTuple):
    """Some rows of a matrix, split as its coding describes."""

    codes: NDArray[np.uint8]
    """Of shape (rows, groups, bytes of a group)."""
    scales: NDArray[np.float16] | None
    """Of shape (rows, scales of all groups), or None for floats."""


@dataclass(frozen=True, eq=False)
class Matrix:
    """A matrix that has not been read yet."""

    rows: int
    """The width of a product's output."""
    columns: int
    """The width of a product's input."""
    coding: Coding
    """How its weights are represented."""
    read: Callable[[int, int], Blocks]
    """`read(first, count)` reads a range of rows from the file."""
    widened: "Matrix | None" = None
    """The same weights as half floats, if only the CPU has kernels for their coding."""

    @property
    def groups(self) -> int:
        """The groups of columns in a row."""
        return self.columns // self.coding.group

    def part(self, first: int, rows: int) -> "Matrix":
        """A range of its rows, as a matrix."""
        widened = self.widened.part(first, rows) if self.widened else None
        return Matrix(rows, self.columns, self.coding, lambda start, count: self.read(first + start, count), widened)

    def pieces(self, multiple: int) -> Iterator[tuple[int, Blocks]]:
        """Runs of rows that fit a core's cache, each padded with zeros to a multiple of `multiple` rows."""
        row_bits = self.columns * self.coding.bits
        step = max(1, 8 * _PIECE_BYTES // (row_bits * multiple)) * multiple
        for first in range(0, self.rows, step):
            count = min(step, self.rows - first)
            codes, scales = self.read(first, count)
            missing = -count % multiple
            if missing:
                codes = np.pad(codes, ((0, missing), (0, 0), (0, 0)))
                scales = None if scales is None else np.pad(scales, ((0, missing), (0, 0)))
            yield first, Blocks(codes, scales)
