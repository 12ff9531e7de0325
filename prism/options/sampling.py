"""The options that decide how each token is chosen.

A new one needs only its declaration here, and its use in `prism.generation.sampler`.
"""

from dataclasses import dataclass
from typing import Annotated, TypedDict, cast

from msgspec import Meta

from prism.options.declaring import Option, config_base, declared
from prism.options.values import MAX_COUNT

MAX_TEMPERATURE = 3e38  # nearly the largest 32-bit float, at which every token is equally likely


@dataclass(frozen=True, kw_only=True)
class SamplingOption(Option):
    """An option that a model's own files may give a default for."""

    neutral: float | None = None
    """The value that leaves the model's distribution as it is, if that is not the default."""
    gguf: str | None = None
    """Its key under `general.sampling` in a GGUF file."""
    checkpoint: str | None = None
    """Its key in a checkpoint's `generation_config.json`."""


class SamplingOptions(TypedDict, total=False):
    """The keywords that decide how each token is chosen. A model's own defaults come before those shown here."""

    temperature: Annotated[
        float | None,
        SamplingOption(0.7, Meta(ge=0, le=MAX_TEMPERATURE), neutral=1, gguf="temp", checkpoint="temperature"),
    ]
    """Higher values make less likely tokens more likely. 0 always takes the likeliest."""

    top_k: Annotated[
        int | None, SamplingOption(40, Meta(ge=0, le=MAX_COUNT), neutral=0, gguf="top_k", checkpoint="top_k")
    ]
    """Keeps only this many of the likeliest tokens. 0 keeps every token."""

    top_p: Annotated[float | None, SamplingOption(0.95, Meta(gt=0, le=1), neutral=1, gguf="top_p", checkpoint="top_p")]
    """Keeps only the likeliest tokens whose probabilities add up to this share."""

    min_p: Annotated[float | None, SamplingOption(0.0, Meta(ge=0, le=1), gguf="min_p", checkpoint="min_p")]
    """Drops tokens that are less likely than this share of the likeliest."""

    repeat_penalty: Annotated[
        float | None, SamplingOption(1.0, Meta(ge=0.01, le=100), gguf="penalty_repeat", checkpoint="repetition_penalty")
    ]
    """Above 1, it weakens the tokens that are among the last `repeat_last_n` of the prompt and the reply."""

    repeat_last_n: Annotated[int | None, SamplingOption(64, Meta(ge=-1, le=MAX_COUNT), gguf="penalty_last_n")]
    """How many tokens `repeat_penalty` looks back over. -1 means all of them."""

    presence_penalty: Annotated[float | None, SamplingOption(0.0, Meta(ge=-100, le=100))]
    """Subtracted once from the logit of each token that is in the reply so far."""

    frequency_penalty: Annotated[float | None, SamplingOption(0.0, Meta(ge=-100, le=100))]
    """Subtracted from a token's logit for each time that it is in the reply so far."""


SAMPLING_OPTIONS = cast("dict[str, SamplingOption]", declared(SamplingOptions))


class Sampling(config_base(SamplingOptions), frozen=True):  # type: ignore[misc, call-arg]
    """A value for each of the `SamplingOptions`, as a field of that name: `info.sampling.temperature`, for example."""


def neutral_sampling() -> SamplingOptions:
    """Options that turn off every filter and penalty, for a protocol in which the model's defaults play no part."""
    values = {
        name: option.default if option.neutral is None else option.neutral for name, option in SAMPLING_OPTIONS.items()
    }
    return cast("SamplingOptions", values)
