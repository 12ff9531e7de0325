"""Kernels that treat each token's row alone."""

from prism.kernels.cpu.compiler import Step
from prism.kernels.emit import F32, Pointer, Variable
from prism.kernels.kernel import norm_factor


def write_norm(code: Step, x: Pointer, weight: Pointer, out: Pointer, width: int, epsilon: float) -> None:
    wide = 4 * code.target.lanes  # four registers, so that no sum waits for the one before
    squares, total = Variable(code.zeros(F32, wide)), code.value(0, F32)
    for at, lanes in code.sweep(width, wide):
        piece = (x + at).load(lanes)
        if lanes == wide:
            squares.value = piece.fma(piece, squares.value)
        else:
            total = (piece * piece).sum()
    factor = norm_factor(squares.value.sum() + total, width, epsilon)
    for at, lanes in code.sweep(width, wide):
        (out + at).store((x + at).load(lanes) * factor * (weight + at).load(lanes))


def rms_norm(code: Step, width: int, epsilon: float) -> None:
    """An item is a token."""
    x, weight, out = code.rows(), code.array(), code.rows()
    write_norm(code, x[code.item], weight, out[code.item], width, epsilon)


def swiglu(code: Step) -> None:
    """An item is a share of a token's row. Rows are padded to whole vectors."""
    gate, up, out, vectors, shares = code.rows(), code.rows(), code.rows(), code.integer(), code.integer()
    token, share, lanes = code.item // shares, code.item % shares, code.target.lanes
    with code.loop(vectors * share // shares * lanes, vectors * (share + 1) // shares * lanes, lanes) as at:
        x = (gate[token] + at).load(lanes)
        (out[token] + at).store(x / ((0 - x).exp() + 1) * (up[token] + at).load(lanes))


def last_row(code: Step, width: int) -> None:
    x, out = code.rows(), code.rows()
    for at, lanes in code.sweep(width, code.target.lanes):
        (out[0] + at).store((x[code.tokens - 1] + at).load(lanes))
