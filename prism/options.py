"""The options of a call, and the checks on them."""

import numbers
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, TypeVar, cast, get_args

import msgspec
from msgspec import Meta

from prism.errors import RejectedInput
from prism.messages import Prompt, well_formed_texts
from prism.schemas import MAX_SCHEMA_BYTES, Tool, functions, schema_text, tools_text

T = TypeVar("T")

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_ALTERNATIVES = 20
MAX_TEMPLATE_CHARACTERS = 1 << 20
_MOST_TEMPLATE_FILE_CHARACTERS = 16 << 20  # a tokenizer's configuration also lists its added tokens
MOST_GUESSES = 15
_TEMPLATE_VARIABLES = {"messages", "tools", "add_generation_prompt", "enable_thinking", "bos_token", "eos_token"}

Device = Literal["cpu", "cuda", "auto"]
KvCache = Literal["f16", "q8"]
SpeculationMode = Literal["auto", "off", "lookup", "mtp"]
Quant = Literal["BF16", "Q8_0", "Q4_0", "Q1_0", "Q2_0"]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Seconds = Annotated[float, Meta(ge=0)]
_Penalty = Annotated[float, Meta(ge=-100, le=100)]
_Grammar = Annotated[str, Meta(max_length=MAX_SCHEMA_BYTES)]
_Variable = Annotated[str, Meta(pattern=r"\A[A-Za-z]\w{0,63}\Z")]
_StopString = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]


class PromptOptions(TypedDict, total=False):
    """The keywords that change how a prompt becomes tokens."""

    think: bool | int | None
    tools: Sequence[Tool] | None
    template_options: Mapping[str, str | bool | int | float] | None
    continue_final_message: bool | None
    special: bool | None


class CallOptions(PromptOptions, total=False):
    """The keywords of every generating call. `None` means the default. `docs/api.md` explains each."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    timeout: float | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    schema: Any
    strict: bool | None
    regex: str | None
    grammar: str | None
    logprobs: bool | int | None
    logit_bias: Mapping[int, float] | None
    tokens: bool | None
    parse: bool | None
    reuse: bool | None


class Sampling(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How each token is chosen. These defaults apply where the model's metadata has none."""

    temperature: Annotated[float, Meta(ge=0, le=3e38)] = 0.7
    top_k: Count = 40
    top_p: Annotated[float, Meta(gt=0, le=1)] = 0.95
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repeat_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    repeat_last_n: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = 64
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0


class Options(Sampling, frozen=True):
    """A call's options with every default filled in."""

    max_tokens: Count | None = None
    seed: int | None = None
    stop: Annotated[list[_StopString], Meta(max_length=MAX_STOP_STRINGS)] = []
    ignore_eos: bool = False
    timeout: Seconds | None = None
    think: bool | Count | None = None
    tools: str = ""  # as JSON, and empty if nothing can be a call
    tool_choice: Literal["auto", "required"] | tuple[str] = "auto"  # a name is wrapped, since it may be "auto"
    parallel_tool_calls: bool = True
    schema: str | None = None  # as JSON
    strict: bool = True
    regex: _Grammar | None = None
    grammar: _Grammar | None = None
    logprobs: Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)] | None = None
    logit_bias: dict[Count, _Penalty] = {}
    template_options: Annotated[dict[_Variable, str | bool | Count | float], Meta(max_length=64)] = {}
    continue_final_message: bool = False
    special: bool = False
    tokens: bool = False
    parse: bool = False
    reuse: bool = True

    @property
    def must_call(self) -> bool:
        return self.tool_choice != "auto"

    @property
    def forced_tool(self) -> str | None:
        return self.tool_choice[0] if isinstance(self.tool_choice, tuple) else None

    @property
    def has_format(self) -> bool:
        """Whether the content is constrained."""
        return (self.schema, self.regex, self.grammar) != (None, None, None)

    @property
    def is_constrained(self) -> bool:
        return self.has_format or self.must_call or any(function.strict for function in functions(self.tools))

    @property
    def constraint_name(self) -> str:
        """The option that an error about the constraint names."""
        formats = [name for name in ("regex", "grammar", "schema") if getattr(self, name) is not None]
        return formats[0] if formats and not self.must_call else "tools"

    def shape(self, prompt: Prompt) -> Prompt:
        """The prompt with the options that change how it is rendered."""
        if prompt.messages:
            return self._shape_conversation(prompt)
        for option in ("template_options", "continue_final_message"):
            if getattr(self, option):
                raise RejectedInput(f"{option} needs a conversation", option)
        for option in ("tools", "think"):
            if getattr(self, option) and not self.parse:
                reason = f"{option} needs a conversation, or `parse=True` for a prompt made by hand"
                raise RejectedInput(reason, option)
        return msgspec.structs.replace(prompt, special=self.special)

    def _shape_conversation(self, prompt: Prompt) -> Prompt:
        if self.special:
            raise RejectedInput("special is for raw prompts: a message's text never holds control tokens", "special")
        last = prompt.messages[-1]
        if self.continue_final_message and (last["role"] != "assistant" or "tool_calls" in last):
            reason = "continue_final_message needs the last message to be the assistant's, with no tool calls"
            raise RejectedInput(reason, "continue_final_message")
        return Prompt(
            prompt.messages,
            tools=self.tools,
            think=None if self.think is None else bool(self.think),
            template_options=self.template_options,
            continue_final_message=self.continue_final_message,
        )


class Speculation(msgspec.Struct, frozen=True):
    """The supervisor's options of these names. `draft` and `mtp_from` are model specs."""

    speculation: SpeculationMode = "off"
    draft: str | None = None
    mtp_from: str | None = None
    draft_tokens: Annotated[int, Meta(ge=1, le=MOST_GUESSES)] | None = None
    mtp_fixed: bool = False

    def __post_init__(self) -> None:
        if self.draft and (self.mtp_from or self.speculation != "auto"):
            raise RejectedInput("draft goes only with speculation='auto', and not with mtp_from", "draft")
        for name in ("mtp_from", "mtp_fixed"):
            if getattr(self, name) and self.speculation in ("off", "lookup"):
                raise RejectedInput(f"{name} cannot be used with speculation={self.speculation!r}", name)


class _TemplateFile(msgspec.Struct):
    chat_template: str


def _plain(value: object) -> object:
    """NumPy's numbers as Python's."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def checked(values: Mapping[str, Any], kind: type[T]) -> T:
    """`values` as a struct, or an error that names the bad one."""
    try:
        return msgspec.convert({name: _plain(value) for name, value in values.items() if value is not None}, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        if place := re.fullmatch(r"(.*) - at `\$\.(\w+).*`", str(error)):
            raise RejectedInput(
                f"{place[2]} cannot be {values[place[2]]!r:.60}: {place[1].lower()}", place[2]
            ) from None
        raise RejectedInput(str(error)) from None


def check_seed(seed: object) -> int:
    if type(seed := _plain(seed)) is not int or not 0 <= seed < 2**64:
        raise RejectedInput(f"seed cannot be {seed!r:.60}: expected an integer from 0 to 2**64 - 1", "seed")
    return seed


def _read_template(path: Path) -> str:
    """A jinja file, or the `chat_template` of a JSON file such as `tokenizer_config.json`."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_TEMPLATE_FILE_CHARACTERS)
        return msgspec.json.decode(text, type=_TemplateFile).chat_template if path.suffix.lower() == ".json" else text
    except OSError as error:
        cause = error.strerror
    except UnicodeDecodeError:
        cause = "the file is not UTF-8 text"
    except ValueError as error:
        cause = f"a JSON file must have the template as its chat_template: {error}"
    raise RejectedInput(f"chat_template {path}: {cause}", "chat_template")


def template_source(template: object) -> object:
    """The `chat_template` option as jinja source. A path is read, and anything but text is left for `checked`."""
    source = _read_template(Path(template)) if isinstance(template, os.PathLike) else template
    if not isinstance(source, str):
        return source
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise RejectedInput(f"chat_template may have at most {MAX_TEMPLATE_CHARACTERS} characters", "chat_template")
    if "{{" not in source and "{%" not in source:  # it would be the whole of every prompt
        reason = f"chat_template must be a jinja template, or a pathlib.Path to one, not {source!r:.60}"
        if isinstance(template, os.PathLike):
            reason = f"chat_template {template}: the file holds no jinja template"
        raise RejectedInput(reason, "chat_template")
    return source.removeprefix("\ufeff")


def as_quant(name: str) -> Quant:
    if str(name).upper() not in get_args(Quant):
        raise RejectedInput(f"a checkpoint converts to {', '.join(get_args(Quant))}, not to {name!r:.60}")
    return cast("Quant", name.upper())


def _tool_choice(choice: Any, tools: str) -> str | tuple[str]:
    names = [function.name for function in functions(tools)]
    match choice:
        case "none" | "auto":
            return "auto"
        case "required" if names:
            return "required"
        case str(name) | {"type": "function", "function": {"name": str(name)}} if name in names:
            return (name,)
    expected = "none, auto, required or the name of one of the tools" if names else "none or auto, with no tools"
    raise RejectedInput(f"tool_choice cannot be {choice!r:.60}: expected {expected}", "tool_choice")


def _check_together(options: Options) -> None:
    if taken := options.template_options.keys() & _TEMPLATE_VARIABLES:
        raise RejectedInput(f"template_options cannot set {min(taken)}, which Prism sets", "template_options")
    formats = [name for name in ("schema", "regex", "grammar") if getattr(options, name) is not None]
    # These would cut a constrained reply short, or carry it past its end.
    others = [name for name in ("stop", "ignore_eos") if getattr(options, name)]
    if formats and (clashes := formats[1:] + others + ["tools"] * bool(options.tools and formats != ["schema"])):
        raise RejectedInput(f"{clashes[0]} cannot be used with {formats[0]}", clashes[0])
    if options.ignore_eos and options.is_constrained:
        raise RejectedInput("ignore_eos cannot be used with a required or strict tool", "ignore_eos")
    # A format describes a whole message, of which the model would write only the end.
    if options.continue_final_message and (formats or options.must_call):
        clash = formats[0] if formats else "a required tool"
        raise RejectedInput(f"continue_final_message cannot be used with {clash}", "continue_final_message")


def resolve(given: Mapping[str, Any], defaults: Sampling) -> Options:
    if unknown := given.keys() - Options.__struct_fields__:
        known = ", ".join(Options.__struct_fields__)
        raise RejectedInput(f"unknown option {min(unknown)!r}; the options are {known}", min(unknown))
    values = msgspec.structs.asdict(defaults) | {name: value for name, value in given.items() if value is not None}
    if isinstance(values.get("stop"), str):
        values["stop"] = [values["stop"]]
    for name in values.keys() & {"stop", "regex", "grammar", "template_options"}:
        values[name] = well_formed_texts(values[name], 1)
    if "seed" in values:
        check_seed(values["seed"])
    if isinstance(values.get("logprobs"), bool):
        values["logprobs"] = 0 if values["logprobs"] else None
    if isinstance(bias := values.get("logit_bias"), Mapping):  # JSON's keys are text
        ids = [int(key) if isinstance(key, str) and re.fullmatch("[0-9]{1,10}", key) else _plain(key) for key in bias]
        values["logit_bias"] = dict(zip(ids, map(_plain, bias.values()), strict=True))
    if "schema" in values:
        values["schema"] = schema_text(values["schema"])
    tools, choice = tools_text(values["tools"]) if "tools" in values else "", values.get("tool_choice", "auto")
    values["tool_choice"] = _tool_choice(choice, tools)
    values["tools"] = "" if choice == "none" or tools == "[]" else tools
    _check_together(options := checked(values, Options))
    return options


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "6GiB" or "500 MB"."""
    if isinstance(size, str) and (
        match := re.fullmatch(r"(\d{1,18}(?:\.\d*)?) *([kmgt]?)(i?)(b?)", size.strip().lower())
    ):
        number, prefix, binary, suffix = match.groups()
        size = int(float(number) * (1000 if suffix and not binary else 1024) ** " kmgt".index(prefix or " "))
    if type(size) is not int or not 0 < size < 2**63:
        raise RejectedInput(f"memory cannot be {size!r:.60}: expected a number of bytes, or text such as '6GiB'")
    return size
