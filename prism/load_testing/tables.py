"""A report in words and tables, for the terminal and the page alike."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from prism.load_testing.objective import LATENCIES
from prism.load_testing.report import Level, Report, Spread, Verdict

NONE = "\N{EN DASH}"
_SATURATED = 0.8
_STATISTICS = ("mean", "p50", "p90", "p99", "max")
_SIZES = {"session": "A session's memory", "cache": "Its KV cache"}
_FAULT_TIMES = {"notice": "noticed", "stop": "stopped", "recover": "recovered"}


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    figures: bool = True  # so that they line up on the right


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.{3 if value >= 1 else 2}g}" if value >= 0.001 else "0"


def seconds(value: float) -> str:
    return f"{number(value)} s" if value >= 0.9995 else f"{number(1000 * value)} ms"


def _size(value: float) -> str:
    return f"{number(value / 2**20)} MiB"


def _share(value: float) -> str:
    return f"{number(100 * value)}%"


def _shown(value: float | None, unit: Callable[[float], str]) -> str:
    return NONE if value is None else unit(value)


def _of(spreads: Mapping[str, Spread], name: str, statistic: str) -> float | None:
    return getattr(spreads.get(name), statistic, None)


def title(report: Report) -> str:
    model = str(report.target.get("model", "no model")).rstrip("/").rpartition("/")[2]
    return f"{model} at {report.target['url']}" if "url" in report.target else model


def findings(report: Report) -> list[str]:
    lines = ["Passed." if report.passed else f"Failed: {'; '.join(report.problems)}."]
    if errors := sum((Counter(level.errors) for level in report.levels), Counter[str]()):
        lines.append(f"Errors: {', '.join(f'{count:,} {kind}' for kind, count in errors.most_common())}.")
    if report.most_sessions is not None and (report.plan.get("search") or len(report.levels) > 1):
        limit = ", the most that were tried" * any(level.objective_met for level in report.levels[-1:])
        lines.append(f"Most sessions that meet the objective: {report.most_sessions}{limit}.")
    if report.plan.get("faults"):
        lines.append(f"Faults injected: {report.faults_injected:,}. Bystanders harmed: {report.bystanders_harmed:,}.")
    if report.plan.get("faults") or report.replies_checked:
        checked, different = report.replies_checked, report.replies_different
        lines.append(f"Replies checked against a solo run: {checked:,}. Different: {different:,}.")
    if not report.reproducible:
        lines.append(
            "This server's replies change under load even with no faults, so a difference is not counted as harm."
        )
    for level in report.levels:
        if level.tester_cpu > _SATURATED:
            lines.append(
                f"At {level.load}, the tester took {_share(level.tester_cpu)} of a core, and may be the limit."
            )
        if level.rate and any(request.session == level.sessions - 1 for request in level.requests):
            lines.append(
                f"At {level.load}, --sessions {level.sessions} was reached, so requests may have waited for one."
            )
        if not level.outcomes and not report.interrupted:
            lines.append(f"At {level.load}, no request began after the warm-up. Try a longer --duration.")
        if (count := level.outcomes.get("unfinished")) and not report.interrupted:
            lines.append(f"At {level.load}, requests left unfinished after the drain: {count:,}.")
    return lines


def overview(levels: list[Level]) -> Table:
    header = ["Load", "Done", "Errors", "Tokens/s", "Goodput", "First\ntoken\np50", "First\ntoken\np99", "Gap\np99"]
    rows = [
        [
            level.load + {None: "", True: " \N{CHECK MARK}", False: " \N{BALLOT X}"}[level.objective_met],
            f"{level.outcomes.get('ok', 0):,}",
            f"{sum(level.errors.values()):,}",
            number(level.tokens_per_sec),
            number(level.good_tokens_per_sec),
            *(
                _shown(_of(level.latency, *cell), seconds)
                for cell in (("first_token", "p50"), ("first_token", "p99"), ("gap", "p99"), ("gap", "max"))
            ),
        ]
        for level in levels
    ]
    return Table([*header, "Gap\nmax"], rows)


def _verdict(verdict: Verdict) -> list[str]:
    rank = "max" if verdict.percentile == 100 else f"p{verdict.percentile:g}"
    name, unit = (
        ("Errors", _share) if verdict.measure == "errors" else (f"{LATENCIES[verdict.measure]}, {rank}", seconds)
    )
    return [name, unit(verdict.limit), _shown(verdict.value, unit), "met" if verdict.met else "MISSED"]


def _rows(spreads: Mapping[str, Spread], names: Mapping[str, str], unit: Callable[[float], str]) -> list[list[str]]:
    return [
        [name, f"{spreads[key].count:,}", *(unit(getattr(spreads[key], statistic)) for statistic in _STATISTICS)]
        for key, name in names.items()
        if key in spreads
    ]


def summary(level: Level) -> str:
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in sorted(level.outcomes.items())) or "none"
    good = f", and {number(level.good_requests_per_sec)} within the objective" * bool(level.objective)
    return (
        f"Requests in {seconds(level.measured_secs)}: {outcomes}. Finished a second: {number(level.requests_per_sec)}"
        f"{good}. Fairness: {_shown(level.fairness, number)}. The tester took {_share(level.tester_cpu)} of a core."
    )


def details(level: Level) -> list[Table]:
    measures = _rows(level.latency, LATENCIES, seconds)
    measures += _rows(level.tokens, {name: f"{name.title()} tokens" for name in level.tokens}, number)
    measures += _rows(level.memory, _SIZES, _size)
    faults = [
        row
        for kind, spreads in level.fault_times.items()
        for row in _rows(spreads, {key: f"{kind}: {name}" for key, name in _FAULT_TIMES.items()}, seconds)
    ]
    errors = [[kind, f"{level.errors.get(kind, 0):,}", text] for kind, text in level.error_examples.items()]
    tables = [
        Table(["Objective", "Limit", "Measured", "Verdict"], list(map(_verdict, level.objective))),
        Table(["Measure", "Count", *_STATISTICS], measures),
        Table(["After a fault", "Count", *_STATISTICS], faults),
        Table(["Error", "Count", "The first"], errors, figures=False),
    ]
    return [table for table in tables if table.rows]


def _figures(level: Level) -> dict[str, tuple[float | None, Callable[[float], str]]]:
    figures: dict[str, tuple[float | None, Callable[[float], str]]] = {
        "Requests done": (level.outcomes.get("ok", 0), number),
        "Errors": (sum(level.errors.values()), number),
        "Requests/s": (level.requests_per_sec, number),
        "Tokens/s": (level.tokens_per_sec, number),
        "Goodput, tokens/s": (level.good_tokens_per_sec, number),
    }
    for name in ("queue", "first_token", "gap", "total"):
        for statistic in ("p50", "p99", "max"):
            figures[f"{LATENCIES[name]}, {statistic}"] = _of(level.latency, name, statistic), seconds
    return figures | {
        "Fairness": (level.fairness, number),
        "Prompt tokens, mean": (_of(level.tokens, "prompt", "mean"), number),
        "Generated tokens, mean": (_of(level.tokens, "generated", "mean"), number),
        "A session's memory, p50": (_of(level.memory, "session", "p50"), _size),
        "Faults injected": (len(level.faults), number),
        "Bystanders harmed": (sum(request.harmed for request in level.requests), number),
    }


def pairs(first: Report, second: Report) -> list[tuple[Level, Level]]:
    """The loads that both held. If there are none, the heaviest of each."""
    same = [(one, other) for one in first.levels for other in second.levels if one.load == other.load]
    return same or list(zip(first.levels[-1:], second.levels[-1:], strict=False))


def side_by_side(one: Level, other: Level) -> Table:
    rows = [
        [name, _shown(a, unit), _shown(b, unit), _shown(b / a if a and b is not None else None, "{:,.2f}".format)]
        for (name, (a, unit)), (b, _) in zip(_figures(one).items(), _figures(other).values(), strict=True)
    ]
    return Table([one.load if one.load == other.load else f"{one.load} against {other.load}", "A", "B", "B/A"], rows)


def settings(reports: Mapping[str, Report]) -> Table:
    facts: list[dict[str, Any]] = [
        {"started": report.started} | report.target | report.plan | report.machine for report in reports.values()
    ]
    rows = [
        [name, *(NONE if own.get(name) in (None, "") else str(own[name]) for own in facts)]
        for name in {name: None for own in facts for name in own}
    ]
    return Table(
        ["Setting", *(name or "Value" for name in reports)], [row for row in rows if {*row[1:]} != {NONE}], False
    )
