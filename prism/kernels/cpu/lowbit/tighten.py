"""Store two-bit weights more tightly than their file does, where that loses nothing.

Ternary models come in types that have a fourth code, and often repeat each scale. Only the weights themselves show
that, so loading assumes both, checks every block, and starts again if one does not fit.
"""

from collections.abc import Container
from dataclasses import replace
from enum import Enum, auto

import numpy as np

from prism.kernels.matrix import Blocks, Coding, Levels, Matrix

_GROUP = 128


class Assumption(Enum):
    """Something that may hold for all the matrices of one coding."""

    THREE_LEVELS = auto()
    """The fourth code never occurs."""
    PAIRED_SCALES = auto()
    """Each pair of neighbouring groups has the same scale."""


class WrongAssumption(Exception):
    """A block was read that does not fit an assumption."""

    def __init__(self, coding: Coding, assumption: Assumption) -> None:
        super().__init__()
        self.refuted = coding, assumption


def tightened(matrix: Matrix, refuted: Container[tuple[Coding, Assumption]]) -> Matrix:
    """The matrix under every assumption that is not yet refuted. Reading it may raise `WrongAssumption`."""
    coding = matrix.coding
    if not isinstance(coding, Levels) or coding.bits != 2:
        return matrix
    drops_level = not coding.ternary and (coding, Assumption.THREE_LEVELS) not in refuted
    can_pair = 2 * coding.group == _GROUP and matrix.columns % _GROUP == 0
    pairs_groups = can_pair and (coding, Assumption.PAIRED_SCALES) not in refuted

    def read(first: int, count: int) -> Blocks:
        codes, scales = matrix.read(first, count)
        assert scales is not None
        codes = np.ascontiguousarray(codes)
        words = codes.view(np.uint64)
        if drops_level and (words & words >> 1 & 0x5555555555555555).any():
            raise WrongAssumption(coding, Assumption.THREE_LEVELS)
        if not pairs_groups:
            return Blocks(codes, scales)
        bits = scales.view(np.uint16)
        if not np.array_equal(bits[:, ::2], bits[:, 1::2]):
            raise WrongAssumption(coding, Assumption.PAIRED_SCALES)
        return Blocks(codes.reshape(count, -1, 2 * codes.shape[2]), scales[:, ::2])

    tight = replace(coding, ternary=coding.ternary or drops_level, group=_GROUP if pairs_groups else coding.group)
    return Matrix(matrix.rows, matrix.columns, tight, read)
