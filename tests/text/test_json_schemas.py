"""The grammar of a schema, and the final check, against Python's `jsonschema`, `re` and exact arithmetic."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import re
import uuid
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prism.text.gbnf import as_lark
from prism.text.json_schema.validation import BadSchema
from tests.support.languages import Language, SchemaLanguage

BIG = 1234567890123456789
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


# A schema, texts that its grammar must allow, and texts that it must not.
ENFORCED = [
    ({"enum": [BIG, BIG + 1]}, [f"{BIG}", f"{BIG + 1}"], ["1234567890123456768"]),
    ({"const": 10**30 + 1}, [f"{10**30 + 1}"], [f"{10**30}"]),
    ({"const": Decimal("0.1234567890123456789012")}, ["0.1234567890123456789012"], ["0.12345678901234568"]),
    ({"const": {"a": [BIG, 0.1]}}, [f'{{"a": [{BIG}, 0.1]}}'], ['{"a": []}']),
    (WHOLE | {"minimum": BIG, "exclusiveMaximum": BIG + 2}, [f"{BIG + 1}"], [f"{BIG - 1}", f"{BIG + 2}"]),
    (WHOLE | {"minimum": 0, "maximum": 2**64 - 1}, [f"{2**64 - 1}"], [f"{2**64}", "-0"]),
    (WHOLE | {"exclusiveMaximum": 0}, ["-1"], ["0", "-0"]),
    ({"type": "number", "exclusiveMaximum": 0}, ["-0.5", "-6.6e-34"], ["0", "-0", "-0.0", "-0e1"]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, ["0.001", "0.50"], ["0", "0.0", "0.51"]),
    ({"type": "number", "exclusiveMaximum": 1}, ["0.99"], ["1.0", "0.99999999999999999999"]),  # which is 1 as a float
    ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, ["0.1"], ["0"]),
    ({"type": "number", "maximum": 1.7976931348623157e308}, ["12.5"], ["1e999"]),
    ({"type": "number", "multipleOf": 0.01}, ["0.07", "-3"], ["0.001"]),
    ({"type": ["integer", "null"], "multipleOf": 5, "exclusiveMaximum": 0}, ["-15", "null"], ["-0", "0", "-4"]),
    ({"type": "number", "multipleOf": 0.25, "minimum": 0.1, "maximum": 1}, ["0.75", "1"], ["0", "0.3"]),
    (WHOLE | {"minimum": -2, "maximum": 2, "not": {"const": 0}}, ["1"], ["0"]),
    (TEXT | {"format": "path"}, ['"a/b"'], ["1"]),
    (TEXT | {"format": "date"}, ['"2024-02-29"'], ['"2023-02-29"', '"0000-01-01"']),
    (TEXT | {"format": "uri", "pattern": "^https:"}, ['"https://a.org/b?c=%20#d"'], ['"https://a b"', '"http://a"']),
    (TEXT | {"format": "time"}, ['"23:59:01.5+01:00"'], ['"12:00:60Z"', '"12:00:00"']),
    (TEXT | {"format": "duration"}, ['"P1Y2MT3H"', '"P2W"'], ['"PT"']),
    (TEXT | {"format": "email"}, ['"a.b+c@d-e.org"'], ['"a..b@c.org"']),
    (TEXT | {"format": "ipv6"}, ['"::"', '"1::2"', '"1:2:3:4:5:6:7:8"'], ['"1::2::3"']),
    (TEXT | {"pattern": r"^(?!-)[a-z-]+@example\.org$"}, ['"a-@example.org"'], ['"-a@example.org"']),
    (TEXT | {"pattern": r"^(?=.*[A-Z])(?=.*\d).{4,}$"}, [r'"a\"B1"'], ['"abc1"', '"aBcd"', '"B1"']),
    (TEXT | {"pattern": r"^(?!\s*$)[\s\S]+$"}, [r'"\n\"a\\"'], [r'" \n"', r'"\u0020"']),
    (TEXT | {"pattern": r"^[\w-.]+\Z", "maxLength": 3}, ['"a-."'], ['"a,b"', '"abcd"']),
    (TEXT | {"pattern": r"(?i)^\p{Greek}[[:digit:]]x$"}, ['"λ1X"'], ['"l1x"']),
    (TEXT | {"minLength": 2, "maxLength": 2}, ['"é😀"', r'"\n\ud83d\ude00"'], ['"a"', r'"a\ud83d"']),
    (TEXT | {"maxLength": 2**53, "not": {"enum": ["no"]}}, ['"not"'], ['"no"']),
    (TEXT | {"enum": ["a", "bb", 1], "minLength": 2}, ['"bb"'], ['"a"', "1"]),
    ({"anyOf": [{"not": {}}, TEXT]}, ['""'], ["1"]),
    (record(a={"not": {}}, b=WHOLE), ['{"b":1}', "{}"], ['{"a":1}']),
    (record("a", a=record(b=WHOLE)), ['{"a":{"b":1}}'], ['{"a":{"c":1}}', '{"a":{},"c":1}']),
    (record(a=WHOLE) | {"additionalProperties": True}, ['{"a":1,"c":[]}'], ['{"a":1,"a":""}']),
    (record("b", a=WHOLE), ['{"b":[]}'], ['{"a":1}']),
    ({"type": "object"}, ['{"c":{"d":1}}'], ["[]"]),
    ({"allOf": [record("a", a=WHOLE), record("b", b=TEXT)]}, ['{"a":1,"b":""}'], ['{"a":1,"b":"","c":1}']),
    (record(a=WHOLE, b=WHOLE, c=WHOLE) | {"minProperties": 2, "maxProperties": 2}, ['{"a":1,"c":1}'], ['{"b":1}']),
    ({"type": "object", "propertyNames": {"pattern": "^x", "maxLength": 2}}, ['{"xa":1}'], ['{"a":1}', '{"xab":1}']),
    ({"type": "object", "propertyNames": {"enum": ["a", "b"]}}, ['{"a":1,"b":2}'], ['{"c":1}', '{"a":1,"a":1}']),
    ({"type": "object", "patternProperties": {"^n": WHOLE}}, ['{"n1":1,"s":""}'], ['{"n1":""}']),
    (record(a=WHOLE, b=WHOLE) | {"dependencies": {"a": ["b"]}}, ['{"b":1}', '{"a":1,"b":1}'], ['{"a":1}']),
    (
        record(a=WHOLE, b=WHOLE) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        ['{"a":1}', '{"b":1}'],
        ["{}", '{"a":1,"b":1}'],
    ),
    (
        record("k", k={"enum": [1, 2]}, v=WHOLE) | {"if": record(k={"const": 1}), "then": {"required": ["v"]}},
        ['{"k":2}', '{"k":1,"v":0}'],
        ['{"k":1}'],
    ),
    ({"oneOf": [{"type": "number"}, WHOLE]}, ["1.5"], ["1", "1.0"]),
    ({"oneOf": [WHOLE | {"maximum": 5}, WHOLE | {"minimum": 3}]}, ["2", "6"], ["4"]),
    (
        {"type": "array", "items": {"enum": ["a", "b", "c"]}, "uniqueItems": True, "minItems": 2},
        ['["c","a"]', '["b","c","a"]'],
        ['["a"]', '["a","b","a"]'],
    ),
    ({"type": "array", "items": [TEXT, WHOLE], "additionalItems": False}, ['[""]', '["",1]'], ["[1]", '["",1,1]']),
    ({"type": "array", "prefixItems": [TEXT], "items": WHOLE, "minItems": 3}, ['["",1,2]'], ['["",1]']),
    (record("a", a=TEXT, b={"$ref": "#/properties/a"}, c={"$ref": "#"}), ['{"a":"","c":{"a":"","b":""}}'], ["{}"]),
    ({"$ref": "#/x/a~1b%20", "x": {"a/b ": WHOLE}, "title": 1, "description": None}, ["1"], ['""']),
    ({"$id": "Node", **record(next={"$ref": "Node"})}, ['{"next":{}}'], ['{"next":1}']),
]


@pytest.mark.parametrize(("schema", "allowed", "ruled_out"), ENFORCED)
def test_a_grammar_holds_a_value_to_its_schema(schema, allowed, ruled_out):
    language = SchemaLanguage(schema)
    assert [text for text in allowed + ruled_out if text in language] == allowed
    seeded = random.Random(0)
    samples = [text for _ in range(10) if (text := language.sample(seeded, 300))]
    assert [language.problem(text) for text in allowed + samples] == [None] * len(allowed + samples)


@pytest.mark.parametrize(
    ("schema", "good", "bad", "problem"),
    [
        (record(a={"type": "array", "uniqueItems": True}), '{"a":[1,2]}', '{"a":[1,1.0]}', r"at \$\.a, .*non-unique"),
        ({"type": "array", "contains": {"const": BIG}}, f"[{BIG}]", f"[{BIG + 1}]", "valid under the given schema"),
        ({"items": TEXT | {"pattern": r"^(.)\1$"}}, '["aa"]', '["ab"]', r'at \$\[0\], "ab" does not match'),
        (TEXT | {"pattern": "^[a-z-]+(?<!-)$"}, '"-a"', '"a-"', "does not match"),
        ({"oneOf": [TEXT | {"minLength": 2}, TEXT | {"maxLength": 3}]}, '"a"', '"ab"', "more than one"),
        (WHOLE | {"multipleOf": 123456789}, "246913578", "7", "not a multiple"),
        (TEXT | {"format": "json-pointer"}, '"/a"', '"a"', "json-pointer"),
    ],
)
def test_what_no_grammar_can_hold_is_left_to_the_check(schema, good, bad, problem):
    language = SchemaLanguage(schema)
    assert (good in language, language.problem(good)) == (True, None)
    assert re.search(problem, language.problem(bad))


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (
            record("a", a=record("b", b=WHOLE | {"minimum": 2, "maximum": 1})),
            "#/properties/a/properties/b, there is no",
        ),
        (record("a", a=False), "#/properties/a, no value"),
        (record("a", a=TEXT | {"pattern": "^a{3}$", "maxLength": 2}), "#/properties/a, no string fits"),
        (record(a={"type": "str"}), '#/properties/a, type is not valid: "str"'),
        (record(a={"items": {"minLength": -1}}), "#/properties/a/items, minLength is not valid"),
        (record(a=TEXT | {"pattern": "(a"}), r"#/properties/a, the pattern '\(a'"),
        (record(a="string"), "#/properties/a, 'string' is not a schema"),
        (record(a={"$ref": "#/$defs/A"}), r"#/properties/a, the \$ref '#/\$defs/A' names nothing"),
        (record(a={"$ref": "file:///etc/hostname"}), "not fetched"),
        ({"$ref": "#/$defs/A", "$defs": {"A": TEXT | {"minLength": 2, "maxLength": 1}}}, r"#/\$defs/A, minLength is 2"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(schema, words):
    with pytest.raises(BadSchema, match=words):
        SchemaLanguage(schema)


NUMBERS = st.integers(-130, 130) | st.integers(-(10**22), 10**22) | st.decimals(-130, 130, places=3)


@settings(max_examples=150)
@given(NUMBERS, NUMBERS, st.lists(NUMBERS, max_size=8), st.tuples(st.booleans(), st.booleans(), st.booleans()))
def test_bounds_are_exact(one, other, probes, flags):
    (low, high), (is_integer, above, below) = sorted([one, other]), flags
    schema = {"type": "integer" if is_integer else "number"}
    schema |= {"exclusiveMinimum" if above else "minimum": low, "exclusiveMaximum" if below else "maximum": high}
    near = [Decimal(bound) + Decimal(step) for bound in (low, high) for step in ("-1", "-0.001", "0", "0.001", "1")]
    try:
        language = SchemaLanguage(schema)
    except BadSchema:
        language = ()
    for probe in [*probes, *near]:
        text = f"{Decimal(probe).normalize() + 0:f}"
        value = Fraction(text)
        fits = (low < value if above else low <= value) and (value < high if below else value <= high)
        if not is_integer:  # a float must tell it from an exclusive bound too
            fits = fits and not (above and float(value) == float(low)) and not (below and float(value) == float(high))
        assert (text in language) == (fits and (value.denominator == 1 or not is_integer)), text


def _grown(inner):
    repeats = st.tuples(inner, st.sampled_from(["*", "+", "?", "{2}", "{0}", "{1,2}?"])).map("(?:{0[0]}){0[1]}".format)
    return repeats | st.tuples(inner, inner).map("".join) | st.tuples(inner, inner).map("({0[0]}|{0[1]})".format)


PLAIN_PATTERNS = st.recursive(
    st.sampled_from(["a", "b", ".", '"', r"\\", "[^a]", r"\W", r"\s", '[a"]']), _grown, max_leaves=4
)
LOOK_AHEADS = st.tuples(st.sampled_from("=!"), PLAIN_PATTERNS, st.sampled_from(["", "$"])).map(
    "(?{0[0]}{0[1]}{0[2]})".format
)


@settings(max_examples=150)
@given(
    st.tuples(st.sampled_from(["", "^", "^a"]), st.just("") | LOOK_AHEADS, PLAIN_PATTERNS, st.sampled_from(["", "$"])),
    st.lists(st.text('ab"\\\t', max_size=4), min_size=15, max_size=15),
)
def test_a_pattern_matches_what_python_s_does(parts, texts):
    pattern = "".join(parts)
    try:
        language = SchemaLanguage(TEXT | {"pattern": pattern})
    except BadSchema:
        language = ()
    for text in texts:
        assert (json.dumps(text) in language) == bool(re.search(pattern, text)), text


class Size(enum.Enum):
    SMALL, LARGE = "S", "L"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    kitten: "Cat | None" = None


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    weight: pydantic.PositiveFloat


@pytest.mark.parametrize(
    "kind",
    [
        *(datetime.datetime, datetime.date, uuid.UUID, pathlib.Path, pydantic.SecretStr, bytes, dict),
        *(ipaddress.IPv4Address, ipaddress.IPv6Address, set[Size], dict[Size, int], tuple[int, str]),
        Annotated[decimal.Decimal, pydantic.Field(max_digits=5, decimal_places=2)],
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
        Annotated[int, pydantic.Field(ge=2**63, lt=2**64)],
    ],
)
def test_pydantic_s_schemas(kind):
    schema = pydantic.create_model("Model", value=(kind, ...)).model_json_schema()
    language, seeded = SchemaLanguage(schema), random.Random(0)
    samples = [text for _ in range(10) if (text := language.sample(seeded))]
    assert samples
    for text in samples:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("grammar", "allowed", "ruled_out"),
    [
        ('?start: NUMBER ("," NUMBER)*\nNUMBER: /[0-9]+/', "1,23", "1,"),
        ('// root ::= "b"\n!start: "a::="', "a::=", "b"),
        (
            'root ::= start a-b a_b aB 1st -\nstart ::= "s"\n'
            'a-b ::= "1"\na_b ::= "2"\naB ::= "3"\n1st ::= "4"\n- ::= ""',
            "s1234",
            "s1134",
        ),
        ('root ::= ws WS root?\nws ::= "a"\nWS ::= "b" # a comment with "quotes"', "abab", "aa"),
        ('\ufeff# start: here\r\nroot ::= "a"{2,3} [#"]\r\n', 'aa"', "a#"),
        (r'root ::= "\u00e9" [\u0041-\u0043] "\U0001F600" "\xe9"', "éB😀é", "éD😀é"),
        ('root ::= . . "x\ny"', "\n\rx\ny", "ax\ny"),
        ('root ::= digits one\ndigits ::= [0-9]+\none ::= "1"', "211", "212"),
    ],
)
def test_lark_and_gbnf(grammar, allowed, ruled_out):
    language = Language(as_lark(grammar))
    assert (allowed in language, ruled_out in language) == (True, False)


def test_an_error_in_gbnf_has_the_grammar_s_own_names():
    with pytest.raises(ValueError, match="'my-Rule' not found"):
        as_lark("root ::= my-Rule")
