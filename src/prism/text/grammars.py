"""Write grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prism.schemas import Schema

# At most a space, or a new line with its indentation, so that a model cannot pad for ever.
_JSON_STYLE = {"whitespace_pattern": r" |\n[ \t]{0,24}", "json_allow_general_unicode_escapes": True}
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$defs", "definitions"}
GAP = r"/[ \n]{1,2}/?"


def keywords(schema: object) -> set[str]:
    """Those that limit a value."""
    return schema.keys() - _NOTES if isinstance(schema, dict) else set() if schema is True else {"not"}


def referred(schema: Any, root: Schema) -> Any:
    """What a schema's `$ref` names within `root`, or None."""
    reference, target = schema.get("$ref") if isinstance(schema, dict) else None, root
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None  # type: ignore[assignment]
    return target


def branches(schema: Any, root: Schema) -> Iterator[Any]:
    """The alternatives that a schema offers, through references and unions."""
    pending, seen = [schema], set()
    while pending:
        if id(schema := pending.pop()) in seen:
            continue
        seen.add(id(schema))
        if keywords(schema) == {"$ref"} and (target := referred(schema, root)) is not None:
            pending.append(target)
        elif keywords(schema) == {"anyOf"} and isinstance(schema["anyOf"], list):
            pending += reversed(schema["anyOf"])
        else:
            yield schema


def listed(schema: Schema, key: str) -> list[Any]:
    """A keyword that may be one value or a list of them."""
    return value if isinstance(value := schema.get(key, []), list) else [value]


class Rules:
    """Each method gives an expression for use in further rules."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self._marker_ids = marker_ids
        self._lines: list[str] = []
        self.lenient = False  # whether `json` may pass over keywords that cannot be enforced

    def reserve(self) -> int:
        """A rule to be filled in later, so that it can name itself."""
        self._lines.append("")
        return len(self._lines) - 1

    def rule(self, body: str, number: int | None = None, *, form: str = "r{}") -> str:
        number = self.reserve() if number is None else number
        self._lines[number] = f"{form.format(number)}: {body}"
        return form.format(number).partition("[")[0]

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def marker(self, text: str) -> str:
        """Its token, if the vocabulary has one."""
        return f"<[{self._marker_ids[text]}]>" if text in self._marker_ids else self.text(text)

    def without(self, marker: str) -> str:
        """Any text that does not spell `marker`."""
        return self.rule(f"/(?s:.+)/ & ~(/(?s:.*)/ {self.text(marker)} /(?s:.*)/)", form="T{}") + "?"

    def through(self, marker: str) -> str:
        """Any text, and then `marker`."""
        if marker in self._marker_ids:
            return f"{self.without(marker)} {self.marker(marker)}"
        return self.rule(self.rule(f"/(?s:.*)/ {self.text(marker)}", form="T{}"), form="r{}[lazy]")

    def json(self, schema: Any, root: Schema | None = None) -> str:
        """JSON that fits `schema`, which may be a part of `root` and refer to its definitions."""
        whole = {"allOf": [schema]} if not isinstance(schema, dict) else schema
        shared = {key: root[key] for key in ("$defs", "definitions") if root and key in root}
        return self.rule(
            f"%json {json.dumps(whole | shared | {'x-guidance': _JSON_STYLE | {'lenient': self.lenient}})}"
        )

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])
