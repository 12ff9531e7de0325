"""Write the grammar of the JSON texts that fit a normalised schema."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from prism.schemas import Schema
from prism.text.json_schema.alternatives import Alternative, Expander, Unsatisfiable, keywords, satisfiable
from prism.text.json_schema.arrays import array_rule
from prism.text.json_schema.objects import object_rule
from prism.text.json_schema.punctuation import CLOSE_ARRAY, CLOSE_OBJECT, COLON, COMMA, OPEN_ARRAY, OPEN_OBJECT
from prism.text.json_schema.scalars import number_rule, string_rule
from prism.text.json_schema.validation import exactly_encoded, place_of, validator_for
from prism.text.lark import Lark


class SchemaGrammar:
    """Adds the rules for the parts of one schema to `lark`."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self.lark = lark
        self._root = root
        self._expander = Expander(root)
        self._rules: dict[tuple[int, ...], str | Unsatisfiable] = {}
        self._negations: dict[int, Schema] = {}

    def value(self, schemas: Sequence[Any], place: str = "#") -> str:
        """The rule for a value that fits all of these schemas, which stand at `place`. Raises `Unsatisfiable`."""
        if any(schema is False for schema in schemas):
            raise Unsatisfiable(place, "no value is allowed")
        limiting = {id(schema): schema for schema in schemas if keywords(schema)}
        key = tuple(limiting)
        if key not in self._rules:
            number = self.lark.reserve()
            self._rules[key] = f"r{number}"  # before its body is written, since that may name it
            writers = (partial(self._alternative, each) for each in self.alternatives(list(limiting.values())))
            try:
                body = " | ".join(satisfiable(writers, place_of(schemas[0]) if schemas else place))
            except Unsatisfiable as cause:
                self._rules[key] = cause
                body = self.lark.nothing()
            self.lark.rule(body, number)
        if isinstance(rule := self._rules[key], Unsatisfiable):
            raise rule
        return rule

    def alternatives(self, schemas: Sequence[Any]) -> Iterator[Alternative]:
        """The ways to fit all of these schemas."""
        return self._expander.alternatives(schemas)

    def negation(self, schema: Any) -> Schema:
        """The same object each time, since rules are remembered by the identity of their schemas."""
        return self._negations.setdefault(id(schema), {"not": schema, "$comment": place_of(schema)})

    def fitting(self, values: list[Any], schemas: Sequence[Any], excluded: Sequence[Any] = ()) -> list[Any]:
        """Those of the values that fit all of `schemas`, and none of `excluded`."""
        parts = [*schemas, *map(self.negation, excluded)]
        if not parts:
            return values
        schema: Schema = {"allOf": parts}
        if '"$ref"' in exactly_encoded(schema):
            schema["$defs"] = self._root["$defs"]
        return list(filter(validator_for(schema).is_valid, values))

    def listed_values(self, alternative: Alternative) -> list[Any] | None:
        """All the values that fit, if a `const` or an `enum` lists them."""
        lists = [[value] for value in alternative.all("const")] + alternative.all("enum")
        if not lists:
            return None
        # The alternative has taken in what these name, and following them again would only take time.
        parts = [{key: part[key] for key in part.keys() - {"$ref", "$defs", "anyOf"}} for part in alternative.parts]
        return self.fitting(lists[0], parts, alternative.excluded)

    def literal(self, value: Any) -> str:
        """Exactly this value."""
        if isinstance(value, list):
            return f"{OPEN_ARRAY} {f' {COMMA} '.join(map(self.literal, value))} {CLOSE_ARRAY}"
        if isinstance(value, dict):
            members = [f"{self.literal(name)} {COLON} {self.literal(item)}" for name, item in value.items()]
            return f"{OPEN_OBJECT} {f' {COMMA} '.join(members)} {CLOSE_OBJECT}"
        return self.lark.text(exactly_encoded(value))

    def _alternative(self, alternative: Alternative) -> str:
        place = alternative.place
        types = alternative.types
        values = self.listed_values(alternative)
        if values is not None:
            return self._one_of(values, place)
        writers: dict[str, Callable[[], str]] = {
            "null": lambda: self._one_of(self.fitting([None], [], alternative.excluded), place),
            "boolean": lambda: self._one_of(self.fitting([True, False], [], alternative.excluded), place),
            "number" if "number" in types else "integer": lambda: number_rule(self.lark, alternative),
            "string": lambda: string_rule(self.lark, alternative),
            "array": lambda: array_rule(self, alternative),
            "object": lambda: object_rule(self, alternative),
        }
        return " | ".join(satisfiable([write for kind, write in writers.items() if kind in types], place))

    def _one_of(self, values: list[Any], place: str) -> str:
        if not values:
            raise Unsatisfiable(place, "none of the listed values fits the rest of the schema")
        options = [self.literal(value) for value in values if isinstance(value, list | dict)]
        if scalars := [self.literal(value) for value in values if not isinstance(value, list | dict)]:
            options.append(self.lark.terminal(" | ".join(scalars)))
        return " | ".join(options)
