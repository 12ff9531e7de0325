"""The entry point: it parses the command line, and turns errors into one line and an exit status."""

import os
import re
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

import cyclopts

from prism.cli.flags import EVERY_FLAG
from prism.cli.terminal import show_error, use_utf8
from prism.errors import DeadlineExceeded, ModelError, Overloaded, PrismError, RejectedInput, SessionFault

COMMANDS = ("chat", "serve", "top", "load", "bench", "worker", "build_library", "pull", "convert", "info", "devices")
BAD_INPUT = 2
EXIT_STATUSES = {RejectedInput: BAD_INPUT, ModelError: 3, DeadlineExceeded: 4, SessionFault: 5, Overloaded: 6}
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://.*")


def _needed_commands() -> Sequence[str]:
    """Only the command that will run is imported, so that each starts quickly. The general help needs them all."""
    for name in COMMANDS:
        if sys.argv[1:2] == [name.replace("_", "-")]:
            return [name]
    return COMMANDS


def _app() -> cyclopts.App:
    app = cyclopts.App(
        name="prism",
        help="Fast, supervised language-model inference.",
        help_epilogue="Exit status: 2 bad input, 3 bad model, 4 missed deadline, 5 session fault, 6 overloaded.",
        version=lambda: version("prism-supervised-inference"),
        config=cyclopts.config.Env("PRISM_", command=False),
        default_parameter=EVERY_FLAG,
        result_action="return_value",
    )
    for name in _needed_commands():
        app.command(getattr(import_module(f"prism.cli.{name}"), name))
    return app


def _drop_service_link() -> None:
    """For a Service named `prism`, Kubernetes sets PRISM_PORT=tcp://ADDRESS:PORT, which is not meant as --port."""
    if _SERVICE_LINK.fullmatch(os.environ.get("PRISM_PORT", "")):
        del os.environ["PRISM_PORT"]


def _exit_status(error: PrismError) -> int:
    for kind, status in EXIT_STATUSES.items():
        if isinstance(error, kind):
            return status
    return 1


def main() -> int:
    """Run the command in `sys.argv`, and return the exit status."""
    use_utf8()
    _drop_service_link()
    try:
        return int(_app()(exit_on_error=False, print_error=False) or 0)
    except cyclopts.CycloptsError as error:
        show_error(f"{error} See `prism --help`.")
        return BAD_INPUT
    except PrismError as error:
        show_error(error)
        return _exit_status(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        return 128 + signal.SIGPIPE
