"""The tools that a model may call, from what callers give: OpenAI's definitions and typed functions."""

import inspect
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from prism.errors import RejectedInput
from prism.schemas import Schema, bounded_json, schema_of_type

MAX_TOOLS = 128
_NAME = re.compile("[A-Za-z0-9_./:-]{1,128}")  # OpenAI's rule, widened for the names that MCP servers give

GivenTool: TypeAlias = Mapping[str, Any] | Callable[..., Any]
"""An OpenAI definition, its `function` part alone, or a Python function whose parameters have types."""


class _Function(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class _Definition(msgspec.Struct, forbid_unknown_fields=True):
    function: _Function
    type: Literal["function"] = "function"


_decoder = msgspec.json.Decoder(_Definition, float_hook=Decimal)


class Tool(msgspec.Struct, frozen=True, dict=True):
    """A checked tool."""

    name: str
    strict: bool | None
    definition: str
    """OpenAI's form as JSON. That keeps the order of its keys, which templates show, and numbers of any size."""

    @cached_property
    def parameters(self) -> Schema | None:
        """The JSON Schema of its arguments, with decimals in place of floats."""
        return _decoder.decode(self.definition).function.parameters


def _definition_of_function(function: Callable[..., Any]) -> Schema:
    from docstring_parser import parse  # only here, to keep `import prism` quick

    name = getattr(function, "__name__", repr(function))
    docstring = parse(inspect.getdoc(function) or "")
    descriptions = {parameter.arg_name: parameter.description for parameter in docstring.params}
    hints = typing.get_type_hints(function, include_extras=True)
    fields: list[Any] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"{name}'s parameter {parameter.name} cannot be passed by name")
        if parameter.name not in hints:
            raise TypeError(f"{name}'s parameter {parameter.name} has no type")
        description = msgspec.Meta(description=descriptions.get(parameter.name))
        kind: Any = Annotated[hints[parameter.name], description]
        if parameter.default is parameter.empty:
            fields.append((parameter.name, kind))
        else:
            fields.append((parameter.name, kind, parameter.default))
    parameters = schema_of_type(msgspec.defstruct("_Arguments", fields, kw_only=True))
    del parameters["title"]
    described = {"name": name, "description": (docstring.description or "").strip(), "parameters": parameters}
    return {"type": "function", "function": described}


def _definition(tool: GivenTool) -> Schema:
    if callable(tool):
        return _definition_of_function(tool)
    if not isinstance(tool, Mapping):
        raise TypeError(f"a tool is a definition or a function, not a {type(tool).__name__}")
    is_wrapped = "function" in tool or "type" in tool
    return dict(tool) if is_wrapped else {"type": "function", "function": dict(tool)}


def _checked(definition: msgspec.Raw, index: int) -> Tool:
    try:
        function = _decoder.decode(definition).function
    except msgspec.ValidationError as error:
        raise RejectedInput(f"tools are not valid: in tool {index}: {error}", "tools") from None
    if not _NAME.fullmatch(function.name):
        reason = f"a tool cannot be named {function.name!r:.140}: a name has up to 128 letters, digits and _ - . / :"
        raise RejectedInput(reason, "tools")
    return Tool(function.name, function.strict, bytes(definition).decode())


def as_tools(given: Sequence[GivenTool]) -> list[Tool]:
    """The caller's tools, checked. Raises `RejectedInput`."""
    if isinstance(given, str) or not isinstance(given, Sequence) or len(given) > MAX_TOOLS:
        raise RejectedInput(f"tools must be a list of at most {MAX_TOOLS} definitions or functions", "tools")
    try:
        text = bounded_json([_definition(tool) for tool in given], "tools")  # the limits are on all of them together
    except (TypeError, NameError, ValueError) as error:
        raise RejectedInput(f"tools are not valid: {error}", "tools") from None
    tools: dict[str, Tool] = {}
    for index, definition in enumerate(msgspec.json.decode(text, type=list[msgspec.Raw])):
        tool = _checked(definition, index)
        if tool.name in tools:
            raise RejectedInput(f"tools has two named {tool.name}", "tools")
        tools[tool.name] = tool
    return list(tools.values())
