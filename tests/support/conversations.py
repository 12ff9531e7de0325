"""Conversations of any shape, in which every text is unique."""

import json

_ROLES = ("system", "developer", "user", "assistant", "tool")


def conversation(shape):
    """A message for each word: a role, or what an assistant's message holds, as in "empty" and "text+call+call"."""
    messages = []
    unanswered = []
    for place, word in enumerate(shape.split()):
        has_text = word in _ROLES or "text" in word
        message = {"role": word if word in _ROLES else "assistant", "content": f"text{place}." if has_text else None}
        for index in range(word.count("call")):
            unanswered.append(f"call{place:04}{index}")
            function = {"name": "weather", "arguments": json.dumps({"city": f"city{place}.{index}"})}
            message.setdefault("tool_calls", []).append(
                {"id": unanswered[-1], "type": "function", "function": function}
            )
        if word == "tool":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else "unrelated"
        messages.append(message)
    return messages


def texts_of(messages):
    """Each content and each call's argument, in order."""
    texts = []
    for message in messages:
        if message["content"]:
            texts.append(message["content"])
        texts += [json.loads(call["function"]["arguments"])["city"] for call in message.get("tool_calls", ())]
    return texts
