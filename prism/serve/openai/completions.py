"""`/v1/completions`"""

import codecs
from typing import Annotated, cast

import msgspec
from msgspec import Meta

from prism.options.calls import CallOptions
from prism.replies import Event, Reply, TextDelta, Token
from prism.serve.backend import Events
from prism.serve.call import Call
from prism.serve.fields import check_batch
from prism.serve.openai.common import (
    Chunks,
    Envelope,
    FinishReason,
    Generation,
    Usage,
    finish_reason,
    logprob,
    spelling,
)
from prism.serve.refusals import Refusal
from prism.serve.service import Service


class CompletionRequest(Generation, kw_only=True):
    prompt: str | list[str | int | list[int]] | None
    logprobs: Annotated[int, Meta(ge=0, le=5)] | None = None
    echo: bool | None = None
    special: bool | None = None
    add_special_tokens: bool | None = None  # vLLM's switch for the opening token

    def prompts(self, opening_tokens: list[int]) -> list[str | list[int]]:
        """The batch. A null prompt is the start of a document."""
        if self.prompt is None:
            if not opening_tokens:
                raise Refusal(400, "prompt cannot be null: this model has no token that opens a document", "prompt")
            return [opening_tokens]
        kinds = set() if isinstance(self.prompt, str) else set(map(type, self.prompt))
        if len(kinds) > 1:
            raise Refusal(400, "prompt must be text, token ids, or a list of either", "prompt")
        prompts = cast("list[str | list[int]]", [self.prompt] if kinds <= {int} else self.prompt)
        check_batch("prompt", len(prompts))
        return prompts

    def options(self, service: Service) -> CallOptions:
        """The options of each prompt's call."""
        if self.echo and self.logprobs is not None:
            raise Refusal(400, "echo cannot be used with logprobs, since a prompt's tokens get none", "echo")
        options = self.shared_options()
        options["max_tokens"] = self.token_limit(default=16)
        options["special"] = service.parses_control_tokens(self.special, default=True)
        if self.logprobs is not None:
            options["logprobs"] = self.logprobs or True
        return options


class TextLogprobs(msgspec.Struct):
    tokens: list[str] = []
    token_logprobs: list[float] = []
    top_logprobs: list[dict[str, float]] = []
    text_offset: list[int] = []


class TextChoice(msgspec.Struct):
    index: int
    text: str
    finish_reason: FinishReason | None
    logprobs: TextLogprobs | None


class Completion(Envelope, kw_only=True):
    choices: list[TextChoice]
    usage: Usage


class _Choice:
    """Gathers one prompt's events until they are taken."""

    def __init__(self, index: int, echoed: str, with_logprobs: bool) -> None:
        self._index, self._texts, self._offset = index, [echoed], 0
        self._logprobs = TextLogprobs() if with_logprobs else None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, event: Event) -> None:
        if isinstance(event, TextDelta):
            self._texts.append(event.text)
        elif isinstance(event, Token) and self._logprobs:
            self._logprobs.tokens.append(spelling(event))
            self._logprobs.token_logprobs.append(logprob(event))
            self._logprobs.top_logprobs.append({spelling(token): logprob(token) for token in [*event.top, event]})
            self._logprobs.text_offset.append(self._offset)
            self._offset += len(self._decoder.decode(event.piece))

    def take(self, reason: FinishReason | None = None) -> TextChoice:
        choice = TextChoice(self._index, "".join(self._texts), reason, self._logprobs)
        self._texts, self._logprobs = [], self._logprobs and TextLogprobs()
        return choice


async def complete(call: Call, body: CompletionRequest) -> Completion | None:
    """Continue one or several texts or lists of token ids, whole or as a stream of chunks."""
    call.service.check_model(body.model)
    backend = call.backend
    prompts = body.prompts(backend.info.opening_tokens)
    options = body.options(call.service)
    chunks = Chunks(call, body, "cmpl", "text_completion")

    async def run(index: int) -> tuple[TextChoice, Reply]:
        prompt = prompts[index]
        echoed = ""
        if body.echo:
            echoed = prompt if isinstance(prompt, str) else await backend.detokenize(prompt)
        if body.add_special_tokens is False and backend.info.opening_tokens and isinstance(prompt, str):
            prompt = await backend.tokenize(prompt, special=options["special"])  # ids are continued as they are
        choice = _Choice(index, echoed, body.logprobs is not None)

        async def pass_on(event: Event, events: Events) -> None:
            choice.add(event)
            if body.stream and isinstance(event, TextDelta):
                await call.write(chunks.event(choice.take(), events.prompt_tokens, events.generated_tokens))

        stream = backend.stream_complete(prompt, cache_salt=call.salt(body.cache_salt), **options)
        reply = await call.generate(stream, pass_on)
        rest = choice.take(finish_reason(reply))
        if body.stream:
            await call.write(chunks.event(rest, reply.stats.prompt_tokens, reply.stats.generated_tokens))
        return rest, reply

    results = await call.side_by_side(run, range(len(prompts)))
    replies = [reply for _, reply in results]
    if body.stream:
        await chunks.end(*replies)
        return None
    return Completion(**chunks.head, choices=[choice for choice, _ in results], usage=Usage.of(*replies))
