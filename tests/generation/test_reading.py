"""Calls in each form, continued messages and a user's template, through real sessions of scripted models."""

import re
from pathlib import Path

import pytest

import prism
from tests.support.templates import LISTING, TEMPLATES
from tests.support.tiny import CHATML, END, END_THINK, SPELLING, THINK, TOKENS, TYPES, Tiny, scripted
from tests.support.tools import TOOLS, called

SEVEN = {"name": "f", "strict": True, "parameters": {"properties": {"k": {"enum": [7]}}, "required": ["k"]}}
QUESTION = {"role": "user", "content": "Hi"}


def running(model, folder, **options):
    return prism.Supervisor(model.write(folder / "model.gguf"), threads=1, **options)


def block_with(value):
    return f'<tool_call>\n{{"name": "f", "arguments": {{"k": {value}}}}}\n</tool_call>'


async def test_a_call_ends_reasoning_that_was_never_closed(tmp_path):
    model = scripted([THINK, "Check.\n", block_with(7), "\n"], template=TEMPLATES["json"])
    async with running(model, tmp_path) as supervisor:
        for options in ({"tools": TOOLS}, {"tools": [SEVEN]}, {"tools": [SEVEN], "tool_choice": "required"}):
            reply = await supervisor.chat("Hi", **options)
            assert (reply.reasoning, reply.content, called(reply)) == ("Check.", "", [("f", {"k": 7})])
            assert (reply.finish_reason, len(reply.token_ids)) == ("tool_calls", 4)
            cut = await supervisor.chat("Hi", max_tokens=3, **options)
            assert (cut.reasoning, cut.tool_calls, cut.finish_reason) == (f"Check.\n{block_with(7)}", [], "length")


@pytest.mark.parametrize("choice", ["auto", "required"])
async def test_a_wrong_call_in_open_reasoning_is_written_again_under_the_grammar(choice, tmp_path):
    model = scripted([THINK, "Check.\n", block_with(8)], template=TEMPLATES["json"])
    async with running(model, tmp_path) as supervisor:
        reply = await supervisor.chat("Hi", tools=[SEVEN], tool_choice=choice, parallel_tool_calls=False, seed=0)
    assert (reply.reasoning, reply.content, called(reply)) == ("Check.", "", [("f", {"k": 7})])


async def test_a_bare_function_is_a_call_and_is_held_to_a_strict_schema(tmp_path):
    pieces = ["Well.\n", "<function=", "f>\n<parameter=k>\n8\n</parameter>\n</function>"]
    async with running(scripted(pieces, template=TEMPLATES["tagged"]), tmp_path) as supervisor:
        for strict, value in ((False, 8), (True, 7)):
            tools = [SEVEN | {"strict": strict}]
            reply = await supervisor.chat("Hi", tools=tools, think=False, parallel_tool_calls=False, seed=0)
            assert (reply.content, called(reply)) == ("Well.", [("f", {"k": value})])


async def test_a_users_template_lists_tools_and_gets_calls_and_results_back(tmp_path):
    pieces = ['<tool_call>[{"name": "ping", "arguments": {}}, ', '{"name": "save", "arguments": {}}]</tool_call>']
    async with (
        running(scripted(pieces), tmp_path, chat_template=LISTING) as supervisor,
        supervisor.session() as session,
    ):
        reply = await session.send("Hi", tools=TOOLS)
        assert (called(reply), reply.content, reply.finish_reason) == ([("ping", {}), ("save", {})], "", "tool_calls")
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "Pong."}
        prompt = await supervisor.detokenize(await supervisor.tokenize([*session.history, result], tools=TOOLS))
    assert prompt.startswith("<|im_start|>system\nYour tools:") and prompt.count("Check the line.") == 1
    assert f"assistant\n{''.join(pieces)}<|im_end|>" in prompt and "Pong." in prompt


async def test_an_empty_list_is_an_empty_reply(tmp_path):
    async with running(scripted(["<tool_call>[", "]</tool_call>"]), tmp_path) as supervisor:
        reply = await supervisor.chat("Hi", tools=TOOLS)
    assert (reply.content, reply.tool_calls, reply.finish_reason) == ("", [], "stop")


async def test_reasoning_effort_reaches_a_template_that_has_no_reasoning_markers(tmp_path):
    model = Tiny(tokens=TOKENS[: END + 1] + TOKENS[-1:], types=TYPES[: END + 1] + TYPES[-1:])
    async with running(model, tmp_path, chat_template="Effort: {{ reasoning_effort }}" + CHATML) as supervisor:
        options = {"think": 1024, "template_options": {"reasoning_effort": "low"}}
        prompt = await supervisor.detokenize(await supervisor.tokenize([QUESTION], **options))
        reply = await supervisor.chat("Hi", max_tokens=3, seed=0, **options)
        assert supervisor.info.reasons
    assert prompt.startswith("Effort: low<|im_start|>") and len(reply.content) == 3


async def test_a_continued_reply_starts_in_the_part_that_the_message_ends_in(tmp_path):
    cases = [
        ({"content": "a"}, "", " so</think> b"),
        ({"content": "<think>"}, "", " so</think> b"),
        ({"content": "a", "reasoning_content": "And"}, "", " so</think> b"),
        ({"content": "", "reasoning_content": "And"}, " so", "b"),
        ({"content": ""}, "so", "b"),
    ]
    async with running(scripted([" so", END_THINK, " b"], template=TEMPLATES["tagged"]), tmp_path) as supervisor:
        for fields, reasoning, content in cases:
            reply = await supervisor.chat([QUESTION, {"role": "assistant", **fields}], continue_final_message=True)
            assert (reply.reasoning, reply.content) == (reasoning, content), fields


async def test_a_continuation_keeps_its_leading_space_on_sentencepiece(tmp_path):
    model = scripted([" four"])
    spellings = str.maketrans({SPELLING[ord(" ")]: "\u2581", SPELLING[ord("\n")]: "\n"})
    model.metadata["tokenizer.ggml.tokens"] = [token.translate(spellings) for token in model.tokens]
    model.metadata["tokenizer.ggml.model"] = "llama"
    async with running(model, tmp_path) as supervisor:
        for start, content in (("three,", " four"), ("", "four")):
            messages = [QUESTION, {"role": "assistant", "content": start}]
            assert (await supervisor.chat(messages, continue_final_message=True)).content == content


async def test_the_examples_on_templates(smollm, capsys):
    names = {}
    for block in re.findall(r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / "docs/templates.md").read_text()):
        exec(block, names)
    async with prism.Supervisor(smollm, threads=1, chat_template=names["TEMPLATE"]) as supervisor:
        assert (await names["count_on"](supervisor)).startswith(" four, five")
        await names["show"](supervisor, [QUESTION], tools=TOOLS)
    prompt = capsys.readouterr().out
    assert prompt.startswith("<|im_start|>system\nYour tools are <tools>[{")
    assert prompt.endswith("<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n\n")
