"""The entry point: it parses the command line, and turns errors into one line and an exit status."""

import os
import signal
import sys
from importlib.metadata import version

import cyclopts

from prism.cli.terminal import complain
from prism.errors import DeadlineExceeded, ModelError, Overloaded, PrismError, RejectedInput, SessionFault

BAD_INPUT = 2
EXIT_STATUSES = {RejectedInput: BAD_INPUT, ModelError: 3, DeadlineExceeded: 4, SessionFault: 5, Overloaded: 6}

app = cyclopts.App(
    name="prism",
    help="Fast, supervised language-model inference.",
    help_epilogue="Exit status: 2 bad input, 3 bad model, 4 missed deadline, 5 session fault, 6 overloaded.",
    version=lambda: version("prism-supervised-inference"),
    config=cyclopts.config.Env("PRISM_", command=False),
    default_parameter=cyclopts.Parameter(negative=()),
    result_action="return_value",
)
# A command's module is imported only when it runs, so that each starts quickly.
for name, summary in {
    "chat": "Chat with a model, or answer one prompt.",
    "serve": "Serve the OpenAI and native HTTP APIs.",
    "top": "Watch a running server's sessions.",
    "load": "Load-test a model or a server, with faults.",
    "bench": "Measure a model's speed on this machine.",
    "worker": "Serve one session in JSON Lines.",
    "build_library": "Build the C library and its header.",
    "pull": "Download a model.",
    "convert": "Convert a checkpoint to GGUF.",
    "info": "Describe a model, and the memory that it needs.",
    "devices": "List the CPU and the GPUs.",
}.items():
    app.command(f"prism.cli.{name}:{name}", name=name.replace("_", "-"), help=summary)


def main() -> int:
    try:
        return int(app(exit_on_error=False, print_error=False) or 0)
    except cyclopts.CycloptsError as error:
        complain(f"{error} See `prism --help`.")
        return BAD_INPUT
    except PrismError as error:
        complain(error)
        return next((status for kind, status in EXIT_STATUSES.items() if isinstance(error, kind)), 1)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        return 128 + signal.SIGPIPE
