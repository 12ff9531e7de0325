"""Mixtures of experts. A pair is a token with one of its chosen experts, numbered token * chosen + rank.

Routing sorts the pairs by expert, so that each expert's weights are read once for all its tokens.
"""

import math

from prism.kernels.cpu.compiler import Step
from prism.kernels.cpu.layout import Layout, write_panels
from prism.kernels.emit import F32, I8, I64, Pointer, Value, Variable


def routing_bytes(experts: int, chosen: int, tokens: int) -> int:
    """For each active expert its number and its range of the sorted pairs; the sorted pairs; each pair's weight."""
    return 8 * (3 * experts + 2 * chosen * tokens)


def _routing(code: Step, experts: int) -> tuple[Pointer, Pointer, Pointer]:
    ranges, pairs = code.array(I64), code.integer()
    return ranges, ranges + 3 * experts, (ranges + 3 * experts + pairs).view(F32)


def route(code: Step, experts: int, chosen: int, tokens: int) -> None:
    """One item for the whole pass. The weights are a softmax over the chosen experts, times each one's scale."""
    logits, scales, (ranges, order, weights) = code.rows(), code.array(), _routing(code, experts)
    picks, counts, left = code.stack(I64, tokens * chosen), code.stack(I64, experts), code.stack(F32, experts)
    with code.loop(0, experts) as expert:
        counts[expert] = ranges[3 * expert + 1] = ranges[3 * expert + 2] = 0
    with code.loop(0, code.tokens) as token:
        total, highest = Variable(code.zeros(F32)), Variable(code.value(-math.inf, F32))
        with code.loop(0, experts) as expert:
            left[expert] = logit = logits[token][expert]
            total.value += logit * 0  # NaN unless all are finite
            highest.value = logit.max(highest.value)
        with code.loop(token * chosen, (token + 1) * chosen) as pair:
            best, score = Variable(code.value(0)), Variable(left[0])
            with code.loop(1, experts) as expert:
                best.value, score.value = (
                    expert.where(left[expert] > score.value, best.value),
                    left[expert].max(score.value),
                )
            picks[pair], left[best.value], weights[pair] = best.value, -math.inf, (score.value - highest.value).exp()
            counts[best.value] += 1
            total.value += weights[pair]
        with code.loop(token * chosen, (token + 1) * chosen) as pair:
            weights[pair] = weights[pair] / total.value * scales[picks[pair]]
    active, start = Variable(code.value(0)), Variable(code.value(0))
    with code.loop(0, experts) as expert, code.when((count := counts[expert]) > 0):
        for index, value in enumerate((expert, start.value, start.value + count)):
            ranges[3 * active.value + index] = value
        counts[expert], start.value, active.value = start.value, start.value + count, active.value + 1
    with code.loop(0, code.tokens * chosen) as pair:
        order[counts[picks[pair]]] = pair
        counts[picks[pair]] += 1


def multiply_experts(code: Step, layout: Layout, token_tiles: tuple[int, ...], experts: int, chosen: int) -> None:
    """An item is a share of the panels of one active expert."""
    weights, x, out, (ranges, order, _) = code.rows(I8), code.rows(I8), code.rows(), _routing(code, experts)
    x_step, out_step, groups, panels, shares = (code.integer() for _ in range(5))
    mine, share = ranges + code.item // shares * 3, code.item % shares

    def source(index: Value) -> Pointer:
        return x[order[index] // chosen] + order[index] % chosen * x_step

    def store(index: Value, row: Value, total: Value) -> None:
        (out[order[index] // chosen] + (order[index] % chosen * out_step + row)).store(total)

    shared = panels * share // shares, panels * (share + 1) // shares
    write_panels(
        code, layout, weights[mine[0]], groups, shared, code.tiles(mine[1], mine[2], token_tiles), source, store
    )


def combine(code: Step, experts: int, chosen: int, width: int) -> None:
    """An item is a token."""
    x, out, (_, _, weights), step = code.rows(), code.rows(), _routing(code, experts), code.integer()
    for at, lanes in code.sweep(width, code.target.lanes):
        total = code.zeros(F32, lanes)
        for rank in range(chosen):
            total = (x[code.item] + (step * rank + at)).load(lanes).fma(weights[code.item * chosen + rank], total)
        (out[code.item] + at).store(total)
