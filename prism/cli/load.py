"""`prism load`"""

import signal
import tempfile
from contextlib import AsyncExitStack
from datetime import datetime
from pathlib import Path
from typing import Annotated, cast

import anyio
from cyclopts import App, Parameter

from prism.actors.tasks import Background
from prism.cli.flags import flag_name, option_flags
from prism.cli.load_view import show, show_both, watch
from prism.cli.supervising import supervising
from prism.cli.terminal import note
from prism.errors import RejectedInput
from prism.load_testing.files import save_comparison, save_report
from prism.load_testing.plan import Plan
from prism.load_testing.report import Report, read_report
from prism.load_testing.tester import LoadTest, is_url
from prism.options.declaring import declared
from prism.options.supervisor import SupervisorOptions
from prism.serve.connections import allow_descriptors

load = App(name="load", help="Find how many sessions a machine holds, and what a fault does to them.")


def _refuse_load_options(load_options: SupervisorOptions) -> None:
    """A server has loaded its model already. `cache_dir` passes, since its variable is often set for every command."""
    for name, value in load_options.items():
        if name != "cache_dir" and value != declared(SupervisorOptions)[name].default:
            raise RejectedInput(f"{flag_name(name)} is for a model of the test's own, and cannot change a server")


def _check_writable(folder: Path) -> None:
    """Now, and not after the test. A folder is made only for a report."""
    try:
        nearest = next(place for place in (folder, *folder.parents) if place.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise RejectedInput(f"{folder} cannot be written to: {error.strerror}") from None


@load.default
@option_flags(
    "load_options", SupervisorOptions, group="Model", without=("max_sessions", "system")
)  # the plan sets these
def run(
    model: str,
    *,
    plan: Annotated[Plan, Parameter(name="*")] = Plan(),  # noqa: B008  (it is frozen)
    out: Path | None = None,
    api_key: str | None = None,
    load_options: SupervisorOptions,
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
    """
    test = LoadTest(**vars(plan))
    if is_url(model):
        _refuse_load_options(load_options)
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
            own = supervising(model, cast("SupervisorOptions", {**load_options, **test.supervisor_options}))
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
