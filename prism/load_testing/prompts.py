"""Read a user's own prompts: text, or JSON of chat messages or ShareGPT."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from prism.errors import RejectedInput
from prism.messages import Message, as_messages

Conversation: TypeAlias = list[list[Message]]
"""For each turn, the messages to send."""

MAX_FILE_BYTES = 256 << 20
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}
_KEYS = {"from": "role", "value": "content"} | {key: key for key in ("role", "content", "tool_calls", "tool_call_id")}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_HOLDERS = ("messages", "conversations", "conversation", "prompt", "text")


def _folded(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}


def _message(record: object) -> object:
    if not isinstance(record, dict):
        return record
    message = {_KEYS[key]: value for key, value in _folded(record).items() if key in _KEYS}
    if isinstance(role := message.get("role"), str):
        message["role"] = _ROLES.get(role := role.strip().lower(), role)
    return message


def _is_message(record: object) -> bool:
    return isinstance(message := _message(record), dict) and "role" in message


def _conversation(record: Any) -> Conversation:
    """The recorded replies are left out, since the model gives its own."""
    if isinstance(record, dict):
        record = _folded(record)
        record = next((record[key] for key in _HOLDERS if record.get(key) is not None), None)
    if not isinstance(record, str | list):
        raise RejectedInput(f"expected an object with one of the keys {', '.join(_HOLDERS)}")
    turns: Conversation = [[]]
    for message in as_messages(record.strip() if isinstance(record, str) else map(_message, record)):  # type: ignore[arg-type]
        if message.role != "assistant" or message.tool_calls:
            turns[-1].append(message.as_dict())
        elif _asks(turns[-1]):
            turns.append([])
    if not (turns := [turn for turn in turns if _asks(turn)]):
        raise RejectedInput("it has no message from the user")
    return turns


def _asks(turn: list[Message]) -> bool:
    return any(message["role"] in ("user", "tool") and message["content"] for message in turn)


def _decoded(text: str, first_line: int) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        place = re.search(r"\(byte (\d+)\)", str(error))
        line = first_line + text.rstrip().encode()[: int(place[1]) if place else None].count(b"\n")
        raise RejectedInput(
            f"line {line}: {'it is nested too deeply' if type(error) is RecursionError else error}"
        ) from None


def _records(text: str, suffix: str) -> Iterator[tuple[str, Any]]:
    is_json = suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text)
    # In one document, as ShareGPT is published, the first line is the only one or leaves a bracket open.
    first, _, rest = text.strip().partition("\n")
    if is_json and (first.rstrip().endswith(("[", "{", ",")) if rest else first.startswith("[")):
        document = _decoded(text, 1)
        several = isinstance(document, list) and not any(map(_is_message, document[:1]))
        for number, record in enumerate(document if several else [document], 1):
            yield f"item {number}", record
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.removeprefix("\ufeff").strip():  # files that were joined keep their marks
            yield f"line {number}", _decoded(line, number) if is_json else line


def _text(path: Path) -> str:
    with path.open("rb") as file:
        data = b"" if (oversized := path.stat().st_size > MAX_FILE_BYTES) else file.read(MAX_FILE_BYTES + 1)
    if oversized or len(data) > MAX_FILE_BYTES:
        raise RejectedInput(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RejectedInput(f"line {line}: it is not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise RejectedInput("it has NUL bytes, so it is not UTF-8 text; save the file as UTF-8")
    return re.sub(r"\r\n?", "\n", text)


def read_prompts(name: str) -> list[Conversation]:
    conversations = []
    try:
        for place, record in _records(_text(path := Path(name).expanduser()), path.suffix.lower()):
            try:
                conversations.append(_conversation(record))
            except RejectedInput as error:
                raise RejectedInput(f"{place}: {error}") from None
    except (RejectedInput, OSError) as error:
        raise RejectedInput(f"{name}: {getattr(error, 'strerror', error)}") from None
    if not conversations:
        raise RejectedInput(f"{name}: it has no prompts")
    return conversations
