"""The body of a request to `/v1/chat/completions`."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from prism.messages import MAX_MESSAGES
from prism.options.calls import MAX_ALTERNATIVES, CallOptions
from prism.serve.fields import Natural, agreed_value, clamp_count
from prism.serve.openai.messages import RequestMessage
from prism.serve.openai.shared_request import SharedRequest
from prism.serve.openai.tools import FunctionChoice, FunctionDefinition, FunctionTool, ToolChoice, tool_options
from prism.serve.refusals import Refusal

_REASONING_BUDGETS = {"minimal": 128, "low": 512, "medium": 2048}


class ChatRequest(SharedRequest, kw_only=True):  # type: ignore[call-arg]
    """A conversation to answer."""

    messages: Annotated[list[RequestMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    """The conversation so far."""
    tools: list[FunctionTool] | None = None
    """The tools that the model may call."""
    tool_choice: ToolChoice | None = None
    """Whether the model may or must call a tool, and which."""
    parallel_tool_calls: bool | None = None
    """False allows at most one call."""
    functions: list[FunctionDefinition] | None = None
    """It is the older form of `tools`, and gets the older form of reply."""
    function_call: FunctionChoice | None = None
    """It is the older form of `tool_choice`."""
    logprobs: bool | None = None
    """Whether the reply gives each token's log-probability."""
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)] | None = None
    """How many of the likeliest alternatives it gives as well."""
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    """The chat template gets it as a variable, and the lower efforts set a budget for reasoning."""
    think: bool | Natural | None = None
    """It turns reasoning on or off, or limits it to this many tokens."""
    enable_thinking: bool | None = None
    """It is another name for `think` as a switch."""
    thinking_token_budget: Natural | None = None
    """It is another name for `think` as a budget."""
    chat_template_kwargs: dict[str, Any] | None = None
    """More variables for the chat template."""
    continue_final_message: bool | None = None
    """Whether the reply continues the last message, which must be the assistant's."""
    add_generation_prompt: bool | None = None
    """If it is given, it must be the opposite of `continue_final_message`."""

    def call_options(self, *, model_reasons: bool) -> CallOptions:
        """Return the options of the model call, or raise a `Refusal`."""
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        options = self.shared_options(default_max_tokens=None) | self._tool_options()
        options["think"] = self._think(model_reasons)
        options["template_options"] = self._template_options()
        options["continue_final_message"] = self._continues_final_message()
        if self.logprobs:
            options["logprobs"] = self.top_logprobs or True
        return options

    def _tool_options(self) -> CallOptions:
        if self.functions and self.tools:
            raise Refusal(400, "functions is the older form of tools; send only one of them", "functions")
        if self.function_call and self.tool_choice:
            raise Refusal(400, "function_call is the older form of tool_choice; send only one of them", "function_call")
        choice = self.tool_choice or self.function_call
        if self.functions:
            return tool_options(self.functions, choice, parallel=False)  # their reply has room for one call
        return tool_options([tool.function for tool in self.tools or []], choice, self.parallel_tool_calls)

    def _think(self, model_reasons: bool) -> bool | int | None:
        # An effort is only an upper limit, which a model that never reasons already keeps to.
        effort = self.reasoning_effort if model_reasons else None
        is_on = self._is_reasoning_on(effort)
        think_budget = None if isinstance(self.think, bool) else self.think
        budget = agreed_value({"think": think_budget, "thinking_token_budget": self.thinking_token_budget})
        if budget is not None and is_on is not False:
            return clamp_count(budget)
        if effort in _REASONING_BUDGETS:
            return _REASONING_BUDGETS[effort]
        return is_on

    def _is_reasoning_on(self, effort: str | None) -> bool | None:
        """None leaves it to the chat template."""
        template_switch = (self.chat_template_kwargs or {}).get("enable_thinking")
        if not isinstance(template_switch, bool | None):
            raise Refusal(400, "chat_template_kwargs.enable_thinking must be true or false", "chat_template_kwargs")
        switches = {
            "think": None if self.think is None else bool(self.think),
            "enable_thinking": self.enable_thinking,
            "chat_template_kwargs": template_switch,
            "reasoning_effort": None if effort is None else effort != "none",
        }
        is_on: bool | None = agreed_value(switches)
        return is_on

    def _template_options(self) -> dict[str, Any]:
        variables = {name: value for name, value in (self.chat_template_kwargs or {}).items() if value is not None}
        variables.pop("enable_thinking", None)  # it has become `think`
        if self.reasoning_effort:
            variables["reasoning_effort"] = agreed_value(
                {"reasoning_effort": self.reasoning_effort, "chat_template_kwargs": variables.get("reasoning_effort")}
            )
        return variables

    def _continues_final_message(self) -> bool:
        switches = {"continue_final_message": self.continue_final_message, "prefix": self.messages[-1].prefix}
        continues = bool(agreed_value(switches))
        if continues and self.add_generation_prompt:
            message = "add_generation_prompt starts a new message, so it cannot be true with continue_final_message"
            raise Refusal(400, message, "add_generation_prompt")
        if not continues and self.add_generation_prompt is False:
            message = "add_generation_prompt can be false only with continue_final_message"
            raise Refusal(400, message, "add_generation_prompt", "unsupported_parameter")
        return continues
