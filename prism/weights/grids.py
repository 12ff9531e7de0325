"""How the IQ1, IQ2 and IQ3 formats split into the codes and scales of their codings.

These formats store the numbers of entries in a grid, each of which gives eight weights (an octet) or four. Looking
entries up is slow in a kernel, so it is done once, here, and each weight gets a code of its own.
"""

from functools import cache
from typing import Any

import numpy as np
from gguf import quants

from prism.weights.blocks import Array, halves

_EACH_BYTE = np.uint64(0x0101010101010101)
_SIGN_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little")
_SIGN_BYTES = _SIGN_BITS.view("<u8").ravel()
"""For each byte of signs, a 0 or a 1 in each of eight bytes."""
_SIGN_WORDS = (_SIGN_BITS[:, :4] | _SIGN_BITS[:, 4:] << 1).view("<u4").ravel()
"""The same, as the first octet of a plane of one bit has them."""
_EVEN_SIGNS = np.array([seven | seven.bit_count() % 2 << 7 for seven in range(128)], np.uint8)
"""Seven signs, with an eighth that makes the number of negative ones even."""


def signed_levels(kind: Any, bits: int) -> tuple[int, ...]:
    """The level of each code, whose highest bit is a sign and whose others number the grid's magnitudes."""
    magnitudes = [*kind.grid_map, *[0] * (2 ** (bits - 1) - len(kind.grid_map))]
    return *magnitudes, *(-magnitude for magnitude in magnitudes)


@cache
def _grid(kind: Any) -> Array:
    """Each entry as one integer, with a byte for each weight: the number of its value in `grid_map`."""
    kind.init_grid()
    numbers = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)).astype(np.uint8)
    return np.ravel(numbers.view(f"<u{numbers.shape[1]}"))


def _fields(words: Array, bits: int, count: int) -> Array:
    """The first `count` fields of each word, the lowest first, along the same axis."""
    fields = [words >> bits * index & 2**bits - 1 for index in range(count)]
    return np.stack(fields, -1).reshape(len(words), -1)


def _packed(fields: Array, bits: int, count: int) -> Array:
    """Each `count` neighbours as one word, each `bits` above the one before."""
    words = fields[:, ::count]
    for index in range(1, count):
        words = words | fields[:, index::count] << bits * index
    return words


def _numbers(low: Array, high: Array) -> Array:
    return np.asarray(low | high.astype(np.uint16) << 8)


def _joined(planes: list[Array], *factors: Array) -> Array:
    """From a column for each run in each plane, to the coding's bytes."""
    runs = [np.ascontiguousarray(plane).view("<u4").reshape(len(plane), 8, -1) for plane in planes]
    codes = np.concatenate(runs, 2).reshape(len(planes[0]), -1).view(np.uint8)
    return np.concatenate([codes, *(np.ascontiguousarray(some).view(np.uint8) for some in factors)], 1)


def _iq1(numbers: Array, negative: Array) -> Array:
    """A weight is a grid value of -1, 0 or 1, plus or minus an eighth.

    Where it is minus, the value and the factor are both negated, which leaves three levels: -7/8, 1/8 and 9/8.
    """
    codes = _grid(quants.IQ1_S).take(numbers)
    return _packed(np.where(negative, 2 * _EACH_BYTE - codes, codes), 2, 4)


def _signed(factors: Array, negative: Array) -> Array:
    """Four-bit numbers n, such that 2n + 1 changes its sign where it is to be negative."""
    return _packed(np.where(negative, factors ^ 15, factors).astype(np.uint8), 4, 2)


def iq1_s(blocks: Array) -> tuple[Array, Array]:
    """A scale, the low bytes of 32 numbers, and for each run: their high three bits, a factor and a sign."""
    runs = blocks[:, 34:].view("<u2")
    negative = runs >= 0x8000
    plane = _iq1(_numbers(blocks[:, 2:34], _fields(runs, 3, 4)), negative.repeat(4, 1))
    return _joined([plane], _signed(runs >> 12 & 7, negative)), halves(blocks, 0)


def iq1_m(blocks: Array) -> tuple[Array, Array]:
    """The low bytes of 32 numbers, their high three bits with signs, and 16 factors with the scale among them."""
    high = _fields(blocks[:, 32:48], 4, 2)
    words = blocks[:, 48:].view("<u2")
    negative = high >= 8
    plane = _iq1(_numbers(blocks[:, :32], high & 7), negative)
    factors = _signed(_fields(words, 3, 4).repeat(2, 1), negative)
    return _joined([plane], factors), _packed(words >> 12, 4, 4).view("<f2")


def _iq2(kind: Any, numbers: Array, signs: Array, *factors: Array) -> Array:
    return _joined([_packed(_grid(kind).take(numbers), 2, 4), _packed(_SIGN_WORDS.take(signs), 2, 4)], *factors)


def iq2_xxs(blocks: Array) -> tuple[Array, Array]:
    """A scale, and for each run: four numbers, four times seven signs, and a factor."""
    runs = np.ascontiguousarray(blocks[:, 2:]).view("<u4")
    numbers = np.ascontiguousarray(runs[:, ::2]).view(np.uint8)
    signs = _EVEN_SIGNS.take(_fields(runs[:, 1::2], 7, 4))
    return _iq2(quants.IQ2_XXS, numbers, signs ^ _fields(runs[:, 1::2] >> 28, 1, 4)), halves(blocks, 0)


def iq2_xs(blocks: Array) -> tuple[Array, Array]:
    """A scale, 32 words that each hold a number and seven signs, and 16 factors."""
    words = blocks[:, 2:66].view("<u2")
    return _iq2(quants.IQ2_XS, words & 511, _EVEN_SIGNS.take(words >> 9), blocks[:, 66:]), halves(blocks, 0)


def iq2_s(blocks: Array) -> tuple[Array, Array]:
    """A scale, the low bytes of 32 numbers, 256 signs, the numbers' high two bits, and 16 factors."""
    numbers = _numbers(blocks[:, 2:34], _fields(blocks[:, 66:74], 2, 4))
    return _iq2(quants.IQ2_S, numbers, blocks[:, 34:66], blocks[:, 74:]), halves(blocks, 0)


def _iq3(kind: Any, numbers: Array, signs: Array, factors: Array) -> Array:
    octets = _grid(kind).take(numbers).view("<u8") | _SIGN_BYTES.take(signs) << 3
    runs = octets.reshape(len(octets), 8, 4)
    first_half, second_half = (runs[..., octet] | runs[..., octet + 2] << 4 for octet in range(2))
    return _joined([first_half, second_half], factors)


def iq3_xxs(blocks: Array) -> tuple[Array, Array]:
    """A scale, 64 numbers, and for each run: four times seven signs, and a factor."""
    runs = blocks[:, 66:].view("<u4")
    factors = _packed(runs >> 28, 4, 8)
    return _iq3(quants.IQ3_XXS, blocks[:, 2:66], _EVEN_SIGNS.take(_fields(runs, 7, 4)), factors), halves(blocks, 0)


def iq3_s(blocks: Array) -> tuple[Array, Array]:
    """A scale, the low bytes of 64 numbers, their ninth bits, 256 signs, and 8 factors."""
    numbers = _numbers(blocks[:, 2:66], np.unpackbits(blocks[:, 66:74], 1, bitorder="little"))
    return _iq3(quants.IQ3_S, numbers, blocks[:, 74:106], blocks[:, 106:]), halves(blocks, 0)
