"""Qwen 3.5 and Qwen3-Coder: `<tool_call><function=f><parameter=k>1</parameter></function></tool_call>`

Qwen3-Coder often leaves out the opener, and starts with a bare `<function=`.
"""

from typing import Any

from prism.schemas import Schema
from prism.text.calls.json_style import JsonCalls
from prism.text.grammars import GAP, Rules, allows_nothing, branches, keywords, listed, referred
from prism.text.literals import as_json, quoted
from prism.text.scanner import BLANKS, Reading

_FUNCTION = "<function="
_END_FUNCTION = "</function>"
_PARAMETER = "<parameter="
_END_PARAMETER = "</parameter>"
_PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}  # as the templates print these values


def _allows_string(schema: Any, root: Schema) -> bool:
    pending = [schema]
    seen = set()
    while pending:
        schema = pending.pop()
        if allows_nothing(schema):
            continue
        if not isinstance(schema, dict):
            return True
        if id(schema) in seen:
            continue
        seen.add(id(schema))
        values = [schema["const"]] if "const" in schema else listed(schema, "enum")
        parts = [part for key in ("anyOf", "oneOf", "allOf") for part in listed(schema, key)]
        if "$ref" in schema:
            parts.append(referred(schema, root))
        if "type" in schema or values:
            if "string" in listed(schema, "type") or any(isinstance(value, str) for value in values):
                return True
        elif not parts:
            return True
        else:
            pending += parts
    return False


def _python_words(schema: Any, root: Schema) -> list[str]:
    """Python's literals for the booleans and the null that a schema allows."""
    plain = (branch for branch in branches(schema, root) if keywords(branch) == {"type"})
    kinds = [kind for branch in plain for kind in listed(branch, "type")]
    return [word for kind, words in _PYTHON_WORDS.items() if kind in kinds for word in words]


class TaggedCalls(JsonCalls):
    """Calls as tags, with a bare text for each value. A block may hold JSON instead."""

    name = "tagged"
    other_openers = (_FUNCTION,)
    _has_tags = False  # the block holds tags, and not JSON
    _is_bare = False  # the block has no opener
    _function_ended = False

    def _read_name(self) -> Reading[str]:
        """Up to the `>` that ends a tag, or "" if the tag does not end."""
        name = yield from self.scan.run(lambda character: character not in "<>")
        return name.strip(BLANKS) if (yield from self.scan.takes(">")) else ""

    def _read_string(self) -> Reading[None]:
        held = ""  # a line feed that may be the last

        def add(text: str) -> None:
            nonlocal held
            self._add(quoted(held + text.removesuffix("\n"))[1:-1])
            held = "\n" if text.endswith("\n") else ""

        self._add('"')
        yield from self.scan.takes("\n")
        is_cut = not (yield from self.scan.until([_END_PARAMETER], add)) and self._cut
        self._add(quoted(held)[1:-1] if is_cut else '"')

    def _read_call(self) -> Reading[None]:
        scan = self.scan
        self._is_bare = not (yield from scan.takes(self.opener))
        self._has_tags = (yield from scan.skip()) == "<"
        if not self._has_tags:
            yield from self._read_json()
        elif self._is_bare:
            yield from self._read_bare_function()
        else:
            yield from self._read_function()

    def _read_function(self) -> Reading[None]:
        if (yield from self.scan.takes(_FUNCTION)) and (name := (yield from self._read_name())):
            yield from self._read_parameters(name)

    def _read_bare_function(self) -> Reading[None]:
        """An answer may mention such a tag, so it is a call only if it names a tool and goes on as a call does."""
        scan = self.scan
        scan.take(len(_FUNCTION))
        name = yield from self._read_name()
        if name not in self._functions:
            return
        yield from scan.skip()
        for marker in (_PARAMETER, _END_FUNCTION, self.closer):
            if (yield from scan.sees(marker)):
                yield from self._read_parameters(name)
                return

    def _read_parameters(self, name: str) -> Reading[None]:
        """The rest of a call of this tool."""
        scan = self.scan
        self._commit(name)
        root = (name in self._functions and self._functions[name].parameters) or {}
        properties = root["properties"] if isinstance(root.get("properties"), dict) else {}
        comma = ""
        ends = [_PARAMETER, _END_FUNCTION, self.closer, *self.openers]
        while (marker := (yield from scan.until(ends, len))) == _PARAMETER:
            scan.take(len(marker))
            if not (key := (yield from self._read_name())):
                continue
            self._add(f"{comma}{quoted(key)}:")
            comma = ","
            if _allows_string(properties.get(key), root):
                yield from self._read_string()
            else:
                pieces: list[str] = []
                is_whole = yield from scan.until([_END_PARAMETER], pieces.append)
                self._add(as_json("".join(pieces), cut=self._cut and not is_whole))
            yield from scan.takes(_END_PARAMETER)
        self._close("}", reached_end=not marker)
        self._function_ended = yield from scan.takes(_END_FUNCTION)

    def _read_further_calls(self) -> Reading[bool]:
        if not self._has_tags:
            return (yield from super()._read_further_calls())
        while not self.finished and (yield from self.scan.skip()) and (yield from self.scan.sees(_FUNCTION)):
            if not (yield from self._attempt(self._read_function())):
                return False
        return True

    def _read_closer(self) -> Reading[bool]:
        """A block with no opener needs no closer."""
        if not self._is_bare:
            return (yield from super()._read_closer())
        if (yield from self.scan.takes(self.closer)):
            return True
        if self.scan.ends_within(self.closer):
            self.scan.take(len(self.closer))
        return self._function_ended

    @classmethod
    def _value(cls, rules: Rules, schema: Any, root: Schema) -> str | None:
        """The grammar of a value and its end tag, if bare text can be held to the schema."""
        end = rules.text(f"\n{_END_PARAMETER}")
        if not _allows_string(schema, root):
            spellings = [rules.json(schema, root), *map(rules.text, _python_words(schema, root))]
            return f"{rules.either(spellings)} {end}"
        options = []
        for branch in (branch for branch in branches(schema, root) if _allows_string(branch, root)):
            if keywords(branch) <= {"type"}:
                return rules.through(_END_PARAMETER)
            if keywords(branch) - {"type"} != {"enum"}:
                return None
            options += [value for value in listed(branch, "enum") if isinstance(value, str)]
        if not options or any(_END_PARAMETER in option for option in options):
            return None
        return rules.either(rules.text(f"{option}\n{_END_PARAMETER}") for option in options)

    @classmethod
    def _tags(cls, rules: Rules, parameters: Schema) -> list[str] | None:
        """The grammar of each parameter, if tags can be held to the schema."""
        properties = parameters.get("properties", {})
        required = listed(parameters, "required")
        is_plain = keywords(parameters) <= {"type", "properties", "required", "additionalProperties"}
        is_closed = parameters.get("additionalProperties") is False and all(key in properties for key in required)
        if not is_plain or not is_closed:
            return None
        tags = []
        for key, schema in properties.items():
            value = cls._value(rules, schema, parameters)
            if value is None or not key or key != key.strip() or "<" in key or ">" in key:
                return None
            start = rules.text(f"\n{_PARAMETER}{key}>\n")
            tags.append(f"{start} {value}" if key in required else f"({start} {value})?")
        return tags

    @classmethod
    def body(cls, rules: Rules, name: str, parameters: Schema) -> str:
        """A whole block, with or without its opener. A tool that tags cannot express is called in JSON."""
        opening = rf'{rules.marker(cls.opener)} "\n"?'
        closing = f"{GAP} {rules.marker(cls.closer)}"
        tags = cls._tags(rules, parameters)
        if tags is None:
            return f"{opening} {super().body(rules, name, parameters)} {closing}"
        function = rules.rule(" ".join([rules.text(f"{_FUNCTION}{name}>"), *tags, rules.text(f"\n{_END_FUNCTION}")]))
        return f"{opening} {function} {closing} | {function} ({closing})?"

    @classmethod
    def grammar(cls, rules: Rules, bodies: str, *, prose: bool) -> str:
        """Blocks, each one of `bodies`. With `prose`, text that opens no block may come first, or stand alone."""
        calls = f"({bodies} {GAP})+"
        if not prose:
            return calls
        # The lexer cannot go back, so each "<" starts a new piece, which may then turn out to be an opener.
        openers = f"({rules.text(cls.opener)} | {rules.text(_FUNCTION)})"
        piece = rules.rule(f"/<[^<]*/ & ~({openers} /(?s:.*)/)", form="T{}")
        return f"/[^<]+/? {piece}* ({calls})?"
