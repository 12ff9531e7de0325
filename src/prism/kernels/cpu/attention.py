"""Causal attention over a half-precision cache.

The cache is cut into blocks of positions. For each layer and KV head a block holds keys as (dimension, position) and
values as (position, dimension), so both products broadcast a scalar over a vector. Softmax runs block by block, and
blocks start at fixed positions, so a token's result does not depend on the chunk that it came in.
"""

import math
from collections.abc import Sequence
from functools import reduce

from prism.kernels.cpu.compiler import Step
from prism.kernels.cpu.dense import accumulate
from prism.kernels.cpu.rowwise import write_copy, write_norm
from prism.kernels.emit import F32, I16, I32, Pointer, Value
from prism.kernels.kernel import Rotation, rotary_turn
from prism.kernels.memory import round_up
from prism.kernels.operations import Heads
from prism.kernels.plan import CACHE_BLOCK

_QUERIES_IN_AN_ITEM = 48


def padded_size(heads: Heads) -> int:
    return round_up(heads.size, 16)


def head_halves(heads: Heads) -> int:
    """Half floats in one block of one KV head."""
    return CACHE_BLOCK * (heads.size + padded_size(heads))


def token_span(heads: Heads) -> int:
    return max(1, _QUERIES_IN_AN_ITEM // heads.group)


def _write_rotation(code: Step, head: Pointer, table: Pointer, position: Value, rotation: Rotation) -> None:
    pairs = rotation.pairs
    for at, lanes in code.sweep(pairs, code.target.lanes):
        cos, sin = rotary_turn(table + at, position, pairs, lanes)
        if rotation.neighbours:
            both = (head + 2 * at).load(2 * lanes)
            first, second = both.shuffle(range(0, 2 * lanes, 2)), both.shuffle(range(1, 2 * lanes, 2))
        else:
            first, second = (head + at).load(lanes), (head + at + pairs).load(lanes)
        first, second = first * cos - second * sin, first * sin + second * cos
        # Queries and keys meet only each other, so neighbours need not be interleaved again.
        (head + (2 * at if rotation.neighbours else at)).store(first)
        (head + (2 * at + lanes if rotation.neighbours else at + pairs)).store(second)


def remember(code: Step, heads: Heads, rotation: Rotation, has_keys: bool, ahead: int) -> None:
    """Norm and rotate queries in place, and likewise cache keys and values. An item is a KV head of a span."""
    q, k, v, cache = code.rows(), code.rows(), code.rows(), code.rows(I16)
    table, q_weight, k_weight = code.array(), code.array(), code.array()
    kv_head, first, size = code.item % heads.keys, code.item // heads.keys * token_span(heads), heads.size

    key, normed_value = code.stack(F32, size), code.stack(F32, size)

    def place(head: Pointer, weight: Pointer, out: Pointer, position: Value) -> None:
        if rotation.norm_epsilon is not None:
            write_norm(code, head, weight, out, size, rotation.norm_epsilon)
        elif out is not head:
            write_copy(code, head, out, size)
        _write_rotation(code, out, table, position, rotation)

    with code.loop(first, (first + token_span(heads)).min(code.tokens)) as token:
        position = code.start + token
        with code.loop(kv_head * heads.group, (kv_head + 1) * heads.group) as head:
            place(query := q[token] + head * size, q_weight, query, position + ahead)
        if not has_keys:
            return
        place(k[token] + kv_head * size, k_weight, key, position)
        value = v[token] + kv_head * size
        if heads.norm_values and rotation.norm_epsilon is not None:
            write_norm(code, value, None, value := normed_value, size, rotation.norm_epsilon)
        block, offset = cache[position // CACHE_BLOCK] + kv_head * head_halves(heads), position % CACHE_BLOCK
        for at, lanes in code.sweep(size, code.target.lanes):
            halves = code.to_half((key + at).load(lanes))
            for lane in range(lanes):
                block[(at + lane) * CACHE_BLOCK + offset] = halves.shuffle([lane])
            row = block + (size * CACHE_BLOCK + offset * padded_size(heads))
            (row + at).store(code.to_half((value + at).load(lanes)))


def _write_product(
    code: Step,
    matrix: Pointer,
    shape: tuple[Value | int, int],
    scalars: Sequence[Pointer],
    out: Sequence[Pointer],
    keep: Sequence[Value] | None,
    ahead: Value | None,
) -> None:
    """out[r] = keep[r] * out[r] + scalars[r] . matrix, for a half-precision matrix of `shape`.

    The matrix that lies `ahead` of this one is fetched meanwhile.
    """
    (count, width), lanes = shape, code.target.lanes
    vectors = min(8, 1 << ((code.target.registers * 3 // 4 // len(out)).bit_length() - 1))
    for at, piece in code.sweep(width, vectors * lanes):
        places = [[row + (at + offset) for offset in range(0, piece, lanes)] for row in out]
        start = [
            [place.load(lanes) * keep[index] if keep else code.zeros(F32, lanes) for place in row]
            for index, row in enumerate(places)
        ]

        def row_of(index: Value, at: Value = at, piece: int = piece) -> list[Value]:
            row = matrix + (index * width + at)
            if ahead is not None:
                for line in range(0, piece, 32):
                    code.prefetch(row + (ahead + line), level=2)
            return [code.from_half((row + offset).load(lanes)) for offset in range(0, piece, lanes)]

        for row, sums in zip(places, accumulate(code, start, count, scalars, row_of), strict=True):
            for place, total in zip(row, sums, strict=True):
                place.store(total)


def _write_softmax(code: Step, scores: Pointer, visible: Value, peak: Pointer, mass: Pointer, heads: Heads) -> Value:
    """Turn a block's scores into weights, and give the factor by which the earlier blocks' weights shrink."""
    lanes, offsets = code.target.lanes, range(0, CACHE_BLOCK, code.target.lanes)
    scaled = []
    for at in offsets:
        age = visible.to(I32) - code.constant(I32, range(at, at + lanes))  # 1 for the query's own position
        seen = (age > 0) & (age <= heads.window) if heads.window else age > 0
        scaled.append(((scores + at).load(lanes) * heads.scale).where(seen, -math.inf))
    highest = reduce(Value.max, scaled).fold(Value.max).max(peak.load())
    weights = [(score - highest).exp() for score in scaled]
    for at, weight in zip(offsets, weights, strict=True):
        (scores + at).store(weight)
    shrink = (peak.load() - highest).exp()
    peak.store(highest)
    mass.store(mass.load(lanes).fma(shrink, reduce(Value.__add__, weights)))
    return shrink


def attend(code: Step, heads: Heads, one_token: bool) -> None:
    """An item is a KV head with all its query heads, for a span of tokens, so a block is read once for them all."""
    q, cache, out = code.rows(), code.rows(I16), code.rows()
    lanes, size, padded, span = code.target.lanes, heads.size, padded_size(heads), token_span(heads)
    spans = (code.tokens + span - 1) // span
    # One token's queries fit a tile or two exactly, and it waits on memory rather than on arithmetic.
    tiles = sorted({min(heads.group, 6), heads.group % 6} - {0}, reverse=True) if one_token else [6, 2, 1]
    ahead = cache.stride if one_token else None
    kv_head, first = code.item % heads.keys, (spans - 1 - code.item // heads.keys) * span  # the longest go first
    tokens = (code.tokens - first).min(span)
    queries, most = tokens * heads.group, span * heads.group
    sums, masses, peaks = code.stack(F32, most * padded), code.stack(F32, most * lanes), code.stack(F32, most)
    scores, shrinks = code.stack(F32, tiles[0] * CACHE_BLOCK), code.stack(F32, tiles[0])

    def token(query: Value) -> Value:
        return first + query // heads.group

    def column(query: Value) -> Value:
        return (kv_head * heads.group + query % heads.group) * size

    with code.loop(0, queries) as query:
        peaks[query] = -3e38  # finite, so that a block outside the window changes nothing
        (masses + query * lanes).store(code.zeros(F32, lanes))
        for at in range(0, padded, lanes):
            (sums + (query * padded + at)).store(code.zeros(F32, lanes))
    oldest = (code.start + first + 1 - heads.window).max(0) // CACHE_BLOCK * CACHE_BLOCK if heads.window else 0
    with code.loop(oldest, code.start + first + tokens, CACHE_BLOCK) as position:
        keys = cache[position // CACHE_BLOCK] + kv_head * head_halves(heads)
        seen = code.start + 1 - position
        for query, count in code.tiles(0, queries, tiles):
            tile, rows = [query + index for index in range(count)], [scores + i * CACHE_BLOCK for i in range(count)]
            filled = (seen + token(tile[-1])).min(CACHE_BLOCK)
            with code.when(filled > 0):
                sources = [q[token(r)] + column(r) for r in tile]
                _write_product(code, keys, (size, CACHE_BLOCK), sources, rows, None, ahead)
                with code.loop(query, query + count) as r:
                    row = scores + (r - query) * CACHE_BLOCK
                    shrinks[r - query] = _write_softmax(
                        code, row, seen + token(r), peaks + r, masses + r * lanes, heads
                    )
                keep, totals = [shrinks[index] for index in range(count)], [sums + r * padded for r in tile]
                _write_product(code, keys + size * CACHE_BLOCK, (filled, padded), rows, totals, keep, ahead)
    with code.loop(0, queries) as query:
        factor = 1 / (masses + query * lanes).load(lanes).sum()
        for offset, piece in code.sweep(size, lanes):
            (out[token(query)] + (column(query) + offset)).store(
                (sums + (query * padded + offset)).load(piece) * factor
            )
