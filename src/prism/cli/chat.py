"""`prism chat`"""

import io
import re
import sys
from contextlib import ExitStack
from typing import Annotated

import anyio
from anyio.from_thread import start_blocking_portal
from cyclopts import Parameter

from prism.actors.protocol import MAX_REQUEST_BYTES
from prism.cli.answer import show
from prism.cli.conversation import Conversation
from prism.cli.running import Resources, supervising
from prism.errors import RejectedInput
from prism.options import CallOptions, Sampling, resolve

Text = Annotated[str | None, Parameter(allow_leading_hyphen=True)]


def _piped_prompt() -> str:
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig").read(MAX_REQUEST_BYTES + 1)
    except UnicodeDecodeError as error:
        raise RejectedInput(f"the input is not UTF-8 text: {error.reason} at byte {error.start}") from None
    if len(text) > MAX_REQUEST_BYTES:  # checked before trimming, which could bring a cut text under the limit
        raise RejectedInput(f"the input is over the limit of {MAX_REQUEST_BYTES} bytes")
    return re.sub(r"\A\s*\n", "", text).rstrip()  # the first line keeps its indentation


def chat(
    model: str,
    *,
    prompt: Text = None,
    system: Text = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
    seed: int | None = None,
    timeout: float | None = None,
    resources: Resources = Resources(),  # noqa: B008  (it is frozen)
) -> None:
    """Chat with a model. With --prompt or piped input, write one answer to stdout and exit.

    Parameters
    ----------
    model
        A .gguf file, a checkpoint folder, or `org/name[@REVISION][:QUANT]` on the Hugging Face hub.
    prompt
        The message to answer.
    system
        The system prompt.
    temperature
        0 is greedy. By default, the model's own.
    max_tokens
        The most tokens in a reply.
    seed
        The same seed gives the same replies.
    timeout
        The most seconds for a reply.
    """
    options = CallOptions(temperature=temperature, max_tokens=max_tokens, timeout=timeout)
    resolve({**options, "seed": seed}, Sampling())  # a mistake should not have to wait for the model
    if prompt is None and sys.stdin.isatty():
        with start_blocking_portal() as portal, ExitStack() as stack:
            supervisor = stack.enter_context(portal.wrap_async_context_manager(supervising(model, resources, system)))
            return Conversation(portal, supervisor, stack, seed, options).run()
    question = _piped_prompt() if prompt is None else prompt
    if not question.strip():
        raise RejectedInput("the prompt is empty")

    async def answer() -> None:
        async with (
            supervising(model, resources) as supervisor,
            supervisor.session(system=system, seed=seed) as session,
            session.stream(question, **options) as events,
        ):
            await show(events)

    return anyio.run(answer)
