"""The settings of an engine, which `Engine.set` changes between turns."""

from datetime import datetime
from typing import Any, Self, cast

import msgspec

from prism.engine import parsers
from prism.engine.parsers import ValueParser
from prism.options.calls import CallOptions
from prism.options.sampling import MAX_TEMPERATURE, SAMPLING_OPTIONS, Sampling, neutral_sampling
from prism.options.values import checked


def _number_as_flag(text: str) -> bool:
    return parsers.number(text) != 0


def _top_p(text: str) -> float:
    share = parsers.number(text)
    if share < 0:
        raise ValueError("expected a number that is not negative")
    return share


# The settings that the embedding API names, with the values that it allows. Any other is a declared sampling option.
_API_PARSERS: dict[str, ValueParser] = {
    "system": str,
    "think": _number_as_flag,
    "max_tokens": parsers.unsigned(31),
    "temperature": parsers.number,
    "top_k": parsers.unsigned(31),
    "top_p": _top_p,
    "seed": parsers.unsigned(64),
}
_KEYS = dict.fromkeys([*_API_PARSERS, *SAMPLING_OPTIONS])

_NeutralSampling: Any = msgspec.defstruct(
    "NeutralSampling", [(name, Any, value) for name, value in neutral_sampling().items()], frozen=True
)


class EngineSettings(_NeutralSampling, frozen=True):  # type: ignore[misc, call-arg]
    """The value of each setting, as it was given. A sampling option that is not listed here starts turned off."""

    system: str | None = None
    """The system prompt. None stands for the built-in one."""
    think: bool = False
    """Whether the model may reason."""
    max_tokens: int = 1024
    """The most tokens in a reply."""
    temperature: float = 0.0
    """0 or less gives greedy decoding."""
    top_k: int = 64
    """0 keeps every token."""
    top_p: float = 0.95
    """1 or more keeps every token, and 0 keeps only the likeliest."""
    seed: int = 42
    """Where the random stream starts."""

    def changed(self, key: str, value: object) -> Self:
        """Return these settings with one of them changed. Raises `RejectedInput`."""
        parsers.check_known("setting", key, _KEYS)
        if key not in _API_PARSERS:
            value = parsers.parsed(key, value, parsers.parser_of(SAMPLING_OPTIONS[key]))
            checked({key: value}, Sampling)
        elif (key, value) != ("system", None):
            value = parsers.parsed(key, value, _API_PARSERS[key])
        return msgspec.structs.replace(self, **{key: value})

    def samples_like(self, other: Self) -> bool:
        """Say whether the seed and every sampling option are the same in both."""
        return all(getattr(self, name) == getattr(other, name) for name in ("seed", *SAMPLING_OPTIONS))

    def system_prompt(self) -> str:
        """Return the system prompt for a conversation that starts now."""
        if self.system is None:
            return f"You are a helpful assistant. The local date and time is {datetime.now():%A %Y-%m-%d %H:%M}."
        return self.system

    def sampling_options(self) -> CallOptions:
        """Return every sampling option within its declared limits, so that the model's own defaults play no part."""
        options = {name: getattr(self, name) for name in SAMPLING_OPTIONS}
        options["temperature"] = min(max(self.temperature, 0), MAX_TEMPERATURE)
        options["top_p"] = min(self.top_p, 1)
        if self.top_p == 0:  # a session refuses 0, and greedy decoding means the same
            options.update(temperature=0, top_p=1)
        return cast("CallOptions", options)
