"""The route `/v1/completions`, with its request and its replies."""

import codecs
from typing import Annotated, cast

import msgspec
from msgspec import Meta

from prism.options.calls import CallOptions
from prism.replies import Event, Reply, TextDelta, Token
from prism.serve.backend import Backend, BackendStream
from prism.serve.exchange import HttpExchange
from prism.serve.fields import check_batch_size
from prism.serve.model_calls import run_batch, run_call
from prism.serve.openai.shared_request import SharedRequest
from prism.serve.openai.shared_response import (
    Envelope,
    Envelopes,
    OpenAIFinishReason,
    Usage,
    finish_reason,
    finite_logprob,
    token_text,
)
from prism.serve.refusals import Refusal
from prism.serve.service import Service

EXAMPLE = {"model": "default", "prompt": "One, two,", "max_tokens": 8}


class CompletionRequest(SharedRequest, kw_only=True):  # type: ignore[call-arg]
    """One or several prompts to continue."""

    prompt: str | list[str | int | list[int]] | None
    """It is text, token ids, or a list of either. Null is the start of a document."""
    logprobs: Annotated[int, Meta(ge=0, le=5)] | None = None
    """It asks for each token's log-probability, with this many alternatives."""
    echo: bool | None = None
    """Whether the reply's text starts with the prompt."""
    special: bool | None = None
    """False reads spellings of control tokens as plain text."""
    add_special_tokens: bool | None = None
    """False leaves out the model's opening token, as in vLLM."""

    def prompts(self, opening_tokens: list[int]) -> list[str | list[int]]:
        """Return the prompts as a list, even if there is only one."""
        if self.prompt is None:
            if not opening_tokens:
                raise Refusal(400, "prompt cannot be null: this model has no token that opens a document", "prompt")
            return [opening_tokens]
        if isinstance(self.prompt, str):
            return [self.prompt]
        item_types = set(map(type, self.prompt))
        if len(item_types) > 1:
            raise Refusal(400, "prompt must be text, token ids, or a list of either", "prompt")
        if item_types <= {int}:
            return [cast("list[int]", self.prompt)]
        check_batch_size("prompt", len(self.prompt))
        return cast("list[str | list[int]]", self.prompt)

    def call_options(self, service: Service) -> CallOptions:
        """Return the options of each prompt's model call, or raise a `Refusal`."""
        if self.echo and self.logprobs is not None:
            raise Refusal(400, "echo cannot be used with logprobs, since a prompt's tokens get none", "echo")
        options = self.shared_options(default_max_tokens=16)
        options["special"] = service.parses_control_tokens(self.special, default=True)
        if self.logprobs is not None:
            options["logprobs"] = self.logprobs or True
        return options


class TextLogprobs(msgspec.Struct):
    """Four lists, each with an entry for every generated token."""

    tokens: list[str] = []
    """The token's text."""
    token_logprobs: list[float] = []
    """Its log-probability."""
    top_logprobs: list[dict[str, float]] = []
    """The log-probabilities of the likeliest tokens at its position, and its own."""
    text_offset: list[int] = []
    """Where it starts, in characters from the start of the generated text."""


class TextChoice(msgspec.Struct):
    """The continuation of one prompt, or a piece of it in a stream."""

    index: int
    """Which prompt it continues."""
    text: str
    """The generated text."""
    finish_reason: OpenAIFinishReason | None
    """Why it ended. In a stream, only the last piece has it."""
    logprobs: TextLogprobs | None
    """It is null unless the request asked for it."""


class TextCompletion(Envelope, kw_only=True):
    """The whole reply to a completion request."""

    choices: list[TextChoice]
    """One choice for each prompt, in order."""
    usage: Usage
    """The tokens that all the prompts used together."""


class _TextChoiceBuffer:
    """Gathers one prompt's events until they are taken as a choice."""

    def __init__(self, index: int, echoed: str, *, with_logprobs: bool) -> None:
        self._index = index
        self._texts = [echoed]
        self._logprobs = TextLogprobs() if with_logprobs else None
        self._text_offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, event: Event) -> None:
        if isinstance(event, TextDelta):
            self._texts.append(event.text)
        elif isinstance(event, Token) and self._logprobs:
            top = {token_text(token): finite_logprob(token) for token in [*event.top, event]}
            self._logprobs.tokens.append(token_text(event))
            self._logprobs.token_logprobs.append(finite_logprob(event))
            self._logprobs.top_logprobs.append(top)
            self._logprobs.text_offset.append(self._text_offset)
            self._text_offset += len(self._decoder.decode(event.piece))

    def take(self, reason: OpenAIFinishReason | None = None) -> TextChoice:
        """Returns what has been added since the last time."""
        choice = TextChoice(self._index, "".join(self._texts), reason, self._logprobs)
        self._texts = []
        if self._logprobs:
            self._logprobs = TextLogprobs()
        return choice


async def _as_text(prompt: str | list[int], backend: Backend) -> str:
    return prompt if isinstance(prompt, str) else await backend.detokenize(prompt)


async def complete(exchange: HttpExchange, body: CompletionRequest) -> TextCompletion | None:
    """Continue one or several texts or lists of token ids, whole or as a stream of chunks."""
    exchange.service.check_model(body.model)
    backend = exchange.backend
    prompts = body.prompts(backend.info.opening_tokens)
    options = body.call_options(exchange.service)
    envelopes = Envelopes(exchange, body.stream_options, id_prefix="cmpl", object_name="text_completion")

    async def continue_prompt(index: int) -> tuple[TextChoice, Reply]:
        prompt = prompts[index]
        echoed = await _as_text(prompt, backend) if body.echo else ""
        if body.add_special_tokens is False and backend.info.opening_tokens and isinstance(prompt, str):
            prompt = await backend.tokenize(prompt, special=options["special"])  # ids get no opening token
        buffer = _TextChoiceBuffer(index, echoed, with_logprobs=body.logprobs is not None)

        async def on_event(event: Event, stream: BackendStream) -> None:
            buffer.add(event)
            if body.stream and isinstance(event, TextDelta):
                await exchange.write(envelopes.chunk(buffer.take(), stream.prompt_tokens, stream.generated_tokens))

        call = backend.stream_complete(prompt, cache_salt=exchange.cache_salt(body.cache_salt), **options)
        reply = await run_call(exchange, call, on_event)
        choice = buffer.take(finish_reason(reply))
        if body.stream:
            await exchange.write(envelopes.chunk(choice, reply.stats.prompt_tokens, reply.stats.generated_tokens))
        return choice, reply

    results = await run_batch(exchange, continue_prompt, range(len(prompts)))
    replies = [reply for _, reply in results]
    if body.stream:
        await exchange.write(envelopes.end_of_stream(replies), last=True)
        return None
    return envelopes.whole(TextCompletion, [choice for choice, _ in results], replies)
