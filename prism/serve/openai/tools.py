"""The tools of a chat request and the choice among them, in OpenAI's present and older forms."""

from typing import Any, Literal, TypeAlias

import msgspec

from prism.options.calls import CallOptions
from prism.serve.bodies import with_exact_numbers
from prism.serve.refusals import Refusal


class Function(msgspec.Struct, omit_defaults=True):
    """A function that the model may call. `parameters` is a JSON Schema."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(msgspec.Struct):
    """OpenAI's other kind of tool, `custom`, takes free text, for which chat templates have no form."""

    type: Literal["function"]
    function: Function


class FunctionName(msgspec.Struct):
    """One of the request's functions."""

    name: str


class NamedTool(msgspec.Struct, tag="function"):
    """One of the request's tools."""

    function: FunctionName


class AllowedTools(msgspec.Struct):
    """The tools that may be called, and whether one must be."""

    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedChoice(msgspec.Struct, tag="allowed_tools"):
    """A `tool_choice` that keeps the model to some of the tools."""

    allowed_tools: AllowedTools


ToolChoice: TypeAlias = Literal["none", "auto", "required"] | NamedTool | AllowedChoice
FunctionChoice: TypeAlias = Literal["none", "auto"] | FunctionName


def _only(allowed: AllowedTools, functions: list[Function]) -> list[Function]:
    names = {tool.function.name for tool in allowed.tools}
    if unknown := names - {function.name for function in functions}:
        raise Refusal(400, f"tool_choice allows {min(unknown)!r:.200}, which is not one of the tools", "tool_choice")
    kept = [function for function in functions if function.name in names]
    if allowed.mode == "auto" and len(kept) < len(functions):
        # Earlier turns may show the others, and only a strict tool makes the grammar hold a call to the listed names.
        return [msgspec.structs.replace(one, strict=True) if one.strict is None else one for one in kept]
    return kept


def tool_options(
    functions: list[Function], choice: ToolChoice | FunctionChoice | None, parallel: bool | None
) -> CallOptions:
    """The options of a call that offers these functions."""
    if isinstance(choice, AllowedChoice):
        functions = _only(choice.allowed_tools, functions)
        choice = choice.allowed_tools.mode
    if isinstance(choice, FunctionName):
        choice = NamedTool(choice)
    tools = [Tool("function", function) for function in functions]
    return CallOptions(
        tools=with_exact_numbers(tools) or None,
        tool_choice=msgspec.to_builtins(choice),
        parallel_tool_calls=parallel,
    )
