"""Gemma 4: `<|tool_call>call:f{k:1,city:<|"|>Oslo<|"|>}<tool_call|>`. Keys are bare, and strings have no escapes."""

import re
from typing import Any

from prism.schemas import Schema
from prism.text.calls.parser import CallParser
from prism.text.grammars import Rules, allows_nothing, branches, keywords, listed
from prism.text.literals import Normaliser, as_json, quoted
from prism.text.scanner import BLANKS, Reading

QUOTE = '<|"|>'


class GemmaCalls(CallParser):
    """Calls in Gemma's own notation, which the reader turns into JSON."""

    name = "gemma"
    opener = "<|tool_call>"
    closer = "<tool_call|>"

    def _read_string(self) -> Reading[bool]:
        """Copy a string, in this style's quotes or in JSON's, if one comes next."""
        scan = self.scan
        if (yield from scan.takes(QUOTE)):
            self._add('"')
            is_whole = yield from scan.until([QUOTE], lambda text: self._add(quoted(text)[1:-1]))
            scan.take(len(is_whole))
            if is_whole or not self._cut:
                self._add('"')
            return True
        if (yield from scan.peek()) != '"':
            return False
        self._add((normaliser := Normaliser()).feed(scan.take()))
        while normaliser.quote and (yield from scan.peek()):
            self._add(normaliser.feed(scan.take()))
        self._add(normaliser.finish(close=not self._cut))
        return True

    def _read_bare(self, ends: str) -> Reading[str]:
        pieces: list[str] = []
        while (character := (yield from self.scan.peek())) and character not in ends:
            if character == "<" and (yield from self.scan.sees(self.closer)):
                break
            pieces.append(self.scan.take())
        return "".join(pieces)

    def _read_call(self) -> Reading[None]:
        scan = self.scan
        scan.take(len(self.opener))
        yield from scan.skip()
        if not (yield from scan.takes("call:")):
            return
        name = (yield from scan.run(lambda character: character not in "{<")).strip(BLANKS)
        if not name or not ((yield from scan.takes("{")) or (yield from scan.sees(self.closer))):
            return
        self._commit(name)
        closers = ["}"]
        comma = ""
        while (character := (yield from scan.skip(BLANKS + ","))) and not (yield from scan.sees(self.closer)):
            if character in "}]":
                scan.take()
                if len(closers) == 1:
                    break
                self._add(closers.pop())
                comma = ","
                continue
            self._add(comma)
            if closers[-1] == "}":
                if not (yield from self._read_string()):
                    self._add(quoted((yield from self._read_bare(":}")).strip(BLANKS)))
                yield from scan.skip(BLANKS + ":")
                self._add(":")
            comma = ","
            if (character := (yield from scan.peek())) in ("{", "["):
                self._add(scan.take())
                closers.append("}" if character == "{" else "]")
                comma = ""
            elif not (yield from self._read_string()):
                text = yield from self._read_bare(",}]")
                self._add(as_json(text, cut=self._cut and not (yield from scan.peek())))
        self._close("".join(reversed(closers)), reached_end=not character)

    @classmethod
    def body(cls, rules: Rules, name: str, parameters: Schema) -> str:
        """What lies between the opener and the closer."""
        return f"{rules.text(f'call:{name}')} {_Values(rules, parameters).of(parameters)}"


class _Values:
    """Grammars for values in this style. One that it cannot express is written as JSON, which the reader takes too."""

    def __init__(self, rules: Rules, root: Schema) -> None:
        self._rules = rules
        self._root = root
        self._names: dict[int, str] = {}
        self._string = rules.rule(f"{rules.marker(QUOTE)} {rules.through(QUOTE)}")

    def of(self, schema: Any) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = f"r{(number := self._rules.reserve())}"
            self._rules.rule(" | ".join(map(self._branch, branches(schema, self._root))), number)
        return self._names[id(schema)]

    def _branch(self, schema: Any) -> str:
        rules = self._rules
        limits = keywords(schema) - {"type"}
        kind = schema.get("type") if isinstance(schema, dict) else None
        if kind == "string" and not limits:
            return self._string
        if kind in ("string", None) and limits == {"enum"}:
            values = listed(schema, "enum")
            if values and all(isinstance(value, str) and value and QUOTE not in value for value in values):
                return f"{rules.marker(QUOTE)} {rules.either(map(rules.text, values))} {rules.marker(QUOTE)}"
        if kind == "array" and limits == {"items"} and isinstance(schema["items"], dict):
            return '"[" ({0} ("," {0})*)? "]"'.format(self.of(schema["items"]))
        if kind == "object" and "properties" in limits <= {"properties", "required", "additionalProperties"}:
            properties = schema["properties"]
            required = listed(schema, "required")
            is_closed = not schema.get("additionalProperties") and all(key in properties for key in required)
            if is_closed and all(re.fullmatch(r"[\w.-]+", key) for key in properties):
                return f'"{{" {self._members(properties, required)} "}}"'
        return rules.json(schema, self._root)

    def _members(self, properties: Schema, required: list[str]) -> str:
        """In the template's order. `later` is the members from some key on, after another; `first` with none before."""
        rules = self._rules
        first = later = '""'
        for key in sorted(properties, key=str.lower, reverse=True):
            if allows_nothing(properties[key]):
                continue
            member = f"{rules.text(f'{key}:')} {self.of(properties[key])}"
            if key in required:
                first = rules.rule(f"{member} {later}")
                later = rules.rule(f'"," {member} {later}')
            else:
                first = rules.rule(f"{member} {later} | {first}")
                later = rules.rule(f'("," {member})? {later}')
        return first
