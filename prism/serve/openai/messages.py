"""Turn the messages of a chat request, in every form that clients send, into `ChatMessage`s."""

from typing import Any, Literal

import msgspec

from prism.messages import ChatMessage, FunctionCall, MessageJson, Role, TextPart, ToolCall
from prism.serve.refusals import Refusal


class RefusalPart(msgspec.Struct, tag="refusal"):
    """A piece of content in which the assistant declined to answer."""

    refusal: str
    """What it said."""


class RequestMessage(MessageJson, kw_only=True):
    """A message of a chat request. Clients send back whatever their library added, so unknown keys are dropped."""

    role: Literal[Role, "function"]  # type: ignore[assignment]
    """`function` is the older name of `tool`."""
    content: str | list[TextPart | RefusalPart] | None = None  # type: ignore[assignment]
    """Null means the same as empty text."""
    refusal: str | None = None
    """It is read as more content."""
    reasoning: Any = None
    """If it is text, it is vLLM's name for `reasoning_content`."""
    function_call: FunctionCall | None = None
    """It is the older form of `tool_calls`."""
    prefix: bool | None = None
    """On the last message, it is Mistral's and DeepSeek's way to say `continue_final_message`."""
    audio: dict[str, Any] | None = None
    """It is read only in order to refuse it."""


def _content(message: RequestMessage) -> str | list[TextPart] | None:
    """A refusal is text that the assistant said, like any other."""
    if isinstance(message.content, list):
        parts = [TextPart(part.refusal) if isinstance(part, RefusalPart) else part for part in message.content]
    elif message.refusal:
        parts = [TextPart(message.content)] if message.content else []
    else:
        return message.content
    if message.refusal:
        parts.append(TextPart(message.refusal))
    return parts


def _reasoning(message: RequestMessage) -> str | None:
    if message.reasoning_content is None and isinstance(message.reasoning, str):
        return message.reasoning
    return message.reasoning_content


def conversation(messages: list[RequestMessage]) -> list[ChatMessage]:
    """Check a request's messages. The older `function_call` and role `function` become a tool call and its result."""
    checked = []
    last_call_id = None
    for index, message in enumerate(messages):
        if message.audio:
            field = f"messages[{index}].audio"
            raise Refusal(400, f"{field} is not supported", field, "unsupported_parameter")
        usual = msgspec.structs.replace(message, content=_content(message), reasoning_content=_reasoning(message))
        if message.function_call and not message.tool_calls:  # a client that sends both repeats its first call
            last_call_id = f"call{index:05}"  # Mistral's templates insist on nine letters and digits
            usual.tool_calls = [ToolCall(id=last_call_id, function=message.function_call)]
        if message.role == "function":
            usual.role = "tool"
            usual.tool_call_id = message.tool_call_id or last_call_id
        checked.append(usual.checked(index))
    return checked
