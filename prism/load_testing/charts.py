"""The page's charts, as SVG."""

import io
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from prism.load_testing.objective import LATENCIES
from prism.load_testing.report import Level
from prism.load_testing.tables import number, seconds

# Okabe and Ito's colours, which stay apart for colour-blind readers.
BLUE, ORANGE, GREEN, RED, PINK = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "lines.markersize": 4,
    "figure.constrained_layout.use": True,
}
_WIDTH = 10
_GRAINS = 1000  # across a timeline, which bounds its size however long the test was
_MARKERS = {"kill": "X", "hang": "s", "cancel": "v", "deadline": "D", "slow": "o"}
_SPANS = {"queued": "#bbbbbb", "before first token": ORANGE, "streaming": BLUE, "hit by a fault": PINK, "failed": RED}
_styled = matplotlib.rc_context(_STYLE)


def _svg(figure: Figure) -> str:
    labelled = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    if labelled := {label: line for label, line in labelled.items() if not str(label).startswith("_")}:
        figure.legend(labelled.values(), map(str, labelled), loc="outside lower center", ncols=min(6, len(labelled)))
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _time_axis(axes: Axes, levels: list[Level], measure: str) -> None:
    """Logarithmic if that is what it takes to show both the usual and the stalls."""
    for limit in {verdict.limit for level in levels for verdict in level.objective if verdict.measure == measure}:
        axes.axhline(limit, color=RED, linewidth=1, linestyle=":", label="objective")
    usual = min((level.latency[measure].p50 for level in levels if measure in level.latency), default=0)
    if (high := axes.dataLim.ymax) > 20 * usual > 0:
        axes.set(yscale="log", ylim=(max(axes.dataLim.ymin, usual / 10) / 1.5, 1.5 * high))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 1000 * usual else (1,)))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.set_ylim(0, 1.08 * high if 0 < high < math.inf else 1)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: seconds(value)))
    axes.set_title(LATENCIES[measure])


def _panels() -> tuple[Figure, list[Axes]]:
    figure = Figure((_WIDTH, 3.1))
    return figure, list(figure.subplots(1, 3))


@_styled
def against_load(series: Mapping[str, list[Level]]) -> str:
    figure, (*latencies, flow) = _panels()
    every = [level for levels in series.values() for level in levels]
    for (name, levels), colour in zip(series.items(), (BLUE, ORANGE), strict=False):
        loads = [level.rate or level.sessions for level in levels]
        for axes, measure in zip(latencies, ("first_token", "gap"), strict=True):
            for statistic, style in (("p50", "o-"), ("p99", "^--"), ("max", "x:")):
                values = [getattr(level.latency.get(measure), statistic, math.nan) for level in levels]
                axes.plot(loads, values, style, color=colour, label=f"{name} {statistic}")
        flow.plot(loads, [level.tokens_per_sec for level in levels], "o-", color=colour)
        if any(level.objective for level in levels):
            good = [level.good_tokens_per_sec for level in levels]
            flow.plot(loads, good, "s-.", color=colour, markerfacecolor="white", label=f"{name} goodput")
    for axes, measure in zip(latencies, ("first_token", "gap"), strict=True):
        _time_axis(axes, every, measure)
    flow.set(title="Tokens a second", ylim=(0, 1.08 * flow.dataLim.ymax or 1))
    for axes in figure.axes:
        axes.set_xlabel(" or ".join(sorted({"requests/s" if level.rate else "sessions" for level in every})))
        axes.set_xlim(0, 1.08 * max(level.rate or level.sessions for level in every))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=not every[0].rate, steps=[1, 2, 4, 5, 10]))
    return _svg(figure)


@_styled
def distributions(series: Mapping[str, Level]) -> str:
    """The axis stretches the tail, where stalls are."""
    figure, panels = _panels()
    for axes, measure in zip(panels, ("first_token", "gap", "total"), strict=True):
        spreads = [level.latency.get(measure) for level in series.values()]
        for name, spread, colour in zip(series, spreads, (BLUE, ORANGE), strict=False):
            if spread:
                tail = [-math.log10(max(1 - rank / 100, 0.5 / spread.count)) for rank, _ in spread.curve]
                axes.plot(tail, [value for _, value in spread.curve], ".-", color=colour, label=name or "_")
        most = max((spread.count for spread in spreads if spread), default=1)
        ranks = [rank for rank in (0, 50, 90, 99, 99.9, 99.99) if rank != 50 or most < 2000]
        axes.set_xticks([-math.log10(1 - rank / 100) for rank in ranks], [f"{rank:g}" for rank in ranks])
        axes.set(xlim=(0, 1.04 * math.log10(max(2 * most, 10))), xlabel="percentile")
        _time_axis(axes, list(series.values()), measure)
    return _svg(figure)


def _spans(level: Level, grain: float) -> dict[str, list[tuple[float, float]]]:
    """The ends of every stretch of each colour, with NaN between them. Those closer than `grain` are joined."""
    spans: dict[str, list[tuple[float, float]]] = defaultdict(list)
    free, latest = 0.0, None
    for session, _, request in sorted(
        (request.session, index, request) for index, request in enumerate(level.requests) if request.session is not None
    ):
        first = request.total_secs if request.first_token_secs is None else request.first_token_secs
        offsets = [0, min(request.queue_secs, first), first, request.total_secs]
        whole = "failed" if request.failed or request.harmed else "hit by a fault" if request.fault else None
        # A request may have queued while its session was busy, which must not paint over that.
        moments = [max(request.due + offset, free if session == latest else 0) for offset in offsets]
        free, latest = moments[-1], session
        for name, start, end in zip(_SPANS, moments, moments[1:], strict=False):
            points, end = spans[whole or name], max(end, start + grain) if whole else end  # trouble must show
            if points and points[-2][1] == session and start - points[-2][0] < grain:
                points[-2] = end, session
            elif end - start > grain / 100:
                points += (start, session), (end, session), (math.nan, session)
    return spans


@_styled
def timeline(level: Level) -> str:
    lanes = 1 + max((request.session or 0 for request in level.requests), default=0)
    height = min(max(0.2 * lanes, 0.8), 6)
    figure = Figure((_WIDTH, height + 2.3))
    sessions, flow = figure.subplots(2, sharex=True, height_ratios=[height, 1])
    end = max((request.due + request.total_secs for request in level.requests), default=0)
    end = max(end, level.warmup_secs + level.measured_secs, 0.1)
    spans, thickness = _spans(level, end / _GRAINS), min(9, 0.7 * 72 * height / lanes)
    for name, colour in _SPANS.items():
        if points := spans[name]:
            sessions.plot(*zip(*points, strict=True), color=colour, lw=thickness, solid_capstyle="butt", label=name)
    for kind, marker in _MARKERS.items():
        if hits := [(fault.at, fault.session) for fault in level.faults if fault.kind == kind]:
            look = {"color": "black", "markeredgecolor": "white", "markersize": 8 if len(level.faults) < 100 else 5}
            sessions.plot(*zip(*hits, strict=True), marker, label=kind, **look)
    sessions.set(title="Sessions", ylim=(lanes - 0.3, -0.7))
    sessions.yaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    sessions.grid(False, axis="y")
    flow.plot(*zip(*level.throughput, strict=True), color=GREEN, drawstyle="steps-mid")
    flow.set(title="Tokens a second", xlabel="seconds; the warm-up and the drain are shaded", xlim=(0, end))
    flow.set_ylim(bottom=0)
    flow.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
    for axes in (sessions, flow):
        for start, stop in ((0, level.warmup_secs), (level.warmup_secs + level.measured_secs, end)):
            axes.axvspan(start, stop, color="#f1f1f1", linewidth=0, zorder=0)
    return _svg(figure)
