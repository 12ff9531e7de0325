"""What commands show people: notes, errors and progress on stderr, with no control code that came from outside."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner

from prism.status import Progress, ProgressCallback

_VISIBLE = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n"} | {ord("\r"): None}
_VISIBLE |= dict.fromkeys(range(0x7F, 0xA0), 0xFFFD)

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def use_utf8() -> None:
    """Read and write UTF-8 whatever the locale, since a model may say anything. A path's other bytes pass through."""
    streams = [(sys.stdin, "replace"), (sys.stdout, "surrogateescape"), (sys.stderr, "backslashreplace")]
    for stream, errors in streams:
        if isinstance(stream, io.TextIOWrapper):  # a closed one is None
            stream.reconfigure(encoding="utf-8", errors=errors)


def harmless(text: str) -> str:
    """Control characters as their pictures, so that a terminal shows them and does not obey them."""
    return text.translate(_VISIBLE)


def note(text: str) -> None:
    stderr.print(harmless(text), style="dim")


def complain(problem: object) -> None:
    stderr.print(harmless(f"prism: {problem}"), style="red")


@contextmanager
def progress_bars() -> Iterator[ProgressCallback]:
    """Bars on a terminal. A log gets one line for each file."""
    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.DownloadColumn()
    display = bars.Progress(*columns, bars.TimeElapsedColumn(), console=stderr)
    tasks: dict[str, bars.TaskID] = {}

    def show(step: Progress) -> None:
        title = harmless(f"Downloading {step.name}" if step.stage == "download" else f"Converting to {step.name}")
        if title not in tasks:
            tasks[title] = display.add_task(title)
            if not sys.stderr.isatty():
                note(title)
        display.update(tasks[title], completed=step.done, total=step.total or None, visible=step.done != step.total)

    if not sys.stderr.isatty():
        yield show
        return
    with Live(
        Group(Spinner("dots", "Loading the model"), display), console=stderr, transient=True, redirect_stdout=False
    ):
        yield show
