import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prism import ReasoningDelta, Stats, TextDelta, ToolCallDelta
from prism.replies import joined
from prism.text.calls.gemma_style import GemmaCalls
from prism.text.calls.json_style import JsonCalls
from prism.text.calls.llama_style import LlamaCalls
from prism.text.calls.tagged_style import TaggedCalls
from prism.text.calls.trailing import TrailingCalls
from prism.text.literals import normalised
from prism.text.reasoning import CHANNEL, THINK, ReasoningSplitter
from prism.tools import as_tools
from tests.support.tools import TOOLS
from tests.text.cases import CASES, Q

STYLES = {style.name: style for style in (JsonCalls, TaggedCalls, LlamaCalls, GemmaCalls)}
FUNCTIONS = as_tools(TOOLS)
FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=save>", "</function>", "<parameter=text>"),
    *("<parameter=tags>", "</parameter>", '{"name":"save"', '"arguments":', "<|python_tag|>", "<|tool_call>call:save{"),
    *("<tool_call|>", "<|channel>thought", "<channel|>", Q, "True", "N", "a:", "<tool_call>[", *"{}[]<\"',;\\ \n"),
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("a'\" \\\n{]<é"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", min_size=1), inner, max_size=3),
    max_leaves=8,
)


def parse(setup, pieces):
    style, *flags = setup.split()
    markers = CHANNEL if style == "gemma" else THINK
    trailing = None if "off" in flags else TrailingCalls(STYLES[style](FUNCTIONS))
    splitter = ReasoningSplitter(f"{markers.opener}\n" if "open" in flags else "", markers, calls=trailing)
    parser = STYLES[style](FUNCTIONS)
    events = []
    for piece, last in [*((piece, False) for piece in pieces), ("", True)]:
        reasoning, content = splitter.feed(piece, last=last, cut=last and "cut" in flags)
        events.append(ReasoningDelta(reasoning))
        events += (
            [TextDelta(content)] if "off" in flags else parser.feed(content, last=last, cut=last and "cut" in flags)
        )
    reply = joined(events, [], "stop", Stats())
    assert len({call["id"] for call in reply.tool_calls}) == len(reply.tool_calls)
    return (
        reply.reasoning,
        reply.content,
        ["{name} {arguments}".format(**call["function"]) for call in reply.tool_calls],
    )


@pytest.mark.parametrize("case", CASES, ids=range(1, len(CASES) + 1))
def test_a_case_whole_by_characters_and_split_anywhere(case):
    setup, output, *expected = case
    for pieces in [[output], list(output), *([output[:cut], output[cut:]] for cut in range(len(output)))]:
        assert parse(setup, pieces) == tuple(expected), pieces


@settings(max_examples=600)
@given(
    st.sampled_from(CASES),
    st.lists(st.tuples(st.integers(0, 200), st.sampled_from(FRAGMENTS)), max_size=6),
    st.integers(0, 250),
    st.sets(st.integers(0, 250)),
    st.booleans(),
)
def test_any_output_parses_the_same_however_it_is_split(case, insertions, length, cuts, is_cut):
    setup, output = case[0] + " cut" * is_cut, case[1]
    for place, fragment in insertions:
        output = output[: place % (len(output) + 1)] + fragment + output[place % (len(output) + 1) :]
    output, cuts = output[: 250 - length], [0, *sorted(cuts), 250]
    pieces = [output[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    assert parse(setup, pieces) == parse(setup, [output]) == parse(setup, list(output))


@given(VALUES)
def test_python_literals_become_the_same_json_and_json_is_left_alone(value):
    assert json.loads(normalised(repr(value))) == value
    assert normalised(text := json.dumps(value, indent=1)) == text
    _, _, (call,) = parse(
        "json", list(f"<tool_call>{{'name': 'save', 'arguments': {{'meta': {value!r}}}}}</tool_call>")
    )
    assert json.loads(call.removeprefix("save ")) == {"meta": value}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{'a': True, 'b': None}", '{"a": true, "b": null}'),
        ("['it\\'s', \"it's\"]", '["it\'s", "it\'s"]'),
        ("'say \"hi\"'", '"say \\"hi\\""'),
        ("['True', \"None\"]", '["True", "None"]'),
        ("[Tr", "[tr"),
        ("N", "n"),
        *((text, text) for text in ("NaN", "Trueish", "isTrue", "TRUE", "(1, 2)", "[1,]")),
    ],
)
def test_normalisation(text, expected):
    assert normalised(text) == expected


def test_reasoning_is_held_back_only_while_it_may_end_in_calls():
    splitter = ReasoningSplitter("<think>", calls=TrailingCalls(JsonCalls(FUNCTIONS)))
    assert splitter.feed("Try <tool") == ("Try", "")
    assert splitter.feed('_call>{"name": "ping"}</tool_call>\n') == ("", "")
    assert splitter.feed("or not") == (' <tool_call>{"name": "ping"}</tool_call>\nor not', "")


def test_a_list_that_is_cut_off_is_not_finished():
    for text, is_finished in [('<tool_call>[{"name": "ping"},', False), ('<tool_call>[{"name": "ping"}]', True)]:
        parser = JsonCalls(FUNCTIONS)
        parser.feed(text, last=True, cut=True)
        assert parser.between_calls == is_finished


def test_one_call_at_most_takes_the_first_of_a_list():
    parser = JsonCalls(FUNCTIONS, single=True)
    events = parser.feed('<tool_call>[]</tool_call><tool_call>[{"name": "ping"}, {"name": "save"}]</tool_call>')
    assert [event.name for event in events] == ["ping"] and parser.finished


def test_pieces_are_sent_as_soon_as_they_are_certain():
    parser = TaggedCalls(FUNCTIONS)
    assert parser.feed("Sure.\n<tool") == [TextDelta("Sure.")]
    assert parser.feed("_call>\n<function=wea") == []
    (first,) = parser.feed("ther>\n")
    assert (first.index, first.name, first.arguments, first.id[:5]) == (0, "weather", "{", "call_")
    assert parser.feed("<parameter=city>\nOs") == [ToolCallDelta(0, '"city":"Os')]
    assert parser.feed("lo\n</param") == [ToolCallDelta(0, "lo")]
    assert parser.feed("eter>\n</function>\n</tool_call>") == [ToolCallDelta(0, '"}')]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "3"),
        ({"type": ["integer", "string"]}, '"3"'),
        ({"$ref": "#/$defs/n"}, "3"),
        ({"$ref": "#/$defs/loop"}, "3"),
        ({"enum": [3, 4]}, "3"),
        ({"description": "anything"}, '"3"'),
    ],
)
def test_a_tagged_value_is_a_string_if_its_schema_allows_one(schema, expected):
    definitions = {"n": {"type": "number"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "integer"}]}}
    tool = {"name": "f", "parameters": {"properties": {"k": schema}, "$defs": definitions}}
    (event,) = TaggedCalls(as_tools([tool])).feed("<tool_call><function=f><parameter=k>3</parameter>")
    assert event.arguments == f'{{"k":{expected}'
