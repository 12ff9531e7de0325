"""Which style a model writes its calls in, and what to do for a model that has none."""

import json
import re

from prism.messages import Message
from prism.schemas import Schema
from prism.text.calls.gemma_style import GemmaCalls
from prism.text.calls.json_style import JsonCalls
from prism.text.calls.llama_style import LlamaCalls
from prism.text.calls.parser import CallParser
from prism.text.calls.tagged_style import TaggedCalls

_SIGNS: dict[type[CallParser], tuple[str, ...]] = {
    GemmaCalls: (GemmaCalls.opener,),
    TaggedCalls: ("<function=", "<parameter="),
    JsonCalls: (JsonCalls.opener,),
    LlamaCalls: ("<|start_header_id|>", '"parameters"'),
}
_INSTRUCTIONS = """You can call these functions:

{tools}

To call one, write the following, and its result will come in the next message:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def style_of(template: str) -> type[CallParser] | None:
    """None if the template does not take tools, or shows calls in a way that Prism cannot read."""
    styles = (style for style, signs in _SIGNS.items() if all(sign in template for sign in signs))
    return next(styles, None) if re.search(r"\btools\b", template) else None


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def spelled_out(messages: list[Message], tools: list[Schema]) -> list[Message]:
    """The conversation with its tools, calls and results as ordinary text, in the JSON style."""
    plain: list[Message] = []
    for index, message in enumerate(messages):
        role, parts = message["role"], [message["content"]]
        parts += [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
        if role == "tool":
            role, parts = "user", [f"<tool_response>\n{message['content']}\n</tool_response>"]
        if index and role == "user" and messages[index - 1]["role"] == "tool":  # some templates need roles to alternate
            parts.insert(0, plain.pop()["content"])
        kept = {key: value for key, value in message.items() if key == "reasoning_content"}
        plain.append(kept | {"role": role, "content": "\n".join(filter(None, parts))})
    if tools:
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        listing = _INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, listing])})
    return plain


def one_call_each(messages: list[Message]) -> list[Message]:
    """Llama's template refuses a message with several calls."""
    return [
        part
        for message in messages
        for part in [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]
    ]
