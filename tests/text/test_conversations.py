"""Conversations on templates that refuse or drop parts of them, messages to continue, and a user's template."""

import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prism import ModelError, RejectedInput
from prism.messages import as_messages
from prism.prompts import Prompt
from prism.text.template import ChatTemplate
from prism.tools import as_tools
from tests.support.conversations import conversation, texts_of
from tests.support.templates import LISTING, TEMPLATES
from tests.support.tiny import CHATML, END, END_THINK, THINK
from tests.support.tools import ping
from tests.text.test_tokenizer import tokenizer_of


def refusing(condition):
    return (
        "{% for m in messages %}{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}{% endfor %}" + CHATML
    )


def showing_only(condition, source=CHATML):
    return source.replace("message in messages", f"message in messages if {condition}")


ONE_SYSTEM = refusing("m.role == 'system' and not loop.first")
ALTERNATING = refusing("m.role != ['user', 'assistant'][loop.index0 % 2]")
FUSSY = {
    "one system message": ONE_SYSTEM,
    "drops later system messages": showing_only("message.role != 'system' or message is sameas messages[0]"),
    "drops every system message": showing_only("message.role != 'system'"),
    "alternating, with no system role": ALTERNATING,
    "no empty replies": refusing("m.role == 'assistant' and not m.content"),
    "needs a user": refusing("messages | selectattr('role', 'eq', 'user') | list == []"),
    "drops results": showing_only("message.role != 'tool'", TEMPLATES["json"]),
    "drops calls": LISTING,
    "drops text beside calls": TEMPLATES["json"].replace(
        "message.content", "'' if message.tool_calls else message.content"
    ),
    "one call each": refusing("m.tool_calls | length > 1").replace(CHATML, TEMPLATES["llama"]),
}
SHAPES = st.lists(
    st.sampled_from(
        ["system", "developer", "user", "assistant", "empty", "tool", "call tool", "text+call+call tool tool"]
    ),
    min_size=1,
    max_size=6,
).map(" ".join)


@pytest.fixture(scope="module")
def render(tiny):
    tokenizer = tokenizer_of(tiny)
    templates = {}

    def rendered(source, messages, **options):
        template = templates.setdefault(source, ChatTemplate(source, tokenizer))
        return tokenizer.markers.unescape(template.render(Prompt(as_messages(messages), **options)))

    return rendered


def chatml(*turns):
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"


@pytest.mark.parametrize("name", FUSSY)
@given(shape=SHAPES, tools=st.sampled_from([[], as_tools([ping])]))
def test_every_text_is_shown_once_and_in_order(render, name, shape, tools):
    messages = conversation(shape)
    prompt = render(FUSSY[name], messages, tools=tools)
    texts = texts_of(messages)
    assert [prompt.count(text) for text in texts] == [1] * len(texts)
    assert sorted(texts, key=prompt.index) == texts
    assert ("Check the line." in prompt) == bool(tools)


@given(st.lists(st.sampled_from(["system", "user", "assistant", "tool"]), min_size=1, max_size=6))
def test_a_template_that_takes_anything_gets_the_conversation_unchanged(render, roles):
    messages = conversation(" ".join(roles))
    assert render(CHATML, messages) == chatml(*[(message["role"], message["content"]) for message in messages])


@pytest.mark.parametrize("name", FUSSY)
def test_a_late_system_message_leaves_earlier_turns_as_they_were(render, name):
    messages = conversation("system system user assistant system user assistant user developer")
    for length in (3, 6):
        assert render(FUSSY[name], messages).startswith(render(FUSSY[name], messages[:length]))


def test_a_template_that_shows_only_answered_calls_keeps_its_own_form_for_them(render):
    source = refusing("m.tool_calls and loop.nextitem.role != 'tool'").replace(CHATML, TEMPLATES["tagged"])
    assert "<function=weather>" in render(source, conversation("user call tool"))


def test_where_system_messages_go(render):
    messages = conversation("system developer user assistant system user")
    later = [("assistant", "text3."), ("user", "text4.\n\ntext5.")]
    assert render(ONE_SYSTEM, messages) == chatml(("system", "text0.\n\ntext1."), ("user", "text2."), *later)
    assert render(ALTERNATING, messages) == chatml(("user", "text0.\n\ntext1.\n\ntext2."), *later)


@pytest.mark.parametrize(
    ("parts", "text"),
    [(["a", "b"], "a\nb"), (["a ", "b", "\nc"], "a b\nc"), (["a", "", "b"], "a\nb"), (["", "a", ""], "a")],
)
def test_text_parts_do_not_run_together(render, parts, text):
    content = [{"type": "text", "text": part} for part in parts]
    assert render(CHATML, [{"role": "user", "content": content}]) == chatml(("user", text))


def test_a_tool_needs_no_description_or_parameters(render):
    demanding = (
        "{% for t in tools %}{{ '<tool_call>' + t.function.description + t.function.parameters.type }}{% endfor %}"
    )
    tools = as_tools([{"name": "f", "description": None}])
    assert render(demanding + CHATML, conversation("user"), tools=tools).startswith("<tool_call>object<|im_start|>")
    assert '"function": {"name": "f"}}' in render(TEMPLATES["json"], conversation("user"), tools=tools)


@pytest.mark.parametrize("style", TEMPLATES)
@given(number=st.from_regex(r"-?[1-9][0-9]{0,30}(\.[0-9]{1,30})?(e-?[0-9]{1,3})?", fullmatch=True))
def test_the_numbers_of_earlier_calls_stay_exact(render, style, number):
    messages = conversation("user call tool")
    messages[1]["tool_calls"][0]["function"]["arguments"] = f'{{"n": [{number}]}}'
    prompt = render(TEMPLATES[style], messages)
    shown, _ = json.JSONDecoder(parse_float=Decimal).raw_decode(prompt, prompt.rindex("["))
    assert shown == [Decimal(number)]


def continuing(**fields):
    return [*conversation("user"), {"role": "assistant", "content": "", **fields}]


@pytest.mark.parametrize(
    "source", [CHATML, CHATML.replace(".content", ".content | trim"), TEMPLATES["tagged"], ALTERNATING]
)
@pytest.mark.parametrize("text", ["one, two,", "one, ", "```json\n", "text0.", "<think>", "a<|im_end|>"])
def test_a_continued_prompt_ends_with_the_message_as_text(tiny, source, text):
    tokenizer = tokenizer_of(tiny)
    prompt = ChatTemplate(source, tokenizer).render(
        Prompt(as_messages(continuing(content=text)), continue_final_message=True)
    )
    tokens = tokenizer.encode_marked(prompt)
    assert tokenizer.decode(tokens) == chatml(("user", "text0.")) + text
    assert [token for token in tokens if token in (END, THINK, END_THINK)] == [END]


@pytest.mark.parametrize("source", [TEMPLATES["json"], CHATML + "{{ '<think>\\n' }}"])
def test_continuing_an_empty_message_or_its_reasoning(render, source):
    assert render(source, continuing(), continue_final_message=True) == render(source, conversation("user"))
    thinking = continuing(reasoning_content="So ")
    opened = chatml(("user", "text0.")) + "<think>\nSo "
    assert render(source, thinking, continue_final_message=True) == opened
    assert render(source, thinking, continue_final_message=True, think=False) == opened + "\n</think>\n\n"


def test_a_message_that_the_template_hides_cannot_be_continued(render):
    with pytest.raises(RejectedInput, match="does not show its text"):
        render(showing_only("message.role == 'user'"), continuing(content="a"), continue_final_message=True)


def test_a_template_that_asks_for_lists_gets_earlier_calls_as_one(render):
    prompt = render(LISTING, conversation("user call+call tool tool"), tools=as_tools([ping]))
    block = prompt.rpartition("<tool_call>")[2].partition("</tool_call>")[0]
    assert json.loads(block) == [{"name": "weather", "arguments": {"city": f"city1.{index}"}} for index in (0, 1)]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("a\n{% for message in messages %}", "line 2: TemplateSyntaxError.*endfor"),
        ("a\nb\n{{ messages | nonesuch }}", "line 3.*nonesuch"),
        ("a\n{{ message.role }}", "line 2: UndefinedError: 'message' is undefined"),
    ],
)
def test_a_faulty_template_is_told_what_is_wrong(render, source, words):
    with pytest.raises(ModelError, match=words):
        render(source, conversation("user"))
