"""Weight matrices as files give them to devices. Every block format is decoded to one of a few codings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

RUN = 32


@dataclass(frozen=True)
class Levels:
    """Codes of one or two bits, lowest bits first, that pick a level. A group shares a half-precision scale."""

    levels: tuple[int, ...]
    group: int
    ternary: bool = False  # the fourth code never occurs, so a device may store the codes more tightly

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1

    @property
    def span(self) -> int:
        """Columns that are summed exactly. It ignores the group, so that packings of the same weights agree."""
        return 128 // self.bits


@dataclass(frozen=True)
class Integers:
    """weight = scale * factor * level + minimum * its factor, where level is code - zero, or an entry of `table`.

    A group has a half-precision scale, and perhaps a minimum. If it has several parts, each has signed bytes as
    factors. Its 32-bit words hold the codes of each run of 32 columns, then the scale's factors, then the minimum's.
    A run is cut into planes of bits, the lowest first. In a plane of p bits, the codes of columns 4q to 4q + 3 are in
    word q % p, one in each byte, at bit q // p * p. One plane of 8 bits holds signed bytes.
    """

    planes: tuple[int, ...]
    group: int = RUN
    part: int = RUN
    zero: int = 0
    minimum: bool = False
    table: tuple[int, ...] = ()

    @property
    def bits(self) -> int:
        return sum(self.planes)

    @property
    def signed(self) -> bool:
        return self.bits == 8

    @property
    def runs(self) -> int:
        return self.group // RUN

    @property
    def parts(self) -> int:
        return self.group // self.part

    @property
    def scales(self) -> int:
        return 1 + self.minimum

    @property
    def words(self) -> int:
        return self.runs * self.bits + self.parts // 4 * self.scales


@dataclass(frozen=True)
class Floats:
    """Plain numbers, with no scale."""

    kind: Literal["f16", "bf16", "f32"]
    group: int = 1

    @property
    def bits(self) -> int:
        return 32 if self.kind == "f32" else 16


Coding: TypeAlias = Levels | Integers | Floats


class Blocks(NamedTuple):
    codes: NDArray[np.uint8]  # (rows, groups, bytes of a group)
    scales: NDArray[np.float16] | None  # (rows, scales of all groups)


@dataclass(frozen=True, eq=False)
class Matrix:
    """A matrix that has not been read yet. `read(first, count)` gives a run of its rows."""

    rows: int
    columns: int
    coding: Coding
    read: Callable[[int, int], Blocks]

    @property
    def groups(self) -> int:
        return self.columns // self.coding.group

    def part(self, first: int, rows: int) -> "Matrix":
        return Matrix(rows, self.columns, self.coding, lambda start, count: self.read(first + start, count))

    def pieces(self, multiple: int) -> Iterator[tuple[int, Blocks]]:
        """Runs of rows that fit a core's cache, each padded with zeros to a multiple of `multiple` rows."""
        step = max(1, (256 << 10) * 8 // (self.columns * self.coding.bits * multiple)) * multiple
        for first in range(0, self.rows, step):
            count = min(step, self.rows - first)
            codes, scales = self.read(first, count)
            if missing := -count % multiple:
                codes = np.pad(codes, ((0, missing), (0, 0), (0, 0)))
                scales = None if scales is None else np.pad(scales, ((0, missing), (0, 0)))
            yield first, Blocks(codes, scales)
