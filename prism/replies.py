"""What calls give back: replies, and the events of a stream."""

from typing import Any, Literal, TypeAlias

import msgspec

from prism.messages import ChatMessage, FunctionCall, Message, ToolCall

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "cancelled"]


class TextDelta(msgspec.Struct, frozen=True, tag=True):
    """More of the reply's content."""

    text: str
    """It is never empty, and never splits a character."""


class ReasoningDelta(msgspec.Struct, frozen=True, tag=True):
    """More of the reasoning that comes before the content."""

    text: str
    """It is never empty, and never splits a character."""


class ToolCallDelta(msgspec.Struct, frozen=True, tag=True):
    """More of a call to a tool."""

    index: int
    """Which of the reply's calls it belongs to, from 0."""
    arguments: str
    """More of the JSON text of the call's arguments."""
    id: str | None = None
    """The call's id, which its result must quote. Only a call's first event has it."""
    name: str | None = None
    """The tool's name. Only a call's first event has it."""


class Token(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    """One generated token, for a call with `tokens` or `logprobs`."""

    id: int
    """Its number in the vocabulary."""
    piece: bytes
    """Its unparsed bytes, which may be part of a character. It is empty for most control tokens."""
    logprob: float | None = None
    """The model's own log-probability for it, from before any sampling option or constraint."""
    top: list["Token"] = []
    """The likeliest tokens at this position, the best first."""


Event: TypeAlias = TextDelta | ReasoningDelta | ToolCallDelta | Token
"""What a stream gives."""


class Stats(msgspec.Struct, frozen=True, kw_only=True):
    """The counts and times of one call."""

    prompt_tokens: int = 0
    """The tokens of the whole prompt."""
    cached_tokens: int = 0
    """Those of them that were in the KV cache, and so were not computed again. The last one always is."""
    generated_tokens: int = 0
    """The tokens of the reply, without its end token."""
    reasoning_tokens: int = 0
    """Those of them that were reasoning."""
    context_tokens: int = 0
    """The tokens of the prompt and the reply together."""
    prefill_secs: float = 0.0
    """The time spent on rendering, tokenizing and computing the prompt."""
    prefill_tok_s: float = 0.0
    """The prompt's new tokens for each second of that."""
    decode_secs: float = 0.0
    """The time spent on generating."""
    decode_tok_s: float = 0.0
    """The generated tokens for each second of that."""
    forwards: int = 0
    """The passes of the model that generating took. With speculation, there may be fewer than tokens."""
    drafted: int = 0
    """The guesses at later tokens that were checked."""
    accepted: int = 0
    """Those of them that were right."""
    acceptance: float = 0.0
    """The share of the guesses that were right."""
    queue_secs: float = 0.0
    """The wait for a session and for memory."""
    first_token_secs: float = 0.0
    """The time from the call to its first token, with that wait included."""


class Reply(msgspec.Struct, frozen=True, kw_only=True):
    """The whole result of a call."""

    content: str
    """The answer, without reasoning or calls."""
    reasoning: str
    """What the model wrote before its answer, if it reasons."""
    tool_calls: list[dict[str, Any]] = []
    """The calls that the model made, as OpenAI writes them: each has an `id`, and a `function` with a `name` and with
    `arguments` as JSON text."""
    token_ids: list[int]
    """The generated tokens, without the end token."""
    finish_reason: FinishReason
    """`stop` if the model or a stop string ended the reply, `tool_calls` if it ends with calls, `length` if it ran out
    of tokens, and `cancelled` after `Stream.stop`."""
    stats: Stats
    """Its counts and times."""
    parsed: Any = None
    """The value of a whole reply to a `schema`, and otherwise None."""
    logprobs: list[Token] = []
    """Each generated token, if the call asked for `logprobs`."""

    @property
    def message(self) -> Message:
        """The reply as the assistant's message in a history."""
        return message_of(self).as_dict()


def message_of(reply: Reply) -> ChatMessage:
    """The reply as the assistant's message in a conversation."""
    calls = msgspec.convert(reply.tool_calls, tuple[ToolCall, ...])
    message = ChatMessage.of("assistant", reply.content)
    return msgspec.structs.replace(message, reasoning=reply.reasoning or None, tool_calls=calls)


def _joined_calls(events: list[Event]) -> list[ToolCall]:
    pieces_by_index: dict[int, list[ToolCallDelta]] = {}
    for event in events:
        if isinstance(event, ToolCallDelta):
            pieces_by_index.setdefault(event.index, []).append(event)
    calls = []
    for pieces in pieces_by_index.values():
        function = FunctionCall(pieces[0].name or "", "".join(piece.arguments for piece in pieces))
        calls.append(ToolCall(id=pieces[0].id or "", function=function))
    return calls


def joined(events: list[Event], token_ids: list[int], finish_reason: FinishReason, stats: Stats) -> Reply:
    """The reply that these events add up to."""
    return Reply(
        content="".join(event.text for event in events if isinstance(event, TextDelta)),
        reasoning="".join(event.text for event in events if isinstance(event, ReasoningDelta)),
        tool_calls=msgspec.to_builtins(_joined_calls(events)),
        token_ids=token_ids,
        finish_reason=finish_reason,
        stats=stats,
    )
