"""Reading the `Integers` coding in a kernel. A lane holds one row's 32-bit word, on any device."""

from collections.abc import Callable

from prism.kernels.emit import Value
from prism.kernels.matrix import Integers

Word = Callable[["Value | int"], Value]


def quad_codes(coding: Integers, word: Word, quad: Value | int) -> Value:
    """The codes of a run's columns from 4 * quad on, a byte each. `word` gives the run's words by number."""
    if coding.signed:
        return word(quad)
    codes: Value | None = None
    below = 0
    for bits in coding.planes:
        shifted = word(quad % bits + below).shifted_down(quad // bits * bits)
        plane = (shifted & 0x01010101 * (2**bits - 1)) << below
        codes = plane if codes is None else codes | plane
        below += bits
    assert codes is not None
    return codes


def factor(word: Word, index: Value | int) -> Value:
    """Signed byte number `index` of some words, as an int32."""
    return (word(index // 4) << (24 - index % 4 * 8)) >> 24


def odd_factor(word: Word, index: Value, *, signed: bool) -> Value:
    """2n + 1, where n is four-bit number `index` of some words."""
    highest = word(index // 8) << (28 - index % 8 * 4)
    return (highest >> 27 if signed else highest.shifted_down(27)) | 1


def split_signs(word: Value) -> tuple[Value, Value]:
    """A run's plane of signs, and the factor that is hidden in it. See `Factors`."""
    folded = word ^ word.shifted_down(16)
    folded ^= folded.shifted_down(8)
    parities = (folded ^ folded.shifted_down(1)) & 0b01010101
    pairs = (parities | parities.shifted_down(1)) & 0b00110011
    number = (pairs | pairs.shifted_down(2)) & 15
    return word ^ parities, number * 2 + 1
