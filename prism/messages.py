"""The messages of a conversation.

Callers give and get OpenAI-shaped dicts. Each is checked once, on the way in, and from there on it is a `ChatMessage`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import msgspec

from prism.errors import RejectedInput
from prism.unicode import well_formed, well_formed_texts

MAX_MESSAGES = 4096
_MESSAGE_DEPTH = 4  # a message, its calls, one call, and that call's function

Message: TypeAlias = dict[str, Any]
"""A message as OpenAI's API writes it: a dict with a `role` and `content`, which is ready for `json.dumps`."""

Role: TypeAlias = Literal["system", "developer", "user", "assistant", "tool"]


class TextPart(msgspec.Struct, frozen=True, tag="text"):
    """A piece of a message's content."""

    text: str
    """It is always read as plain text, even if it spells a control token."""


class FunctionCall(msgspec.Struct, frozen=True):
    """What a call asks for."""

    name: str
    """The tool's name."""
    arguments: str
    """The JSON text of an object."""


class ToolCall(msgspec.Struct, frozen=True, kw_only=True):
    """A call that the assistant made."""

    id: str = ""
    """What its result quotes as `tool_call_id`."""
    type: Literal["function"] = "function"
    """OpenAI's kind of tool."""
    function: FunctionCall
    """The tool and its arguments."""


class ChatMessage(msgspec.Struct, frozen=True, omit_defaults=True):
    """A checked message. It is immutable, so histories and prompts can share it."""

    role: Role
    """Who wrote it."""
    parts: tuple[TextPart, ...] = ()
    """Its content. `text` joins them."""
    reasoning: str | None = None
    """What an assistant wrote before its answer."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The calls that an assistant made."""
    tool_call_id: str | None = None
    """In a tool's result, the `id` of the call that it answers."""
    name: str | None = None
    """The name of the speaker or of the tool, which only some templates show."""
    content_form: Literal["text", "list", "null"] = "text"
    """How the caller wrote the content. It has no meaning, but a history gives it back unchanged."""

    @classmethod
    def of(cls, role: Role, text: str) -> "ChatMessage":
        """A message that is only this text."""
        return cls(role, _parts_of(text))

    @property
    def is_system(self) -> bool:
        """Whether it instructs the model. OpenAI has two names for that role."""
        return self.role in ("system", "developer")

    @property
    def text(self) -> str:
        """The whole content. A line break keeps two parts apart, unless there is white space between them already."""
        texts: list[str] = []
        for part in self.parts:
            if not part.text:
                continue
            if texts and not texts[-1][-1].isspace() and not part.text[0].isspace():
                texts.append("\n")
            texts.append(part.text)
        return "".join(texts)

    @property
    def meaning(self) -> tuple[object, ...]:
        """What a template sees. It is equal for two messages that differ only in how they were written."""
        return self.role, self.text, self.reasoning or "", self.tool_calls, self.tool_call_id, self.name

    def continued_by(self, rest: "ChatMessage") -> "ChatMessage":
        """One message, from this start that the caller wrote and the rest that the model did."""
        *earlier, last = self.parts or [TextPart("")]
        reasoning = self.reasoning
        if rest.reasoning:
            reasoning = (reasoning or "") + rest.reasoning
        parts = (*earlier, TextPart(last.text + rest.text))
        return msgspec.structs.replace(self, parts=parts, reasoning=reasoning, tool_calls=rest.tool_calls)

    def as_dict(self) -> Message:
        """The message for a caller, who may change it freely."""
        content: str | tuple[TextPart, ...] | None = self.text
        if self.content_form != "text":
            content = self.parts if self.content_form == "list" else None
        written = MessageJson(
            role=self.role,
            content=list(content) if isinstance(content, tuple) else content,
            reasoning_content=self.reasoning,
            tool_calls=list(self.tool_calls) or None,
            tool_call_id=self.tool_call_id,
            name=self.name,
        )
        message: Message = {"role": self.role, "content": None} | msgspec.to_builtins(written)
        return message


def _parts_of(text: str) -> tuple[TextPart, ...]:
    return (TextPart(text),) if text else ()


class MessageJson(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A message in the shape that OpenAI's API gives it."""

    role: Role
    """Who wrote it."""
    content: str | list[TextPart] | None = None
    """Its text, whole or in parts."""
    reasoning_content: str | None = None
    """What an assistant wrote before its answer."""
    tool_calls: list[ToolCall] | None = None
    """The calls that an assistant made."""
    tool_call_id: str | None = None
    """In a tool's result, the `id` of the call that it answers."""
    name: str | None = None
    """The name of the speaker or of the tool, which only some templates show."""

    def checked(self, index: int) -> ChatMessage:
        """The message that it stands for. `index` is its place in the conversation, for a `RejectedInput`."""
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content):
            raise RejectedInput(f"message {index} has tool calls or reasoning, but is not the assistant's")
        form: Literal["text", "list", "null"]
        if isinstance(self.content, list) and self.content:
            parts = tuple(self.content)
            form = "list"
        elif isinstance(self.content, str):
            parts = _parts_of(self.content)
            form = "text"
        else:  # beside calls, OpenAI's own replies have null content
            parts = ()
            form = "null" if self.tool_calls else "text"
        calls = tuple(self.tool_calls or ())
        return ChatMessage(self.role, parts, self.reasoning_content, calls, self.tool_call_id, self.name, form)


Turn: TypeAlias = str | Mapping[str, Any] | Iterable[Mapping[str, Any] | ChatMessage]
"""A user's text, one message or several."""


def _refuse_unknown_keys(given: Any, parsed: Any, index: int) -> None:
    """A key that the structs have passed over is probably a misspelling."""
    if isinstance(parsed, list):
        for given_item, parsed_item in zip(given, parsed, strict=True):
            _refuse_unknown_keys(given_item, parsed_item, index)
    elif isinstance(parsed, msgspec.Struct):
        for key, value in given.items():
            if key in parsed.__struct_fields__:
                _refuse_unknown_keys(value, getattr(parsed, key), index)
            elif key != parsed.__struct_config__.tag_field:
                raise RejectedInput(f"message {index} is not valid: it has the unknown field {key!r:.60}")


def _checked(message: object, index: int) -> ChatMessage:
    if isinstance(message, ChatMessage):
        return message
    if not isinstance(message, Mapping):
        raise RejectedInput(f"message {index} is a {type(message).__name__}, not a mapping with a role and content")
    # OpenAI's replies carry empty fields such as `refusal`, which say nothing.
    given = {key: value for key, value in message.items() if value is not None and value != []}
    given = well_formed_texts(given, _MESSAGE_DEPTH)
    try:
        parsed = msgspec.convert(given, MessageJson)
    except msgspec.ValidationError as error:
        raise RejectedInput(f"message {index} is not valid: {error}") from None
    _refuse_unknown_keys(given, parsed, index)
    if parsed.role != "assistant" and "content" not in message:
        raise RejectedInput(f"message {index} has no content")
    return parsed.checked(index)


def as_messages(turn: Turn) -> list[ChatMessage]:
    """The caller's text or messages, checked. Raises `RejectedInput`."""
    if isinstance(turn, str):
        return [ChatMessage.of("user", well_formed(turn))]
    if isinstance(turn, Mapping):
        return [_checked(turn, 0)]
    if not isinstance(turn, Iterable):
        raise RejectedInput(f"expected text or messages, not a {type(turn).__name__}")
    messages = []
    for index, message in enumerate(turn):
        if index == MAX_MESSAGES:
            raise RejectedInput(f"a conversation may have at most {MAX_MESSAGES} messages")
        messages.append(_checked(message, index))
    return messages


def with_system(system: str | None, messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Put the system prompt first, unless the conversation has its own."""
    if not system or (messages and messages[0].is_system):
        return list(messages)
    return [ChatMessage.of("system", well_formed(system)), *messages]
