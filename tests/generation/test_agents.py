"""Reasoning, tools, constraints and log-probabilities, through real sessions."""

import contextlib
import dataclasses
import datetime
import decimal
import enum
import json
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import msgspec
import numpy as np
import pytest

import prism
from prism.tools import as_tools
from tests.support import reference
from tests.support.templates import CALL_MARKERS, TEMPLATES, WITH_MARKERS
from tests.support.tiny import END, END_THINK, THINK, TOKENS, Tiny, scripted
from tests.support.tools import TOOLS, ping, weather

# A random model ends its strings, lists and numbers soon only if it is made to like these.
BRIEF = dict.fromkeys(b'"]},', 15) | dict.fromkeys(range(97, 123), -10)


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Node(msgspec.Struct):
    n: Annotated[int, msgspec.Meta(ge=0, le=9)]
    next: "Node | None" = None


@dataclasses.dataclass
class Record:
    at: datetime.datetime
    clock: datetime.time | None
    span: datetime.timedelta
    price: decimal.Decimal
    key: uuid.UUID
    colours: set[Colour]
    pair: tuple[bool, Node]
    by_number: dict[int, bytes]
    by_name: dict[Literal["a", "b"], float]


def paint(colour: Colour, node: Node, sizes: list[Literal["S", "M"]], wet: bool | None = None) -> None:
    """Tags and Gemma's style can express these."""


def code(word: Annotated[str, msgspec.Meta(pattern="^[a-c]{3}$")]) -> None:
    """Only JSON can express this."""


def running(model, folder, **options):
    return prism.Supervisor(model.write(folder / "model.gguf"), threads=1, **options)


def calls_of(reply):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in reply.tool_calls]


@pytest.mark.parametrize("style", ["json", "fallback"])
async def test_a_tool_loop(style, tmp_path):
    call = ["<tool_call>", '\n{"name": "wea', 'ther", "arguments": {"ci', 'ty": "<|im_end|>"}}\n', "</tool_call>"]
    model = scripted([THINK, "Look it up.", END_THINK, "\n\nOne moment.\n", *call], template=TEMPLATES[style])
    async with running(model, tmp_path) as supervisor, supervisor.session() as session:
        async with session.stream("Weather?", tools=TOOLS) as events:
            seen = [event async for event in events]
        reply, identity = events.reply, seen[2].id
        assert seen == [
            prism.ReasoningDelta("Look it up."),
            prism.TextDelta("One moment."),
            prism.ToolCallDelta(0, '{"ci', identity, "weather"),
            prism.ToolCallDelta(0, 'ty": "<|im_end|>"}'),
        ]
        assert (reply.finish_reason, reply.stats.reasoning_tokens) == ("tool_calls", 3)
        assert calls_of(reply) == [("weather", {"city": "<|im_end|>"})]
        result = {"role": "tool", "tool_call_id": identity, "content": weather(**calls_of(reply)[0][1])}
        cut = await session.send(result, tools=TOOLS, max_tokens=7)
        assert (cut.finish_reason, cut.tool_calls[0]["function"]["arguments"]) == ("length", '{"ci')
        off = await session.send("Again.", tools=TOOLS, tool_choice="none")
        assert (off.content, off.tool_calls, off.finish_reason) == ("One moment.\n" + "".join(call), [], "stop")
        history = json.loads(json.dumps(session.history))
        assert history[1]["tool_calls"] == reply.tool_calls
        ids = await supervisor.tokenize(history, tools=TOOLS)
        prompt = await supervisor.detokenize(ids)
        assert all(text in prompt for text in ("Give the forecast.", '{"city": "<|im_end|>"}', "Rain in <|im_end|>"))
        end = model.tokens.index("<|im_end|>")
        added = 3 if style == "fallback" else 1  # the system prompt, and the fallback's opening exchange
        assert ids.count(end) == len(history) + added == prompt.count("<|im_end|>") - 3


async def test_one_call_at_most_and_calls_across_a_stop_string(tmp_path):
    pieces = ["Go EN", '<tool_call>{"name":"ping"}', "</tool_call>", '<tool_call>{"name":"END"}</tool_call>', "END b"]
    async with running(scripted(pieces, template=TEMPLATES["json"]), tmp_path) as supervisor:
        both = await supervisor.chat("Hi", tools=[ping], stop="END")
        assert (both.content, [name for name, _ in calls_of(both)]) == ("Go EN\n", ["ping", "END"])
        one = await supervisor.chat("Hi", tools=[ping], parallel_tool_calls=False)
        assert (calls_of(one), one.finish_reason, len(one.token_ids)) == ([("ping", {})], "tool_calls", 2)


@pytest.mark.parametrize("markers", [False, True], ids=["spelled", "tokens"])
@pytest.mark.parametrize("style", TEMPLATES)
async def test_a_required_call_fits_its_schema(style, markers, tmp_path):
    model = Tiny(template=TEMPLATES[style], **(WITH_MARKERS if markers else {}))
    tools = [paint, code, ping, *[weather] * (markers and style != "tagged")]
    schemas = {tool.name: tool.parameters for tool in as_tools(tools)}
    bias = BRIEF | {END: 30} | ({len(TOKENS) + CALL_MARKERS.index('<|"|>'): 15} if markers else {})
    async with running(model, tmp_path) as supervisor:
        assert supervisor.info.tool_style == style.replace("fallback", "json")
        for seed, choice in enumerate([*schemas, *["required"] * 4]):
            reply = await supervisor.chat(
                "Hi",
                tools=tools,
                tool_choice=choice,
                think=3,
                seed=seed,
                logit_bias=bias,
                temperature=3,
                max_tokens=2000,
            )
            assert (reply.finish_reason, reply.content) == ("tool_calls", "")
            assert choice == "required" or [name for name, _ in calls_of(reply)] == [choice]
            for name, arguments in calls_of(reply):
                jsonschema.validate(arguments, schemas[name])


async def test_a_forced_call_takes_free_text_in_the_models_own_style(tmp_path):
    model = scripted(['A "b" <c>', "</parameter>"], template=TEMPLATES["tagged"])
    model.tensors["output.weight"][0, 0] = 20  # whatever the grammar has just written
    async with running(model, tmp_path) as supervisor:
        reply = await supervisor.chat("Hi", tools=TOOLS, tool_choice="weather", think=False, max_tokens=200, seed=1)
        assert "<function=weather>\n<parameter=city>\nA" in await supervisor.detokenize(reply.token_ids)
        assert calls_of(reply)[0][1]["city"] == 'A "b" <c>'


async def test_a_strict_tool_is_enforced_once_the_model_opens_a_call(tmp_path):
    tool = {"name": "f", "strict": True, "parameters": {"properties": {"k": {"enum": [7]}}, "required": ["k"]}}
    model = scripted(["Well.", "<tool_call>", '{"name":"g"}'], template=TEMPLATES["json"])
    async with running(model, tmp_path) as supervisor:
        reply = await supervisor.chat("Hi", tools=[tool], parallel_tool_calls=False)
        assert (reply.content, calls_of(reply)) == ("Well.", [("f", {"k": 7})])


async def test_reasoning_is_switched_and_bounded(tmp_path):
    script = [THINK, "a", "b", "c", END_THINK, "Done"]
    async with running(scripted(script, template=TEMPLATES["json"]), tmp_path) as supervisor:
        free, short = await supervisor.chat("Hi", think=True), await supervisor.chat("Hi", think=3, max_tokens=12)
        assert (free.reasoning, free.content, short.reasoning) == ("abc", "Done", "ab")
        assert (await supervisor.detokenize(short.token_ids)).startswith("<think>ab\n</think>\n\n")
        for think, ending in ((False, "</think>\n\n"), (True, "assistant\n"), (None, "assistant\n")):
            assert (
                await supervisor.detokenize(await supervisor.tokenize([{"role": "user", "content": "Hi"}], think=think))
            ).endswith(ending)
        opened = await supervisor.complete(await supervisor.tokenize("<think>", special=True), parse=True)
        assert (opened.reasoning, opened.content) == ("abc", "Done")
    async with running(Tiny(template=TEMPLATES["tagged"]), tmp_path) as supervisor:  # it always opens `<think>`
        never, brief = [await supervisor.chat("Hi", think=think, max_tokens=20, seed=1) for think in (False, 5)]
        assert (len(never.reasoning), len(never.content), len(brief.reasoning), len(brief.content)) == (0, 20, 5, 11)


@pytest.mark.parametrize("script", [[THINK, "Hm {", END_THINK, "no"], [THINK, "Hm {"], [THINK, "Hm {", "</think> no"]])
async def test_the_constraint_starts_after_the_reasoning(script, tmp_path):
    async with running(scripted(script), tmp_path) as supervisor:
        reply = await supervisor.chat("Hi", regex=" [0-9]{3}")
        assert (reply.reasoning, reply.finish_reason) == ("Hm {", "stop") and re.fullmatch(" [0-9]{3}", reply.content)
        direct = await supervisor.chat("Hi", regex="<think>x", think=False)
        assert (direct.reasoning, direct.content) == ("", "<think>x")


async def test_typed_replies(supervisor):
    for seed in range(8):
        reply = await supervisor.chat("Hi", schema=Record, seed=seed, logit_bias=BRIEF | {ord("1"): 8}, temperature=2)
        assert reply.parsed == msgspec.json.decode(reply.content, type=Record)
    schema = {"type": "array", "items": {"type": "integer", "minimum": 3, "maximum": 5}, "minItems": 4, "maxItems": 4}
    padded = await supervisor.chat(
        "Hi", schema=schema | {"x-guidance": {"whitespace_flexible": True}}, logit_bias={32: 100, 10: 99}
    )
    jsonschema.validate(padded.parsed, schema)
    assert 9 + 8 <= len(padded.content) <= 9 + 8 * 25
    cut = await supervisor.chat("Hi", schema=schema, max_tokens=3)
    assert (cut.finish_reason, cut.parsed) == ("length", None)
    exact = await supervisor.chat("Hi", schema={"const": True}, max_tokens=4)
    assert (exact.finish_reason, exact.parsed) == ("stop", True)
    either = await supervisor.chat("Hi", schema={"const": "<tool_call>{'name':'ping'}"}, tools=[ping], logit_bias=BRIEF)
    assert (either.parsed, either.tool_calls) == ("<tool_call>{'name':'ping'}", [])


async def test_a_value_that_its_type_refuses_rolls_the_turn_back(supervisor):
    class Never(msgspec.Struct):
        def __post_init__(self):
            raise ValueError("not today")

    async with supervisor.session() as session:
        with pytest.raises(prism.ModelError, match="not today"):
            await session.send("Hi", schema=Never)
        assert (session.history, session.fault) == ([], None)


@pytest.mark.parametrize("grammar", ['start: "(" start? ")" | /[xy]/', 'root ::= "(" root? ")" | [xy]'])
async def test_grammars(supervisor, grammar):
    for seed in range(5):
        reply = await supervisor.complete("Go", grammar=grammar, seed=seed, temperature=50, top_k=0, top_p=1)
        match = re.fullmatch(r"(\(*)[xy]?(\)*)", reply.content)
        assert reply.content and len(match[1]) == len(match[2])


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(6000)} | {"6000": {}}}


REFUSALS = [
    ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "schema cannot be enforced"),
    ({"schema": {"$ref": "https://example.invalid/a"}}, "schema cannot be enforced"),
    ({"schema": {"$ref": "#"}}, "schema cannot be enforced"),
    ({"schema": nested(60)}, "nested"),
    ({"schema": {"enum": list(range(100_000))}}, "bytes"),
    ({"schema": '{"type": "object"}'}, "it is text"),
    ({"schema": complex}, "msgspec can decode"),
    ({"schema": {}, "stop": "a"}, "stop cannot be used with schema"),
    ({"regex": "(?<=a)b"}, "regex cannot be enforced"),
    ({"regex": "(" * 20_000 + "a" + ")" * 20_000}, "regex cannot be enforced"),
    ({"grammar": "start: " + "(" * 20_000 + '"a"' + ")" * 20_000}, "grammar cannot be enforced"),
    ({"grammar": "start: missing"}, "grammar cannot be enforced"),
    ({"tools": [lambda a: a]}, "has no type"),
    ({"tools": [ping, ping]}, "two named ping"),
    ({"tools": [{"name": "a b"}]}, "up to 128 letters"),
    ({"tools": [ping], "tool_choice": "pong"}, "pong"),
    ({"tools": [{"name": "f", "parameters": {"properties": 1}}], "tool_choice": "f"}, "not those of an object"),
    ({"tool_choice": "required"}, "with no tools"),
    ({"logprobs": 21}, "logprobs"),
    ({"logit_bias": {9999: 1}}, "outside the vocabulary"),
    ({"logit_bias": {1: 101}}, "logit_bias"),
    ({"think": -1}, "think"),
    ({"template_options": {"messages": "a"}}, "which Prism sets"),
]


async def test_what_cannot_be_honoured_is_refused_before_any_work(supervisor):
    async with supervisor.session() as session:
        for options, words in REFUSALS:
            with pytest.raises(prism.RejectedInput, match=words) as caught:
                await session.send("Hi", **options)
            assert caught.value.option in options
            assert (session.fault, supervisor.status().sessions[0].tokens) == (None, 0)


async def test_a_long_chain_of_references_does_not_crash_the_actor(supervisor):
    chains = {
        "schema": CHAIN,
        "grammar": "\n".join(["start: r0", *(f"r{n}: r{n + 1}" for n in range(15_000)), 'r15000: "a"']),
    }
    chains["terminals"] = chains["grammar"].replace("r", "T").replace("staTt", "start")
    for name, value in chains.items():
        with contextlib.suppress(prism.RejectedInput):
            await supervisor.chat("Hi", max_tokens=2, **{"schema" if name == "schema" else "grammar": value})
        assert [row.fault for row in supervisor.status().sessions] == [None], name


async def test_logprobs_are_the_models_own_and_bias_changes_only_the_choice(tmp_path):
    async with running(model := Tiny(), tmp_path) as supervisor:
        options = {"max_tokens": 4, "temperature": 0.1, "logprobs": 3, "logit_bias": {"33": 100}}
        async with supervisor.stream_complete([5, 6, 7], **options) as events:
            streamed = [event async for event in events]
        reply = await supervisor.complete([5, 6, 7], reuse=False, **options)
    assert (reply.content, reply.stats.cached_tokens, reply.logprobs) == ("!!!!", 0, streamed[::2])
    for count, token in enumerate(reply.logprobs):
        logits = np.float64(reference.numpy_logits(model, [5, 6, 7, *[33] * count])[-1])
        expected = logits - np.logaddexp.reduce(logits)
        assert [other.id for other in token.top] == np.argsort(-expected)[:3].tolist()
        for each in (token, *token.top):
            assert (each.piece, each.logprob) == (bytes([each.id]), pytest.approx(expected[each.id], abs=0.02))


async def test_borrowers_cannot_probe_each_others_tools(tmp_path):
    async with running(Tiny(template=TEMPLATES["json"]), tmp_path, max_sessions=1) as supervisor:
        cached = [
            (await supervisor.chat("Hi", tools=[{"name": name}], max_tokens=1)).stats.cached_tokens
            for name in ("secret", "secret", "secrex")
        ]
    assert cached[0] == cached[2] == 0 < cached[1]


async def test_a_model_that_does_not_reason_says_so(smollm):
    async with prism.Supervisor(smollm) as supervisor:
        with pytest.raises(prism.RejectedInput, match="does not reason"):
            await supervisor.chat("Hi", think=True)
        reply = await supervisor.chat(
            "What is the weather in Oslo?", tools=[weather], tool_choice="weather", temperature=0
        )
        assert calls_of(reply)[0][1]["city"] == "Oslo"
