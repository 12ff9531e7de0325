"""Rearrange a conversation that a chat template would refuse, or would drop a part of.

Each repair has a probe: a short conversation with the feature in question. A repair is used only if the template
fails on its probe, and shows all of the repaired probe. So a template gets unchanged whatever it can handle. Messages
are changed where they stand, so that adding a turn leaves the earlier turns' tokens as they were.
"""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import TypeAlias

from prism.messages import Message
from prism.text.calls.fallback import calls_as_text, results_as_text
from prism.text.conversation import split_opening

Repair: TypeAlias = Callable[[list[Message]], list[Message]]
Render: TypeAlias = Callable[[list[Message]], str]
"""Gives "" if the template fails."""

_TEXT_FIELDS = ("content", "reasoning_content")


def _merged(messages: list[Message]) -> Message:
    """One message with the texts of several, of which only the last may have calls."""
    merged = dict(messages[-1])
    for field in _TEXT_FIELDS:
        if texts := [message[field] for message in messages if message.get(field)]:
            merged[field] = "\n\n".join(texts)
    return merged


def _merge_runs(role: str, messages: list[Message]) -> list[Message]:
    """Merge neighbours of this role. A message with calls ends a run."""
    runs: list[list[Message]] = []
    for message in messages:
        previous = runs[-1][-1] if runs else {}
        if message["role"] == role == previous.get("role") and "tool_calls" not in previous:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merged(run) for run in runs]


def _system_as_user(messages: list[Message]) -> list[Message]:
    """Give each system message to the user, as part of any user's messages that it touches."""
    result: list[Message] = []
    for _, group in groupby(messages, lambda message: message["role"] in ("system", "user")):
        run = list(group)
        if any(message["role"] == "system" for message in run):
            run = [_merged(run) | {"role": "user"}]
        result += run
    return result


def _system_as_user_if_reply_is_last(messages: list[Message]) -> list[Message]:
    """Mistral Nemo's template puts the system prompt into the last message, and only if that is the user's."""
    ends_with_reply = bool(messages) and messages[-1]["role"] == "assistant"
    return _system_as_user(messages) if ends_with_reply else messages


def _merge_opening(messages: list[Message]) -> list[Message]:
    opening, rest = split_opening(messages)
    return _merge_runs("system", opening) + rest


def _late_system_as_user(messages: list[Message]) -> list[Message]:
    opening, rest = split_opening(messages)
    return opening + _system_as_user(rest)


def _stray_results_as_text(messages: list[Message]) -> list[Message]:
    """A result is stray unless only other results lie between it and a message with calls."""
    result: list[Message] = []
    for _, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        follows_calls = bool(result) and "tool_calls" in result[-1]
        result += run if follows_calls else results_as_text(run)
    return result


def _one_call_each(messages: list[Message]) -> list[Message]:
    result = []
    for message in messages:
        if len(calls := message.get("tool_calls", ())) < 2:
            result.append(message)
            continue
        result.append(message | {"tool_calls": calls[:1]})
        result += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
    return result


def _text_before_calls(messages: list[Message]) -> list[Message]:
    result = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            result += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
        else:
            result.append(message)
    return result


def _without_empty_replies(messages: list[Message]) -> list[Message]:
    def is_empty_reply(message: Message) -> bool:
        return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message

    kept = [message for message in messages if not is_empty_reply(message)]
    return _merge_runs("user", kept) if len(kept) < len(messages) else messages


def _user_first(messages: list[Message]) -> list[Message]:
    opening, rest = split_opening(messages)
    if rest and rest[0]["role"] == "user":
        return messages
    return [*opening, {"role": "user", "content": ""}, *rest]


def _some_user(messages: list[Message]) -> list[Message]:
    has_user = any(message["role"] == "user" for message in messages)
    return messages if has_user else _user_first(messages)


def _user_after_lone_system(messages: list[Message]) -> list[Message]:
    _, rest = split_opening(messages)
    return messages if rest else _user_first(messages)


def _repairs(*, lists_calls: bool) -> list[tuple[str, Repair]]:
    """Each repair with its probe, in the order that they are applied.

    `_probe` explains the words. Where a "|" parts two probes, a template that shows either one needs no repair.
    """
    return [
        ("user call user | user call tool", partial(calls_as_text, as_list=lists_calls)),
        ("user call tool", results_as_text),
        ("user assistant tool", _stray_results_as_text),
        ("user", _system_as_user),
        ("user assistant", _system_as_user_if_reply_is_last),
        ("system user", _merge_opening),
        ("user assistant system user system assistant user", _late_system_as_user),
        ("user empty user", _without_empty_replies),
        ("user user", partial(_merge_runs, "user")),
        ("user assistant assistant user", partial(_merge_runs, "assistant")),
        ("user call+call tool tool", _one_call_each),
        ("user text+call tool", _text_before_calls),
        ("assistant user", _user_first),
        ("assistant", _some_user),
        ("call tool", _some_user),
        ("", _user_after_lone_system),
    ]


def _probe(shape: list[str]) -> tuple[list[Message], list[str]]:
    """A message for each word, and the texts that a prompt must show.

    A word is a role, or else says what an assistant's message holds.
    """
    texts: list[str] = []

    def new_text() -> str:
        texts.append(f"probe{len(texts):04}")
        return texts[-1]

    messages = []
    unanswered: list[str] = []
    for word in shape:
        is_role = word in ("system", "user", "assistant", "tool")
        message: Message = {"role": word if is_role else "assistant", "content": ""}
        if is_role or "text" in word:
            message["content"] = new_text()
        for _ in range(word.count("call")):
            unanswered.append(f"call{len(texts):05}")  # some templates demand nine letters and digits
            function = {"name": "probe", "arguments": {"value": new_text()}}
            message.setdefault("tool_calls", []).append(
                {"id": unanswered[-1], "type": "function", "function": function}
            )
        if word == "tool":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else "call99999"
        messages.append(message)
    return messages, texts


def _is_needed(repair: Repair, shapes: list[list[str]], render: Render) -> bool:
    def shows_all(messages: list[Message], texts: list[str]) -> bool:
        prompt = render(messages)
        return bool(prompt) and all(text in prompt for text in texts)

    probes = [_probe(shape) for shape in shapes]
    if any(shows_all(messages, texts) for messages, texts in probes):
        return False
    return any(shows_all(repair(messages), texts) for messages, texts in probes)


def repaired(messages: list[Message], render: Render, *, lists_calls: bool) -> list[Message]:
    """The conversation in a form that the template shows whole. `lists_calls` says that it asks for calls in a list."""
    for shapes, repair in _repairs(lists_calls=lists_calls):
        changed = repair(messages)
        if changed == messages:
            continue
        # A probe opens as the conversation does, since some templates demand a system message and others refuse one.
        opening = ["system"] if messages and messages[0]["role"] == "system" else []
        if _is_needed(repair, [opening + shape.split() for shape in shapes.split("|")], render):
            messages = changed
    return messages
