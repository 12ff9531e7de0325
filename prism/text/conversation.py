"""Put messages and tools into the form that chat templates are written for."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from prism.errors import RejectedInput
from prism.messages import ChatMessage, Message
from prism.schemas import Schema
from prism.text.exact_json import decoded
from prism.text.literals import normalised
from prism.tools import Tool

Escape = Callable[[str], str]


def escaped(value: Any, escape: Escape) -> Any:
    """Plain data with each of its texts and keys escaped."""
    if isinstance(value, dict):
        return {escape(key): escaped(item, escape) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item, escape) for item in value]
    return escape(value) if isinstance(value, str) else value


def _as_mapping(arguments: str) -> object:
    """Templates drop or mangle anything else. A cut-off call is closed, and what is still no object is wrapped."""
    if not isinstance(value := decoded(arguments or "{}"), dict):
        value = decoded(normalised(arguments, close=True))
    return value if isinstance(value, dict) else {"arguments": arguments}


def _plain(message: ChatMessage) -> Message:
    shaped = message.as_dict()
    shaped.update(role="system" if message.is_system else message.role, content=message.text)
    for call in shaped.get("tool_calls", ()):
        call["function"]["arguments"] = _as_mapping(call["function"]["arguments"])
    return shaped


def plain_messages(messages: list[ChatMessage], escape: Escape) -> list[Message]:
    """Escaped dicts, in which each content is one text and each call's arguments are a mapping."""
    try:
        return [escaped(_plain(message), escape) for message in messages]
    except RecursionError:
        raise RejectedInput("a tool call's arguments are nested too deeply") from None


def split_opening(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """The system messages at the start, and the rest."""
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    return opening, messages[len(opening) :]


def plain_tools(tools: list[Tool], escape: Escape) -> list[Schema]:
    """Escaped definitions. Null fields are left out, since templates would print them as "None"."""
    definitions = []
    for tool in escaped([decoded(tool.definition) for tool in tools], escape):
        function = {key: value for key, value in tool["function"].items() if value is not None}
        definitions.append(tool | {"function": function})
    return definitions


def with_every_field(tool: Schema) -> Schema:
    """The definition with an empty description and no parameters, where it gives none."""
    function = dict(tool["function"])
    function.setdefault("description", "")
    function["parameters"] = {"type": "object", "properties": {}} | function.get("parameters", {})
    return tool | {"function": function}
