"""`prism chat`"""

import errno
import io
import json
import re
import select
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, cast

import anyio
import msgspec
from anyio.from_thread import start_blocking_portal
from cyclopts import Parameter

from prism.actors.protocol import MAX_REQUEST_BYTES
from prism.cli.answer import show
from prism.cli.conversation import Conversation
from prism.cli.flags import Text, option_flags
from prism.cli.supervising import supervising
from prism.cli.terminal import note
from prism.errors import RejectedInput
from prism.options.calls import CallOptions, call_config
from prism.options.sampling import SamplingOptions
from prism.options.supervisor import SupervisorOptions

Think = Annotated[list[str] | None, Parameter(consume_multiple=(0, 1))]
_PATIENCE_SECONDS = 3


def _has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def _piped_text() -> str:
    if sys.stdin is None or _has_terminal():
        return ""
    ready, _, _ = select.select([sys.stdin], [], [], _PATIENCE_SECONDS)
    if not ready:  # a parent may have left its own stdin open, with nothing to come
        note("Waiting for text on stdin. If there is none, run this with < /dev/null.")
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig").read(MAX_REQUEST_BYTES + 1)
    except OSError as error:
        if error.errno == errno.EBADF:  # nohup leaves a stdin that is open only for writing
            return ""
        raise RejectedInput(f"the input cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise RejectedInput(f"the input is not UTF-8 text: {error.reason} at byte {error.start}") from None
    if len(text) > MAX_REQUEST_BYTES:  # checked before trimming, which could bring a cut text under the limit
        raise RejectedInput(f"the input is over the limit of {MAX_REQUEST_BYTES} bytes")
    return re.sub(r"\A\s*\n", "", text).rstrip()  # the first line keeps its indentation


def _think(words: list[str] | None) -> bool | int | None:
    match [word.lower() for word in words] if words is not None else None:
        case None:
            return None
        case [] | ["on" | "true"]:
            return True
        case ["off" | "false"]:
            return False
        case [number] if re.fullmatch("[0-9]{1,10}", number):
            return int(number)
    raise RejectedInput(f"--think takes on, off or a number of tokens, not {' '.join(words or ())!r}")


def _read_schema(path: Path) -> object:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_REQUEST_BYTES + 1)
        if len(data) > MAX_REQUEST_BYTES:
            raise ValueError(f"it is over {MAX_REQUEST_BYTES} bytes")
        # From bytes, it takes a BOM and UTF-16 too. Fractions stay as written, since a float would round them.
        schema = json.loads(data, parse_float=msgspec.Raw)
    except (OSError, ValueError, RecursionError) as error:
        raise RejectedInput(f"the schema {path} cannot be read as JSON: {error}") from None
    if not isinstance(schema, dict):
        raise RejectedInput(f"the schema {path} is not a JSON object")
    return schema


@option_flags("sampling", SamplingOptions, group="Sampling")
@option_flags("load_options", SupervisorOptions, group="Model", without=("max_queue",))  # no call ever waits
def chat(
    model: str,
    *,
    prompt: Text = None,
    max_tokens: int | None = None,
    seed: int | None = None,
    timeout: float | None = None,
    think: Think = None,
    schema: Path | None = None,
    sampling: SamplingOptions,
    load_options: SupervisorOptions,
) -> None:
    """Chat with a model. With --prompt or piped input, write one answer to stdout and exit.

    Parameters
    ----------
    model
        A .gguf file, a checkpoint folder, or `org/name[@REVISION][:QUANT]` on the Hugging Face hub.
    prompt
        The message to answer. Piped text goes before it.
    max_tokens
        The most tokens in a reply. -1 is no limit.
    seed
        The same seed gives the same replies. -1 is a random one.
    timeout
        The most seconds for a reply.
    think
        Reasoning: on, off, or the most tokens for it. By default, as the model's template has it.
    schema
        A file with a JSON Schema that every reply must follow.
    """
    if seed == -1:
        seed = None
    if max_tokens == -1:
        max_tokens = None
    options = CallOptions(max_tokens=max_tokens, timeout=timeout, think=_think(think))
    options.update(cast("CallOptions", sampling))
    options["schema"] = schema and _read_schema(schema)
    call_config({**options, "seed": seed})  # a mistake should not have to wait for the model
    if prompt is None and _has_terminal():
        with start_blocking_portal() as portal, ExitStack() as stack:
            supervisor = stack.enter_context(portal.wrap_async_context_manager(supervising(model, load_options)))
            return Conversation(portal, supervisor, stack, seed, options).run()
    question = "\n\n".join(part for part in (_piped_text(), prompt) if part)
    if not question.strip():
        raise RejectedInput("the prompt is empty")

    async def answer() -> None:
        async with (
            # With one answer, nothing is gained by computing the system prompt while the model loads.
            supervising(model, load_options | {"system": None}) as supervisor,
            supervisor.session(system=load_options.get("system"), seed=seed) as session,
            session.stream(question, **options) as events,
        ):
            await show(events, markdown=schema is None)

    return anyio.run(answer)
