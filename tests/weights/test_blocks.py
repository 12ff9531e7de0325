"""Blocks of the low-bit formats, worked out from each format's rules rather than by any encoder or decoder."""

import numpy as np
import pytest

from prism.kernels.matrix import Matrix
from prism.weights.formats import FORMATS, Q2_0_LEGACY
from tests.kernels.test_products import program_for
from tests.support.reference import last_logits, new_team

# Little-endian half floats.
QUARTER, HALF, THREE, MINUS_TWO = "0034", "0038", "0042", "00c0"


def spelled(scale, levels):
    """Weights from a character for each level: -, 0, + or 2."""
    return [scale * {"-": -1, "0": 0, "+": 1, "2": 2}[level] for level in levels.replace(" ", "")]


def sparse(scale, count, levels):
    """Weights that are zero except at the given indices."""
    return [scale * levels.get(index, 0) for index in range(count)]


def decoded(block_format, hexadecimal):
    data = np.frombuffer(bytes.fromhex(hexadecimal), np.uint8)
    count = len(data) // block_format.block_bytes * block_format.block_weights
    row = Matrix(1, count, block_format.coding, lambda *_: block_format.split(data, 1))
    return last_logits(program_for(new_team(), row), [0]).tolist()


def test_q1_0_has_its_scale_first_and_the_lowest_bit_first():
    first = HALF + "01 80 0f a6" + "00" * 11 + "c1"
    second = MINUS_TWO + "ff" * 15 + "7f"
    expected = spelled(0.5, "+------- -------+ ++++---- -++--+-+" + "-" * 88 + "+-----++")
    expected += spelled(-2, "+" * 127 + "-")
    assert decoded(FORMATS[41], first + second) == expected


# In two-bit formats, codes 0 to 3 stand for -1, 0, +1 and +2. From the lowest bits up, e4 holds the codes 0 1 2 3,
# 1b holds 3 2 1 0, 92 holds 2 0 1 2, and 55 holds four zero levels.


def test_q2_0_has_a_scale_for_each_64_weights():
    first = QUARTER + "e4 1b" + "55" * 13 + "92"
    second = THREE + "92" + "55" * 14 + "e4"
    expected = spelled(0.25, "-0+2 2+0-" + "0" * 52 + "+-0+") + spelled(3, "+-0+" + "0" * 56 + "-0+2")
    assert decoded(FORMATS[42], first + second) == expected


@pytest.mark.parametrize("block_format", [FORMATS[142], Q2_0_LEGACY], ids=["PQ2_0", "legacy Q2_0"])
def test_pq2_0_and_legacy_q2_0_have_a_scale_for_each_128_weights(block_format):
    block = THREE + "e4" + "55" * 15 + "1b" + "55" * 14 + "92"
    assert decoded(block_format, block) == spelled(3, "-0+2" + "0" * 60 + "2+0-" + "0" * 56 + "+-0+")


def test_tq2_0_has_its_scale_last_and_a_bytes_weights_32_apart():
    block = "e4" + "55" * 30 + "92" + "55 1b" + "55" * 30 + QUARTER
    levels = {0: -1, 64: 1, 96: 2}  # byte 0
    levels |= {31: 1, 63: -1, 127: 1}  # byte 31
    levels |= {129: 2, 161: 1, 225: -1}  # byte 33
    assert decoded(FORMATS[35], block) == sparse(0.25, 256, levels)


# In base-3 formats, the digits 0 to 2 stand for -1, 0 and +1, and a byte is ceil(256 * number / 243):
#
#   levels       digits  number  byte
#   0 0 0 0 0    11111   121     80
#   + - 0 0 +    20112   176     ba
#   - 0 + - 0    01201    46     31
#   0 0 0 0      1111    120     7f    (bytes of the last run have four digits, and then a 0)
#   + 0 - +      2102    195     ce


def test_ptq1_0_has_runs_of_16_8_and_2_bytes():
    block = "80 ba" + "80" * 13 + "01" + "80" * 7 + "31" + "7f ce" + HALF
    levels = {1: 1, 17: -1, 65: 1}  # byte 1
    levels |= {15: -1, 31: -1, 47: -1, 63: -1, 79: -1}  # byte 15: no encoder writes 01, and it reads as 00000
    levels |= {87: -1, 103: 1, 111: -1}  # byte 23
    levels |= {121: 1, 125: -1, 127: 1}  # byte 25
    assert decoded(FORMATS[143], block) == sparse(0.5, 128, levels)


def test_tq1_0_has_runs_of_32_16_and_4_bytes():
    block = "80 ba" + "80" * 30 + "80" * 15 + "31" + "7f 7f ce 7f" + MINUS_TWO
    levels = {1: 1, 33: -1, 129: 1}  # byte 1
    levels |= {175: -1, 207: 1, 223: -1}  # byte 47
    levels |= {242: 1, 250: -1, 254: 1}  # byte 50
    assert decoded(FORMATS[34], block) == sparse(-2, 256, levels)
