"""What chat and text completions share: sampling fields, usage and the frame of a stream."""

import time
from typing import Annotated, Any, Literal, Self, TypeAlias

import msgspec
from msgspec import UNSET, Meta, UnsetType

from prism.options import CallOptions
from prism.replies import Reply, Token
from prism.serve.call import Call, sse
from prism.serve.fields import HOTTEST, Natural, Salt, Temperature, check_single, clamped
from prism.serve.refusals import Refusal

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_RepeatPenalty = Annotated[float, Meta(ge=0.01, le=100)]
_TokenId = Annotated[str, Meta(pattern=r"^[0-9]{1,9}$")]

# Fields of OpenAI, vLLM and llama.cpp that would change the output, each with the one value that would not.
_UNSUPPORTED: dict[str, object] = {
    "add_generation_prompt": True,
    "best_of": 1,
    "modalities": ["text"],
    "n_predict": -1,
    "skip_special_tokens": True,
    "typical_p": 1,
    "verbosity": "medium",
}
# Others, which change nothing as long as they are empty, zero or false.
_UNSUPPORTED_IF_SET = frozenset(
    """allowed_token_ids audio bad_words chat_template continue_final_message dry_multiplier dynatemp_range
    function_call functions guided_choice guided_grammar guided_json guided_regex include_stop_str_in_output json_schema
    lora min_tokens mirostat prompt_logprobs stop_token_ids structured_outputs suffix truncate_prompt_tokens
    use_beam_search xtc_probability""".split()  # noqa: SIM905
)


def check_supported(body: dict[str, Any]) -> None:
    for name, value in body.items():
        if value is not None and (
            value != _UNSUPPORTED.get(name, value)
            or (value and name in _UNSUPPORTED_IF_SET)
            or name == "web_search_options"
        ):
            raise Refusal(400, f"{name} is not supported", name, "unsupported_parameter")


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Schema(msgspec.Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None or self.json_schema.schema is None:
            raise Refusal(400, "response_format.json_schema.schema is required", "response_format")
        return self.json_schema.schema


class Generation(msgspec.Struct, kw_only=True):
    model: str
    max_tokens: Natural | None = None
    temperature: Temperature | None = None
    top_p: _Share | None = None
    seed: Annotated[int, Meta(extra_json_schema={"minimum": -(2**63), "maximum": 2**64 - 1})] | None = None
    stop: str | Annotated[list[str], Meta(max_length=4)] | None = None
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

    def options(self) -> CallOptions:
        """The defaults are OpenAI's, which filter nothing, and not those of the model's file."""
        check_single(self.n)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return CallOptions(
            max_tokens=clamped(self.max_tokens),
            temperature=1 if self.temperature is None else min(self.temperature, HOTTEST),
            top_p=self.top_p or 1,
            top_k=1 if self.top_p == 0 else clamped(max(self.top_k or 0, 0)),
            min_p=self.min_p or 0,
            seed=self.seed + 2**64 if self.seed and -(2**63) <= self.seed < 0 else self.seed,
            stop=[stop for stop in stops if stop],
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            repeat_penalty=agreed(repeat_penalty=self.repeat_penalty, repetition_penalty=self.repetition_penalty) or 1,
            repeat_last_n=clamped(self.repeat_last_n),
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()} if self.logit_bias else None,
            ignore_eos=self.ignore_eos,
            schema=self.response_format.schema() if self.response_format else None,
            regex=self.regex or None,
            grammar=self.grammar or None,
        )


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
