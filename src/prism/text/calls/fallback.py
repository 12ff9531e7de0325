"""Tools, calls and results as ordinary text, for a chat template that does not show them itself.

`python -m bench.tool_prompts` measures this wording. Small changes to it make a large difference to small models.
"""

from itertools import groupby

from prism.messages import Message
from prism.schemas import Schema
from prism.text.exact_json import encoded

_INSTRUCTIONS = """You can call these functions:

{tools}

To call one, write the following, and its result will come in the next message:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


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
            responses = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in run]
            result.append({"role": "user", "content": "\n".join(responses)})
        else:
            result += run
    return result


def spelled_out(messages: list[Message], tools: list[Schema]) -> list[Message]:
    """The conversation with its tools in the system prompt, and its calls and results as text."""
    plain = results_as_text(calls_as_text(messages, as_list=True))
    if not tools:
        return plain
    system = [plain.pop(0)["content"]] if plain and plain[0]["role"] == "system" else []
    listing = _INSTRUCTIONS.format(tools="\n".join(encoded(tool["function"]) for tool in tools))
    return [{"role": "system", "content": "\n\n".join([*system, listing])}, *plain]
