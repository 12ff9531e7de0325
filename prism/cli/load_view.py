"""What `prism load` prints on stdout when it has a report."""

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table

from prism.cli.terminal import harmless
from prism.load_testing import findings, tables
from prism.load_testing.report import Report

_stdout = Console(markup=False, highlight=False, emoji=False)


def _printable(text: str) -> str:
    """A report may quote a server, so its text may hold control codes and characters that stdout cannot encode."""
    return harmless(text).encode(_stdout.encoding, "replace").decode(_stdout.encoding)


def draw_table(table: tables.TextTable) -> Padding:
    """Lay out a table for the terminal, with a blank line after it."""
    first, *others = table.header
    columns = [Column(name, justify="right" if table.numeric else "left", overflow="fold") for name in others]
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


def _print_findings(report: Report, prefix: str = "") -> None:
    verdict, *rest = map(_printable, findings.findings(report))
    _stdout.print(_printable(prefix + findings.title(report)), style="bold", soft_wrap=True)
    _stdout.print(verdict, style="green" if report.passed else "red", soft_wrap=True)
    for line in rest:
        _stdout.print(line, soft_wrap=True)


def print_report(report: Report) -> None:
    """Print a report, with the details of the first level that missed the objective, or else of the heaviest."""
    if report.levels:
        missed = [level for level in report.levels if level.objective_met is False]
        detailed = missed[0] if missed else report.levels[-1]
        _stdout.print(draw_table(tables.overview(report.levels)))
        _stdout.print(_printable(f"{detailed.load}. {findings.level_summary(detailed)}\n"))
        _stdout.print(*map(draw_table, tables.details(detailed)))
    _print_findings(report)


def print_comparison(first: Report, second: Report) -> None:
    """Print two reports side by side."""
    _print_findings(first, "A: ")
    _print_findings(second, "B: ")
    _stdout.line()
    for first_level, second_level in tables.comparable_levels(first, second):
        _stdout.print(draw_table(tables.side_by_side(first_level, second_level)))
