"""How a matrix's panels are cut into shares, which threads claim one at a time."""

from typing import NamedTuple

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.layout import BatchKernel
from prism.kernels.emit import Value, Variable
from prism.kernels.matrix import Matrix
from prism.kernels.memory import round_up

# The sizes keep an item to about a millisecond, which bounds the time to cancel.
_PROMPT_SHARE_WEIGHTS = 1 << 20
_TOKEN_SHARE_WEIGHTS = 1 << 22


class Division(NamedTuple):
    """The shares of one product."""

    shares: int
    """How many there are."""
    in_a_round: int
    """How many have the same size. See `panel_range`."""
    fewest: int
    """How many a batch kernel uses at least. See `batch_shares`."""


def equal_shares(matrix: Matrix, panels: int, multiple: int) -> int:
    """A number of shares for tiles to take a whole span of tokens through, which is a multiple if it can be."""
    return min(panels, round_up(-(-matrix.rows * matrix.columns // _PROMPT_SHARE_WEIGHTS), multiple))


def divide(matrix: Matrix, panels: int, batch: BatchKernel | None, threads: int, *, is_prompt: bool) -> Division:
    """Cut a matrix for passes of a few rows, or for those of a prompt."""
    fewest = min(panels, batch.fewest_shares(matrix.rows, matrix.columns)) if batch else 1
    if is_prompt:
        shares = min(panels, round_up(fewest, threads)) if batch else equal_shares(matrix, panels, threads)
        return Division(shares, shares, fewest)
    # Each share costs a few microseconds before its weights stream in, so there are few.
    rounds = 2 if panels >= 3 * threads else 1
    rounds = max(rounds, -(-matrix.rows * matrix.columns // (_TOKEN_SHARE_WEIGHTS * threads)))
    shares = min(panels, max(rounds * threads, fewest))
    return Division(shares, min(shares, threads), fewest)


def panel_range(panels: Value, number: Value, shares: Value, in_a_round: Value) -> tuple[Value, Value]:
    """The panels of share `number`. Shares shrink from round to round, so that a slower core holds nobody up.

    Those of the last round take one part each, those of the round before take two, and so on.
    """

    def parts_in_last(count: Value) -> Value:
        rounds = count // in_a_round
        return in_a_round * (rounds * (rounds + 1) // 2) + count % in_a_round * (rounds + 1)

    def first_panel(share: Value) -> Value:
        return panels - panels * parts_in_last(shares - share) // parts_in_last(shares)

    return first_panel(number), first_panel(number + 1)


def batch_shares(code: CpuCode, spans: Value, fewest: Value, most: Value, threads: Value) -> Value:
    """The fewest shares with which the threads are idle for no more than an eighth of the time."""
    shares = Variable(fewest)

    def wastes_threads() -> Value:
        items = spans * shares.value
        turns = (items + threads - 1) // threads
        return (shares.value < most) & (8 * items < 7 * turns * threads)

    with code.repeat(wastes_threads):
        shares.value += 1
    return shares.value
