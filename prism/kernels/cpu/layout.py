"""What every compute layout provides.

A matrix is cut into panels of rows. A vector lane is a row, so each output has one order of summation, whatever the
tile, and no product ends in a horizontal sum.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.targets import CpuTarget
from prism.kernels.emit import Pointer, Value
from prism.kernels.matrix import Blocks


@dataclass(frozen=True, eq=False)
class Share:
    """The part of a product that one item does."""

    weights: Pointer
    """The matrix."""
    groups: Value
    """The groups of columns in it."""
    panels: tuple[Value, Value]
    """The item's first panel, and the one after its last."""
    source: Callable[[Value], Pointer]
    """Gives an input's prepared activations, by its number."""
    store: Callable[[Value, Value, Value], None]
    """Takes an input's number, a first row, and a vector of sums."""


class BatchKernel(ABC):
    """A way to multiply many tokens at once. It gives the same bits as its layout's tiles do."""

    @property
    @abstractmethod
    def span(self) -> int:
        """The most tokens in an item."""

    @property
    @abstractmethod
    def least(self) -> int:
        """The fewest tokens for which it is faster than the tiles."""

    @property
    @abstractmethod
    def prepared_bytes(self) -> int:
        """The bytes of prepared activations for one group of one token, which are at most the layout's."""

    @abstractmethod
    def fewest_shares(self, rows: int, columns: int) -> int:
        """How many shares a matrix must be cut into. More are made only to keep the threads busy."""

    @abstractmethod
    def write_prepare(self, code: CpuCode, x: Pointer, group: Value, out: Pointer) -> None:
        """Turn one group of the activations at `x` into what `write` reads."""

    @abstractmethod
    def write(self, code: CpuCode, share: Share, first: Value, count: Value) -> None:
        """Multiply a share by `count` tokens from `first` on."""


@dataclass(frozen=True)
class PanelLayout(ABC):
    """How the matrices of one coding lie in memory, and the code that multiplies by them."""

    target: CpuTarget
    """The instruction set, which decides the sizes of panels and tiles."""

    @property
    @abstractmethod
    def panel_rows(self) -> int:
        """The rows in a panel."""

    @property
    @abstractmethod
    def group_bytes(self) -> int:
        """The bytes of weights for one group of columns in one panel."""

    @property
    @abstractmethod
    def prepared_bytes(self) -> int:
        """The bytes of prepared activations for one group of one token. Zero if products read float32 rows."""

    @property
    @abstractmethod
    def token_tiles(self) -> tuple[int, ...]:
        """How many tokens fit the registers at once, and the smaller tiles that finish a chunk."""

    @property
    def batch(self) -> BatchKernel | None:
        """What multiplies many tokens, if anything is faster at that than the tiles."""
        return None

    @abstractmethod
    def pack(self, blocks: Blocks, out: NDArray[np.uint8]) -> None:
        """Write whole panels to `out`, of shape (panels, groups, group_bytes)."""

    @abstractmethod
    def write_prepare(self, code: CpuCode, x: Pointer, group: Value, out: Pointer) -> None:
        """Turn one group of the activations at `x` into what `write_tile` reads."""

    @abstractmethod
    def write_tile(
        self, code: CpuCode, panel: Pointer, groups: tuple[Value, Value], tokens: Sequence[Pointer], totals: Pointer
    ) -> None:
        """Add a range of a panel's groups times some tokens to `totals`, a float32 for each token and row."""

    @abstractmethod
    def write_decode(self, code: CpuCode, weights: Pointer, row: Value, group: Value, out: Pointer) -> None:
        """Store one group of a panel's row as float32, at its place in the row `out`."""


def prefetch(code: CpuCode, weights: Pointer, first: int, last: int) -> None:
    """Ask for the lines that lie a little ahead of bytes `first` to `last`."""
    for offset in range(-(-first // 64) * 64, last, 64):
        code.prefetch(weights + (offset + code.target.prefetch_bytes))
