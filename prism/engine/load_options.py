"""An engine's load options, which are the supervisor's and a few more. They come as keywords or as one text."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from prism.engine import parsers
from prism.engine.parsers import ValueParser
from prism.errors import RejectedInput
from prism.options.declaring import Option, declared
from prism.options.supervisor import SupervisorOptions


class EngineOptions(SupervisorOptions, total=False):
    """The keywords of `Engine`. None always means the default.

    They are those of `Supervisor`, with these differences. `device` is `auto` by default. `speculation` is `off` unless
    `mtp`, `mtp_from` or `draft` is given. `system` is the first value of the setting of that name. `max_sessions` and
    `max_queue` are refused, since an engine holds one conversation.
    """

    max_context: Annotated[int | None, Option()]
    """The most tokens in the conversation. Unlike `context`, it may be more than the model holds, and then it has no
    effect."""

    mtp: Annotated[bool | None, Option(False)]
    """Speculates with the model's multi-token prediction block. It is another spelling of `speculation="mtp"`."""

    preload: Annotated[bool | None, Option(False)]
    """Has no effect, because every weight is in memory once the model has loaded."""


_DECLARED = declared(EngineOptions)
_VALUE_ALIASES = {"quant": {"q8": "Q8_0", "int8": "Q8_0", "q4": "Q4_0"}}


def _count(text: str) -> int | None:
    """0 and an empty value stand for the default."""
    if not text:
        return None
    return parsers.unsigned(31)(text) or None


def _is_set(text: str) -> bool:
    return text != ""


_NO_STREAMING = "Prism does not stream weights from disk"
_NO_CORE_ML = "Prism does not use Core ML"
_ONE_CONVERSATION = "an engine holds one conversation"

# Each of these is refused with its reason, unless its parser finds that it is off or unset.
_UNSUPPORTED: dict[str, tuple[ValueParser, str]] = {
    "max_sessions": (_count, _ONE_CONVERSATION),
    "max_queue": (_count, _ONE_CONVERSATION),
    "mmap": (parsers.flag, "Prism repacks the weights as it reads them in"),
    "prefill_chunk": (_count, "Prism's kernels are compiled for one batch size"),
    "stream": (parsers.flag, _NO_STREAMING),
    "cache_budget_gb": (_is_set, _NO_STREAMING),
    "resident_mb": (_is_set, _NO_STREAMING),
    "prefetch_mb": (_is_set, _NO_STREAMING),
    "expert_cache_mb": (_is_set, _NO_STREAMING),
    "flash_mbps": (_is_set, _NO_STREAMING),
    "gpu_exact": (parsers.flag, "a GPU's results are not the CPU's, bit for bit"),
    "gpu_moe": (_is_set, "Prism keeps a whole model on one device"),
    "coreml_units": (_is_set, _NO_CORE_ML),
    "coreml_prefill": (_is_set, _NO_CORE_ML),
}

# In the order in which an error lists them, with the most common first.
_KEYS = dict.fromkeys(["threads", "max_context", *_DECLARED, *_UNSUPPORTED])


def _value_of(key: str, given: object) -> object:
    """Read a value that is text or a number. None stands for the default."""
    if key in _UNSUPPORTED:
        parser, _ = _UNSUPPORTED[key]
        return parsers.parsed(key, given, parser) or None
    option = _DECLARED[key]
    if option.given_as is int:
        return parsers.parsed(key, given, _count)
    parser = parsers.parser_of(option, _VALUE_ALIASES.get(key))
    # An empty path, size or time is unset. An empty system prompt means that there is none.
    if given == "" and parser in (str, parsers.number) and key != "system":
        return None
    return parsers.parsed(key, given, parser)


def _from_text(text: str) -> dict[str, object]:
    values = {}
    for item in re.split("[\n;]", text.removeprefix("\ufeff")):
        item = item.strip()
        if not item or item.startswith("#"):
            continue
        if "=" not in item:
            raise RejectedInput(f"load option {item!r:.60} is not written as key=value")
        key, value = map(str.strip, item.split("=", 1))
        parsers.check_known("load option", key, _KEYS)
        values[key] = _value_of(key, value)
    if template := values.get("chat_template"):  # an item cannot hold a template's line breaks, so it names a file
        values["chat_template"] = Path(str(template))
    return values


def _from_keywords(keywords: Mapping[str, object]) -> dict[str, object]:
    values = {}
    for key, value in keywords.items():
        parsers.check_known("load option", key, _KEYS)
        if value is None:
            continue
        # The supervisor checks a value that the text has no spelling for, such as a path.
        passes_unread = key in declared(SupervisorOptions) and not isinstance(value, str | int | float)
        values[key] = value if passes_unread else _value_of(key, value)
    return values


def _speculation(values: Mapping[str, Any]) -> str:
    chosen: str | None = values.get("speculation")
    if values.get("mtp") or values.get("mtp_from"):
        if chosen in ("off", "lookup") or values.get("draft"):
            raise RejectedInput("mtp and mtp_from go neither with draft, nor with speculation=off or lookup")
        return "mtp"
    if chosen:
        return chosen
    return "auto" if values.get("draft") else "off"


def load_options(text: str, keywords: Mapping[str, object]) -> dict[str, Any]:
    """Return the options that are set, as `Supervisor` takes them, and `max_context`. Raises `RejectedInput`.

    A keyword overrides the same key in the text.
    """
    given = {"device": "auto", **_from_text(text), **_from_keywords(keywords)}
    values = {key: value for key, value in given.items() if value is not None}
    for key, (_, reason) in _UNSUPPORTED.items():
        if key in values:
            raise RejectedInput(f"load option {key} is not supported: {reason}")
    values["speculation"] = _speculation(values)
    values.pop("mtp", None)
    values.pop("preload", None)
    return values
