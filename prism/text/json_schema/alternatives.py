"""Multiply out a schema's references and unions, into alternatives that each limit a value directly."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prism.schemas import Schema
from prism.text.json_schema.validation import BadSchema, place_of

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_KEYWORDS_OF_TYPE = {
    "integer": BOUNDS | {"multipleOf"},
    "number": BOUNDS | {"multipleOf"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {
        *("items", "prefixItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains"),
    },
    "object": {
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
        *("required", "dependentRequired", "dependentSchemas", "minProperties", "maxProperties"),
    },
}
_KEYWORDS_OF_ANY_TYPE = set[str]().union(*_KEYWORDS_OF_TYPE.values())

# Each condition doubles the alternatives. Those beyond this many are left to the validator.
_MOST_CONDITIONS = 5
_NEVER_REACHED = 1 << 24  # characters or items in one reply; generators write the largest integer to mean no limit


class Unsatisfiable(BadSchema):
    """No value fits. That refuses the whole schema only if such a value is needed."""


def satisfiable(writers: Iterable[Callable[[], str]], place: str) -> list[str]:
    """The expressions of those writers that do not raise `Unsatisfiable`. If all do, this raises the first cause."""
    expressions = []
    causes = []
    for write in writers:
        try:
            expressions.append(write())
        except Unsatisfiable as cause:
            causes.append(cause)
    if not expressions:
        raise causes[0] if causes else Unsatisfiable(place, "no value is allowed")
    return expressions


def keywords(schema: Any) -> set[str]:
    """The keywords that limit a value in a normalised schema."""
    if isinstance(schema, dict):
        return schema.keys() - {"$comment", "$defs"}
    return set() if schema else {"not"}


def types_of(schema: Schema) -> set[str]:
    """The types that its `type` allows. Here "number" stands for the numbers that are not integers."""
    given = schema.get("type", TYPES)
    types = {given} if isinstance(given, str) else set(given)
    return types | {"integer"} if "number" in types else types


def demands(schema: Schema, kind: str) -> set[str]:
    """The keywords that a value of this type must still satisfy. The keywords of other types pass it."""
    others = _KEYWORDS_OF_ANY_TYPE - _KEYWORDS_OF_TYPE.get(kind, set())
    return keywords(schema) - others - ({"type"} if kind in types_of(schema) else set())


@dataclass(frozen=True)
class Alternative:
    """One way to fit a schema: a value that fits all of `parts`, and none of `excluded`."""

    parts: tuple[Schema, ...] = ()
    excluded: tuple[Any, ...] = ()
    present: tuple[str, ...] = ()  # names that an object must have
    absent: tuple[str, ...] = ()  # and names that it must not
    conditions: int = 0  # how many have been decided on the way here

    @property
    def place(self) -> str:
        """Where it stands in the caller's schema."""
        return place_of(self.parts[-1] if self.parts else None)

    def all(self, keyword: str) -> list[Any]:
        """The keyword's value in each part that has it."""
        return [part[keyword] for part in self.parts if keyword in part]

    def excluded_by(self, keyword: str, kind: str) -> list[Any]:
        """The keyword's value in each excluded schema that asks nothing else of a value of this type."""
        return [schema[keyword] for schema in self.excluded if demands(schema, kind) == {keyword}]

    def excluded_values(self, kind: str) -> list[Any]:
        """Values that an excluded `const` or `enum` rules out for this type. Some may be of other types."""
        listed = [value for values in self.excluded_by("enum", kind) for value in values]
        return self.excluded_by("const", kind) + listed

    def counts(self, what: str) -> tuple[int, int | None]:
        """The least and the most of "Length", "Items" or "Properties". Raises `Unsatisfiable`."""
        least = int(max(self.all(f"min{what}"), default=0))
        most = min(map(int, self.all(f"max{what}")), default=None)
        if most is not None and least > most:
            raise Unsatisfiable(self.place, f"min{what} is {least}, but max{what} is {most}")
        return least, None if most is None or most > _NEVER_REACHED else most

    @property
    def types(self) -> set[str]:
        """The types that a value may have."""
        types = set(TYPES).intersection(*map(types_of, self.parts))
        return {kind for kind in types if all(demands(schema, kind) for schema in self.excluded)}


@dataclass(frozen=True)
class _Option:
    """What choosing one branch of a union or a condition adds to an alternative."""

    fits: Sequence[Any] = ()
    excluded: Sequence[Any] = ()
    present: Sequence[str] = ()
    absent: Sequence[str] = ()


def _unions(schema: Schema) -> Iterator[list[_Option]]:
    if "anyOf" in schema:
        yield [_Option([branch]) for branch in schema["anyOf"]]
    if branches := schema.get("oneOf"):
        yield [_Option([branch], branches[:index] + branches[index + 1 :]) for index, branch in enumerate(branches)]


def _conditions(schema: Schema) -> Iterator[list[_Option]]:
    if "if" in schema:
        holds = _Option([schema["if"], schema.get("then", True)])
        yield [holds, _Option([schema.get("else", True)], excluded=[schema["if"]])]
    for name, others in schema.get("dependentRequired", {}).items():
        yield [_Option(present=[name, *others]), _Option(absent=[name])]
    for name, dependent in schema.get("dependentSchemas", {}).items():
        yield [_Option([dependent], present=[name]), _Option(absent=[name])]


class Expander:
    """Gives the alternatives of the parts of one normalised schema."""

    def __init__(self, root: Schema) -> None:
        self._definitions = root.get("$defs", {})

    def _target(self, schema: Schema) -> Any:
        return self._definitions[schema["$ref"].rpartition("/")[2]]

    def _branches(self, excluded: Sequence[Any]) -> list[Any]:
        """To exclude a reference or a union is to exclude what it leads to."""
        found: dict[int, Any] = {}
        pending = list(excluded)
        while pending:
            schema = pending.pop()
            if id(schema) not in found:
                found[id(schema)] = schema
                if keywords(schema) == {"$ref"}:
                    pending.append(self._target(schema))
                elif keywords(schema) == {"anyOf"}:
                    pending += schema["anyOf"]
        return [schema for schema in found.values() if schema is not False]

    def alternatives(self, schemas: Sequence[Any]) -> Iterator[Alternative]:
        """The ways to fit all of these schemas."""
        return self._choosing(_Option(schemas), Alternative(), [])

    def _choosing(self, option: _Option, start: Alternative, choices: list[list[_Option]]) -> Iterator[Alternative]:
        """The alternatives that follow from taking `option`, and then one option of each of the `choices`."""
        added = self._with_inner_parts(option.fits, start)
        if added is None:
            return
        excluded = self._branches([*option.excluded, *(part["not"] for part in added if "not" in part)])
        if any(not keywords(schema) for schema in excluded):
            return
        conditions = [condition for part in added for condition in _conditions(part)]
        conditions = conditions[: _MOST_CONDITIONS - start.conditions]
        alternative = replace(
            start,
            parts=(*start.parts, *added),
            excluded=(*start.excluded, *excluded),
            present=(*start.present, *option.present),
            absent=(*start.absent, *option.absent),
            conditions=start.conditions + len(conditions),
        )
        choices = [*choices, *(union for part in added for union in _unions(part)), *conditions]
        if not choices:
            yield alternative
            return
        for next_option in choices[0]:
            yield from self._choosing(next_option, alternative, choices[1:])

    def _with_inner_parts(self, schemas: Sequence[Any], start: Alternative) -> list[Schema] | None:
        """These schemas and those that they take in by `$ref` and `allOf`, or None if one of them is `false`."""
        seen = set(map(id, start.parts))
        found: list[Schema] = []
        pending = list(reversed(schemas))
        while pending:
            schema = pending.pop()
            if schema is False:
                return None
            if schema is True or id(schema) in seen:
                continue
            seen.add(id(schema))
            found.append(schema)
            pending += reversed(schema.get("allOf", ()))
            if "$ref" in schema:
                pending.append(self._target(schema))
        if found and all(keywords(schema) == {"$ref"} for schema in found):
            last = self._target(found[-1])
            if any(last is schema for schema in found):
                raise BadSchema(place_of(found[0]), "the $ref leads back to itself, and never to a value")
        return found
