"""JSON Schemas and tool definitions, from what callers give: mappings, types and typed functions."""

import inspect
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import inspect as types

from prism.errors import RejectedInput
from prism.messages import well_formed_texts

Schema: TypeAlias = dict[str, Any]
Tool: TypeAlias = Mapping[str, Any] | Callable[..., Any]

MAX_SCHEMA_BYTES = 256 << 10  # also of a regular expression, a grammar, or all tools together
MAX_SCHEMA_DEPTH = 48
MAX_TOOLS = 128

_TOOL_NAME = re.compile("[A-Za-z0-9_./:-]{1,128}")  # OpenAI's rule, widened for the names that MCP servers give
_DAY = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,6})?"
_OFFSET = r"(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_ZONES = {True: _OFFSET, False: "", None: f"{_OFFSET}?"}
_PATTERNS: dict[type, str] = {
    types.DecimalType: r"-?[0-9]+(\.[0-9]+)?",
    types.TimeDeltaType: r"P([0-9]{1,6}D|([0-9]{1,6}D)?T([0-9]{1,6}H)?([0-9]{1,6}M)?[0-9]{1,6}S)",
    types.BytesType: r"([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
}

_encoder = msgspec.json.Encoder(decimal_format="number")


class Function(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Definition(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    function: Function
    type: Literal["function"] = "function"


def _narrow(schema: Any, kind: types.Type, definitions: Schema, seen: set[str]) -> None:
    """Make msgspec's schema of a type enforceable, and allow only what the type can hold."""
    if not isinstance(schema, dict):
        return
    if isinstance(kind, types.Metadata | types.UnionType):
        for inner in kind.types if isinstance(kind, types.UnionType) else [kind.type]:
            _narrow(schema, inner, definitions, seen)
        return
    for option in schema.get("anyOf", ()):
        _narrow(option, kind, definitions, seen)
    name, shape = schema.get("$ref", "").rpartition("/")[2], schema.get("type")
    if name and name not in seen and hasattr(kind, "fields"):
        members, fields = definitions[name], kind.fields
        if members["title"].partition("[")[0] == kind.cls.__name__.partition("[")[0]:  # type: ignore[attr-defined]
            seen.add(name)
            if "properties" in members:
                members["additionalProperties"] = False
            listed = [members["properties"][field.encode_name] for field in fields] if "properties" in members else []
            for member, field in zip(listed or members.get("prefixItems", [])[-len(fields) :], fields, strict=False):
                _narrow(member, field.type, definitions, seen)
    elif shape == "string" and isinstance(kind, types.DateTimeType | types.TimeType) and "format" not in schema:
        schema["pattern"] = f"^{f'{_DAY}T' * isinstance(kind, types.DateTimeType)}{_CLOCK}{_ZONES[kind.tz]}$"
    elif shape == "string" and type(kind) in _PATTERNS:
        schema.pop("format", None)
        schema["pattern"] = f"^{_PATTERNS[type(kind)]}$"
    elif shape == "array" and isinstance(kind, types.CollectionType):
        if not kind.min_length:  # a set drops repeats itself, which matters only if it must not be too small
            schema.pop("uniqueItems", None)
        _narrow(schema.get("items"), kind.item_type, definitions, seen)
    elif shape == "array" and isinstance(kind, types.TupleType):
        for member, inner in zip(schema.get("prefixItems", ()), kind.item_types, strict=False):
            _narrow(member, inner, definitions, seen)
    elif shape == "object" and isinstance(kind, types.DictType):
        _narrow(values := schema.get("additionalProperties", True), kind.value_type, definitions, seen)
        if isinstance(kind.key_type, types.IntType):
            schema |= {"patternProperties": {"^(0|-?[1-9][0-9]{0,17})$": values}, "additionalProperties": False}


def _of_type(kind: Any) -> Schema:
    """With the outermost class written in place, since templates show a tool's parameters only so."""
    schema = msgspec.json.schema(kind)
    definitions = schema.get("$defs", {})
    _narrow(schema, types.type_info(kind), definitions, set())
    if reference := schema.pop("$ref", None):
        is_recursive = f'"{reference}"'.encode() in msgspec.json.encode(definitions)
        name = reference.rpartition("/")[2]
        schema = (definitions[name] if is_recursive else definitions.pop(name)) | schema
    return {key: value for key, value in schema.items() if key != "$defs" or value}


def _of_function(function: Callable[..., Any]) -> Schema:
    from docstring_parser import parse  # only here, to keep `import prism` quick

    name, manual = getattr(function, "__name__", repr(function)), parse(inspect.getdoc(function) or "")
    notes = {parameter.arg_name: parameter.description for parameter in manual.params}
    hints = typing.get_type_hints(function, include_extras=True)
    fields: list[Any] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"{name}'s parameter {parameter.name} cannot be passed by name")
        if parameter.name not in hints:
            raise TypeError(f"{name}'s parameter {parameter.name} has no type")
        kind = Annotated[hints[parameter.name], msgspec.Meta(description=notes.get(parameter.name))]  # type: ignore[valid-type,name-defined]
        fields.append((parameter.name, kind, *[parameter.default] * (parameter.default is not parameter.empty)))
    parameters = _of_type(msgspec.defstruct("_Arguments", fields, kw_only=True))
    del parameters["title"]
    described = {"name": name, "description": (manual.description or "").strip(), "parameters": parameters}
    return {"type": "function", "function": described}


def _as_text(value: object, option: str) -> str:
    """JSON within the limits. They are checked level by level, so a cycle or a huge value is refused quickly."""
    level, room = [value], MAX_SCHEMA_BYTES
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if (room := room - sum(map(len, containers))) < 0:
            break
        level = [item for items in containers for item in (items.values() if isinstance(items, dict) else items)]
    if room >= 0 and level:
        raise RejectedInput(f"{option} cannot be nested more than {MAX_SCHEMA_DEPTH} deep", option)
    if room < 0 or len(text := _encoder.encode(well_formed_texts(value, MAX_SCHEMA_DEPTH + 1))) > MAX_SCHEMA_BYTES:
        raise RejectedInput(f"{option} cannot take more than {MAX_SCHEMA_BYTES} bytes as JSON", option)
    return text.decode()


def schema_text(schema: Any) -> str:
    try:
        if isinstance(schema, str):
            raise TypeError("it is text")
        return _as_text(dict(schema) if isinstance(schema, Mapping) else _of_type(schema), "schema")
    except (TypeError, NameError, ValueError) as error:
        reason = f"schema must be a JSON Schema as a mapping, or a type that msgspec can decode: {error}"
        raise RejectedInput(reason, "schema") from None


def _definition(tool: Tool) -> Schema:
    if callable(tool):
        return _of_function(tool)
    if not isinstance(tool, Mapping):
        raise TypeError(f"a tool is a definition or a function, not a {type(tool).__name__}")
    return dict(tool) if "function" in tool or "type" in tool else {"type": "function", "function": dict(tool)}


def tools_text(tools: Sequence[Tool]) -> str:
    """OpenAI-shaped definitions as JSON, with their keys in the caller's order, which templates show."""
    if isinstance(tools, str) or not isinstance(tools, Sequence) or len(tools) > MAX_TOOLS:
        raise RejectedInput(f"tools must be a list of at most {MAX_TOOLS} definitions or functions", "tools")
    try:
        text = _as_text([_definition(tool) for tool in tools], "tools")
        names = [function.name for function in functions(text)]
    except (TypeError, NameError, ValueError) as error:
        raise RejectedInput(f"tools are not valid: {error}", "tools") from None
    for name in names:
        if not _TOOL_NAME.fullmatch(name):
            reason = f"a tool cannot be named {name!r:.140}: a name has up to 128 letters, digits and _ - . / :"
            raise RejectedInput(reason, "tools")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise RejectedInput(f"tools has two named {repeated[0]}", "tools")
    return text


def functions(tools: str, *, exact: bool = False) -> list[Function]:
    """The tools that `tools_text` wrote. With `exact`, their schemas hold decimals in place of floats."""
    decoder = msgspec.json.Decoder(list[Definition], float_hook=Decimal if exact else None)
    return [tool.function for tool in decoder.decode(tools or "[]")]
