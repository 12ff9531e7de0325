"""The grammar of an object. Listed properties come in the schema's order, and any others after them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from prism.text.json_schema.alternatives import Alternative, Unsatisfiable, demands
from prism.text.json_schema.punctuation import CLOSE_OBJECT, COLON, COMMA, OPEN_OBJECT, more_of
from prism.text.json_schema.scalars import string_rule
from prism.text.lark import Lark

if TYPE_CHECKING:
    from prism.text.json_schema.grammar import SchemaGrammar

_MOST_COUNTED = 32  # listed properties, since counting them takes rules in the square of their number


@dataclass(frozen=True)
class _Member:
    expression: str
    is_required: bool


def _excluded_properties(alternative: Alternative) -> Iterator[tuple[str, Any, bool]]:
    """For each excluded schema that tests one property: its name, its schema, and whether leaving it out is enough."""
    for schema in alternative.excluded:
        if demands(schema, "object") - {"required"} == {"properties"}:
            properties = schema["properties"]
            required = schema.get("required", [])
            if len(properties) == 1 and set(required) <= properties.keys():
                ((name, excluded),) = properties.items()
                yield name, excluded, bool(required)


def _forbidden_names(alternative: Alternative, required: set[str]) -> set[str]:
    forbidden = set(alternative.absent)
    for names in alternative.excluded_by("required", "object"):
        optional = set(names) - required
        if not optional:
            raise Unsatisfiable(alternative.place, f"the properties {names} are required, but not allowed together")
        if len(optional) == 1:
            forbidden |= optional
    return forbidden


def _name_choices(grammar: "SchemaGrammar", alternative: Alternative) -> list[str] | None:
    """All the names that `propertyNames` allows, if it lists them."""
    names = []
    for each in grammar.alternatives(alternative.all("propertyNames")):
        values = grammar.listed_values(each)
        if values is None:
            return None
        names += [value for value in values if isinstance(value, str)]
    return names


def _property_schemas(grammar: "SchemaGrammar", alternative: Alternative, name: str) -> list[Any]:
    schemas = []
    for part in alternative.parts:
        by_pattern = part.get("patternProperties", {}).items()
        own = [schema for pattern, schema in by_pattern if grammar.fitting([name], [{"pattern": pattern}])]
        if name in part.get("properties", ()):
            own.insert(0, part["properties"][name])
        schemas += own or [part.get("additionalProperties", True)]
    excluded = [schema for other, schema, _ in _excluded_properties(alternative) if other == name]
    return schemas + [grammar.negation(schema) for schema in excluded]


def _unlisted_member(
    grammar: "SchemaGrammar", alternative: Alternative, taken: list[str], *, is_open: bool
) -> str | None:
    """A member whose name is none of `taken`. Unless `is_open`, it matches one of `patternProperties`."""
    patterns = list(dict.fromkeys(pattern for each in alternative.all("patternProperties") for pattern in each))
    options = []
    for pattern in [*patterns, None] if is_open else patterns:
        name_schemas = alternative.all("propertyNames")
        other_names = [{"enum": taken}] if taken else []
        schemas = [
            part.get("patternProperties", {}).get(pattern, part.get("additionalProperties", True))
            for part in alternative.parts
        ]
        if pattern is not None:
            name_schemas.append({"pattern": pattern})
        else:
            other_names += [{"pattern": other} for other in patterns]
            if not alternative.all("additionalProperties"):
                schemas += alternative.all("unevaluatedProperties")
        for names in grammar.alternatives(name_schemas):
            with suppress(Unsatisfiable):
                value = grammar.value(schemas)
                name = string_rule(grammar.lark, replace(names, excluded=(*names.excluded, *other_names)))
                options.append(f"{name} {COLON} {value}")
    return grammar.lark.either(options) if options else None


def _unlisted_members(member: str | None, least: int, most: int | None, *, are_first: bool) -> str | None:
    """From `least` to `most` such members, or None if that cannot be."""
    if most is not None and most < 0:
        return None
    if member is None or most == 0:
        return '""' if least <= 0 else None
    if not are_first:
        return more_of(member, max(0, least), most)
    members = f"{member} {more_of(member, max(0, least - 1), None if most is None else most - 1)}"
    return members if least > 0 else f"({members})?"


def _all_members(lark: Lark, members: list[_Member], unlisted: str | None, least: int, most: int | None) -> str | None:
    """Built from the end. `rests[count]` is what may follow once `count` members have been written."""
    if (least or most is not None) and len(members) <= _MOST_COUNTED:
        rests = [
            _unlisted_members(unlisted, least - count, None if most is None else most - count, are_first=not count)
            for count in range(len(members) + 1)
        ]
    else:  # all that matters is whether a comma comes next, so every count above 0 is taken as 1
        rests = [_unlisted_members(unlisted, least - len(members), most, are_first=first) for first in (True, False)]
    for index, member in reversed(list(enumerate(members))):
        earlier: list[str | None] = []
        for count, rest in enumerate(rests[: index + 1]):
            options = [] if member.is_required or rest is None else [rest]
            after = rests[min(count + 1, len(rests) - 1)]
            if after is not None:
                options.append(f"{COMMA if count else ''} {member.expression} {after}")
            earlier.append(lark.either(options) if options else None)
        rests = earlier
    return rests[0]


def object_rule(grammar: "SchemaGrammar", alternative: Alternative) -> str:
    """The objects that fit. Raises `Unsatisfiable`."""
    least, most = alternative.counts("Properties")
    listed = [name for properties in alternative.all("properties") for name in properties]
    required = [*(name for names in alternative.all("required") for name in names), *alternative.present]
    required += [name for name, _, may_lack in _excluded_properties(alternative) if name in listed and not may_lack]
    choices = _name_choices(grammar, alternative)
    names = list(dict.fromkeys([*listed, *(choices or ()), *required]))
    required_names = set(required)
    forbidden = _forbidden_names(alternative, required_names)
    allowed = set(grammar.fitting(names, alternative.all("propertyNames"))) - forbidden

    members = []
    for name in names:
        try:
            if name not in allowed:
                raise Unsatisfiable(alternative.place, f"the property {name!r} is required, but not allowed")
            place = f"{alternative.place}/properties/{name}"
            value = grammar.value(_property_schemas(grammar, alternative, name), place)
            members.append(_Member(f"{grammar.literal(name)} {COLON} {value}", name in required_names))
        except Unsatisfiable:
            if name in required_names:
                raise

    # The standard allows any other property, but an author who lists some does not want a model to invent more.
    asks_for_more = any(alternative.all("additionalProperties") + alternative.all("unevaluatedProperties"))
    is_open = asks_for_more or not alternative.all("properties") or least > len(members)
    unlisted = None
    if choices is None:
        unlisted = _unlisted_member(grammar, alternative, [*names, *sorted(forbidden)], is_open=is_open)
    body = _all_members(grammar.lark, members, unlisted, least, most)
    if body is None:
        raise Unsatisfiable(alternative.place, "no object has as many properties, or as few, as are asked for")
    return f"{OPEN_OBJECT} {body} {CLOSE_OBJECT}"
