"""Rewrite a schema of any draft in one form, which the grammar and the validator then both read.

That form is draft 2020-12 with only the keywords that limit a value. Every `$ref` names an entry of the root's `$defs`,
and each schema's `$comment` says where it stood, for error messages.
"""

from collections import deque
from typing import Any
from urllib.parse import unquote, urljoin

from prism.schemas import Schema
from prism.text.json_schema.patterns import UnknownSyntax, parse
from prism.text.json_schema.validation import BadSchema, validator_for

_ONE_SCHEMA = {
    *("items", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("not", "if", "then", "else"),
}
_LIST_OF_SCHEMAS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAP_OF_SCHEMAS = {"properties", "patternProperties", "dependentSchemas"}
_PLAIN = {
    *("type", "enum", "const"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "format"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    *("required", "minProperties", "maxProperties", "dependentRequired"),
}
_REFERENCES = {"$ref", "$dynamicRef", "$recursiveRef"}
_DATA = {"enum", "const", "default", "examples"}
_BASE = "https://schema.invalid/"  # only a name, against which relative ones are resolved


def _upgraded(schema: Schema) -> Schema:
    """With the spellings of older drafts replaced."""
    schema = {key: value for key, value in schema.items() if value is not None or key == "const"}
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.get("additionalItems", True)
    for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    if isinstance(schema.get("dependencies"), dict):
        for name, dependency in schema["dependencies"].items():
            keyword = "dependentRequired" if isinstance(dependency, list) else "dependentSchemas"
            schema[keyword] = schema.get(keyword, {}) | {name: dependency}
    required = schema.get("required")
    if isinstance(required, list) and all(isinstance(name, str) for name in required):
        schema["required"] = list(dict.fromkeys(required))
    return schema


def pointed_to(value: Any, pointer: str) -> Any:
    """The part of a value that a JSON Pointer names, as a URI's fragment spells one."""
    for step in unquote(pointer).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        value = value[int(key) if isinstance(value, list) else key]
    return value


def _base_within(schema: Schema, base: str) -> str:
    identifier = schema.get("$id", schema.get("id"))
    return urljoin(base, identifier.partition("#")[0]) if isinstance(identifier, str) else base


def _named_parts(root: Schema) -> dict[str, tuple[Schema, str]]:
    """Each part that has an `$id` or an anchor, by its address, with the base of the references in it."""
    named = {_BASE: (root, _BASE)}
    pending: list[tuple[Any, str]] = [(root, _BASE)]
    while pending:
        value, outer = pending.pop()
        if isinstance(value, list):
            pending += [(item, outer) for item in value]
        elif isinstance(value, dict):
            base = _base_within(value, outer)
            named.setdefault(base, (value, outer))
            for key in ("$anchor", "$dynamicAnchor", "$id", "id"):
                if isinstance(anchor := value.get(key), str):
                    named.setdefault(f"{base}#{anchor.removeprefix('#')}", (value, outer))
            pending += [(item, base) for key, item in value.items() if key not in _DATA]
    return named


class _Normaliser:
    def __init__(self, root: Schema, *, lenient: bool) -> None:
        self._root = root
        self._lenient = lenient
        self._named = _named_parts(root)
        self._definition_names: dict[int, str] = {}
        self._pending: deque[tuple[str, Any, str, str]] = deque()  # a name, its schema, its base and its place

    def whole(self) -> Schema:
        root: Schema = self._schema(self._root, _BASE, "#")
        definitions = {}
        while self._pending:  # not by recursion, since a chain of references may be thousands long
            name, schema, base, place = self._pending.popleft()
            definitions[name] = self._schema(schema, base, place)
        return root | {"$defs": definitions}

    def _schema(self, schema: Any, base: str, place: str) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise BadSchema(place, f"{schema!r:.60} is not a schema, which is an object or a boolean")
        base = _base_within(schema, base)
        result: Schema = {"$comment": place}
        for key, value in _upgraded(schema).items():
            inner = f"{place}/{key}"
            if key in _ONE_SCHEMA:
                result[key] = self._schema(value, base, inner)
            elif key in _LIST_OF_SCHEMAS and isinstance(value, list):
                if value or key != "prefixItems":
                    result[key] = [self._schema(item, base, f"{inner}/{index}") for index, item in enumerate(value)]
            elif key in _MAP_OF_SCHEMAS and isinstance(value, dict):
                result[key] = {name: self._schema(item, base, f"{inner}/{name}") for name, item in value.items()}
            elif key in _REFERENCES:
                result["$ref"] = self._reference(value, base, place)
            elif key == "pattern":
                result[key] = self._pattern(value, place)
            elif key in _PLAIN | _LIST_OF_SCHEMAS | _MAP_OF_SCHEMAS:  # the validator refuses a value of the wrong type
                result[key] = value
        if isinstance(by_pattern := result.get("patternProperties"), dict):
            result["patternProperties"] = {self._pattern(key, place): item for key, item in by_pattern.items()}
        return result

    def _pattern(self, pattern: Any, place: str) -> Any:
        try:
            spelled = parse(pattern).source if isinstance(pattern, str) else pattern
        except UnknownSyntax:  # the validator may know it all the same
            spelled = pattern
        try:
            validator_for({"pattern": spelled})
        except BadSchema:
            if self._lenient:
                return ""
            raise BadSchema(place, f"the pattern {pattern!r:.200} is not a valid regular expression") from None
        return spelled

    def _reference(self, reference: Any, base: str, place: str) -> str:
        try:
            target, target_base = self._resolve(reference, base)
        except (LookupError, TypeError, ValueError):
            cause = f"the $ref {reference!r:.200} names nothing in this schema, and other documents are not fetched"
            raise BadSchema(place, cause) from None
        if id(target) not in self._definition_names:
            name = self._definition_names[id(target)] = f"d{len(self._definition_names)}"
            self._pending.append((name, target, target_base, reference))
        return f"#/$defs/{self._definition_names[id(target)]}"

    def _resolve(self, reference: str, base: str) -> tuple[Any, str]:
        document, _, fragment = str.partition(reference, "#")
        address = urljoin(base, document)
        if fragment and not fragment.startswith("/"):
            return self._named[f"{address}#{fragment}"]
        document_root, outer = self._named[address]
        return pointed_to(document_root, fragment), address if fragment else outer


def normalised(schema: Schema, *, lenient: bool = False) -> Schema:
    """The schema in normal form. Raises `BadSchema`. With `lenient`, a pattern that cannot be read allows any text."""
    return _Normaliser(schema, lenient=lenient).whole()
