"""The kernels that read a matrix, in any layout."""

from collections.abc import Iterator

from prism.kernels.cpu.compiler import CpuCode
from prism.kernels.cpu.division import batch_shares, panel_range
from prism.kernels.cpu.layout import BatchKernel, PanelLayout, Share
from prism.kernels.emit import F32, I8, I32, Value

SPAN = 48
"""The tokens in one item of a product, unless a batch kernel says otherwise."""

_TURN_BYTES = 512  # from one stream, before the next has its turn


def _batched_tokens(code: CpuCode, batch: BatchKernel) -> Value:
    """How many of the pass's first tokens go to the batch kernel: all, or all but a rest too small for it."""
    rest = code.tokens % batch.span
    return code.tokens.where(rest >= batch.least, code.tokens - rest)


def prepare(code: CpuCode, layout: PanelLayout, batch: BatchKernel | None) -> None:
    """Turn activations into what the layout's products read. An item is a share of one token's groups."""
    x = code.rows()
    out = code.rows(I8)
    groups = code.integer()
    shares = code.integer()
    token = code.item // shares
    share = code.item % shares

    def write(reader: PanelLayout | BatchKernel) -> None:
        with code.loop(groups * share // shares, groups * (share + 1) // shares) as group:
            reader.write_prepare(code, x[token], group, out[token] + group * reader.prepared_bytes)

    if batch:
        with code.when(token < _batched_tokens(code, batch)):
            write(batch)
            code.finish(0)
    write(layout)


def write_panels(code: CpuCode, layout: PanelLayout, share: Share, tiles: Iterator[tuple[Value, int]]) -> None:
    """A share's panels times tiles of inputs, one panel after another."""
    rows = layout.panel_rows
    lanes = code.target.lanes
    groups = share.groups
    panels = share.panels
    for first, count in tiles:
        most_streams = code.target.streams if count == 1 else 1
        inputs = [share.source(first + offset) for offset in range(count)]
        totals = code.escaped(F32, most_streams * count * rows)
        apart = (panels[1] - panels[0] + most_streams - 1) // most_streams
        turn = code.value(-(-_TURN_BYTES // layout.group_bytes)) if most_streams > 1 else groups
        with code.loop(panels[0], panels[0] + apart) as lowest:
            streams = (panels[1] - lowest + apart - 1) // apart if most_streams > 1 else code.value(1)
            with code.loop(0, streams * (count * rows), lanes) as at:
                (totals + at).store(code.zeros(F32, lanes))
            with code.loop(0, groups, turn) as group, code.loop(0, streams) as stream:
                panel = share.weights + (lowest + stream * apart) * groups * layout.group_bytes
                layout.write_tile(
                    code, panel, (group, (group + turn).min(groups)), inputs, totals + stream * (count * rows)
                )
            with code.loop(0, streams) as stream, code.loop(0, count) as token:
                sums = totals + (stream * count + token) * rows
                for row in range(0, rows, lanes):
                    share.store(first + token, (lowest + stream * apart) * rows + row, (sums + row).load(lanes))


def multiply(code: CpuCode, layout: PanelLayout, token_tiles: tuple[int, ...], batch: BatchKernel | None) -> None:
    """matrix . x + bias + residual. An item is a share of the panels times a span of tokens."""
    weights = code.array(I8)
    x = code.rows(I8)
    bias = code.array()
    residual = code.rows()
    out = code.rows()
    groups, panels, shares, in_a_round, fewest_shares, threads = (code.integer() for _ in range(6))
    span = batch.span if batch else SPAN
    spans = (code.tokens + span - 1) // span
    number = code.item // spans
    first = code.item % spans * span
    end = (first + span).min(code.tokens)

    def store(token: Value, row: Value, total: Value) -> None:
        (out[token] + row).store(total + ((bias + row).load(total.lanes) + (residual[token] + row).load(total.lanes)))

    def share_of(count: Value, in_a_round: Value) -> Share:
        return Share(weights, groups, panel_range(panels, number, count, in_a_round), x.__getitem__, store)

    if batch:
        batched = _batched_tokens(code, batch)
        with code.when(first < batched):
            used = batch_shares(code, (batched + span - 1) // span, fewest_shares, shares, threads)
            with code.when(number < used):
                batch.write(code, share_of(used, used), first, end - first)
            code.finish(0)
    write_panels(code, layout, share_of(shares, in_a_round), code.tiles(first, end, token_tiles))


def embed(code: CpuCode, layout: PanelLayout) -> None:
    """Decode a token's row of a packed matrix, so that tied embeddings are in memory once. An item is a token."""
    weights = code.array(I8)
    ids = code.array(I32)
    out = code.rows()
    groups = code.integer()
    row = ids[code.item].to(groups.element)
    panel = weights + row // layout.panel_rows * groups * layout.group_bytes
    with code.loop(0, groups) as group:
        layout.write_decode(code, panel + group * layout.group_bytes, row % layout.panel_rows, group, out[code.item])
