"""Weight matrices as files give them to devices. Every block format is decoded to one of a few codings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Levels:
    """Codes of one or two bits, lowest bits first, that pick a level. A group shares a half-precision scale."""

    levels: tuple[int, ...]
    group: int

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1


@dataclass(frozen=True)
class Bytes:
    """Signed bytes. A group shares a half-precision scale."""

    group: int = 32
    bits: int = 8


@dataclass(frozen=True)
class Floats:
    """Plain numbers, with no scale."""

    kind: Literal["f16", "bf16", "f32"]
    group: int = 1

    @property
    def bits(self) -> int:
        return 32 if self.kind == "f32" else 16


Coding: TypeAlias = Levels | Bytes | Floats


class Blocks(NamedTuple):
    codes: NDArray[np.uint8]  # (rows, groups, bytes of a group)
    scales: NDArray[np.float16] | None  # (rows, groups)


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
