"""A plan's weights, repacked once into read-only huge pages that every fork shares."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from prism.kernels.cpu.dense import DenseLayout
from prism.kernels.cpu.dot import DotLayout
from prism.kernels.cpu.layout import PanelLayout
from prism.kernels.cpu.lookup import LookupLayout
from prism.kernels.cpu.targets import CpuTarget
from prism.kernels.cpu.ternary import TernaryLayout
from prism.kernels.matrix import Floats, Levels, Matrix
from prism.kernels.memory import Pages, round_up
from prism.kernels.operations import Rotary, Vector
from prism.kernels.plan import Plan


class WeightStore:
    """Where each matrix and constant of a plan lies. Sizes are known at once, and addresses after `load`."""

    def __init__(self, plan: Plan, target: CpuTarget) -> None:
        self._plan = plan
        self._target = target
        self._offsets: dict[Matrix, int] = {}
        self.size = 0
        for matrix in plan.matrices():
            self._offsets[matrix] = self.size
            self.size += round_up(self.size_of(matrix), 128)

    def size_of(self, matrix: Matrix) -> int:
        """The bytes that a matrix takes once it is repacked."""
        return math.prod(self._shape(matrix))

    def layout(self, matrix: Matrix) -> PanelLayout:
        """The layout for a matrix's coding on this target."""
        if isinstance(matrix.coding, Levels):
            kind = TernaryLayout if matrix.coding.ternary else LookupLayout
            return kind(self._target, matrix.coding)
        if isinstance(matrix.coding, Floats):
            return DenseLayout(self._target, matrix.coding)
        return DotLayout(self._target, matrix.coding)

    def _shape(self, matrix: Matrix) -> tuple[int, int, int]:
        layout = self.layout(matrix)
        return -(-matrix.rows // layout.panel_rows), matrix.groups, layout.group_bytes

    def _pack(self, matrix: Matrix) -> None:
        layout = self.layout(matrix)
        shape = self._shape(matrix)
        panels = self._pages.array(self._offsets[matrix], self.size_of(matrix), np.uint8).reshape(shape)
        for first, blocks in matrix.pieces(layout.panel_rows):
            panel = first // layout.panel_rows
            layout.pack(blocks, panels[panel : panel + len(blocks.codes) // layout.panel_rows])

    def load(self, context: int, threads: int) -> None:
        """Read and repack every matrix, and make the pages read-only."""
        self.constants = self._plan.constants(context)
        self._pages = Pages(self.size + self.constants.data.nbytes, huge=True)
        self._pages.array(self.size, len(self.constants.data), np.float32)[:] = self.constants.data
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(self._pack, self._offsets))
        self._pages.freeze()

    def address(self, weights: Matrix | Vector | Rotary | None) -> int:
        """Where something that the plan names lies. `None` gives zeros."""
        if isinstance(weights, Matrix):
            return self._pages.address + self._offsets[weights]
        return self._pages.address + self.size + self.constants.offset(weights)
