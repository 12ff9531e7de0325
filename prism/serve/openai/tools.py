"""The tools of a chat request and the choice among them, in OpenAI's present and older forms."""

from typing import Any, Literal, TypeAlias

import msgspec

from prism.options.calls import CallOptions
from prism.serve.bodies import with_exact_numbers
from prism.serve.refusals import Refusal


class FunctionDefinition(msgspec.Struct, omit_defaults=True):
    """A function that the model may call."""

    name: str
    """The name that a call gives."""
    description: str | None = None
    """What it does, for the model to read."""
    parameters: dict[str, Any] | None = None
    """The JSON Schema of its arguments."""
    strict: bool | None = None
    """Whether a grammar holds its arguments to that schema."""


class FunctionTool(msgspec.Struct):
    """A tool that the model may call."""

    type: Literal["function"]
    """OpenAI's other type, `custom`, takes free text, for which chat templates have no form."""
    function: FunctionDefinition
    """What the tool is."""


class FunctionName(msgspec.Struct):
    """One of the request's functions."""

    name: str
    """Its name."""


class NamedTool(msgspec.Struct, tag="function"):
    """One of the request's tools."""

    function: FunctionName
    """Its function."""


class AllowedTools(msgspec.Struct):
    """The tools that may be called, and whether one must be."""

    mode: Literal["auto", "required"]
    """Whether a call is optional or required."""
    tools: list[FunctionTool]
    """The tools, of which only the names are read."""


class AllowedChoice(msgspec.Struct, tag="allowed_tools"):
    """A `tool_choice` that keeps the model to some of the tools."""

    allowed_tools: AllowedTools
    """Which tools those are."""


ToolChoice: TypeAlias = Literal["none", "auto", "required"] | NamedTool | AllowedChoice
FunctionChoice: TypeAlias = Literal["none", "auto"] | FunctionName


def _allowed_functions(allowed: AllowedTools, functions: list[FunctionDefinition]) -> list[FunctionDefinition]:
    names = {tool.function.name for tool in allowed.tools}
    if unknown := names - {function.name for function in functions}:
        raise Refusal(400, f"tool_choice allows {min(unknown)!r:.200}, which is not one of the tools", "tool_choice")
    kept = [function for function in functions if function.name in names]
    if allowed.mode == "auto" and len(kept) < len(functions):
        # Earlier turns may show the others, and only a strict tool makes the grammar hold a call to the listed names.
        return [msgspec.structs.replace(one, strict=True) if one.strict is None else one for one in kept]
    return kept


def tool_options(
    functions: list[FunctionDefinition], choice: ToolChoice | FunctionChoice | None, parallel: bool | None
) -> CallOptions:
    """Return the options of a model call that offers these functions."""
    if isinstance(choice, AllowedChoice):
        functions = _allowed_functions(choice.allowed_tools, functions)
        choice = choice.allowed_tools.mode
    if isinstance(choice, FunctionName):
        choice = NamedTool(choice)
    tools = [FunctionTool("function", function) for function in functions]
    return CallOptions(
        tools=with_exact_numbers(tools) or None,
        tool_choice=msgspec.to_builtins(choice),
        parallel_tool_calls=parallel,
    )
