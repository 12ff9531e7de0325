"""An engine's load options and settings. Both come as text from C, and as text or plain values from Python."""

import math
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, get_args

import msgspec

from prism.errors import RejectedInput
from prism.options.calls import CallOptions
from prism.options.supervisor import DeviceChoice, KvCache, SpeculationMode
from prism.options.values import parse_size

_Parser = Callable[[str], Any]


def _integer(bits: int) -> _Parser:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\+?[0-9]{1,20}", text) or int(text) >> bits:
            raise ValueError(f"expected an integer from 0 to 2**{bits} - 1")
        return int(text)

    return parse


def _count(text: str) -> int | None:
    """None stands for the default."""
    return _integer(31)(text or "0") or None


def _number(text: str) -> float:
    if not re.fullmatch(r"[+-]?([0-9]+\.?|\.[0-9])[0-9]*([eE][+-]?[0-9]+)?", text) or not math.isfinite(float(text)):
        raise ValueError("expected a finite number")
    return float(text)


def _share(text: str) -> float:
    if (share := _number(text)) < 0:
        raise ValueError("expected a number that is not negative")
    return share


def _choice(meanings: Mapping[str, object]) -> _Parser:
    def parse(text: str) -> object:
        if text.lower() not in meanings:
            raise ValueError(f"expected one of {', '.join(meanings)}")
        return meanings[text.lower()]

    return parse


def _one_of(literal: object) -> _Parser:
    return _choice({name: name for name in get_args(literal)})


def _path(text: str) -> str | None:
    return text or None


_flag = _choice(dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False))

_STREAMING = "Prism does not stream weights from disk"

# An option's parser, and why it is refused unless it is off or unset. With no reason, it goes to the engine.
_LOAD_OPTIONS: dict[str, tuple[_Parser, str | None]] = {
    "threads": (_count, None),
    "max_context": (_count, None),
    "memory": (lambda text: parse_size(text) if text else None, None),
    "cache_dir": (_path, None),
    "device": (_one_of(DeviceChoice), None),
    "quant": (_choice({"bf16": "BF16", "q8": "Q8_0", "int8": "Q8_0", "q4": "Q4_0", "q4_0": "Q4_0"}), None),
    "kv_cache": (_one_of(KvCache), None),
    "speculation": (_one_of(SpeculationMode), None),
    "mtp": (_flag, None),
    "mtp_from": (_path, None),
    "mtp_fixed": (_flag, None),
    "draft": (_path, None),
    "draft_tokens": (_count, None),
    "preload": (_flag, None),
    "mmap": (_flag, "Prism repacks the weights as it reads them in"),
    "prefill_chunk": (_count, "Prism's kernels are compiled for one batch size"),
    "stream": (_flag, _STREAMING),
    **dict.fromkeys(("cache_budget_gb", "resident_mb", "prefetch_mb"), (bool, _STREAMING)),
    **dict.fromkeys(("expert_cache_mb", "flash_mbps"), (bool, _STREAMING)),
    "gpu_exact": (_flag, "a GPU's results are not the CPU's, bit for bit"),
    "gpu_moe": (bool, "Prism keeps a whole model on one device"),
    **dict.fromkeys(("coreml_units", "coreml_prefill"), (bool, "Prism does not use Core ML")),
}

_SETTINGS: dict[str, _Parser] = {
    "system": str,
    "think": lambda text: _number(text) != 0,
    "max_tokens": _integer(31),
    "temperature": _number,
    "top_k": _integer(31),
    "top_p": _share,
    "seed": _integer(64),
}


def _check_known(kind: str, key: str, known: Mapping[str, object]) -> None:
    if key not in known:
        raise RejectedInput(f"unknown {kind} {key!r:.60}; the {kind}s are {', '.join(known)}")


def _parsed(key: str, value: object, parser: _Parser) -> Any:
    try:
        return parser("" if value is None else str(int(value) if isinstance(value, bool) else value))
    except ValueError as error:
        raise RejectedInput(f"{key} cannot be {value!r:.60}: {error}") from None


def _items(options: str) -> list[tuple[str, object]]:
    items: list[tuple[str, object]] = []
    for item in map(str.strip, re.split("[\n;]", options.removeprefix("\ufeff"))):
        if item and not item.startswith("#"):
            key, equals, value = item.partition("=")
            if not equals:
                raise RejectedInput(f"load option {item!r:.60} is not written as key=value")
            items.append((key.strip(), value.strip()))
    return items


def _speculation(values: Mapping[str, Any]) -> str:
    chosen: str | None = values.get("speculation")
    if not (values.get("mtp") or values.get("mtp_from")):
        return chosen or ("auto" if values.get("draft") else "off")
    if chosen in ("off", "lookup") or values.get("draft"):
        raise RejectedInput("mtp and mtp_from go neither with draft, nor with speculation=off or lookup")
    return "mtp"


def load_options(text: str, keywords: Mapping[str, object]) -> dict[str, Any]:
    """The options that are set, each as `Supervisor` takes it, and `max_context`. Keywords come after the text."""
    values: dict[str, Any] = {"device": "auto"}
    for key, value in [*_items(text), *(item for item in keywords.items() if item[1] is not None)]:
        _check_known("load option", key, _LOAD_OPTIONS)
        values[key] = _parsed(key, value, _LOAD_OPTIONS[key][0])
    for key, value in values.items():
        if value and (reason := _LOAD_OPTIONS[key][1]):
            raise RejectedInput(f"load option {key} is not supported: {reason}")
    values |= {"speculation": _speculation(values), "mtp": None}
    values.pop("preload", None)  # every weight is in memory once the model has loaded
    return {key: value for key, value in values.items() if value}


class Settings(msgspec.Struct, frozen=True):
    system: str | None = None  # None is the built-in prompt
    think: bool = False
    max_tokens: int = 1024
    temperature: float = 0.0
    top_k: int = 64
    top_p: float = 0.95
    seed: int = 42

    def changed(self, key: str, value: object) -> "Settings":
        _check_known("setting", key, _SETTINGS)
        value = None if key == "system" and value is None else _parsed(key, value, _SETTINGS[key])
        return msgspec.structs.replace(self, **{key: value})

    @property
    def randomness(self) -> tuple[float, ...]:
        """When any of these changes, the random stream starts again."""
        return self.temperature, self.top_k, self.top_p, self.seed

    def system_prompt(self) -> str:
        if self.system is None:
            return f"You are a helpful assistant. The local date and time is {datetime.now():%A %Y-%m-%d %H:%M}."
        return self.system

    def sampling(self, turn: int) -> CallOptions:
        """For the random stream's reply number `turn`. The model's own defaults play no part."""
        return CallOptions(
            temperature=min(max(0, self.temperature), 1e38) if self.top_p else 0,
            top_k=self.top_k,
            top_p=min(1, self.top_p) or 1,
            min_p=0,
            repeat_penalty=1,
            seed=(self.seed + turn * 0x9E3779B97F4A7C15) % 2**64,  # a long stride keeps nearby seeds' streams apart
        )
