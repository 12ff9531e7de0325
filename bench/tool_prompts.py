"""Compare ways to offer tools to a model whose template has none: python -m bench.tool_prompts [MODEL...]"""

import json
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import anyio
import cyclopts
from huggingface_hub import hf_hub_download
from jinja2.sandbox import SandboxedEnvironment

import prism
from bench.tool_questions import SETS, Question
from prism.messages import Message
from prism.replies import joined
from prism.schemas import Schema
from prism.text.calls.fallback import calls_as_text, spelled_out
from prism.text.calls.json_style import JsonCalls
from prism.text.exact_json import decoded
from prism.tools import as_tools

Wording = Callable[[list[Message], list[Schema]], list[Message]]
"""Turns a conversation and its tools into plain messages, of which the first is the system prompt."""

TRAINED = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
KINDS = ["One call", "Several calls", "No call", "From a result", "Another step"]
OLD_INSTRUCTIONS = """You can call these functions:

{tools}

To call one, write the following, and its result will come in the next message:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""
EXAMPLES = [
    {"role": "user", "content": "Look up the words cat and dog."},
    {
        "role": "assistant",
        "content": '<tool_call>[{"name": "look_up", "arguments": {"word": "cat"}}, '
        '{"name": "look_up", "arguments": {"word": "dog"}}]</tool_call>',
    },
    {"role": "user", "content": "What colour is grass?"},
    {"role": "assistant", "content": "Grass is green."},
]


def with_tagged_results(system: str, messages: list[Message], *, as_list: bool) -> list[Message]:
    """The conversation under this system prompt, with each result between `<tool_response>` tags."""
    plain = [message for message in calls_as_text(messages, as_list=as_list) if message["role"] != "tool"]
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if results:
        tagged = [f"<tool_response>\n{result}\n</tool_response>" for result in results]
        plain.append({"role": "user", "content": "\n".join(tagged)})
    return [{"role": "system", "content": system}, *plain]


def old_wording(messages: list[Message], tools: list[Schema]) -> list[Message]:
    """The prompt of version 0.2.0."""
    listing = "\n".join(json.dumps(tool["function"]) for tool in tools)
    return with_tagged_results(OLD_INSTRUCTIONS.format(tools=listing), messages, as_list=False)


def card_wording(card: str, messages: list[Message], tools: list[Schema]) -> list[Message]:
    """The system prompt in the text of SmolLM2's model card, which does not say how to pass results."""
    source = re.search(r'Template\("""(.*?)"""\)', card, re.DOTALL)[1]
    system = SandboxedEnvironment().from_string(source).render(tools=json.dumps(tools))
    return with_tagged_results(system, messages, as_list=True)


def opening_with(exchanges: list[Message], messages: list[Message], tools: list[Schema]) -> list[Message]:
    """Prism's wording, with these messages in place of its opening exchange."""
    system = spelled_out([], tools)[0]
    return [system, *exchanges, *spelled_out(messages, [])]


def wordings() -> dict[str, Wording]:
    """Each row of the table."""
    card = Path(hf_hub_download(TRAINED, "README.md")).read_text()
    return {
        "Prism": spelled_out,
        "Version 0.2.0": old_wording,
        "The model card": partial(card_wording, card),
        "No opening exchange": partial(opening_with, []),
        "Two worked examples": partial(opening_with, EXAMPLES),
    }


def conversation_of(question: Question) -> list[Message]:
    """The question, with any calls that have been answered already."""
    messages: list[Message] = [{"role": "user", "content": question.text}]
    if question.results:
        calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in question.calls]
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        messages += [{"role": "tool", "content": result} for result in question.results]
    return messages


def is_right(question: Question, output: str) -> bool:
    """Whether the model's raw output has the wanted calls, in order, and one of the wanted words."""
    reply = joined(JsonCalls([]).feed(output, last=True), [], "stop", prism.Stats())
    calls = [(call["function"]["name"], decoded(call["function"]["arguments"])) for call in reply.tool_calls]
    has_word = any(re.search(rf"\b{re.escape(word)}\b", reply.content.lower()) for word in question.words)
    return calls == question.wanted and (has_word or not question.words)


async def outputs_for(model: str, conversations: list[list[Message]], limits: list[int], threads: int) -> list[str]:
    """Greedy replies, each up to its limit. The conversations share a system prompt, which is computed once."""
    outputs = [""] * len(conversations)
    system = conversations[0][0]["content"]
    async with prism.Supervisor(model, threads=threads, system=system, max_sessions=8, context=2048) as supervisor:

        async def ask(index: int) -> None:
            reply = await supervisor.chat(conversations[index], temperature=0, max_tokens=limits[index])
            outputs[index] = reply.content

        async with anyio.create_task_group() as tasks:
            for index in range(len(conversations)):
                tasks.start_soon(ask, index)
    return outputs


def score(model: str, wording: Wording, set_name: str, threads: int, *, mistakes: bool) -> list[str]:
    """A cell for each kind of question, and one for them all."""
    functions, questions = SETS[set_name]
    tools = [json.loads(tool.definition) for tool in as_tools(functions)]
    conversations = [wording(conversation_of(question), tools) for question in questions]
    limits = [100 if question.wanted else 40 for question in questions]
    outputs = anyio.run(outputs_for, model, conversations, limits, threads)
    right: Counter[str] = Counter()
    for question, output in zip(questions, outputs, strict=True):
        if is_right(question, output):
            right[question.kind] += 1
        elif mistakes:
            print(f"    {question.text} -> {output!r}")
    asked = Counter(question.kind for question in questions)
    return [*(f"{right[kind]}/{asked[kind]}" for kind in KINDS), f"{right.total()}/{len(questions)}"]


def main(*models: str, threads: int = 1, mistakes: bool = False) -> None:
    """Print the right replies for each model, wording and set of questions. `--mistakes` prints the wrong ones too."""
    print("| Model | Prompt | Questions |", " | ".join(KINDS), "| All |")
    for model in models or (TRAINED, "HuggingFaceTB/SmolLM2-360M-Instruct"):
        for name, wording in wordings().items():
            for set_name in SETS:
                cells = score(model, wording, set_name, threads, mistakes=mistakes)
                print("|", " | ".join([model, name, set_name, *cells]), "|", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
