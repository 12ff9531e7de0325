"""Mixtures of experts. A pair is a token with one of its chosen experts, numbered token * chosen + rank.

Routing sorts the pairs by expert, so that each expert's weights are read once for all its tokens.
"""

import math

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.layout import PanelLayout, Share
from prism.kernels.cpu.products import write_panels
from prism.kernels.emit import F32, I8, I64, Pointer, Value, Variable


def routing_bytes(experts: int, chosen: int, tokens: int) -> int:
    """The size of a routing: each active expert's number and range of pairs, the sorted pairs, and their weights."""
    return 8 * (3 * experts + 2 * chosen * tokens)


def _routing(code: CpuCode, experts: int) -> tuple[Pointer, Pointer, Pointer]:
    ranges = code.array(I64)
    pairs = code.integer()
    return ranges, ranges + 3 * experts, (ranges + 3 * experts + pairs).view(F32)


def route(code: CpuCode, experts: int, chosen: int, tokens: int) -> None:
    """Choose each token's experts, in one item. Their weights are a softmax over them, times each one's scale."""
    logits = code.rows()
    scales = code.array()
    ranges, order, weights = _routing(code, experts)
    picks = code.stack(I64, tokens * chosen)
    counts = code.stack(I64, experts)
    left = code.stack(F32, experts)
    with code.loop(0, experts) as expert:
        counts[expert] = ranges[3 * expert + 1] = ranges[3 * expert + 2] = 0
    with code.loop(0, code.tokens) as token:
        total = Variable(code.zeros(F32))
        highest = Variable(code.value(-math.inf, F32))
        with code.loop(0, experts) as expert:
            left[expert] = logit = logits[token][expert]
            total.value += logit * 0  # NaN unless all are finite
            highest.value = logit.max(highest.value)
        with code.loop(token * chosen, (token + 1) * chosen) as pair:
            best = Variable(code.value(0))
            score = Variable(left[0])
            with code.loop(1, experts) as expert:
                best_so_far = expert.where(left[expert] > score.value, best.value)
                score_so_far = left[expert].max(score.value)
                best.value = best_so_far
                score.value = score_so_far
            pick = best.value
            weight = (score.value - highest.value).exp()
            picks[pair] = pick
            left[best.value] = -math.inf
            weights[pair] = weight
            counts[best.value] += 1
            total.value += weights[pair]
        with code.loop(token * chosen, (token + 1) * chosen) as pair:
            weights[pair] = weights[pair] / total.value * scales[picks[pair]]
    active = Variable(code.value(0))
    start = Variable(code.value(0))
    with code.loop(0, experts) as expert:
        count = counts[expert]
        with code.when(count > 0):
            for index, value in enumerate((expert, start.value, start.value + count)):
                ranges[3 * active.value + index] = value
            first_pair = start.value
            next_start = start.value + count
            next_active = active.value + 1
            counts[expert] = first_pair  # from here on, where the expert's next pair goes
            start.value = next_start
            active.value = next_active
    with code.loop(0, code.tokens * chosen) as pair:
        order[counts[picks[pair]]] = pair
        counts[picks[pair]] += 1


def multiply_experts(
    code: CpuCode, layout: PanelLayout, token_tiles: tuple[int, ...], experts: int, chosen: int
) -> None:
    """Multiply each active expert by its tokens. An item is a share of one expert's panels."""
    weights = code.rows(I8)
    x = code.rows(I8)
    out = code.rows()
    ranges, order, _ = _routing(code, experts)
    x_step, out_step, groups, panels, shares = (code.integer() for _ in range(5))
    active_expert = ranges + code.item // shares * 3
    share = code.item % shares

    def source(index: Value) -> Pointer:
        return x[order[index] // chosen] + order[index] % chosen * x_step

    def store(index: Value, row: Value, total: Value) -> None:
        (out[order[index] // chosen] + (order[index] % chosen * out_step + row)).store(total)

    own_panels = panels * share // shares, panels * (share + 1) // shares
    matrix = weights[active_expert[0]]
    tiles = code.tiles(active_expert[1], active_expert[2], token_tiles)
    write_panels(code, layout, Share(matrix, groups, own_panels, source, store), tiles)


def combine(code: CpuCode, experts: int, chosen: int, width: int) -> None:
    """Add up a token's results from its experts, by their weights. An item is a token."""
    x = code.rows()
    out = code.rows()
    _, _, weights = _routing(code, experts)
    step = code.integer()
    for at, lanes in code.sweep(width, code.target.lanes):
        total = code.zeros(F32, lanes)
        for rank in range(chosen):
            total = (x[code.item] + (step * rank + at)).load(lanes).fma(weights[code.item * chosen + rank], total)
        (out[code.item] + at).store(total)
