"""What `prism load` shows: its progress on stderr, and its findings on stdout."""

from bisect import bisect
from collections import Counter
from itertools import pairwise
from time import perf_counter

import anyio
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from prism.cli.terminal import harmless, note, stderr
from prism.load_testing import tables
from prism.load_testing.driver import Driver
from prism.load_testing.objective import percentiles
from prism.load_testing.report import Report, load_name
from prism.load_testing.target import Call
from prism.load_testing.tester import LoadTest

_RECENT_SECONDS = 5
_SAMPLED_GAPS = 2000  # drawing happens between tokens, so it must be brief
_LOOKS = {"streaming": "green", "waiting": "yellow", "idle": "dim", "hit": "magenta", "failed": "red"}
_SIGNS = dict(zip(_LOOKS, "●○·✕!", strict=True))

stdout = Console(markup=False, highlight=False, emoji=False)


def _printable(text: str) -> str:
    return harmless(text).encode(stdout.encoding, "replace").decode(stdout.encoding)


def _table(table: tables.Table) -> Padding:
    first, *others = table.header
    columns = [Column(name, justify="right" if table.figures else "left", overflow="fold") for name in others]
    drawn = Table(
        Column(first, no_wrap=True),
        *columns,
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        padding=(0, 0, 0, 1),
    )
    for row in table.rows:
        drawn.add_row(*map(_printable, row))
    return Padding(drawn, (0, 0, 1, 0), expand=False)


def _state(call: Call) -> str:
    if call.ended:
        return "failed" if call.request.failed else "idle"
    return "hit" if not call.request.undisturbed else "streaming" if call.heard else "waiting"


def _tail(values: list[float]) -> str:
    shown = map(tables.seconds, percentiles(values, (50, 99, 100))) if values else [tables.NONE] * 3
    return "p50 {:>8}   p99 {:>8}   max {:>8}".format(*shown)


def _bar(label: str, done: float, total: float, unit: str) -> Table:
    row = Table.grid(padding=(0, 1))
    row.add_row(label, ProgressBar(total, done, width=30), f"{min(done, total):.0f}/{total:.0f} {unit}")
    return row


class _Progress:
    """Of one level. It keeps only the recent calls, so drawing takes no longer as the level goes on."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self._seen = driver, 0
        self._recent: list[Call] = []
        self._earlier: Counter[str] = Counter()

    def _catch_up(self, since: float) -> list[Call]:
        calls, self._seen = self._recent + self.driver.calls[self._seen :], len(self.driver.calls)
        self._earlier.update(call.request.outcome for call in calls if call.ended and call.ended <= since)
        self._recent = [call for call in calls if not call.ended or call.ended > since]
        return self._recent

    def draw(self) -> Group:
        driver, now = self.driver, perf_counter()
        recent = self._catch_up(since := max(now - _RECENT_SECONDS, driver.began))
        outcomes = self._earlier + Counter(call.request.outcome for call in recent if call.ended)
        outcomes += Counter({"behind schedule": driver.backlog})
        states = [_state(call) for _, call in sorted(driver.latest.items())]
        pieces = sum(len(call.heard) - bisect(call.heard, since) for call in recent)
        calls = [call for call in recent if call.heard and call.request.undisturbed]
        each = 2 + _SAMPLED_GAPS // max(len(calls), 1)
        phase = "warming up" if driver.now < driver.warmup else "measuring" if driver.now < driver.end else "draining"
        grid = Table.grid(padding=(0, 2))
        grid.add_row("Sessions", Text.assemble(*((_SIGNS[state], _LOOKS[state]) for state in states[:256])))
        grid.add_row("", "   ".join(f"{_SIGNS[state]} {states.count(state)} {state}" for state in _LOOKS), style="dim")
        grid.add_row("Requests", "   ".join(f"{count:,} {name}" for name, count in outcomes.most_common()))
        grid.add_row("Tokens/s", tables.number(pieces / (now - since)))
        grid.add_row("First token", _tail([call.heard[0] - call.due for call in calls]))
        grid.add_row("Gap", _tail([b - a for call in calls for a, b in pairwise(call.heard[-each:])]))
        if faults := driver.injector.faults:
            grid.add_row("Faults", f"{len(faults):,}; the last was a {faults[-1].kind} in session {faults[-1].session}")
        return Group(_bar(f"{load_name(driver.sessions, driver.rate)}, {phase}", driver.now, driver.end, "s"), grid)


async def _watch_live(test: LoadTest) -> None:
    progress = None
    with Live(console=stderr, transient=True, auto_refresh=False, redirect_stdout=False) as live:
        while True:
            parts: list[RenderableType] = [_table(tables.overview(test.levels))] if test.levels else []
            if test.solo:
                parts.append(_bar("Playing again alone", test.solo.done, test.solo.total, "conversations"))
            elif test.driver:
                progress = progress if progress and progress.driver is test.driver else _Progress(test.driver)
                parts.append(progress.draw())
            live.update(Group(*parts, Text("Ctrl-C stops, and writes the report.", "dim")), refresh=True)
            await anyio.sleep(1 if test.driver else 0.1)


async def watch(test: LoadTest) -> None:
    """A live view on a terminal. A log gets a line for each stage."""
    if stderr.is_terminal:
        await _watch_live(test)
    told = None
    while True:
        if test.driver and (stage := test.solo or test.driver) is not told:
            load, told = load_name(test.driver.sessions, test.driver.rate), stage
            note(f"Playing {test.solo.total} conversations again alone" if test.solo else f"Holding {load}")
        await anyio.sleep(0.2)


def _findings(report: Report, name: str = "") -> None:
    verdict, *rest = map(_printable, tables.findings(report))
    stdout.print(_printable(name + tables.title(report)), style="bold", soft_wrap=True)
    stdout.print(verdict, style="green" if report.passed else "red", soft_wrap=True)
    for line in rest:
        stdout.print(line, soft_wrap=True)


def show(report: Report) -> None:
    """The details are those of the level that the verdict rests on."""
    if report.levels:
        missed = [level for level in report.levels if level.objective_met is False]
        level = missed[0] if missed else report.levels[-1]
        stdout.print(_table(tables.overview(report.levels)))
        stdout.print(_printable(f"{level.load}. {tables.summary(level)}\n"))
        stdout.print(*map(_table, tables.details(level)))
    _findings(report)


def show_both(first: Report, second: Report) -> None:
    _findings(first, "A: ")
    _findings(second, "B: ")
    stdout.line()
    for one, other in tables.pairs(first, second):
        stdout.print(_table(tables.side_by_side(one, other)))
