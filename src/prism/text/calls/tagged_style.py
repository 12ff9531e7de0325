"""Qwen 3.5 and Qwen3-Coder: `<tool_call><function=f><parameter=k>1</parameter></function></tool_call>`"""

from typing import Any

from prism.schemas import Schema
from prism.text.calls.json_style import JsonCalls
from prism.text.grammars import Rules, branches, keywords, listed, referred
from prism.text.literals import as_json, quoted
from prism.text.scanner import BLANKS, Reading

_FUNCTION, _END_FUNCTION, _PARAMETER, _END_PARAMETER = "<function=", "</function>", "<parameter=", "</parameter>"


def _allows_string(schema: Any, root: Schema) -> bool:
    pending, seen = [schema], set()
    while pending:
        if not isinstance(schema := pending.pop(), dict):
            return True
        if id(schema) in seen:
            continue
        seen.add(id(schema))
        values = [schema["const"]] if "const" in schema else listed(schema, "enum")
        parts = [part for key in ("anyOf", "oneOf", "allOf") for part in listed(schema, key)]
        parts += [referred(schema, root)] * ("$ref" in schema)
        if "type" in schema or values:
            if "string" in listed(schema, "type") or any(isinstance(value, str) for value in values):
                return True
        elif not parts:
            return True
        else:
            pending += parts
    return False


class TaggedCalls(JsonCalls):
    name = "tagged"

    def _read_name(self) -> Reading[str]:
        """Up to the `>` that ends a tag, or "" if the tag does not end."""
        name = yield from self._scan.run(lambda character: character not in "<>")
        return name.strip(BLANKS) if (yield from self._scan.takes(">")) else ""

    def _read_string(self) -> Reading[None]:
        held = ""  # a line feed that may be the last

        def add(text: str) -> None:
            nonlocal held
            text, held = held + text.removesuffix("\n"), "\n" * text.endswith("\n")
            self._add(quoted(text)[1:-1])

        self._add('"')
        yield from self._scan.takes("\n")
        is_cut = not (yield from self._scan.until([_END_PARAMETER], add)) and self._cut
        self._add(quoted(held)[1:-1] if is_cut else '"')

    def _read_call(self) -> Reading[None]:
        scan = self._scan
        scan.take(len(self.opener))
        if (yield from scan.skip()) == "{" and self._guided:
            return (yield from self._read_object())
        if not (yield from scan.takes(_FUNCTION)) or not (name := (yield from self._read_name())):
            return None
        self._commit(name)
        root = (name in self._functions and self._functions[name].parameters) or {}
        properties, comma = root["properties"] if isinstance(root.get("properties"), dict) else {}, ""
        ends = [_PARAMETER, _END_FUNCTION, self.closer, self.opener]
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
        yield from scan.takes(_END_FUNCTION)
        return None

    @classmethod
    def _value(cls, rules: Rules, schema: Any, root: Schema) -> str | None:
        """The grammar of a value and its end tag, if bare text can be held to the schema."""
        end = rules.text(f"\n{_END_PARAMETER}")
        if not _allows_string(schema, root):
            return f"{rules.json(schema, root)} {end}"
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
    def body(cls, rules: Rules, name: str, parameters: Schema) -> str:
        """A tool that tags cannot express is called in JSON."""
        properties, required = parameters.get("properties", {}), listed(parameters, "required")
        is_plain = keywords(parameters) <= {"type", "properties", "required", "additionalProperties"}
        if is_plain and parameters.get("additionalProperties") is False and all(key in properties for key in required):
            values = {key: cls._value(rules, schema, parameters) for key, schema in properties.items()}
            if all(value and key == key.strip() != "" and not {*"<>"} & {*key} for key, value in values.items()):
                tags = [
                    f"({rules.text(f'{chr(10)}{_PARAMETER}{key}>{chr(10)}')} {value}){'?' * (key not in required)}"
                    for key, value in values.items()
                ]
                return " ".join([rules.text(f"\n{_FUNCTION}{name}>"), *tags, rules.text(f"\n{_END_FUNCTION}\n")])
        return super().body(rules, name, parameters)
