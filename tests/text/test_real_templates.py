"""Each family's public template, as llama.cpp's source has it, against transformers and through the reply parser."""

import copy
import json

import pytest

from bench import llama_cpp
from prism import Stats
from prism.messages import as_messages
from prism.prompts import Prompt
from prism.replies import joined
from prism.text.reasoning import ReasoningSplitter
from prism.text.template import ChatTemplate
from prism.tools import as_tools
from tests.support import conversations
from tests.support.tools import TOOLS
from tests.text.test_tokenizer import tokenizer_of

pytestmark = pytest.mark.slow

FAMILIES = {
    "Qwen-Qwen3-0.6B": ("qwen2", "json"),
    "Qwen-Qwen2.5-7B-Instruct": ("qwen2", "json"),
    "Qwen-QwQ-32B": ("qwen2", "json"),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("llama-bpe", "json"),
    "Qwen3.5-4B": ("qwen35", "tagged"),
    "Qwen3-Coder": ("qwen2", "tagged"),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama-bpe", "llama"),
    "google-gemma-4-31B-it": ("gemma-4", "gemma"),
}
ARGUMENTS = {"text": 'Tromsø\n"north"', "force": True, "tags": ["a", 1], "meta": {"k": {"n": 1.5}}}


def conversation(text):
    call = {
        "id": "call_1",
        "type": "function",
        "function": {"name": "save", "arguments": json.dumps(ARGUMENTS | {"text": text})},
    }
    return [
        {"role": "system", "content": f"Be brief. {text}"},
        {"role": "user", "content": f"Hello {text}"},
        {"role": "assistant", "content": f"Hi {text}", "reasoning_content": f"Greet {text}"},
        {"role": "user", "content": "Note it."},
        {"role": "assistant", "content": "", "reasoning_content": f"Use the tool {text}", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": f"Saved {text}"},
    ]


def tools_saying(text):
    tools = [json.loads(tool.definition) for tool in as_tools(TOOLS)]
    tools[0]["function"]["description"] += text
    # Hermes's template fails on an array or an object whose contents have no type.
    tools[1]["function"]["parameters"]["properties"] |= {
        "tags": {"type": "array", "items": {"type": "string"}},
        "meta": {"type": "object"},
    }
    return tools


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    vocabulary, style = FAMILIES[request.param]
    source = (llama_cpp.source() / f"models/templates/{request.param}.jinja").read_text()
    tokenizer = tokenizer_of(llama_cpp.source() / f"models/ggml-vocab-{vocabulary}.gguf")
    template = ChatTemplate(source, tokenizer)
    assert template.style.name == style
    return source, tokenizer, template


def test_rendering_is_that_of_transformers(family):
    from transformers.utils.chat_template_utils import render_jinja_template

    source, tokenizer, template = family
    tools, messages = tools_saying(" 1 < 2."), conversation(ARGUMENTS["text"])
    theirs = copy.deepcopy(messages)
    theirs[4]["tool_calls"][0]["function"]["arguments"] = ARGUMENTS
    ends = {"bos_token": tokenizer.tokens[tokenizer.start], "eos_token": tokenizer.tokens[tokenizer.end]}
    for length in (2, 4, 6):
        for think in (None, *(True, False) * template.reasons):
            switch = {} if think is None else {"enable_thinking": think}
            (expected,), _ = render_jinja_template(
                [theirs[:length]], tools, chat_template=source, add_generation_prompt=True, **ends, **switch
            )
            rendered = template.render(Prompt(as_messages(messages[:length]), tools=as_tools(tools), think=think))
            assert tokenizer.encode_marked(rendered) == tokenizer.encode_marked(expected)


def test_marker_text_anywhere_adds_no_marker(family):
    _, tokenizer, template = family
    hostile, counts = " ".join([*list(tokenizer.marker_ids)[:40], "</think>"]), []
    for text in ("plain", hostile):
        ids = tokenizer.encode_marked(
            template.render(Prompt(as_messages(conversation(text)), tools=as_tools(tools_saying(text))))
        )
        counts.append([token for token in ids if tokenizer.tokens[token] in tokenizer.marker_ids])
    assert counts[0] == counts[1]


def test_a_call_as_the_template_writes_it_is_read_back(family):
    _, tokenizer, template = family
    messages, tools = conversation(ARGUMENTS["text"]), as_tools(tools_saying(""))
    think = template.reasons or None
    before, after = (
        template.render(Prompt(as_messages(messages[:length]), tools=tools, think=think)) for length in (4, 6)
    )
    heading = (
        "<|turn>model\n"
        if template.style.name == "gemma"
        else before[before.rindex("assistant") :].partition("<think>")[0]
    )
    output = tokenizer.markers.unescape(after[before.rindex(heading) + len(heading) :])
    output = output[: min(output.find(end) % len(output) for end in ("<|im_end|>", "<|eot_id|>", "<|tool_response>"))]
    reasoning, content = ReasoningSplitter("", template.markers).feed(output, last=True)
    reply = joined(template.style(tools).feed(content, last=True), [], "stop", Stats())
    assert reasoning in ("", messages[4]["reasoning_content"]) and reply.content == ""
    assert [json.loads(call["function"]["arguments"]) for call in reply.tool_calls] == [ARGUMENTS]


@pytest.mark.parametrize("text", ["one, two,", "Dear Ada,\n\nI"])
def test_a_continued_message_is_rendered_as_transformers_does(family, text):
    from transformers.utils.chat_template_utils import render_jinja_template

    source, tokenizer, template = family
    tools = tools_saying("")
    ends = {"bos_token": tokenizer.tokens[tokenizer.start], "eos_token": tokenizer.tokens[tokenizer.end]}
    for reasoning in ({}, {"reasoning_content": "Count."}):
        messages = [*conversation("a")[:4], {"role": "assistant", "content": text, **reasoning}]
        (expected,), _ = render_jinja_template(
            [messages], tools, chat_template=source, continue_final_message=True, **ends
        )
        rendered = template.render(Prompt(as_messages(messages), tools=as_tools(tools), continue_final_message=True))
        assert tokenizer.encode_marked(rendered) == tokenizer.encode_marked(expected)


ORDINARY_SHAPES = [
    *("system developer user", "system user assistant system user", "user system", "system", "user user"),
    *("user assistant assistant user", "system assistant user", "user empty user", "user text+call tool"),
    *(
        "user call+call tool tool user",
        "user call system tool",
        "system call tool",
        "user call user",
        "system user assistant",
    ),
]
# These need variables of their own.
UNUSUAL = ("command-r-plus", "firefunction")


def test_no_public_template_refuses_or_drops_a_part_of_an_ordinary_conversation(tiny):
    tokenizer = tokenizer_of(tiny)
    tools = as_tools([TOOLS[0], {"name": "undescribed"}])
    paths = sorted((llama_cpp.source() / "models/templates").glob("*.jinja"))
    assert len(paths) > 60
    for path in paths:
        if any(name in path.name for name in UNUSUAL):
            continue
        template = ChatTemplate(path.read_text(), tokenizer)
        for shape in ORDINARY_SHAPES:
            messages = conversations.conversation(shape)
            prompt = template.render(Prompt(as_messages(messages), tools=tools))
            wanted = [*conversations.texts_of(messages), "Give the forecast."]
            assert [text for text in wanted if text not in prompt] == [], (path.name, shape)
