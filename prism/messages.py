"""Conversations, as lists of OpenAI-shaped messages that are ready for JSON."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import msgspec

from prism.errors import RejectedInput

Message: TypeAlias = dict[str, Any]
Turn: TypeAlias = str | Mapping[str, Any] | Iterable[Mapping[str, Any]]
"""A user's text, one message or several."""

MAX_MESSAGES = 4096
_MESSAGE_DEPTH = 4  # a message, its calls, one call, and that call's function


class _Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class _TextPart(_Strict, frozen=True):
    type: Literal["text"]
    text: str


class _Function(_Strict, frozen=True):
    name: str
    arguments: str


class _Call(_Strict, frozen=True):
    function: _Function
    id: str = ""
    type: Literal["function"] = "function"


class _Message(_Strict, frozen=True, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None


def well_formed(text: str) -> str:
    """The text with U+FFFD for each lone surrogate, which is what is left when a client cuts an emoji in half."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def well_formed_texts(value: Any, depth: int) -> Any:
    """Plain data with `well_formed` applied to its texts and keys, down to `depth` lists or mappings."""
    if isinstance(value, str):
        return well_formed(value)
    if depth and isinstance(value, Mapping):
        return {well_formed_texts(key, 0): well_formed_texts(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [well_formed_texts(item, depth - 1) for item in value]
    return value


def _checked(message: object, index: int) -> Message:
    if not isinstance(message, Mapping):
        raise RejectedInput(f"message {index} is a {type(message).__name__}, not a mapping with a role and content")
    # OpenAI's replies carry empty fields such as `refusal`, which say nothing.
    given = {"content": None} | {key: value for key, value in message.items() if value is not None and value != []}
    try:
        parsed = msgspec.convert(well_formed_texts(given, _MESSAGE_DEPTH), _Message)
    except msgspec.ValidationError as error:
        raise RejectedInput(f"message {index} is not valid: {error}") from None
    if parsed.role != "assistant" and "content" not in message:
        raise RejectedInput(f"message {index} has no content")
    if parsed.role != "assistant" and (parsed.tool_calls or parsed.reasoning_content):
        raise RejectedInput(f"message {index} has tool calls or reasoning, but is not the assistant's")
    if parsed.content is None and not parsed.tool_calls:
        parsed = msgspec.structs.replace(parsed, content="")
    return dict(msgspec.to_builtins(parsed))


def as_messages(turn: Turn) -> list[Message]:
    """A checked copy, which shares nothing that the caller could change."""
    if isinstance(turn, str):
        return [{"role": "user", "content": well_formed(turn)}]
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


def with_system(system: str | None, messages: list[Message]) -> list[Message]:
    """Put the system prompt first, unless the conversation has its own."""
    if not system or (messages and messages[0]["role"] in ("system", "developer")):
        return messages
    return [{"role": "system", "content": well_formed(system)}, *messages]


class Prompt(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a reply follows. One of the first three fields is given."""

    messages: list[Message] = []
    text: str = ""
    tokens: list[int] = []
    tools: str = ""  # as JSON
    think: bool | None = None
    template_options: dict[str, Any] = {}
    continue_final_message: bool = False
    special: bool = False  # the spellings of control tokens in `text` stand for those tokens

    def overlap(self, later: "Prompt") -> int:
        """How many leading messages `later` repeats whole. A raw prompt counts as one."""
        if self.text:
            return int(later.special == self.special and later.text.startswith(self.text))
        if self.tokens:
            return int(later.tokens[: len(self.tokens)] == self.tokens)
        if (self.tools, self.template_options) != (later.tools, later.template_options):  # templates put them first
            return 0
        pairs = list(zip(self.messages, later.messages, strict=False))
        return next((index for index, (mine, theirs) in enumerate(pairs) if mine != theirs), len(pairs))

    def with_messages(self, messages: list[Message]) -> "Prompt":
        """The same options on other messages, all of which are finished."""
        return msgspec.structs.replace(self, messages=messages, continue_final_message=False)

    def followed_by(self, message: Message) -> "Prompt":
        """The conversation once `message` has been written. A raw prompt stays as it is."""
        if not self.messages:
            return self
        if self.continue_final_message:
            return self.with_messages([*self.messages[:-1], _continued(self.messages[-1], message)])
        return self.with_messages([*self.messages, message])


def _continued(start: Message, rest: Message) -> Message:
    """One message, from the start that the caller wrote and the rest that the model did."""
    whole = start | rest
    if isinstance(start["content"], str):
        whole["content"] = start["content"] + rest["content"]
    else:
        *earlier, last = start["content"]
        whole["content"] = [*earlier, last | {"text": last["text"] + rest["content"]}]
    if "reasoning_content" in start:
        whole["reasoning_content"] = start["reasoning_content"] + rest.get("reasoning_content", "")
    return whole


def chat_prompt(messages: list[Message]) -> Prompt:
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise RejectedInput(f"a conversation needs from 1 to {MAX_MESSAGES} messages, not {len(messages)}")
    return Prompt(messages)


def raw_prompt(prompt: str | Sequence[int]) -> Prompt:
    if isinstance(prompt, str):
        return Prompt(text=well_formed(prompt))
    try:
        if not isinstance(prompt, bytes | bytearray):
            return Prompt(tokens=array("i", prompt).tolist())
    except (TypeError, OverflowError):
        pass
    raise RejectedInput("a prompt is text or a list of token ids")
