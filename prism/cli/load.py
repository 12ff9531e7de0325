"""`prism load`"""

import signal
import tempfile
from contextlib import AsyncExitStack
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import anyio
from cyclopts import App, Parameter

from prism.actors.tasks import Background
from prism.cli.load_view import show, show_both, watch
from prism.cli.running import Resources, supervising
from prism.cli.terminal import note
from prism.errors import RejectedInput
from prism.load_testing.files import save_comparison, save_report
from prism.load_testing.plan import Plan
from prism.load_testing.report import Report, read_report
from prism.load_testing.tester import LoadTest, is_url
from prism.serve.connections import allow_descriptors

load = App(name="load", help="Find how many sessions a machine holds, and what a fault does to them.")


def _check_writable(folder: Path) -> None:
    """Now, and not after the test. A folder is made only for a report."""
    try:
        nearest = next(place for place in (folder, *folder.parents) if place.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise RejectedInput(f"{folder} cannot be written to: {error.strerror}") from None


@load.default
def run(
    model: str,
    *,
    plan: Annotated[Plan, Parameter(name="*")] = Plan(),  # noqa: B008  (it is frozen)
    out: Path | None = None,
    api_key: str | None = None,
    hang_timeout: float | None = None,
    resources: Resources = Resources(),  # noqa: B008
) -> int:
    """Find how many sessions a machine holds, and what a fault does to them.

    The exit status is 1 if the objective is missed or a bystander is harmed.

    Parameters
    ----------
    model
        A model, as `prism chat` takes it, or the URL of an OpenAI-compatible server.
    out
        The folder for report.json, requests.csv and report.html. By default, a new one here.
    api_key
        The key that a URL wants.
    hang_timeout
        Seconds without progress before an actor is killed. By default, 5.
    """
    test = LoadTest(**vars(plan))
    patience: dict[str, Any] = {} if hang_timeout is None else {"hang_timeout": hang_timeout}
    given = [name for name, value in vars(resources).items() if value != getattr(Resources(), name)]
    if is_url(model) and (unused := [name for name in (*given, *patience) if name != "cache_dir"]):
        raise RejectedInput(
            f"--{unused[0].replace('_', '-')} is for a model of the test's own, and cannot change a server"
        )
    _check_writable(folder := (out or Path(f"load-{datetime.now():%Y%m%d-%H%M%S}")).expanduser())
    allow_descriptors()  # a shell's usual 256 or 1,024 would be the limit that the test finds
    status = 0

    async def stop_on_signal() -> None:
        nonlocal status
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async for number in signals:
                status = 128 + number
                test.stop()

    async def drive() -> Report:
        async with AsyncExitStack() as stack:
            own = supervising(model, resources, **test.supervisor_options | patience)
            target = model if is_url(model) else await stack.enter_async_context(own)
            background = Background()
            await background.open()
            stack.push_async_callback(background.close)
            background.start(stop_on_signal)
            background.start(lambda: watch(test))
            report = await test.run(target, api_key=api_key)
            save_report(report, folder)  # while a second Ctrl-C can do no harm
        return report

    show(report := anyio.run(drive))
    note(f"The report is in {folder / 'report.html'}")
    return status or int(not report.passed)


@load.command
def compare(first: Path, second: Path, /, *, out: Path = Path("comparison.html")) -> None:
    """Show two reports side by side.

    Parameters
    ----------
    first
        A report.json, or the folder that it is in.
    second
        Another.
    out
        The page to write, or a folder for comparison.html.
    """
    reports = read_report(first), read_report(second)
    save_comparison(*reports, page := out if out.suffix.lower() in (".html", ".htm") else out / "comparison.html")
    show_both(*reports)
    note(f"The comparison is in {page}")
