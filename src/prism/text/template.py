"""Render the chat template that the model file carries, in jinja2's sandbox and as transformers does."""

import hashlib
import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from prism.errors import ModelError, PrismError, RejectedInput
from prism.messages import Message, Prompt
from prism.text.calls.json_style import JsonCalls
from prism.text.calls.llama_style import LlamaCalls
from prism.text.calls.styles import one_call_each, spelled_out, style_of
from prism.text.literals import decoded, normalised
from prism.text.reasoning import CHANNEL, THINK
from prism.text.tokenizer import Tokenizer

MAX_RENDERED_CHARACTERS = 32 << 20
_MAX_INTEGER_BITS = 4096


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012  (jinja2 declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    # One such operation can run for hours where no signal reaches it, even while the template is being compiled.
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise OverflowError("an integer grew too large")
        return super().call_binop(context, operator, left, right)


def _refuse(reason: str) -> NoReturn:
    raise RejectedInput(f"the model's chat template refuses this conversation: {reason}")


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {escape(key): _escaped(item, escape) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item, escape) for item in value]
    return escape(value) if isinstance(value, str) else value


def _as_mapping(arguments: str) -> object:
    """Templates drop or mangle anything else. A cut-off call is closed, and what is still no object is wrapped."""
    if not isinstance(value := decoded(arguments or "{}"), dict):
        value = decoded(normalised(arguments, close=True))
    return value if isinstance(value, dict) else {"arguments": arguments}


def _as_templates_expect(message: Message) -> Message:
    content = message["content"] or ""
    shaped: Message = message | {
        "role": "system" if message["role"] == "developer" else message["role"],
        "content": content if isinstance(content, str) else "".join(part["text"] for part in content),
    }
    if "tool_calls" in message:
        shaped["tool_calls"] = [call | {"function": dict(call["function"])} for call in message["tool_calls"]]
        for call in shaped["tool_calls"]:
            call["function"]["arguments"] = _as_mapping(call["function"]["arguments"])
    return shaped


class ChatTemplate:
    def __init__(self, source: str | None, tokenizer: Tokenizer) -> None:
        self._source, self._tokenizer = source or "", tokenizer
        self.fingerprint = hashlib.sha256(self._source.encode()).hexdigest()
        self._own_style = style_of(self._source)
        self.style = self._own_style or JsonCalls
        self.markers = CHANNEL if CHANNEL.closer in self._source else THINK
        self.reasons = any(marker in self._source for marker in (self.markers.opener, self.markers.closer))
        self.reasons |= self.markers.closer in tokenizer.marker_ids
        self._compiled: jinja2.Template | None = None

    def compile(self) -> jinja2.Template:
        """Like rendering, this runs code from the model file, so callers bound its time and memory."""
        if not self._source:
            raise RejectedInput("this model has no chat template, so it can only continue text: use `complete`")
        if self._compiled is None:
            sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
            sandbox.filters["tojson"] = _to_json
            tokenizer = self._tokenizer
            names: dict[str, Any] = {
                "raise_exception": _refuse,
                "strftime_now": lambda form: datetime.now().strftime(form),
            }
            for name, token in (("bos_token", tokenizer.start), ("eos_token", tokenizer.end)):
                names[name] = "" if token is None else tokenizer.tokens[token]
            self._compiled = sandbox.from_string(self._source, names)
        return self._compiled

    def _variables(self, messages: list[Message], tools: str) -> dict[str, Any]:
        escape = self._tokenizer.markers.escape
        try:
            messages = [_escaped(_as_templates_expect(message), escape) for message in messages]
        except RecursionError:
            raise RejectedInput("a tool call's arguments are nested too deeply") from None
        definitions = _escaped(msgspec.json.decode(tools or "[]"), escape)
        if self._own_style is None and (tools or any("tool_calls" in message for message in messages)):
            return {"messages": spelled_out(messages, definitions), "tools": None}
        return {
            "messages": one_call_each(messages) if self.style is LlamaCalls else messages,
            "tools": definitions or None,
        }

    def render(self, prompt: Prompt) -> str:
        """The prompt for the assistant's next message, for `Tokenizer.encode_marked`."""
        think = prompt.think
        if think and not self.reasons:
            raise RejectedInput("think cannot be turned on: this model does not reason", "think")
        variables = _escaped(prompt.template_options, self._tokenizer.markers.escape)
        variables |= self._variables(prompt.messages, prompt.tools)
        text = self._run(variables if think is None else variables | {"enable_thinking": think})
        if think is False and text.rstrip().endswith(self.markers.opener):  # the template has no switch
            return text + self.markers.ending
        return text

    def _run(self, variables: dict[str, Any]) -> str:
        pieces, length = [], 0
        try:
            for piece in self.compile().generate(variables, add_generation_prompt=True):
                pieces.append(piece)
                if (length := length + len(piece)) > MAX_RENDERED_CHARACTERS:
                    raise OverflowError(f"it wrote more than {MAX_RENDERED_CHARACTERS} characters")
        except PrismError:
            raise
        except Exception as error:
            raise ModelError(f"the model's chat template failed: {type(error).__name__}: {error}") from None
        return "".join(pieces)
