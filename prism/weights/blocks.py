"""How each block format splits into the codes and scales of its coding.

Each function takes bytes of shape (blocks, bytes of a block). Most first transpose them so that blocks run along the
last axis, where NumPy's loops are fast.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Split: TypeAlias = Callable[[Array], tuple[Array, Array | None]]
Locator: TypeAlias = Callable[[Array], tuple[Array, Array]]
"""From the columns at which quads start, to the bytes and the bits at which their codes do."""


def _transposed(field: Array, word: str = "u1") -> Array:
    return np.ascontiguousarray(np.ascontiguousarray(field).view(word).T)


def halves(blocks: Array, first: int, count: int = 1) -> Array:
    """Each block's half floats from byte `first` on."""
    return blocks[:, first : first + 2 * count].view("<f2")


def plain(blocks: Array) -> tuple[Array, None]:
    """Floats, which have no scale."""
    return blocks, None


def scale_first(blocks: Array) -> tuple[Array, Array]:
    """A scale, and then codes that are already in the coding's order."""
    return blocks[:, 2:], halves(blocks, 0)


def q4_1(blocks: Array) -> tuple[Array, Array]:
    """A scale, a minimum, and 32 four-bit codes."""
    return blocks[:, 4:], halves(blocks, 0, 2)


def _q5(blocks: Array, scales: int) -> tuple[Array, Array]:
    high_bits = _transposed(blocks[:, 2 * scales : 2 * scales + 4], "<u4")  # (1, blocks)
    nibbles = high_bits >> np.arange(0, 32, 4, dtype=np.uint32)[:, None] & 15  # (quads, blocks)
    spread = nibbles * np.uint32(0x00204081) & 0x01010101  # the multiplication moves each bit to a byte of its own
    return _joined([_transposed(blocks[:, 2 * scales + 4 :], "<u4")[None], _plane(spread, 1)]), halves(
        blocks, 0, scales
    )


def q5_0(blocks: Array) -> tuple[Array, Array]:
    """A scale, the fifth bits of 32 codes, and then their low four bits."""
    return _q5(blocks, 1)


def q5_1(blocks: Array) -> tuple[Array, Array]:
    """As Q5_0, with a minimum after the scale."""
    return _q5(blocks, 2)


def _plane(quads: Array, bits: int) -> Array:
    """From a word for each quad, (quads, blocks), to a plane's words for each run: (runs, bits, blocks)."""
    fields = quads.reshape(-1, 8 // bits, bits, quads.shape[1]) << np.arange(0, 8, bits, dtype=np.uint32)[:, None, None]
    return np.asarray(np.bitwise_or.reduce(fields, axis=1))


def _gathered(field: Array, bits: int, locate: Locator) -> Array:
    """The plane that a field of a 256-weight block holds."""
    byte, bit = locate(np.arange(0, 256, 4))
    quads = _transposed(field, "<u4")[byte // 4] >> bit.astype(np.uint32)[:, None] & np.uint32(
        0x01010101 * (2**bits - 1)
    )
    return _plane(quads, bits)


def _joined(planes: Sequence[Array], *factors: Array) -> Array:
    words = np.concatenate(planes, axis=1).reshape(-1, planes[0].shape[-1])
    return np.concatenate([np.ascontiguousarray(words.T).view(np.uint8), *factors], axis=1)


def _pairs(column: Array) -> tuple[Array, Array]:
    return column // 128 * 32 + column % 32, column % 128 // 32 * 2


def _nibbles(column: Array) -> tuple[Array, Array]:
    return column // 64 * 32 + column % 32, column % 64 // 32 * 4


def _bits(column: Array) -> tuple[Array, Array]:
    return column % 32, column // 32


def q2_k(blocks: Array) -> tuple[Array, Array]:
    """16 bytes of four-bit factors, 256 two-bit codes, a scale and a minimum."""
    codes = _joined([_gathered(blocks[:, 16:80], 2, _pairs)], blocks[:, :16] & 15, -(blocks[:, :16] >> 4))
    return codes, halves(blocks, 80, 2)


def q3_k(blocks: Array) -> tuple[Array, Array]:
    """The third bits of 256 codes, their low two bits, 16 six-bit factors and a scale."""
    index = np.arange(16, dtype=np.uint8)
    packed = blocks[:, 96:108]
    low = packed[:, index % 8] >> index // 8 * 4 & 15
    high = packed[:, 8 + index % 4] >> index // 4 * 2 & 3
    factors = (low | high << 4) - 32  # (blocks, 16)
    planes = [_gathered(blocks[:, 32:96], 2, _pairs), _gathered(blocks[:, :32], 1, _bits)]
    return _joined(planes, factors), halves(blocks, 108)


def _six_bit_factors(blocks: Array) -> list[Array]:
    scales = blocks[:, 4:8]
    minimums = blocks[:, 8:12]
    rest = blocks[:, 12:16]
    return [scales & 63, rest & 15 | scales >> 6 << 4, -(minimums & 63), -(rest >> 4 | minimums >> 6 << 4)]


def q4_k(blocks: Array) -> tuple[Array, Array]:
    """A scale, a minimum, 8 six-bit factors for each, and 256 four-bit codes."""
    return _joined([_gathered(blocks[:, 16:], 4, _nibbles)], *_six_bit_factors(blocks)), halves(blocks, 0, 2)


def q5_k(blocks: Array) -> tuple[Array, Array]:
    """As Q4_K, with the fifth bits of the codes before their low four."""
    planes = [_gathered(blocks[:, 48:], 4, _nibbles), _gathered(blocks[:, 16:48], 1, _bits)]
    return _joined(planes, *_six_bit_factors(blocks)), halves(blocks, 0, 2)


def q6_k(blocks: Array) -> tuple[Array, Array]:
    """The low four bits of 256 codes, their high two bits, 16 signed factors and a scale."""
    low = _gathered(blocks[:, :128], 4, lambda column: (column // 128 * 64 + column % 64, column % 128 // 64 * 4))
    return _joined([low, _gathered(blocks[:, 128:192], 2, _pairs)], blocks[:, 192:208]), halves(blocks, 208)


def iq4_xs(blocks: Array) -> tuple[Array, Array]:
    """A scale, the high two bits of 8 factors, their low four bits, and 256 four-bit indices of levels."""
    index = np.arange(8, dtype=np.uint8)
    low = blocks[:, 4 + index // 2] >> index % 2 * 4 & 15
    high = blocks[:, 2 + index // 4] >> index % 4 * 2 & 3
    return np.concatenate([blocks[:, 8:], (low | high << 4) - 32], axis=1), halves(blocks, 0)


def mxfp4(blocks: Array) -> tuple[Array, Array]:
    """A byte e for the scale 2**(e - 128), and 32 four-bit indices of levels. The scale is given as a bfloat16."""
    scales = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)
    return blocks[:, 1:], (scales.view(np.uint32) >> 16).astype(np.uint16).view(np.float16)


def _two_bit(codes: Array, blocks: Array) -> tuple[Array, Array]:
    """From a byte for each weight, (weights, blocks), to groups of 128 that repeat the block's last half float."""
    packed = codes[0::4] | codes[1::4] * 4 | codes[2::4] * 16 | codes[3::4] * 64
    return np.ascontiguousarray(packed.T), halves(blocks, blocks.shape[1] - 2).repeat(len(codes) // 128, axis=1)


def tq2_0(blocks: Array) -> tuple[Array, Array]:
    """256 two-bit codes, of which a byte holds four that are 32 apart, and then a scale."""
    byte, bit = _pairs(np.arange(256))
    return _two_bit(_transposed(blocks[:, :64])[byte] >> bit.astype(np.uint8)[:, None] & 3, blocks)


def base_three(width: int) -> Split:
    """Three runs of bytes, the first `width` long. A byte is a fraction whose base-3 digits are the codes."""

    def split(blocks: Array) -> tuple[Array, Array]:
        runs = np.split(_transposed(blocks[:, :-2]), [width, width * 3 // 2])
        moved = np.concatenate(
            [run * np.uint8(3**n) for run, count in zip(runs, (5, 5, 4), strict=True) for n in range(count)]
        )
        codes = (moved > 85).view(np.uint8)  # a fraction's first digit is 1 from a third on,
        codes += moved > 170  # and 2 from two thirds on
        return _two_bit(codes, blocks)

    return split
