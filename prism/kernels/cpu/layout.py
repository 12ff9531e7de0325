"""What every compute layout provides, and the kernels that all layouts share.

A matrix is cut into panels of rows. A vector lane is a row, so each output has one order of summation, whatever the
tile, and no product ends in a horizontal sum.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.targets import CpuTarget
from prism.kernels.emit import F32, I8, I32, Pointer, Value
from prism.kernels.matrix import Blocks

PREFETCH_BYTES = 3072
_TURN_BYTES = 512  # from one stream, before the next has its turn


@dataclass(frozen=True)
class PanelLayout(ABC):
    """How the matrices of one coding lie in memory, and the code that multiplies by them."""

    target: CpuTarget
    """The instruction set, which decides the sizes of panels and tiles."""
    streams: ClassVar[int] = 4
    """How many panels a single token reads in turn. A core gets more from memory with several streams."""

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
        code.prefetch(weights + (offset + PREFETCH_BYTES))


def prepare(code: CpuCode, layout: PanelLayout) -> None:
    """Turn activations into what the layout's products read. An item is a share of one token's groups."""
    x = code.rows()
    out = code.rows(I8)
    groups = code.integer()
    shares = code.integer()
    token = code.item // shares
    share = code.item % shares
    with code.loop(groups * share // shares, groups * (share + 1) // shares) as group:
        layout.write_prepare(code, x[token], group, out[token] + group * layout.prepared_bytes)


def write_panels(
    code: CpuCode,
    layout: PanelLayout,
    weights: Pointer,
    groups: Value,
    panels: tuple[Value, Value],
    tiles: Iterator[tuple[Value, int]],
    source: Callable[[Value], Pointer],
    store: Callable[[Value, Value, Value], None],
) -> None:
    """A range of panels times tiles of inputs. `store` takes the input's number, a first row and a vector of sums."""
    rows = layout.panel_rows
    lanes = code.target.lanes
    for first, count in tiles:
        most_streams = layout.streams if count == 1 else 1
        inputs = [source(first + offset) for offset in range(count)]
        totals = code.escaped(F32, most_streams * count * rows)
        apart = (panels[1] - panels[0] + most_streams - 1) // most_streams
        turn = code.value(-(-_TURN_BYTES // layout.group_bytes)) if most_streams > 1 else groups
        with code.loop(panels[0], panels[0] + apart) as lowest:
            streams = (panels[1] - lowest + apart - 1) // apart if most_streams > 1 else code.value(1)
            with code.loop(0, streams * (count * rows), lanes) as at:
                (totals + at).store(code.zeros(F32, lanes))
            with code.loop(0, groups, turn) as group, code.loop(0, streams) as stream:
                panel = weights + (lowest + stream * apart) * groups * layout.group_bytes
                layout.write_tile(
                    code, panel, (group, (group + turn).min(groups)), inputs, totals + stream * (count * rows)
                )
            with code.loop(0, streams) as stream, code.loop(0, count) as token:
                sums = totals + (stream * count + token) * rows
                for row in range(0, rows, lanes):
                    store(first + token, (lowest + stream * apart) * rows + row, (sums + row).load(lanes))


def multiply(code: CpuCode, layout: PanelLayout, token_tiles: tuple[int, ...]) -> None:
    """matrix . x + bias + residual. An item is a share of the panels times a span of tokens."""
    weights = code.array(I8)
    x = code.rows(I8)
    bias = code.array()
    residual = code.rows()
    out = code.rows()
    groups, panels, shares, span = (code.integer() for _ in range(4))
    spans = (code.tokens + span - 1) // span
    share = code.item // spans
    first = code.item % spans * span

    def store(token: Value, row: Value, total: Value) -> None:
        (out[token] + row).store(total + ((bias + row).load(total.lanes) + (residual[token] + row).load(total.lanes)))

    own_panels = panels * share // shares, panels * (share + 1) // shares
    tiles = code.tiles(first, (first + span).min(code.tokens), token_tiles)
    write_panels(code, layout, weights, groups, own_panels, tiles, x.__getitem__, store)


def embed(code: CpuCode, layout: PanelLayout) -> None:
    """Decode a token's row of a packed matrix, so that tied embeddings are in memory once. An item is a token."""
    weights = code.array(I8)
    ids = code.array(I32)
    out = code.rows()
    groups = code.integer()
    row = ids[code.item].to(groups.element)
    panel = weights + row // layout.panel_rows * groups * layout.group_bytes
    with code.loop(0, groups) as group:
        layout.write_decode(code, panel + group * layout.group_bytes, row % layout.panel_rows, group, out[code.item])
