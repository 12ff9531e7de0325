"""The settings of an engine, which `Engine.set` changes between turns."""

from datetime import datetime
from typing import Self, cast

import msgspec

from prism.engine import parsers
from prism.engine.parsers import ValueParser
from prism.options.calls import CallOptions
from prism.options.sampling import MAX_TEMPERATURE, neutral_sampling


def _number_as_flag(text: str) -> bool:
    return parsers.number(text) != 0


def _top_p(text: str) -> float:
    share = parsers.number(text)
    if share < 0:
        raise ValueError("expected a number that is not negative")
    return share


# The embedding API fixes these seven settings, and the values that each allows.
_PARSERS: dict[str, ValueParser] = {
    "system": str,
    "think": _number_as_flag,
    "max_tokens": parsers.unsigned(31),
    "temperature": parsers.number,
    "top_k": parsers.unsigned(31),
    "top_p": _top_p,
    "seed": parsers.unsigned(64),
}


class EngineSettings(msgspec.Struct, frozen=True):
    """The value of each setting, as it was given."""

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
        parsers.check_known("setting", key, _PARSERS)
        if (key, value) != ("system", None):
            value = parsers.parsed(key, value, _PARSERS[key])
        return msgspec.structs.replace(self, **{key: value})

    def samples_like(self, other: Self) -> bool:
        """Say whether the seed and every sampling option are the same in both."""
        return all(getattr(self, name) == getattr(other, name) for name in ("temperature", "top_k", "top_p", "seed"))

    def system_prompt(self) -> str:
        """Return the system prompt for a conversation that starts now."""
        if self.system is None:
            return f"You are a helpful assistant. The local date and time is {datetime.now():%A %Y-%m-%d %H:%M}."
        return self.system

    def sampling_options(self) -> CallOptions:
        """Return every sampling option, so that the model's defaults play no part. Those with no setting are off."""
        options = neutral_sampling()
        options["top_k"] = self.top_k
        options["temperature"] = min(max(self.temperature, 0), MAX_TEMPERATURE)
        options["top_p"] = min(self.top_p, 1)
        if self.top_p == 0:  # a session refuses 0, and greedy decoding means the same
            options["temperature"] = 0
            options["top_p"] = 1
        return cast("CallOptions", options)
