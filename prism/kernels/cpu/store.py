"""A plan's weights, repacked once into read-only huge pages that every fork shares."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from prism.kernels.cpu.dense import DenseLayout
from prism.kernels.cpu.integer.layout import DotLayout
from prism.kernels.cpu.layout import PanelLayout
from prism.kernels.cpu.lowbit.permutes import PermuteLayout
from prism.kernels.cpu.lowbit.shuffles import ShuffleLayout
from prism.kernels.cpu.lowbit.tighten import Assumption, WrongAssumption, tightened
from prism.kernels.cpu.targets import CpuTarget
from prism.kernels.matrix import Coding, Floats, Levels, Matrix
from prism.kernels.memory import Pages, round_up
from prism.kernels.operations import Rotary, Vector
from prism.kernels.plan import Plan


class WeightStore:
    """Where each matrix and constant of a plan lies.

    Before `load`, the sizes are upper bounds, since two-bit weights may turn out to be ternary.
    """

    def __init__(self, plan: Plan, target: CpuTarget) -> None:
        self._plan = plan
        self._target = target
        self._place({matrix: matrix for matrix in plan.matrices()})

    def _place(self, stored: dict[Matrix, Matrix]) -> None:
        self._stored = stored
        self._offsets: dict[Matrix, int] = {}
        self.size = 0
        for matrix in stored:
            self._offsets[matrix] = self.size
            self.size += round_up(self.size_of(matrix), 128)

    def stored(self, matrix: Matrix) -> Matrix:
        """One of the plan's matrices in the coding in which it is kept."""
        return self._stored[matrix]

    def size_of(self, matrix: Matrix) -> int:
        """The bytes that a matrix takes once it is repacked."""
        return math.prod(self.shape(matrix))

    def layout(self, matrix: Matrix) -> PanelLayout:
        """A matrix's layout on this target."""
        coding = self._stored[matrix].coding
        if isinstance(coding, Levels):
            kind = PermuteLayout if self._target.permute else ShuffleLayout
            return kind(self._target, coding)
        if isinstance(coding, Floats):
            return DenseLayout(self._target, coding)
        return DotLayout(self._target, coding)

    def shape(self, matrix: Matrix) -> tuple[int, int, int]:
        """A matrix's panels, the groups in each, and the bytes in each of those."""
        layout = self.layout(matrix)
        return -(-matrix.rows // layout.panel_rows), self._stored[matrix].groups, layout.group_bytes

    def _pack(self, matrix: Matrix) -> None:
        layout = self.layout(matrix)
        panels = self._pages.array(self._offsets[matrix], self.size_of(matrix), np.uint8).reshape(self.shape(matrix))
        for first, blocks in self._stored[matrix].pieces(layout.panel_rows):
            panel = first // layout.panel_rows
            layout.pack(blocks, panels[panel : panel + len(blocks.codes) // layout.panel_rows])

    def load(self, context: int, threads: int) -> None:
        """Read and repack every matrix, and make the pages read-only."""
        self.constants = self._plan.constants(context)
        refuted: set[tuple[Coding, Assumption]] = set()
        while True:
            self._place({matrix: tightened(matrix, refuted) for matrix in self._stored})
            self._pages = Pages(self.size + self.constants.data.nbytes, huge=True)
            try:
                with ThreadPoolExecutor(threads) as pool:
                    list(pool.map(self._pack, self._stored))
                break
            except WrongAssumption as error:
                refuted.add(error.refuted)
                self._pages.release()
        self._pages.array(self.size, len(self.constants.data), np.float32)[:] = self.constants.data
        self._pages.freeze()

    def address(self, weights: Matrix | Vector | Rotary | None) -> int:
        """Where something that the plan names lies. `None` gives zeros."""
        if isinstance(weights, Matrix):
            return self._pages.address + self._offsets[weights]
        return self._pages.address + self.size + self.constants.offset(weights)
