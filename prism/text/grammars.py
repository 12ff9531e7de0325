"""What the grammars of tool calls are built from: markers, free text and JSON."""

from collections.abc import Iterator, Mapping
from typing import Any

from prism.schemas import Schema
from prism.text.json_schema.alternatives import Unsatisfiable
from prism.text.json_schema.alternatives import keywords as keywords
from prism.text.json_schema.grammar import SchemaGrammar
from prism.text.json_schema.normalise import pointed_to
from prism.text.lark import Lark

GAP = r"/[ \n]{1,2}/?"


def referred(schema: Any, root: Schema) -> Any:
    """What a schema's `$ref` points to within `root`, or None."""
    reference = schema.get("$ref") if isinstance(schema, dict) else None
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    try:
        return pointed_to(root, reference.removeprefix("#"))
    except (LookupError, TypeError, ValueError):
        return None


def allows_nothing(schema: Any) -> bool:
    """Whether a schema says outright that no value fits. zod writes so that a value may be left out."""
    if not isinstance(schema, dict):
        return schema is False
    excluded = schema.get("not")
    return excluded is True or (isinstance(excluded, dict) and not keywords(excluded))


def branches(schema: Any, root: Schema) -> Iterator[Any]:
    """The alternatives that a schema offers, through references and unions."""
    pending = [schema]
    seen = set()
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


class Rules(Lark):
    """A grammar for one vocabulary. The schemas that it is given are in normal form."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        super().__init__()
        self._marker_ids = marker_ids
        self._schemas: dict[int, SchemaGrammar] = {}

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
        """JSON that fits `schema`, which may be a part of `root`. Raises `Unsatisfiable` only for a whole schema."""
        whole = schema if root is None else root
        grammar = self._schemas.setdefault(id(whole), SchemaGrammar(self, whole))
        try:
            return grammar.value([schema])
        except Unsatisfiable:
            if root is None:
                raise
            return self.nothing()
