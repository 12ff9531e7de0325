"""`/v1/chat/completions`"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from prism.messages import MAX_MESSAGES, Message
from prism.options.calls import CallOptions
from prism.replies import Event, ReasoningDelta, Reply, Stats, TextDelta, Token, ToolCallDelta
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
from prism.serve.openai.messages import ChatMessage, FunctionCall, ToolCall, conversation
from prism.serve.openai.tools import Function, FunctionChoice, Tool, ToolChoice, tool_options
from prism.serve.refusals import Refusal

_REASONING_BUDGETS = {"minimal": 128, "low": 512, "medium": 2048}


class ChatRequest(Generation, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    functions: list[Function] | None = None
    function_call: FunctionChoice | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    think: bool | Natural | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: Natural | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def _think(self, model_reasons: bool) -> bool | int | None:
        enabled = (self.chat_template_kwargs or {}).get("enable_thinking")
        if not isinstance(enabled, bool | None):
            raise Refusal(400, "chat_template_kwargs.enable_thinking must be true or false", "chat_template_kwargs")
        # An effort is a limit, which a model that never reasons keeps.
        effort = self.reasoning_effort if model_reasons else None
        wanted: bool | None = agreed(
            think=None if self.think is None else bool(self.think),
            enable_thinking=self.enable_thinking,
            chat_template_kwargs=enabled,
            reasoning_effort=None if effort is None else effort != "none",
        )
        own_budget = None if isinstance(self.think, bool) else self.think
        budget: int | None = agreed(think=own_budget, thinking_token_budget=self.thinking_token_budget)
        if budget is not None and wanted is not False:
            return clamped(budget)
        return _REASONING_BUDGETS.get(effort or "", wanted)

    def _template_options(self) -> dict[str, Any]:
        variables = {name: value for name, value in (self.chat_template_kwargs or {}).items() if value is not None}
        variables.pop("enable_thinking", None)
        effort = self.reasoning_effort
        if effort and variables.setdefault("reasoning_effort", effort) != effort:
            raise Refusal(400, "reasoning_effort and chat_template_kwargs disagree", "reasoning_effort")
        return variables

    def _continues(self) -> bool:
        continues = bool(agreed(continue_final_message=self.continue_final_message, prefix=self.messages[-1].prefix))
        if continues and self.add_generation_prompt:
            message = "add_generation_prompt starts a new message, so it cannot be true with continue_final_message"
            raise Refusal(400, message, "add_generation_prompt")
        if not continues and self.add_generation_prompt is False:
            message = "add_generation_prompt can be false only with continue_final_message"
            raise Refusal(400, message, "add_generation_prompt", "unsupported_parameter")
        return continues

    def _tool_options(self) -> CallOptions:
        if self.functions and self.tools:
            raise Refusal(400, "functions is the older form of tools; send only one of them", "functions")
        if self.function_call and self.tool_choice:
            raise Refusal(400, "function_call is the older form of tool_choice; send only one of them", "function_call")
        choice = self.tool_choice or self.function_call
        if self.functions:
            return tool_options(self.functions, choice, parallel=False)  # their reply has room for one call
        return tool_options([tool.function for tool in self.tools or []], choice, self.parallel_tool_calls)

    def options(self, *, model_reasons: bool) -> CallOptions:
        """The options of the call."""
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        options = self.shared_options() | self._tool_options()
        options["max_tokens"] = self.token_limit(default=None)
        options["think"] = self._think(model_reasons)
        options["template_options"] = self._template_options()
        options["continue_final_message"] = self._continues()
        if self.logprobs:
            options["logprobs"] = self.top_logprobs or True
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
    function_call: FunctionCall | None = None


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


def _delta(event: TextDelta | ReasoningDelta | ToolCallDelta, body: ChatRequest) -> Message:
    if isinstance(event, TextDelta):
        return {"content": event.text}
    if isinstance(event, ReasoningDelta):
        return {"reasoning_content": event.text}
    function = {"arguments": event.arguments}
    entry: Message = {"index": event.index}
    if event.name is not None:  # only a call's first piece has these, because clients join strings
        function = {"name": event.name} | function
        entry |= {"id": event.id, "type": "function"}
    if body.functions:
        return {"function_call": function}
    return {"tool_calls": [entry | {"function": function}]}


def _message(reply: Reply, body: ChatRequest) -> ReplyMessage:
    calls = msgspec.convert(reply.tool_calls, list[ToolCall])
    if not calls:
        return ReplyMessage("assistant", reply.content, reply.reasoning)
    if body.functions:
        return ReplyMessage("assistant", reply.content or None, reply.reasoning, function_call=calls[0].function)
    return ReplyMessage("assistant", reply.content or None, reply.reasoning, calls)


def _finish_reason(reply: Reply, body: ChatRequest) -> FinishReason:
    if body.functions and reply.finish_reason == "tool_calls":
        return "function_call"
    return finish_reason(reply)


async def chat(call: Call, body: ChatRequest) -> ChatCompletion | None:
    """Answer a conversation, whole or as a stream of chunks."""
    call.service.check_model(body.model)
    options = body.options(model_reasons=call.backend.info.reasons)
    stream = call.backend.stream(conversation(body.messages), cache_salt=call.salt(body.cache_salt), **options)
    chunks = Chunks(call, body, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
    if not body.stream:
        reply = await call.generate(stream)
        logprobs = _logprobs(reply.logprobs) if body.logprobs else None
        choice = ChatChoice(0, _message(reply, body), _finish_reason(reply, body), logprobs)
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
            await write(_delta(event, body), events)

    reply = await call.generate(stream, pass_on)
    await write({}, reply.stats, _finish_reason(reply, body))
    await chunks.end(reply)
    return None
