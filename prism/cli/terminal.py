"""What commands show people: notes, errors and progress on stderr, with no control code that came from outside."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner

from prism.status import Progress, ProgressCallback

_CONTROL_PICTURES = 0x2400  # Unicode has a picture for each of the first 32 control characters, from here on
_REPLACEMENTS: dict[int, int | None] = {code: _CONTROL_PICTURES + code for code in range(32) if chr(code) not in "\t\n"}
_REPLACEMENTS[ord("\r")] = None
_REPLACEMENTS.update(dict.fromkeys(range(0x7F, 0xA0), ord("\N{REPLACEMENT CHARACTER}")))

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def use_utf8() -> None:
    """Read and write UTF-8 whatever the locale, since a model may say anything. A path's other bytes pass through."""
    streams = [(sys.stdin, "replace"), (sys.stdout, "surrogateescape"), (sys.stderr, "backslashreplace")]
    for stream, errors in streams:
        if isinstance(stream, io.TextIOWrapper):  # a closed one is None
            stream.reconfigure(encoding="utf-8", errors=errors)


def harmless(text: str) -> str:
    """Replace control characters with their pictures, so that a terminal shows them and does not obey them."""
    return text.translate(_REPLACEMENTS)


def note(text: str) -> None:
    """Write a dimmed line to stderr."""
    stderr.print(harmless(text), style="dim")


def show_error(problem: object) -> None:
    """Write an error to stderr, in red and after the program's name."""
    stderr.print(harmless(f"prism: {problem}"), style="red")


@contextmanager
def progress_bars() -> Iterator[ProgressCallback]:
    """Show the progress of downloads and conversions as bars on stderr. If that is a log, each file gets one line."""
    on_terminal = sys.stderr.isatty()
    bars = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.DownloadColumn(),
        rich.progress.TimeElapsedColumn(),
        console=stderr,
    )
    tasks: dict[str, rich.progress.TaskID] = {}

    def show(step: Progress) -> None:
        title = harmless(f"Downloading {step.name}" if step.stage == "download" else f"Converting to {step.name}")
        if title not in tasks:
            tasks[title] = bars.add_task(title)
            if not on_terminal:
                note(title)
        bars.update(tasks[title], completed=step.done, total=step.total or None, visible=step.done != step.total)

    if not on_terminal:
        yield show
        return
    display = Group(Spinner("dots", "Loading the model"), bars)
    with Live(display, console=stderr, transient=True, redirect_stdout=False):
        yield show
