"""Put messages and tools into the form that chat templates are written for."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from prism.errors import RejectedInput
from prism.messages import Message
from prism.schemas import Schema
from prism.text.exact_json import decoded
from prism.text.literals import normalised

Escape = Callable[[str], str]


def escaped(value: Any, escape: Escape) -> Any:
    """Plain data with each of its texts and keys escaped."""
    if isinstance(value, dict):
        return {escape(key): escaped(item, escape) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item, escape) for item in value]
    return escape(value) if isinstance(value, str) else value


def _joined_parts(parts: list[Message]) -> str:
    """A line break keeps two parts apart, unless there is white space between them already."""
    texts: list[str] = []
    for part in parts:
        if not (text := part["text"]):
            continue
        if texts and not texts[-1][-1].isspace() and not text[0].isspace():
            texts.append("\n")
        texts.append(text)
    return "".join(texts)


def _as_mapping(arguments: str) -> object:
    """Templates drop or mangle anything else. A cut-off call is closed, and what is still no object is wrapped."""
    if not isinstance(value := decoded(arguments or "{}"), dict):
        value = decoded(normalised(arguments, close=True))
    return value if isinstance(value, dict) else {"arguments": arguments}


def _plain(message: Message) -> Message:
    content = message["content"] or ""
    shaped: Message = message | {
        "role": "system" if message["role"] == "developer" else message["role"],
        "content": content if isinstance(content, str) else _joined_parts(content),
    }
    if "tool_calls" in message:
        shaped["tool_calls"] = [call | {"function": dict(call["function"])} for call in message["tool_calls"]]
        for call in shaped["tool_calls"]:
            call["function"]["arguments"] = _as_mapping(call["function"]["arguments"])
    return shaped


def plain_messages(messages: list[Message], escape: Escape) -> list[Message]:
    """Escaped copies, in which each content is one text and each call's arguments are a mapping."""
    try:
        return [escaped(_plain(message), escape) for message in messages]
    except RecursionError:
        raise RejectedInput("a tool call's arguments are nested too deeply") from None


def split_opening(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """The system messages at the start, and the rest."""
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    return opening, messages[len(opening) :]


def plain_tools(tools: str, escape: Escape) -> list[Schema]:
    """Escaped definitions, from their JSON. Null fields are left out, since templates would print them as "None"."""
    definitions = []
    for tool in escaped(decoded(tools or "[]"), escape):
        function = {key: value for key, value in tool["function"].items() if value is not None}
        definitions.append(tool | {"function": function})
    return definitions


def with_every_field(tool: Schema) -> Schema:
    """The definition with an empty description and no parameters, where it gives none."""
    function = dict(tool["function"])
    function.setdefault("description", "")
    function["parameters"] = {"type": "object", "properties": {}} | function.get("parameters", {})
    return tool | {"function": function}
