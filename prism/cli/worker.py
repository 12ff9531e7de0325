"""`prism worker`. The protocol has its own rules for failure, so this command parses its own options."""

import os
import signal
from typing import Annotated, Literal

import anyio
import cyclopts
from cyclopts import Parameter, validators

from prism.actors.supervisor import Supervisor
from prism.cli.flags import EVERY_FLAG, option_flags
from prism.cli.terminal import harmless
from prism.errors import ModelError, RejectedInput
from prism.options.sampling import SAMPLING_OPTIONS, Sampling, SamplingOptions, neutral_sampling
from prism.options.supervisor import SupervisorOptions
from prism.options.values import check_seed, checked
from prism.worker.lines import MAX_FRAME_BYTES, FatalError, JsonLines, take_over_output
from prism.worker.session_worker import DEFAULT_CONTEXT, PROTOCOL_SAMPLING, SessionWorkerConfig, serve_session

_HELP = "Serve one session in JSON Lines, on stdin and stdout."

_DEFAULT_LOAD_OPTIONS = SupervisorOptions(threads=1, speculation="off")
_LOAD_HELP = {
    "threads": "The cores to compute on.",
    "context": f"The most that a prompt and its `max_tokens` may add up to. By default it is {DEFAULT_CONTEXT}, "
    "or less if the model or --memory holds less.",
}

# `prism` passes every argument to `worker` unparsed, and `_worker_commands` parses them.
worker = cyclopts.App(name="worker", help=_HELP, help_flags=(), version_flags=())
_worker_commands = cyclopts.App(
    name="prism worker",
    help=_HELP,
    help_epilogue="Exit status: 0 when the input ends between requests, and 1 for any failure.",
    version_flags=(),
    config=cyclopts.config.Env("PRISM_", command=False),
    default_parameter=EVERY_FLAG,
    result_action="return_value",
)


@_worker_commands.default
@option_flags(
    "sampling",
    SamplingOptions,
    group="Sampling",
    without=SAMPLING_OPTIONS.keys() - PROTOCOL_SAMPLING.keys(),
    shown_defaults=PROTOCOL_SAMPLING,
)
@option_flags(
    "load_options",
    SupervisorOptions,
    group="Model",
    # There is one session, and each request brings its whole conversation.
    without=("max_sessions", "max_queue", "system"),
    shown_defaults=_DEFAULT_LOAD_OPTIONS,
    help_texts=_LOAD_HELP,
)
def _session(
    *,
    model: str,
    seed: Annotated[int, Parameter(validator=validators.Number(lt=2**32))],
    backend: Literal["auto", "scalar"] = "auto",
    row_workers: Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=16))] = None,
    max_output_tokens: int = 4096,
    thinking: Annotated[bool, Parameter(negative="--no-thinking")] = True,
    cache_reuse: bool = False,
    reasons: bool = False,
    sampling: SamplingOptions,
    load_options: SupervisorOptions,
) -> None:
    """Serve one session.

    Parameters
    ----------
    model
        A .gguf file, a checkpoint folder, or `org/name[@REVISION][:QUANT]` on the Hugging Face hub.
    seed
        From 0 to 2^32 - 1. A reset goes back to it.
    backend
        `scalar` takes the CPU's portable kernels.
    row_workers
        The protocol's name for --threads, from 1 to 16.
    max_output_tokens
        The most that a request may give as `max_tokens`.
    thinking
        Whether the chat template asks for reasoning.
    cache_reuse
        Compute only the part of a prompt that is new. Replies are the same.
    reasons
        Add `reason` to error records, and the cause to the line on stderr. A strict owner may refuse such records.
    """
    load_options = _DEFAULT_LOAD_OPTIONS | load_options
    if row_workers:
        load_options["threads"] = row_workers
    if backend == "scalar":
        os.environ["PRISM_KERNELS"] = "portable"
        load_options["device"] = "cpu"
    given = {
        "seed": check_seed(seed),
        "backend": backend,
        "context": load_options.get("context"),
        "max_output_tokens": max_output_tokens,
        "sampling": checked(neutral_sampling() | PROTOCOL_SAMPLING | sampling, Sampling),
        "thinking": thinking,
        "cache_reuse": cache_reuse,
        "reasons": reasons,
    }
    config = checked(given, SessionWorkerConfig)
    anyio.run(serve_session, Supervisor(model, **load_options), config, JsonLines())


@_worker_commands.command
def tokens(
    *,
    model: str,
    context: int = DEFAULT_CONTEXT,
    reserved_output_tokens: int = 0,
    max_frame_bytes: int = MAX_FRAME_BYTES,
    special_input: Literal["literal", "parse"] = "literal",
    insert_special: Literal["none", "model"] = "none",
    cache_dir: str | None = None,
    reasons: bool = False,
) -> None:
    """Count and encode text with a model's tokenizer. No weights are loaded.

    Parameters
    ----------
    model
        A .gguf file, a checkpoint folder, or `org/name[@REVISION][:QUANT]` on the Hugging Face hub.
    context
        The most tokens in an input and the reserved output together.
    reserved_output_tokens
        The part of the context that an input may not take.
    max_frame_bytes
        The longest request, without its line feed.
    special_input
        `parse` turns spellings such as `<|im_end|>` into their control tokens.
    insert_special
        `model` adds the opening and closing tokens that the model's metadata asks for.
    cache_dir
        Where downloads and converted models go.
    reasons
        Add the cause to the line on stderr.
    """
    from prism.weights.locate import locate, naming
    from prism.worker.token_worker import TokenWorker, TokenWorkerConfig

    given = {
        "context": context,
        "reserved_output_tokens": reserved_output_tokens,
        "max_frame_bytes": max_frame_bytes,
        "special_input": special_input,
        "insert_special": insert_special,
    }
    config = checked(given, TokenWorkerConfig)
    lines = JsonLines()
    with naming(model):
        path = locate(model, cache_dir, lambda _: None)
        token_worker = TokenWorker(path, config, lines)
    token_worker.serve()


def _exit_message(error: Exception, *, with_cause: bool) -> str:
    """A cause may hold a path, which the protocol keeps off stderr."""
    if with_cause or isinstance(error, FatalError):
        return harmless(" ".join(str(error).split()))
    if isinstance(error, cyclopts.CycloptsError | RejectedInput):
        summary = "an option is unknown, repeated, missing or not valid"
    elif isinstance(error, ModelError):
        summary = "the model cannot be loaded"
    else:
        summary = "it cannot go on"
    return f"{summary}; --reasons says more"


@worker.default
def _run(*arguments: Annotated[str, Parameter(allow_leading_hyphen=True)]) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # an owner cancels by ending the process, whose children end with it
    stderr = take_over_output(2)
    try:
        _worker_commands(arguments, exit_on_error=False, print_error=False)
    except Exception as error:
        line = f"prism worker: {_exit_message(error, with_cause='--reasons' in arguments)}\n"
        os.write(stderr, line.encode(errors="replace"))
        return 1
    return 0
