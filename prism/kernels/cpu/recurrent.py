"""Gated DeltaNet. Tokens go through the state one after another, so a chunk's size changes nothing."""

import math

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.dense import accumulate
from prism.kernels.cpu.rowwise import write_copy, write_dot
from prism.kernels.emit import F32, Value, Variable
from prism.kernels.operations import DeltaShape

CHANNELS_IN_AN_ITEM = 128


def convolve(code: CpuCode, taps: int, tentative: bool) -> None:
    """Convolve each channel over time, and apply SiLU. The state is the last inputs, and stays if `tentative`."""
    x = code.rows()
    out = code.rows()
    weights = code.rows()
    state = code.rows()
    lanes = code.target.lanes
    with code.loop(code.item * CHANNELS_IN_AN_ITEM, (code.item + 1) * CHANNELS_IN_AN_ITEM, lanes) as at:
        earlier = [Variable((state[tap] + at).load(lanes)) for tap in range(taps - 1)]
        with code.loop(0, code.tokens) as token:
            window = [*(one.value for one in earlier), (x[token] + at).load(lanes)]
            total = code.zeros(F32, lanes)
            for tap, value in enumerate(window):
                total = value.fma((weights[tap] + at).load(lanes), total)
            (out[token] + at).store(total * total.sigmoid())
            for one, value in zip(earlier, window[1:], strict=True):
                one.value = value
        if not tentative:
            for tap, one in enumerate(earlier):
                (state[tap] + at).store(one.value)


def _softplus(x: Value) -> Value:
    """max(x, 0) + ln(1 + y) for y = exp(-|x|), by the series of 2 atanh(y / (2 + y))."""
    small = (0 - x.abs()).exp()
    ratio = small / (small + 2)
    series = x.like(0)
    for odd in range(15, 0, -2):
        series = series.fma(ratio * ratio, 2 / odd)
    return series.fma(ratio, x.max(0))


def delta_rule(code: CpuCode, shape: DeltaShape, epsilon: float, tentative: bool) -> None:
    """Move one V head's state through the tokens, and give each token's output.

    The state is cut into strips of columns, each of which stays in the L1 cache for all the tokens.
    """
    qkv = code.rows()
    alpha = code.rows()
    beta = code.rows()
    out = code.rows()
    rate = code.array()
    bias = code.array()
    states = code.array()
    head = code.item
    size = shape.size
    lanes = code.target.lanes
    for at, width in code.sweep(size, 4 * lanes):
        state = states + (head * size + at) * size  # (size, width)
        if tentative:
            copy = code.stack(F32, size * width)
            write_copy(code, state, copy, size * width)
            state = copy
        pieces = [(first, min(lanes, width - first)) for first in range(0, width, lanes)]
        with code.loop(0, code.tokens) as token:
            q = qkv[token] + head % shape.key_heads * size
            k = q + shape.key_heads * size
            v = qkv[token] + ((head + 2 * shape.key_heads) * size + at)
            q_unit, k_unit = (1 / (write_dot(code, x, x, size) + epsilon).sqrt() for x in (q, k))
            decay = (rate[head] * _softplus(alpha[token][head] + bias[head])).exp()
            strength = beta[token][head].sigmoid()
            overlap = write_dot(code, q, k, size)

            def row(index: Value, state=state, width=width, pieces=pieces) -> list[Value]:  # type: ignore[no-untyped-def]
                return [(state + (index * width + first)).load(count) for first, count in pieces]

            # One pass over the old state serves both, since q S' = decay * q S + (q . k) e.
            recalled, read = accumulate(code, [[code.zeros(F32, n) for _, n in pieces]] * 2, size, [k, q], row)
            errors = []
            for (first, count), by_key, by_query in zip(pieces, recalled, read, strict=True):
                errors.append(((v + first).load(count) - by_key * (decay * k_unit)) * (strength * k_unit))
                result = errors[-1].fma(overlap, by_query * decay) * (q_unit * (1 / math.sqrt(size)))
                (out[token] + (head * size + at + first)).store(result)
            with code.loop(0, size) as index:
                key = k[index]
                for (first, _), old, error in zip(pieces, row(index), errors, strict=True):
                    (state + (index * width + first)).store(error.fma(key, old * decay))
