"""The options that every command with a model takes, and the supervisor that they describe."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cyclopts import Parameter

from prism.actors.supervisor import Supervisor
from prism.cli.terminal import loading
from prism.options.supervisor import DeviceChoice, KvCache, SpeculationMode


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Resources:
    threads: int | None = None
    """Cores to compute on. By default, all that this process may use."""

    context: int | None = None
    """The most tokens in a conversation. By default, the model's longest."""

    memory: str | None = None
    """The budget for weights and caches, such as 6GiB."""

    chat_template: Path | None = None
    """A file with a jinja chat template, to use in place of the model's own."""

    quant: str | None = None
    """The type to convert a checkpoint to: BF16, Q8_0, Q4_0, Q1_0 or Q2_0."""

    device: DeviceChoice = "cpu"
    """Where to compute. `auto` takes a GPU if there is one."""

    kv_cache: KvCache = "f16"
    """The KV cache's precision. q8 halves its size and speeds up long contexts, at a small cost in accuracy."""

    speculation: SpeculationMode = "auto"
    """Where to get guesses at later tokens. They change the speed, and never the reply."""

    draft: str | None = None
    """A smaller model with the same vocabulary, to guess with."""

    draft_tokens: int | None = None
    """The most guesses in one pass."""

    mtp_from: str | None = None
    """A model to take the multi-token prediction block from."""

    cache_dir: str | None = None
    """Where downloads, converted models and compiled kernels go."""


@asynccontextmanager
async def supervising(
    model: str, resources: Resources, system: str | None = None, **options: Any
) -> AsyncIterator[Supervisor]:
    async with AsyncExitStack() as stack:
        with loading() as progress:
            supervisor = Supervisor(model, system=system, progress=progress, **vars(resources), **options)
            await stack.enter_async_context(supervisor)
        yield supervisor
