"""The messages of a chat request, in every form that clients send, as the messages that Prism takes."""

from typing import Any, Literal

import msgspec

from prism.messages import Message
from prism.serve.refusals import Refusal


class TextPart(msgspec.Struct, tag="text"):
    """A piece of a message's content."""

    text: str


class RefusalPart(msgspec.Struct, tag="refusal"):
    """What the assistant said when it declined to answer."""

    refusal: str


class FunctionCall(msgspec.Struct):
    """A function's name, and its arguments as JSON text."""

    name: str
    arguments: str


class ToolCall(msgspec.Struct, kw_only=True):
    """A call that the assistant made."""

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(msgspec.Struct):
    """Clients send back whatever their library added to a reply, so unknown keys are dropped."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[TextPart | RefusalPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # vLLM's name for `reasoning_content`
    tool_calls: list[ToolCall] | None = None
    function_call: FunctionCall | None = None
    tool_call_id: str | None = None
    name: str | None = None
    prefix: bool | None = None  # Mistral's and DeepSeek's way to say `continue_final_message`
    audio: dict[str, Any] | None = None


def _content(message: ChatMessage) -> str | list[TextPart] | None:
    """A refusal is text that the assistant said, like any other."""
    if not message.refusal and not isinstance(message.content, list):
        return message.content
    given = message.content or []
    if isinstance(given, str):
        given = [TextPart(given)]
    parts = [TextPart(part.refusal) if isinstance(part, RefusalPart) else part for part in given]
    if message.refusal:
        parts.append(TextPart(message.refusal))
    return parts


def _reasoning(message: ChatMessage) -> str | None:
    if message.reasoning_content is None and isinstance(message.reasoning, str):
        return message.reasoning
    return message.reasoning_content


def conversation(messages: list[ChatMessage]) -> list[Message]:
    """The older `function_call` and the role `function` become a tool call and its result."""
    converted: list[Message] = []
    last_call_id = None
    for index, message in enumerate(messages):
        if message.audio:
            field = f"messages[{index}].audio"
            raise Refusal(400, f"{field} is not supported", field, "unsupported_parameter")
        plain: Message = {
            "role": message.role,
            "content": _content(message),
            "reasoning_content": _reasoning(message),
            "tool_calls": message.tool_calls,
            "tool_call_id": message.tool_call_id,
            "name": message.name,
        }
        if message.function_call and not message.tool_calls:  # a client that sends both repeats its first call
            last_call_id = f"call{index:05}"  # Mistral's templates insist on nine letters and digits
            plain["tool_calls"] = [ToolCall(id=last_call_id, function=message.function_call)]
        if message.role == "function":
            plain["role"] = "tool"
            plain["tool_call_id"] = message.tool_call_id or last_call_id
        converted.append(msgspec.to_builtins(plain))
    return converted
