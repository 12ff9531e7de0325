"""Run a chat template in jinja2's sandbox, with the filters and functions that transformers gives one."""

import traceback
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from prism.errors import ModelError, PrismError, RejectedInput
from prism.text.exact_json import encoded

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


class _RefusalError(Exception):
    """The template called `raise_exception`."""


def _refuse(reason: str) -> NoReturn:
    raise _RefusalError(reason)


def _failure(error: Exception) -> ModelError:
    """What went wrong, and in which line of the template."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == "<template>"]
    if isinstance(error, jinja2.TemplateSyntaxError):
        lines = [error.lineno]
    place = f" in line {lines[-1]}" if lines else ""
    return ModelError(f"the chat template failed{place}: {type(error).__name__}: {error}")


class SandboxedTemplate:
    """Compiling and rendering both run the template's code, so callers bound their time and memory."""

    def __init__(self, source: str, constants: dict[str, str]) -> None:
        self._source = source
        self._constants = constants
        self._compiled: jinja2.Template | None = None

    def compile(self) -> jinja2.Template:
        """Compile the source, once. This raises jinja2's own errors."""
        if self._compiled is None:
            sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
            sandbox.filters["tojson"] = encoded
            functions = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
            self._compiled = sandbox.from_string(self._source, {**functions, **self._constants})
        return self._compiled

    def attempt(self, variables: dict[str, Any]) -> str | PrismError:
        """The text, or the template's own error. An error from the caller's bounds is raised, not returned."""
        pieces = []
        length = 0
        try:
            for piece in self.compile().generate(variables):
                pieces.append(piece)
                if (length := length + len(piece)) > MAX_RENDERED_CHARACTERS:
                    raise OverflowError(f"it wrote more than {MAX_RENDERED_CHARACTERS} characters")
        except PrismError:
            raise
        except _RefusalError as refusal:
            return RejectedInput(f"the chat template refuses this conversation: {refusal}")
        except Exception as error:
            return _failure(error)
        return "".join(pieces)
