"""A report in tables, for the terminal and the page alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prism.load_testing.formatting import MISSING, Formatter, duration, mebibytes, number, optional, percentage
from prism.load_testing.objective import LATENCIES
from prism.load_testing.report import Level, Report, Spread, Verdict

_STATISTICS = ("mean", "p50", "p90", "p99", "max")
_MEMORY_LABELS = {"session": "A session's memory", "cache": "Its KV cache"}
_FAULT_TIME_LABELS = {"notice": "noticed", "stop": "stopped", "recover": "recovered"}
_OBJECTIVE_MARKS = {None: "", True: " \N{CHECK MARK}", False: " \N{BALLOT X}"}
_OVERVIEW_LATENCIES = {
    "First\ntoken\np50": ("first_token", "p50"),
    "First\ntoken\np99": ("first_token", "p99"),
    "Gap\np99": ("gap", "p99"),
    "Gap\nmax": ("gap", "max"),
}


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are ready to show."""

    header: list[str]
    rows: list[list[str]]
    numeric: bool = True
    """Whether the columns after the first hold figures, which line up on the right."""


def _statistic(spreads: Mapping[str, Spread], measure: str, statistic: str) -> float | None:
    return getattr(spreads[measure], statistic) if measure in spreads else None


def _overview_row(level: Level) -> list[str]:
    latencies = [_statistic(level.latency, measure, statistic) for measure, statistic in _OVERVIEW_LATENCIES.values()]
    return [
        level.load + _OBJECTIVE_MARKS[level.objective_met],
        f"{level.outcomes.get('ok', 0):,}",
        f"{sum(level.errors.values()):,}",
        number(level.tokens_per_sec),
        number(level.good_tokens_per_sec),
        *(optional(latency, duration) for latency in latencies),
    ]


def overview(levels: list[Level]) -> TextTable:
    """The main figures, with a row for each level."""
    header = ["Load", "Done", "Errors", "Tokens/s", "Goodput", *_OVERVIEW_LATENCIES]
    return TextTable(header, [_overview_row(level) for level in levels])


def _verdict_row(verdict: Verdict) -> list[str]:
    formatter: Formatter
    if verdict.measure == "errors":
        label = "Errors"
        formatter = percentage
    else:
        rank = "max" if verdict.percentile == 100 else f"p{verdict.percentile:g}"
        label = f"{LATENCIES[verdict.measure]}, {rank}"
        formatter = duration
    return [label, formatter(verdict.limit), optional(verdict.value, formatter), "met" if verdict.met else "MISSED"]


def _spread_rows(spreads: Mapping[str, Spread], labels: Mapping[str, str], formatter: Formatter) -> list[list[str]]:
    rows = []
    for measure, label in labels.items():
        if spread := spreads.get(measure):
            cells = [formatter(getattr(spread, statistic)) for statistic in _STATISTICS]
            rows.append([label, f"{spread.count:,}", *cells])
    return rows


def details(level: Level) -> list[TextTable]:
    """A level's verdicts, measures, fault times and errors. A table that would have no rows is left out."""
    measures = _spread_rows(level.latency, LATENCIES, duration)
    measures += _spread_rows(level.tokens, {name: f"{name.title()} tokens" for name in level.tokens}, number)
    measures += _spread_rows(level.memory, _MEMORY_LABELS, mebibytes)
    fault_times = []
    for kind, spreads in level.fault_times.items():
        labels = {name: f"{kind}: {label}" for name, label in _FAULT_TIME_LABELS.items()}
        fault_times += _spread_rows(spreads, labels, duration)
    errors = [[kind, f"{level.errors.get(kind, 0):,}", message] for kind, message in level.error_examples.items()]
    tables = [
        TextTable(
            ["Objective", "Limit", "Measured", "Verdict"], [_verdict_row(verdict) for verdict in level.objective]
        ),
        TextTable(["Measure", "Count", *_STATISTICS], measures),
        TextTable(["After a fault", "Count", *_STATISTICS], fault_times),
        TextTable(["Error", "Count", "The first"], errors, numeric=False),
    ]
    return [table for table in tables if table.rows]


def comparable_levels(first: Report, second: Report) -> list[tuple[Level, Level]]:
    """The pairs of levels that have the same load. If there are none, it is the heaviest level of each report."""
    if not first.levels or not second.levels:
        return []
    same_load = [(a, b) for a in first.levels for b in second.levels if a.load == b.load]
    return same_load or [(first.levels[-1], second.levels[-1])]


def _compared_figures(level: Level) -> dict[str, tuple[float | None, Formatter]]:
    figures: dict[str, tuple[float | None, Formatter]] = {
        "Requests done": (level.outcomes.get("ok", 0), number),
        "Errors": (sum(level.errors.values()), number),
        "Requests/s": (level.requests_per_sec, number),
        "Tokens/s": (level.tokens_per_sec, number),
        "Goodput, tokens/s": (level.good_tokens_per_sec, number),
    }
    for measure in ("queue", "first_token", "gap", "total"):
        for statistic in ("p50", "p99", "max"):
            figures[f"{LATENCIES[measure]}, {statistic}"] = (_statistic(level.latency, measure, statistic), duration)
    return figures | {
        "Fairness": (level.fairness, number),
        "Prompt tokens, mean": (_statistic(level.tokens, "prompt", "mean"), number),
        "Generated tokens, mean": (_statistic(level.tokens, "generated", "mean"), number),
        "A session's memory, p50": (_statistic(level.memory, "session", "p50"), mebibytes),
        "Faults injected": (len(level.faults), number),
        "Bystanders harmed": (sum(record.harmed for record in level.requests), number),
    }


def side_by_side(first: Level, second: Level) -> TextTable:
    """The figures of two levels, as A and B, and their ratios."""
    second_figures = _compared_figures(second)
    rows = []
    for label, (a, formatter) in _compared_figures(first).items():
        b, _ = second_figures[label]
        ratio = f"{b / a:,.2f}" if a and b is not None else MISSING
        rows.append([label, optional(a, formatter), optional(b, formatter), ratio])
    load = first.load if first.load == second.load else f"{first.load} against {second.load}"
    return TextTable([load, "A", "B", "B/A"], rows)


def _settings_of(report: Report) -> dict[str, Any]:
    return {"started": report.started} | report.target | report.plan | report.machine


def settings(reports: Mapping[str, Report]) -> TextTable:
    """What each report was made with. A setting that none of them has a value for is left out."""
    columns = [_settings_of(report) for report in reports.values()]
    rows = []
    for setting in dict.fromkeys(setting for column in columns for setting in column):
        values = [column.get(setting) for column in columns]
        cells = [MISSING if value in (None, "") else str(value) for value in values]
        if any(cell != MISSING for cell in cells):
            rows.append([setting, *cells])
    return TextTable(["Setting", *(name or "Value" for name in reports)], rows, numeric=False)
