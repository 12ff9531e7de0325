"""`/v1/chat/completions`"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from prism.messages import MAX_MESSAGES, Message
from prism.options import CallOptions
from prism.replies import Event, ReasoningDelta, Stats, TextDelta, Token, ToolCallDelta
from prism.serve.backend import Events
from prism.serve.call import Call
from prism.serve.fields import Natural, clamped
from prism.serve.openai.common import (
    Chunks,
    Envelope,
    FinishReason,
    Generation,
    Usage,
    agreed,
    finish_reason,
    logprob,
    spelling,
)
from prism.serve.refusals import Refusal

_REASONING_BUDGETS = {"minimal": 128, "low": 512, "medium": 2048}


class TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class FunctionCall(msgspec.Struct):
    name: str
    arguments: str


class ToolCall(msgspec.Struct, kw_only=True):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(msgspec.Struct):
    """Clients send back whatever their library added to a reply, so unknown keys are dropped."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class Function(msgspec.Struct, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(msgspec.Struct):
    type: Literal["function"]
    function: Function


class ChatRequest(Generation, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Natural | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    think: bool | Natural | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def _think(self, enabled: object) -> bool | int | None:
        if not isinstance(enabled, bool | None):
            raise Refusal(400, "chat_template_kwargs.enable_thinking must be true or false", "chat_template_kwargs")
        effort = None if self.reasoning_effort is None else self.reasoning_effort != "none"
        think = None if self.think is None else bool(self.think)
        wanted: bool | None = agreed(think=think, enable_thinking=enabled, reasoning_effort=effort)
        if type(self.think) is int:
            return clamped(self.think)
        return _REASONING_BUDGETS.get(self.reasoning_effort or "", wanted)

    def options(self) -> CallOptions:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        variables = dict(self.chat_template_kwargs or {})
        think = self._think(variables.pop("enable_thinking", None))
        options = super().options()
        options["think"], options["template_options"] = think, variables
        if self.max_completion_tokens is not None:
            options["max_tokens"] = clamped(self.max_completion_tokens)
        if self.logprobs:
            options["logprobs"] = self.top_logprobs or True
        if self.tools or self.tool_choice not in (None, "none", "auto"):
            options["tools"], options["tool_choice"] = msgspec.to_builtins([self.tools, self.tool_choice])
            options["parallel_tool_calls"] = self.parallel_tool_calls
        return options


class Likelihood(msgspec.Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprobs(Likelihood):
    top_logprobs: list[Likelihood]


class ChatLogprobs(msgspec.Struct):
    content: list[TokenLogprobs]


class ReplyMessage(msgspec.Struct, omit_defaults=True):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = []


class ChatChoice(msgspec.Struct):
    index: int
    message: ReplyMessage
    finish_reason: FinishReason
    logprobs: ChatLogprobs | None


class ChatCompletion(Envelope, kw_only=True):
    choices: list[ChatChoice]
    usage: Usage


def _logprobs(tokens: list[Token]) -> ChatLogprobs:
    def facts(token: Token) -> tuple[str, float, list[int]]:
        return spelling(token), logprob(token), list(token.piece)

    return ChatLogprobs([TokenLogprobs(*facts(one), [Likelihood(*facts(top)) for top in one.top]) for one in tokens])


def _delta(event: TextDelta | ReasoningDelta | ToolCallDelta) -> Message:
    if not isinstance(event, ToolCallDelta):
        return {"content" if isinstance(event, TextDelta) else "reasoning_content": event.text}
    if event.id is None:
        return {"tool_calls": [{"index": event.index, "function": {"arguments": event.arguments}}]}
    function = {"name": event.name, "arguments": event.arguments}
    return {"tool_calls": [{"index": event.index, "id": event.id, "type": "function", "function": function}]}


async def chat(call: Call, body: ChatRequest) -> ChatCompletion | None:
    """Answer a conversation, whole or as a stream of chunks."""
    call.service.check_model(body.model)
    messages = msgspec.to_builtins(body.messages)
    stream = call.backend.stream(messages, cache_salt=call.salt(body.cache_salt), **body.options())
    chunks = Chunks(call, body, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
    if not body.stream:
        reply = await call.generate(stream)
        calls = msgspec.convert(reply.tool_calls, list[ToolCall])
        message = ReplyMessage("assistant", reply.content or (None if calls else ""), reply.reasoning, calls)
        choice = ChatChoice(0, message, finish_reason(reply), _logprobs(reply.logprobs) if body.logprobs else None)
        return ChatCompletion(**chunks.head, choices=[choice], usage=Usage.of(reply))

    tokens: list[Token] = []  # whose text has not been released yet

    async def write(delta: Message, so_far: Events | Stats, reason: FinishReason | None = None) -> None:
        blank = {"index": 0, "logprobs": None, "finish_reason": None}
        role = (
            b""
            if call.started
            else chunks.event(blank | {"delta": {"role": "assistant", "content": ""}}, so_far.prompt_tokens, 0)
        )
        choice = blank | {"delta": delta, "logprobs": _logprobs(tokens) if tokens else None, "finish_reason": reason}
        tokens.clear()
        await call.write(role + chunks.event(choice, so_far.prompt_tokens, so_far.generated_tokens))

    async def pass_on(event: Event, events: Events) -> None:
        if isinstance(event, Token):
            tokens.append(event)
        else:
            await write(_delta(event), events)

    reply = await call.generate(stream, pass_on)
    await write({}, reply.stats, finish_reason(reply))
    await chunks.end(reply)
    return None
