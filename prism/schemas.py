"""JSON Schemas, from what callers give: mappings, and types that msgspec can decode."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import msgspec
from msgspec import inspect as types

from prism.errors import RejectedInput
from prism.unicode import well_formed_texts

Schema: TypeAlias = dict[str, Any]

MAX_SCHEMA_BYTES = 256 << 10  # also of a regular expression, a grammar, or all tools together
MAX_SCHEMA_DEPTH = 48

_DAY = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,6})?"
_OFFSET = r"(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_ZONES = {True: _OFFSET, False: "", None: f"{_OFFSET}?"}  # by whether the type demands a time zone
_INTEGER_KEY = "^(0|-?[1-9][0-9]{0,17})$"
_PATTERNS: dict[type, str] = {
    types.DecimalType: r"-?[0-9]+(\.[0-9]+)?",
    types.TimeDeltaType: r"P([0-9]{1,6}D|([0-9]{1,6}D)?T([0-9]{1,6}H)?([0-9]{1,6}M)?[0-9]{1,6}S)",
    types.BytesType: r"([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
}

exact_encoder = msgspec.json.Encoder(decimal_format="number")
"""Writes a `Decimal` as a JSON number with all its digits."""


def _narrow_string(schema: Schema, kind: types.Type) -> None:
    if isinstance(kind, types.DateTimeType | types.TimeType) and "format" not in schema:
        day = f"{_DAY}T" if isinstance(kind, types.DateTimeType) else ""
        schema["pattern"] = f"^{day}{_CLOCK}{_ZONES[kind.tz]}$"
    elif type(kind) in _PATTERNS:
        schema.pop("format", None)
        schema["pattern"] = f"^{_PATTERNS[type(kind)]}$"


class _Narrower:
    """msgspec's schema of a type allows some values that the type cannot hold. This rules them out, in place."""

    def __init__(self, definitions: Schema) -> None:
        self._definitions = definitions
        self._narrowed: set[str] = set()

    def narrow(self, schema: Any, kind: types.Type) -> None:
        if not isinstance(schema, dict):
            return
        if isinstance(kind, types.Metadata):
            self.narrow(schema, kind.type)
        elif isinstance(kind, types.UnionType):
            for member in kind.types:
                self.narrow(schema, member)
        elif "anyOf" in schema:
            for branch in schema["anyOf"]:
                self.narrow(branch, kind)
        elif "$ref" in schema and hasattr(kind, "fields"):
            self._narrow_class(schema["$ref"].rpartition("/")[2], kind)
        elif schema.get("type") == "string":
            _narrow_string(schema, kind)
        elif schema.get("type") == "array":
            self._narrow_array(schema, kind)
        elif schema.get("type") == "object" and isinstance(kind, types.DictType):
            self._narrow_dict(schema, kind)

    def _narrow_class(self, name: str, kind: Any) -> None:
        schema = self._definitions[name]
        # In a union, each class is tried on every branch.
        is_its_schema = schema["title"].partition("[")[0] == kind.cls.__name__.partition("[")[0]
        if name in self._narrowed or not is_its_schema:
            return
        self._narrowed.add(name)
        if "properties" in schema:
            schema["additionalProperties"] = False
            members = [schema["properties"][field.encode_name] for field in kind.fields]
        else:  # it is written as an array, perhaps after a tag
            members = schema.get("prefixItems", [])[-len(kind.fields) :]
        for member, field in zip(members, kind.fields, strict=False):
            self.narrow(member, field.type)

    def _narrow_array(self, schema: Schema, kind: types.Type) -> None:
        if isinstance(kind, types.CollectionType):
            if not kind.min_length:  # a set drops repeats itself, which matters only if it must not be too small
                schema.pop("uniqueItems", None)
            self.narrow(schema.get("items"), kind.item_type)
        elif isinstance(kind, types.TupleType):
            for member, item_type in zip(schema.get("prefixItems", ()), kind.item_types, strict=False):
                self.narrow(member, item_type)

    def _narrow_dict(self, schema: Schema, kind: types.DictType) -> None:
        values = schema.get("additionalProperties", True)
        self.narrow(values, kind.value_type)
        if isinstance(kind.key_type, types.IntType):
            schema["patternProperties"] = {_INTEGER_KEY: values}
            schema["additionalProperties"] = False


def schema_of_type(kind: Any) -> Schema:
    """With the outermost class written in place, since templates show a tool's parameters only so."""
    schema = msgspec.json.schema(kind)
    definitions = schema.get("$defs", {})
    _Narrower(definitions).narrow(schema, types.type_info(kind))
    if reference := schema.pop("$ref", None):
        name = reference.rpartition("/")[2]
        is_recursive = f'"{reference}"'.encode() in msgspec.json.encode(definitions)
        outermost = definitions[name] if is_recursive else definitions.pop(name)
        schema = outermost | schema
    if not definitions:
        schema.pop("$defs", None)
    return schema


def bounded_json(value: object, option: str) -> str:
    """JSON within the limits. They are checked level by level, so a cycle or a huge value is refused quickly."""
    too_large = RejectedInput(f"{option} cannot take more than {MAX_SCHEMA_BYTES} bytes as JSON", option)
    level = [value]
    item_count = 0
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        item_count += sum(map(len, containers))
        if item_count > MAX_SCHEMA_BYTES:
            raise too_large
        level = [item for items in containers for item in (items.values() if isinstance(items, dict) else items)]
    if level:
        raise RejectedInput(f"{option} cannot be nested more than {MAX_SCHEMA_DEPTH} deep", option)
    text = exact_encoder.encode(well_formed_texts(value, MAX_SCHEMA_DEPTH + 1))
    if len(text) > MAX_SCHEMA_BYTES:
        raise too_large
    return text.decode()


def schema_text(schema: Any) -> str:
    """The `schema` option as JSON, which holds numbers of any size. Raises `RejectedInput`."""
    try:
        if isinstance(schema, str):
            raise TypeError("it is text")
        return bounded_json(dict(schema) if isinstance(schema, Mapping) else schema_of_type(schema), "schema")
    except (TypeError, NameError, ValueError) as error:
        reason = f"schema must be a JSON Schema as a mapping, or a type that msgspec can decode: {error}"
        raise RejectedInput(reason, "schema") from None
