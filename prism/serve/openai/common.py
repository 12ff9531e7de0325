"""What chat and text completions share: sampling fields, usage and the frame of a stream."""

import time
from typing import Annotated, Any, Literal, Self, TypeAlias

import msgspec
from msgspec import UNSET, Meta, UnsetType

from prism.options.calls import MAX_STOP_STRINGS, CallOptions
from prism.replies import Reply, Token
from prism.serve.bodies import with_exact_numbers
from prism.serve.call import Call, sse
from prism.serve.fields import HOTTEST, Salt, Temperature, check_single, clamped
from prism.serve.refusals import Refusal

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "function_call"]
_Limit = Annotated[int, Meta(ge=-1, description="-1 is no limit.")]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_RepeatPenalty = Annotated[float, Meta(ge=0.01, le=100)]
_TokenId = Annotated[str, Meta(pattern=r"^[0-9]{1,9}$")]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(msgspec.Struct):
    """OpenAI's wrapper of a schema."""

    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None
    properties: Any = None  # only to notice a schema that was put here, one level too high


class ResponseFormat(msgspec.Struct):
    """llama.cpp's clients put `schema` here, and OpenAI's put it in `json_schema`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None

    def options(self) -> CallOptions:
        """The call's `schema` and `strict`."""
        named = self.json_schema or NamedSchema()
        schemas = [schema for schema in (named.schema, self.schema) if schema is not None]
        if self.type == "text":
            if schemas:
                raise Refusal(400, "response_format has a schema, so its type cannot be text", "response_format")
            return CallOptions()
        if self.type == "json_schema" and not schemas and (named.name is None or named.properties):
            raise Refusal(400, "response_format.json_schema.schema is required", "response_format")
        if schemas and schemas[0] != schemas[-1]:
            raise Refusal(400, "response_format has two schemas that differ", "response_format")
        schema = with_exact_numbers(schemas[0]) if schemas else {"type": "object"}
        if self.type == "json_object" and not schema:
            schema = {"type": "object"}
        return CallOptions(schema=schema, strict=self.strict if named.strict is None else named.strict)


class Generation(msgspec.Struct, kw_only=True):
    model: str
    max_completion_tokens: _Limit | None = None
    max_tokens: _Limit | None = None
    n_predict: _Limit | None = None
    temperature: Temperature | None = None
    top_p: _Share | None = None
    seed: Annotated[int, Meta(extra_json_schema={"minimum": -(2**63), "maximum": 2**64 - 1})] | None = None
    stop: str | Annotated[list[str], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    logit_bias: dict[_TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    response_format: ResponseFormat | None = None
    n: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: _Share | None = None
    repeat_penalty: _RepeatPenalty | None = None
    repetition_penalty: _RepeatPenalty | None = None
    repeat_last_n: Annotated[int, Meta(ge=-1)] | None = None
    ignore_eos: bool | None = None
    regex: str | None = None
    grammar: str | None = None
    cache_salt: Salt | None = None
    cache_prompt: bool | None = None

    def token_limit(self, default: int | None) -> int | None:
        """The most tokens to generate, or None for the room left. Of the limit's three names, the newest wins."""
        for limit in (self.max_completion_tokens, self.max_tokens, self.n_predict):
            if limit is not None:
                return None if limit == -1 else clamped(limit)
        return default

    def _seed(self) -> int | None:
        if self.seed is None or self.seed == -1:  # llama.cpp and vLLM take -1 for a random one
            return None
        return self.seed + 2**64 if -(2**63) <= self.seed < 0 else self.seed

    def _top_k(self) -> int | None:
        if self.top_p == 0:  # only the likeliest token is left
            return 1
        return 0 if self.top_k == -1 else clamped(self.top_k)

    def shared_options(self) -> CallOptions:
        """The options that both routes have. One that is absent stays None, and so gets the model's own default."""
        check_single(self.n)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        options = CallOptions(
            temperature=None if self.temperature is None else min(self.temperature, HOTTEST),
            top_p=self.top_p or None,
            top_k=self._top_k(),
            min_p=self.min_p,
            seed=self._seed(),
            stop=[stop for stop in stops if stop],
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            repeat_penalty=agreed(repeat_penalty=self.repeat_penalty, repetition_penalty=self.repetition_penalty),
            repeat_last_n=clamped(self.repeat_last_n),
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()} if self.logit_bias else None,
            ignore_eos=self.ignore_eos,
            regex=self.regex or None,
            grammar=self.grammar or None,
            reuse=self.cache_prompt,
        )
        if self.response_format:
            options |= self.response_format.options()
        return options


def agreed(**spellings: Any) -> Any:
    """The value of an option that goes by several names."""
    given = {name: value for name, value in spellings.items() if value is not None}
    if len(set(given.values())) > 1:
        raise Refusal(400, f"{' and '.join(given)} disagree", next(iter(given)))
    return next(iter(given.values()), None)


def finish_reason(reply: Reply) -> FinishReason:
    return "stop" if reply.finish_reason == "cancelled" else reply.finish_reason


def spelling(token: Token) -> str:
    try:
        return token.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.piece)


def logprob(token: Token) -> float:
    """JSON has no infinity. OpenAI sends -9999 for a token that could not have come."""
    return max(token.logprob or 0.0, -9999.0)


class PromptDetails(msgspec.Struct):
    cached_tokens: int


class CompletionDetails(msgspec.Struct):
    reasoning_tokens: int


class Usage(msgspec.Struct, omit_defaults=True):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails | None = None
    completion_tokens_details: CompletionDetails | None = None

    @classmethod
    def of(cls, *replies: Reply) -> Self:
        prompt, generated, cached, reasoning = (
            sum(getattr(reply.stats, f"{kind}_tokens") for reply in replies)
            for kind in ("prompt", "generated", "cached", "reasoning")
        )
        return cls(prompt, generated, prompt + generated, PromptDetails(cached), CompletionDetails(reasoning))


class Envelope(msgspec.Struct, kw_only=True):
    id: str
    object: str
    created: int
    model: str
    choices: list[Any]
    usage: Usage | UnsetType | None = UNSET


class Chunks:
    """Puts a reply's choices in their envelope, as one object or as the events of a stream."""

    def __init__(self, call: Call, body: Generation, prefix: str, kind: str) -> None:
        asked = body.stream_options or StreamOptions()
        self._call, self._usage = call, asked.include_usage
        self._running_usage = asked.continuous_usage_stats
        self.head: dict[str, Any] = {"id": f"{prefix}-{call.id}", "object": kind, "created": int(time.time())}
        self.head["model"] = call.service.model_name

    def event(self, choice: object, prompt_tokens: int, generated_tokens: int) -> bytes:
        usage: Usage | UnsetType | None = None if self._usage else UNSET
        if self._running_usage:
            usage = Usage(prompt_tokens, generated_tokens, prompt_tokens + generated_tokens)
        return sse(Envelope(**self.head, choices=[choice], usage=usage))

    async def end(self, *replies: Reply) -> None:
        usage = sse(Envelope(**self.head, choices=[], usage=Usage.of(*replies))) if self._usage else b""
        await self._call.write(usage + b"data: [DONE]\n\n", last=True)
