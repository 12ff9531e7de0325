"""The options with which a supervisor loads a model and runs it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, TypedDict, cast, get_args

from msgspec import Meta

from prism.errors import RejectedInput
from prism.options.declaring import Option, config_base, configured
from prism.options.template_file import template_source
from prism.options.values import MAX_COUNT, parse_size, path_text
from prism.unicode import well_formed_texts

MAX_THREADS = 1024
MAX_SESSIONS = 2048
MAX_DRAFT_TOKENS = 15

DeviceChoice: TypeAlias = Literal["cpu", "cuda", "auto"]
KvCache: TypeAlias = Literal["f16", "q8"]
PrefixSharing: TypeAlias = Literal["messages", "tokens"]
SpeculationMode: TypeAlias = Literal["auto", "off", "lookup", "mtp"]
Quant: TypeAlias = Literal["BF16", "Q8_0", "Q4_0", "Q1_0", "Q2_0"]
TextOrPath: TypeAlias = str | os.PathLike[str]


def model_name(model: Any) -> Any:
    """A model's name as text. A path is made absolute, so that it is never taken for a name on the hub."""
    return str(Path(model).expanduser().absolute()) if isinstance(model, os.PathLike) else model


def as_quant(name: str) -> Quant:
    """The type that a name in any letter case stands for. Raises `RejectedInput`."""
    if str(name).upper() not in get_args(Quant):
        raise RejectedInput(f"a checkpoint converts to {', '.join(get_args(Quant))}, not to {name!r:.60}", "quant")
    return cast("Quant", name.upper())


def _disk_size(size: int | str) -> int | None:
    return None if size is False else parse_size(size, "disk_cache")


class SupervisorOptions(TypedDict, total=False):
    """The keywords of `Supervisor`. None always means the default."""

    threads: Annotated[int | None, Option(limits=Meta(ge=1, le=MAX_THREADS))]
    """The cores for all sessions together. By default it is the least of the physical cores, the affinity mask and the
    cgroup's quota, and leaves out efficiency cores that are slow enough to hold the others up."""

    context: Annotated[int | None, Option(limits=Meta(ge=1, le=MAX_COUNT))]
    """The most tokens in a conversation. By default it is the model's longest, or what `memory` can hold. More than the
    model's longest is refused."""

    memory: Annotated[int | str | None, Option(convert=parse_size, kept_as=int)]
    """The budget for weights and KV caches, in bytes or as text such as `6GiB`. By default it is 80% of what the
    machine or the cgroup has free."""

    max_sessions: Annotated[int | None, Option(64, Meta(ge=1, le=MAX_SESSIONS))]
    """How many open sessions and running pooled calls there may be together."""

    max_queue: Annotated[int | None, Option(256, Meta(ge=0, le=MAX_COUNT))]
    """How many callers may wait for a session, and how many calls may wait for memory. The rest are refused."""

    batching: Annotated[bool | None, Option(True)]
    """Sessions that run at the same time share their passes over the weights, in a batcher process. False keeps each
    session's arithmetic in its own process, and they take turns on the cores. The replies are the same."""

    prefix_sharing: Annotated[PrefixSharing | None, Option("messages")]
    """How much of another call's cached prompt a call with the same `cache_salt` may reuse: whole messages, or any
    common tokens. With `tokens`, a caller can find out another's text by timing, so all callers must trust each other.
    """

    disk_cache: Annotated[int | str | None, Option(convert=_disk_size, kept_as=int)]
    """Keeps cached prefixes on disk too, so that they outlive a restart. It is their most bytes, or text such as
    `20GiB`. By default nothing of a conversation is written to disk."""

    system: Annotated[str | None, Option(convert=well_formed_texts)]
    """The system prompt of every conversation that has none. It is computed once, when the model is loaded."""

    chat_template: Annotated[TextOrPath | None, Option(convert=template_source, kept_as=str)]
    """A chat template to use in place of the model's own. A path names a `.jinja` file or a `tokenizer_config.json`,
    and in Python a `str` is the Jinja source itself."""

    quant: Annotated[str | None, Option(convert=as_quant, kept_as=Quant)]
    """The type that a checkpoint is converted to, which is Q8_0 by default. A GGUF file refuses it."""

    device: Annotated[DeviceChoice | None, Option("cpu")]
    """Where to compute. `auto` takes a GPU if there is one that can run the model."""

    kv_cache: Annotated[KvCache | None, Option("f16")]
    """The precision of the KV cache. `q8` about halves its size and speeds up long contexts, at a small cost in
    accuracy. It runs only on the CPU."""

    speculation: Annotated[SpeculationMode | None, Option("auto")]
    """Where guesses at later tokens come from. They change the speed, and never the reply. `auto` takes look-up, and
    the draft model or else the file's prediction block. `lookup` and `mtp` take that source alone."""

    draft: Annotated[TextOrPath | None, Option(convert=model_name, kept_as=str)]
    """A smaller model with the same vocabulary, to guess with. It needs `speculation` to be `auto`."""

    draft_tokens: Annotated[int | None, Option(limits=Meta(ge=1, le=MAX_DRAFT_TOKENS))]
    """The most guesses in one pass. By default it is 15 for look-up, 3 for a prediction block and 6 for a draft
    model."""

    mtp_from: Annotated[TextOrPath | None, Option(convert=model_name, kept_as=str)]
    """A model to take the multi-token prediction block from."""

    mtp_fixed: Annotated[bool | None, Option(False)]
    """Always makes `draft_tokens` guesses with the block or the draft model, whether or not that pays."""

    cache_dir: Annotated[TextOrPath | None, Option(convert=path_text, kept_as=str)]
    """Where downloads, converted models and compiled kernels go."""

    hang_timeout: Annotated[float | None, Option(5.0, Meta(ge=0.25))]
    """The seconds without progress after which a session's process is killed."""


class SupervisorConfig(config_base(SupervisorOptions), frozen=True):  # type: ignore[misc, call-arg]
    """The checked `SupervisorOptions`, each as a field. Get one from `supervisor_config`."""


def supervisor_config(given: Mapping[str, Any]) -> SupervisorConfig:
    """Check a caller's `SupervisorOptions`. Raises `RejectedInput`."""
    config = configured(given, SupervisorOptions, SupervisorConfig)
    if config.draft and (config.mtp_from or config.speculation != "auto"):
        raise RejectedInput("draft goes only with speculation='auto', and not with mtp_from", "draft")
    for name in ("mtp_from", "mtp_fixed"):
        if getattr(config, name) and config.speculation in ("off", "lookup"):
            raise RejectedInput(f"{name} cannot be used with speculation={config.speculation!r}", name)
    return config
