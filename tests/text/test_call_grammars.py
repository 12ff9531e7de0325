"""Each style's grammar against its reader: what one allows, the other must read as valid calls."""

import random

import jsonschema
import llguidance
import pytest

from prism import Stats
from prism.generation.enforcer import vocabulary_for_grammars
from prism.replies import joined
from prism.text.calls.gemma_style import GemmaCalls
from prism.text.calls.json_style import JsonCalls, ListedCalls
from prism.text.calls.llama_style import LlamaCalls
from prism.text.calls.tagged_style import TaggedCalls
from prism.text.grammars import Rules
from prism.tools import as_tools
from tests.support.templates import WITH_MARKERS
from tests.support.tiny import END, Tiny
from tests.support.tools import called
from tests.text.test_tokenizer import tokenizer_of


def only(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = {
    "fs.read/v1:x": only(on={"type": "boolean"}),
    "fs.read": only(),
    "code": only(word={"type": "string", "pattern": "^a$"}),  # tags cannot express this
}
FUNCTIONS = as_tools([{"name": name, "parameters": schema} for name, schema in SCHEMAS.items()])
ON = '{"name": "fs.read/v1:x", "arguments": {"on": true}}'
READ = '{"name": "fs.read", "arguments": {}}'
TAGS = "<function=fs.read/v1:x>\n<parameter=on>\nTrue\n</parameter>\n</function>"
FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<function=", "<function=code>", "<function=fs.read>", "</function>", TAGS),
    *("<|python_tag|>", "<|tool_call>", "<tool_call|>", "call:code{}", '{"name": "code"}', ON, READ, *"[],<\n a"),
]


@pytest.fixture(scope="module", params=[{}, WITH_MARKERS], ids=["spelled", "tokens"])
def tokenizer(request, tmp_path_factory):
    return tokenizer_of(Tiny(**request.param).write(tmp_path_factory.mktemp("models") / "model.gguf"))


def matcher_for(style, tokenizer, *, prose):
    rules = Rules(tokenizer.marker_ids)
    bodies = rules.either([style.body(rules, name, schema) for name, schema in SCHEMAS.items()])
    grammar = rules.grammar(style.grammar(rules, bodies, prose=prose))
    matcher = llguidance.LLMatcher(vocabulary_for_grammars(tokenizer), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def calls_in(style, text):
    return called(joined(style(FUNCTIONS).feed(text, last=True), [], "stop", Stats()))


def accepts(style, tokenizer, text, *, prose):
    matcher = matcher_for(style, tokenizer, prose=prose)
    tokens = tokenizer.encode_marked(text)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("style", "text", "count"),
    [
        (JsonCalls, f"<tool_call>\n{ON}\n</tool_call>\n<tool_call>{READ}</tool_call>", 2),
        (ListedCalls, f"<tool_call>[{ON}, {READ}]</tool_call>", 2),
        (ListedCalls, f"<tool_call>[\n{ON},\n{READ}\n]</tool_call>", 2),
        (ListedCalls, f"<tool_call>\n{ON}\n</tool_call>", 1),
        (TaggedCalls, f"<tool_call>\n{TAGS}\n</tool_call>\n<tool_call>\n{TAGS}\n</tool_call>", 2),
        (TaggedCalls, TAGS, 1),
        (TaggedCalls, f"{TAGS}\n</tool_call>\n{TAGS}", 2),
        (LlamaCalls, "<|python_tag|>" + ON.replace("arguments", "parameters"), 1),
        (GemmaCalls, "<|tool_call>call:fs.read/v1:x{on:true}<tool_call|>", 1),
    ],
)
def test_a_model_may_write_its_trained_form(style, text, count, tokenizer):
    assert accepts(style, tokenizer, text, prose=False)
    assert accepts(style, tokenizer, text if style is LlamaCalls else f"If a <b, <functional>.\n{text}", prose=True)
    calls = calls_in(style, text)
    assert (len(calls), calls[0]) == (count, ("fs.read/v1:x", {"on": True}))
    assert not accepts(style, tokenizer, text.replace("fs.read/", "fsxread/"), prose=True)


def test_an_empty_list_is_allowed_unless_a_call_is_required(tokenizer):
    assert accepts(ListedCalls, tokenizer, "<tool_call>[]</tool_call>", prose=True)
    assert not accepts(ListedCalls, tokenizer, "<tool_call>[]</tool_call>", prose=False)


def random_reply(matcher, tokenizer, chance):
    """Fragments of calls, as tokens or spelled out, wherever the grammar lets them in. Then any way to the end."""
    tokens = []
    for _ in range(chance.randrange(12)):
        wanted = chance.choice([tokenizer.encode, tokenizer.encode_marked])(chance.choice(FRAGMENTS))
        tokens += wanted[: matcher.try_consume_tokens(wanted)]
    while not matcher.is_accepting():
        mask = matcher.compute_bitmask()
        allowed = [token for token in range(len(tokenizer.tokens)) if mask[token // 8] >> token % 8 & 1]
        tokens.append(chance.choice([token for token in allowed if token != END]))
        assert matcher.consume_token(tokens[-1])
    return tokenizer.decode(tokens)


@pytest.mark.parametrize("prose", [False, True], ids=["required", "strict"])
@pytest.mark.parametrize("style", [JsonCalls, ListedCalls, TaggedCalls, LlamaCalls, GemmaCalls])
def test_no_call_gets_round_the_grammar(style, prose, tokenizer):
    matcher = matcher_for(style, tokenizer, prose=prose)
    chance = random.Random(0)
    for _ in range(150):
        text = random_reply(matcher.deep_copy(), tokenizer, chance)
        calls = calls_in(style, text)
        assert calls or prose, text
        for name, arguments in calls:
            assert jsonschema.Draft202012Validator(SCHEMAS[name]).is_valid(arguments), text


def test_a_tag_s_value_gets_its_type_from_schemas_as_zod_writes_them():
    optional = {"anyOf": [{"not": {}}, {"type": "integer"}]}
    (function,) = as_tools([{"name": "f", "parameters": only(a=optional, b={"$ref": "#/properties/a/anyOf/1"})}])
    text = "<tool_call><function=f><parameter=a>1</parameter><parameter=b>2</parameter></function></tool_call>"
    reply = joined(TaggedCalls([function]).feed(text, last=True), [], "stop", Stats())
    assert reply.tool_calls[0]["function"]["arguments"] == '{"a":1,"b":2}'
