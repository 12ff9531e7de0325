"""GGUF's tensor types, and the coding in which each is computed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import NDArray

from prism.kernels.matrix import Blocks, Coding, Floats, Integers, Levels, Matrix
from prism.weights import blocks, grids

_SIGNS = (-1, 1)
_TWO_BITS = (-1, 0, 1, 2)
_UNEVEN = tuple(quants.IQ4_NL.kvalues)


@dataclass(frozen=True)
class Format:
    """A tensor type: the size of its blocks, and how they become a coding."""

    name: str
    """As GGUF spells it, such as "Q4_K"."""
    block_weights: int
    """The weights in a block."""
    block_bytes: int
    """The bytes in a block."""
    coding: Coding | None = None
    """What kernels see, or None for a type that Prism can name but not run."""
    splitter: blocks.Split = blocks.scale_first
    """Splits blocks into the coding's codes and scales."""
    widened: "Format | None" = None
    """The same type as half floats, if only the CPU has kernels for its coding."""

    def size(self, weights: int) -> int:
        """The bytes that this many weights take."""
        return weights // self.block_weights * self.block_bytes

    def matrix(self, rows: int, columns: int, read_bytes: Callable[[int, int], NDArray[np.uint8]]) -> Matrix:
        """A matrix of this type. `read_bytes(start, size)` reads a range of its bytes."""
        assert self.coding is not None
        row_bytes = self.size(columns)

        def read(first: int, count: int) -> Blocks:
            return self.split(read_bytes(first * row_bytes, count * row_bytes), count)

        widened = self.widened.matrix(rows, columns, read_bytes) if self.widened else None
        return Matrix(rows, columns, self.coding, read, widened)

    def split(self, data: NDArray[np.uint8], rows: int) -> Blocks:
        """Split the bytes of some whole rows into codes and scales."""
        assert self.coding is not None
        groups = data.size // self.block_bytes * self.block_weights // self.coding.group // rows
        codes, scales = self.splitter(data.reshape(-1, self.block_bytes))
        return Blocks(codes.reshape(rows, groups, -1), None if scales is None else scales.reshape(rows, -1))


def decode_floats(data: NDArray[np.uint8], coding: Floats) -> NDArray[np.float32]:
    """Little-endian floats of any width, as float32."""
    if coding.kind == "bf16":
        return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return data.view(f"<f{coding.bits // 8}").astype(np.float32)


_NATIVE: dict[str, tuple[Coding, blocks.Split]] = {
    "F32": (Floats("f32"), blocks.plain),
    "F16": (Floats("f16"), blocks.plain),
    "BF16": (Floats("bf16"), blocks.plain),
    "Q8_0": (Integers((8,)), blocks.scale_first),
    "Q4_0": (Integers((4,), zero=8), blocks.scale_first),
    "Q4_1": (Integers((4,), minimum=True), blocks.q4_1),
    "Q5_0": (Integers((4, 1), zero=16), blocks.q5_0),
    "Q5_1": (Integers((4, 1), minimum=True), blocks.q5_1),
    "Q2_K": (Integers((2,), 256, 16, minimum=True), blocks.q2_k),
    "Q3_K": (Integers((2, 1), 256, 16, zero=4), blocks.q3_k),
    "Q4_K": (Integers((4,), 256, minimum=True), blocks.q4_k),
    "Q5_K": (Integers((4, 1), 256, minimum=True), blocks.q5_k),
    "Q6_K": (Integers((4, 2), 256, 16, zero=32), blocks.q6_k),
    "IQ4_NL": (Integers((4,), table=_UNEVEN), blocks.scale_first),
    "IQ4_XS": (Integers((4,), 256, table=_UNEVEN), blocks.iq4_xs),
    "TQ1_0": (Levels(_TWO_BITS, 128, ternary=True), blocks.base_three(32)),
    "TQ2_0": (Levels(_TWO_BITS, 128), blocks.tq2_0),
}


_IQ1 = Integers((2,), 256, table=(-7, 1, 9, 0), factors="signed odd", unit=1 / 8)
_IQ2 = Integers((2, 1), 256, 16, table=grids.signed_levels(quants.IQ2_XS, 3), factors="odd", unit=1 / 8)
_IQ3 = Integers((4,), 256, factors="odd")
_NATIVE_ON_THE_CPU: dict[str, tuple[Coding, blocks.Split]] = {
    "IQ1_S": (_IQ1, grids.iq1_s),
    "IQ1_M": (replace(_IQ1, part=8), grids.iq1_m),
    "IQ2_XXS": (replace(_IQ2, part=32, factors="in signs"), grids.iq2_xxs),
    "IQ2_XS": (_IQ2, grids.iq2_xs),
    "IQ2_S": (_IQ2, grids.iq2_s),
    "IQ3_XXS": (replace(_IQ3, table=grids.signed_levels(quants.IQ3_XXS, 4), unit=1 / 4), grids.iq3_xxs),
    "IQ3_S": (replace(_IQ3, table=grids.signed_levels(quants.IQ3_S, 4)), grids.iq3_s),
    "MXFP4": (Integers((4,), table=tuple(quants.MXFP4.kvalues), bfloat=True), blocks.mxfp4),
}


def _widened(kind: GGMLQuantizationType) -> Format:
    """A type as half floats, if the gguf package can decode it."""

    def widen(data: blocks.Array) -> tuple[blocks.Array, None]:
        return quants.dequantize(data, kind).astype("<f2").view(np.uint8), None

    coding = Floats("f16") if hasattr(quants, kind.name) else None
    return Format(kind.name, *GGML_QUANT_SIZES[kind], coding, widen)


def _standard(kind: GGMLQuantizationType) -> Format:
    """A type is widened wherever it has no kernel."""
    if kind.name in _NATIVE:
        return Format(kind.name, *GGML_QUANT_SIZES[kind], *_NATIVE[kind.name])
    if kind.name in _NATIVE_ON_THE_CPU:
        return Format(kind.name, *GGML_QUANT_SIZES[kind], *_NATIVE_ON_THE_CPU[kind.name], _widened(kind))
    return _widened(kind)


Q2_0_ID = 42
Q2_0_LEGACY = Format("Q2_0", 128, 34, Levels(_TWO_BITS, 128))
"""It shares its id with the group-64 layout. Only a file's offsets tell them apart."""

FORMATS = {int(kind): _standard(kind) for kind in GGML_QUANT_SIZES} | {
    41: Format("Q1_0", 128, 18, Levels(_SIGNS, 128)),
    Q2_0_ID: Format("Q2_0", 64, 18, Levels(_TWO_BITS, 64)),
    142: Format("PQ2_0", 128, 34, Levels(_TWO_BITS, 128)),
    143: Format("PTQ1_0", 128, 28, Levels(_TWO_BITS, 128, ternary=True), blocks.base_three(16)),
}
