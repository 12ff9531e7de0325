"""Tools, calls and results as ordinary text, for a chat template that does not show them itself.

`python -m bench.tool_prompts` measures this wording. Small changes to it make a large difference to small models.
"""

from itertools import groupby

from prism.messages import Message
from prism.schemas import Schema
from prism.text.conversation import split_opening
from prism.text.exact_json import encoded

_INSTRUCTIONS = """You can call these tools:
<tools>{tools}</tools>

To call one or more of them, write:
<tool_call>[{{"name": "tool_name", "arguments": {{"parameter": "value"}}}}, ...]</tool_call>

If none of the tools fits the message, do not call any: answer it yourself, in plain words."""
# Whatever the system prompt says, a small model calls a tool for nearly any question until it has seen itself answer.
# Worked examples of calls do as well, but then the model sometimes calls the tool that they invent.
_OPENING_EXCHANGE = [
    {"role": "user", "content": "When do you use a tool?"},
    {
        "role": "assistant",
        "content": "Whenever one of them can do what you ask, I reply with <tool_call>[...]</tool_call>. "
        "Otherwise I answer myself.",
    },
]
# Given the results alone, a small model makes the same calls again. So it does if the words invite a further call.
_RESULTS = """The tools returned:
{results}

If no other step is needed, now tell me the answer in a sentence or more."""


def _blocks(calls: list[Message], as_list: bool) -> list[str]:
    functions = [call["function"] for call in calls]
    if as_list:
        return [f"<tool_call>{encoded(functions)}</tool_call>"]
    return [f"<tool_call>\n{encoded(function)}\n</tool_call>" for function in functions]


def calls_as_text(messages: list[Message], *, as_list: bool) -> list[Message]:
    """Write each message's calls after its content, in the JSON style: as one list, or each in a block of its own."""
    result = []
    for message in messages:
        plain = dict(message)
        if calls := plain.pop("tool_calls", None):
            plain["content"] = "\n".join(filter(None, [message["content"], *_blocks(calls, as_list)]))
        result.append(plain)
    return result


def results_as_text(messages: list[Message]) -> list[Message]:
    """Write each run of tools' results as one message of the user's."""
    result: list[Message] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "tool":
            results = "\n".join(message["content"] for message in run)
            result.append({"role": "user", "content": _RESULTS.format(results=results)})
        else:
            result += run
    return result


def spelled_out(messages: list[Message], tools: list[Schema]) -> list[Message]:
    """The conversation with its tools in the system prompt, and its calls and results as text."""
    plain = results_as_text(calls_as_text(messages, as_list=True))
    if not tools:
        return plain
    opening, rest = split_opening(plain)
    listing = _INSTRUCTIONS.format(tools=encoded(tools))
    system = "\n\n".join([*(message["content"] for message in opening), listing])
    return [{"role": "system", "content": system}, *_OPENING_EXCHANGE, *rest]
