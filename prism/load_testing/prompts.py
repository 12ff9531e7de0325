"""Read a user's own prompts: text, or JSON of chat messages or ShareGPT."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from prism.errors import RejectedInput
from prism.messages import Message, as_messages

RecordedConversation: TypeAlias = list[list[Message]]
"""The messages to send in each turn."""

MAX_FILE_BYTES = 256 << 20

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_CONVERSATION_KEYS = ("messages", "conversations", "conversation", "prompt", "text")
_MESSAGE_KEYS = ("role", "content", "tool_calls", "tool_call_id")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
}


def _with_lowercase_keys(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}


def _in_openai_form(record: Any) -> Any:
    """A message with OpenAI's keys and roles, and no other keys. What is not an object is left for `as_messages`."""
    if not isinstance(record, dict):
        return record
    renamed = {_SHAREGPT_KEYS.get(key, key): value for key, value in _with_lowercase_keys(record).items()}
    message = {key: value for key, value in renamed.items() if key in _MESSAGE_KEYS}
    if isinstance(message.get("role"), str):
        role = message["role"].strip().lower()
        message["role"] = _SHAREGPT_ROLES.get(role, role)
    return message


def _is_message(record: object) -> bool:
    return isinstance(record, dict) and "role" in _in_openai_form(record)


def _prompt_in(record: object) -> str | list[Any]:
    """The text or the messages that a record holds."""
    if isinstance(record, dict):
        fields = _with_lowercase_keys(record)
        record = next((fields[key] for key in _CONVERSATION_KEYS if fields.get(key) is not None), None)
    if isinstance(record, str):
        return record.strip()
    if isinstance(record, list):
        return [_in_openai_form(message) for message in record]
    raise RejectedInput(f"expected an object with one of the keys {', '.join(_CONVERSATION_KEYS)}")


def _needs_reply(turn: list[Message]) -> bool:
    return any(message["role"] in ("user", "tool") and message["content"] for message in turn)


def _conversation(record: object) -> RecordedConversation:
    """A record's turns. Its replies are left out, since the model gives its own."""
    turns: RecordedConversation = [[]]
    for message in as_messages(_prompt_in(record)):
        if message.role != "assistant" or message.tool_calls:  # a tool's result needs the call that it answers
            turns[-1].append(message.as_dict())
        elif _needs_reply(turns[-1]):
            turns.append([])
    turns = [turn for turn in turns if _needs_reply(turn)]
    if not turns:
        raise RejectedInput("it has no message from the user")
    return turns


def _decode_json(text: str, first_line: int) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        problem = str(error)
    except RecursionError:
        problem = "it is nested too deeply"
    before_error = text.rstrip().encode()
    if offset := re.search(r"\(byte (\d+)\)", problem):
        before_error = before_error[: int(offset[1])]
    line = first_line + before_error.count(b"\n")
    raise RejectedInput(f"line {line}: {problem}")


def _is_one_document(text: str) -> bool:
    """Whether JSON is one document, as ShareGPT is published, and not a record on each line."""
    first_line, _, rest = text.strip().partition("\n")
    if rest:
        return first_line.rstrip().endswith(("[", "{", ","))
    return first_line.startswith("[")


def _records_in_document(text: str) -> list[Any]:
    document = _decode_json(text, first_line=1)
    if not isinstance(document, list):
        return [document]
    is_one_conversation = bool(document) and _is_message(document[0])
    return [document] if is_one_conversation else document


def _records(text: str, suffix: str) -> Iterator[tuple[str, Any]]:
    """Each record, after the words that tell a user where it is."""
    is_json = suffix in _JSON_SUFFIXES or _JSON_START.match(text)
    if is_json and _is_one_document(text):
        for number, record in enumerate(_records_in_document(text), 1):
            yield f"item {number}", record
        return
    for number, line in enumerate(text.split("\n"), 1):
        line = line.removeprefix("\ufeff").strip()  # files that were joined keep their byte order marks
        if line:
            yield f"line {number}", _decode_json(line, number) if is_json else line


def _read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        if path.stat().st_size <= MAX_FILE_BYTES:
            data = file.read(MAX_FILE_BYTES + 1)  # a pipe's size is only known by reading it
            if len(data) <= MAX_FILE_BYTES:
                return data
    raise RejectedInput(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB")


def _read_text(path: Path) -> str:
    try:
        text = _read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RejectedInput(f"line {line}: it is not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise RejectedInput("it has NUL bytes, so it is not UTF-8 text; save the file as UTF-8")
    return re.sub(r"\r\n?", "\n", text)


def _conversations(path: Path) -> Iterator[RecordedConversation]:
    for location, record in _records(_read_text(path), path.suffix.lower()):
        try:
            yield _conversation(record)
        except RejectedInput as error:
            raise RejectedInput(f"{location}: {error}") from None


def read_prompts(name: str) -> list[RecordedConversation]:
    """The conversations in a file. Raises a `RejectedInput` that names the file, and the line if one is at fault."""
    try:
        conversations = list(_conversations(Path(name).expanduser()))
    except RejectedInput as error:
        raise RejectedInput(f"{name}: {error}", "prompts") from None
    except OSError as error:
        raise RejectedInput(f"{name}: {error.strerror}", "prompts") from None
    if not conversations:
        raise RejectedInput(f"{name}: it has no prompts", "prompts")
    return conversations
