"""What calls give back: replies, stream events, and reports on the model and its sessions."""

import copy
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import msgspec

from prism.messages import Message
from prism.options import KvCache, Sampling

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "cancelled"]


class TextDelta(msgspec.Struct, frozen=True, tag=True):
    """More of the reply's content. It is never empty and never splits a character."""

    text: str


class ReasoningDelta(msgspec.Struct, frozen=True, tag=True):
    """More of the reasoning that comes before the content."""

    text: str


class ToolCallDelta(msgspec.Struct, frozen=True, tag=True):
    """More of the JSON text of a call's arguments. Only a call's first has its `id` and `name`."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


class Token(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    """One generated token. `piece` is unparsed, and may be part of a character. `top` has the likeliest tokens."""

    id: int
    piece: bytes
    logprob: float | None = None
    top: list["Token"] = []


Event: TypeAlias = TextDelta | ReasoningDelta | ToolCallDelta | Token


class Stats(msgspec.Struct, frozen=True, kw_only=True):
    prompt_tokens: int = 0  # the whole prompt
    cached_tokens: int = 0  # the part of it that was not computed again
    generated_tokens: int = 0  # without the stop token
    reasoning_tokens: int = 0  # a part of those
    context_tokens: int = 0
    prefill_secs: float = 0.0
    prefill_tok_s: float = 0.0
    decode_secs: float = 0.0
    decode_tok_s: float = 0.0
    forwards: int = 0
    drafted: int = 0
    accepted: int = 0
    acceptance: float = 0.0
    queue_secs: float = 0.0
    first_token_secs: float = 0.0  # from the call, queueing included


class Reply(msgspec.Struct, frozen=True, kw_only=True):
    content: str
    reasoning: str
    tool_calls: list[Message] = []
    token_ids: list[int]
    finish_reason: FinishReason
    stats: Stats
    parsed: Any = None  # the value of a whole reply to a `schema`
    logprobs: list[Token] = []

    @property
    def message(self) -> Message:
        """The reply as the assistant's message in a history."""
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        calls = {"tool_calls": copy.deepcopy(self.tool_calls)} if self.tool_calls else {}
        return {"role": "assistant", "content": self.content, **reasoning, **calls}


def _joined_calls(events: list[Event]) -> list[Message]:
    calls: dict[int, list[ToolCallDelta]] = {}
    for event in events:
        if isinstance(event, ToolCallDelta):
            calls.setdefault(event.index, []).append(event)
    return [
        {
            "id": pieces[0].id,
            "type": "function",
            "function": {"name": pieces[0].name, "arguments": "".join(piece.arguments for piece in pieces)},
        }
        for pieces in calls.values()
    ]


def joined(events: list[Event], token_ids: list[int], finish_reason: FinishReason, stats: Stats) -> Reply:
    return Reply(
        content="".join(event.text for event in events if isinstance(event, TextDelta)),
        reasoning="".join(event.text for event in events if isinstance(event, ReasoningDelta)),
        tool_calls=_joined_calls(events),
        token_ids=token_ids,
        finish_reason=finish_reason,
        stats=stats,
    )


class Info(msgspec.Struct, frozen=True, kw_only=True):
    """The model's facts, and every default as it was resolved."""

    model: str
    path: str
    fingerprint: str  # the file's SHA-256
    template_fingerprint: str  # the chat template's SHA-256
    architecture: str
    layers: int
    hidden_size: int
    vocab_size: int
    opening_tokens: list[int]  # what `complete` puts before a text
    reasons: bool
    tool_style: str
    quant: str  # the type that holds the most weights
    file_bytes: int
    weight_bytes: int
    bytes_read_per_token: int  # of the weights
    cache_bytes_per_token: int
    kv_cache: KvCache
    context: int
    longest_context: int
    sampling: Sampling
    device: Literal["cpu", "cuda"]
    kernels: str  # the instruction set, or the GPU's name
    speculation: list[str]  # where guesses come from: lookup, mtp or draft
    threads: int
    memory: int
    max_sessions: int
    max_queue: int
    hang_timeout: float
    system_tokens: int  # computed once, for all sessions
    load_secs: float


class SessionStatus(msgspec.Struct, frozen=True, kw_only=True):
    id: int
    state: Literal["idle", "running", "waiting", "cancelling", "faulted"]
    pooled: bool
    pid: int
    tokens: int  # in its KV cache
    generated_tokens: int  # by its actor, in all calls
    memory: int  # bytes of the budget that the cache holds
    fault: str | None
    cache_salt: str | None = None  # of a pooled session's calls


class Status(msgspec.Struct, frozen=True, kw_only=True):
    sessions: list[SessionStatus]
    queued: int
    memory_used: int  # weights and caches
    loader_pid: int | None
    problem: str | None  # why no actor can be started


class Progress(msgspec.Struct, frozen=True, tag=True):
    """How far a download or a conversion has come, in bytes. `total` is 0 when unknown."""

    stage: Literal["download", "convert"]
    name: str
    done: int
    total: int
    index: int = 0  # of a download's `count` weight files, from 1; 0 for any other file
    count: int = 0


ProgressCallback: TypeAlias = Callable[[Progress], None]
