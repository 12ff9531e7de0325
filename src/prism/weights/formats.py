"""GGUF's tensor types, and how each splits into the codes and scales of a compute coding."""

from dataclasses import dataclass

import numpy as np
from gguf import GGML_QUANT_SIZES
from numpy.typing import NDArray

from prism.kernels.matrix import Blocks, Bytes, Coding, Floats, Levels

_SIGNS, _TWO_BITS = (-1, 1), (-1, 0, 1, 2)


@dataclass(frozen=True)
class Format:
    name: str
    block_weights: int
    block_bytes: int
    coding: Coding | None = None  # None for a type that Prism can name but not run

    def size(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes

    def split(self, data: NDArray[np.uint8], rows: int) -> Blocks:
        blocks = data.reshape(rows, -1, self.block_bytes)
        if isinstance(self.coding, Floats):
            return Blocks(blocks, None)
        return Blocks(blocks[..., 2:], blocks[..., :2].view("<f2")[..., 0])


def decode_floats(data: NDArray[np.uint8], coding: Floats) -> NDArray[np.float32]:
    if coding.kind == "bf16":
        return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return data.view(f"<f{coding.bits // 8}").astype(np.float32)


Q2_0_ID = 42
Q2_0_LEGACY = Format("Q2_0", 128, 34, Levels(_TWO_BITS, 128))
"""It shares its id with the group-64 layout. Only a file's offsets tell them apart."""

FORMATS = {int(kind): Format(kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()} | {
    0: Format("F32", 1, 4, Floats("f32")),
    1: Format("F16", 1, 2, Floats("f16")),
    8: Format("Q8_0", 32, 34, Bytes()),
    30: Format("BF16", 1, 2, Floats("bf16")),
    41: Format("Q1_0", 128, 18, Levels(_SIGNS, 128)),
    Q2_0_ID: Format("Q2_0", 64, 18, Levels(_TWO_BITS, 64)),
    142: Format("PQ2_0", 128, 34, Levels(_TWO_BITS, 128)),
    143: Format("PTQ1_0", 128, 28),
}
