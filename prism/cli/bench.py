"""`prism bench`"""

import json as jsonlib
import statistics
from dataclasses import asdict, dataclass, field
from typing import Annotated

import anyio

from prism.actors.supervisor import Supervisor
from prism.bench.bandwidth import memory_bandwidth
from prism.bench.rates import shared_rate, single_rates
from prism.cli.flags import ABOVE_ZERO, option_flags
from prism.cli.supervising import supervising
from prism.cli.terminal import harmless, note
from prism.errors import RejectedInput
from prism.options.supervisor import SupervisorOptions
from prism.status import Info

_SHARED_PROMPT_TOKENS = 16


@dataclass
class _Rates:
    """The tokens a second in each round, from the least to the most."""

    prompt: list[float] = field(default_factory=list)
    generation: list[float] = field(default_factory=list)
    sessions: list[float] = field(default_factory=list)


def _refuse_unmeasured(load_options: SupervisorOptions) -> None:
    if "chat_template" in load_options:
        raise RejectedInput("--chat-template changes nothing here, since the prompt is random tokens")
    has_draft_option = any(load_options.get(name) for name in ("draft", "draft_tokens", "mtp_from", "mtp_fixed"))
    if has_draft_option or load_options.get("speculation") not in (None, "auto", "off"):
        raise RejectedInput("guesses at random tokens say nothing of real text; measure speculation with `prism load`")


async def _measure(supervisor: Supervisor, prompt_tokens: int, generate: int, sessions: int, rounds: int) -> _Rates:
    longest = max(prompt_tokens + 1, _SHARED_PROMPT_TOKENS + generate)
    if longest > supervisor.info.context:
        raise RejectedInput(f"this needs a context of {longest}, but it is {supervisor.info.context}")
    rates = _Rates()
    for number in range(1, rounds + 1):
        note(f"Round {number} of {rounds}")
        prompt, generation = await single_rates(supervisor, prompt_tokens, generate)
        rates.prompt.append(prompt)
        rates.generation.append(generation)
        rates.sessions.append(await shared_rate(supervisor, sessions, _SHARED_PROMPT_TOKENS, generate))
    return _Rates(sorted(rates.prompt), sorted(rates.generation), sorted(rates.sessions))


def _print_json(info: Info, rates: _Rates, bandwidth: float | None) -> None:
    report = {
        "model": info.model,
        "quant": info.quant,
        "kernels": info.kernels,
        "threads": info.threads,
        "tokens_per_second": asdict(rates),
        "bandwidth": bandwidth,
        "limit": bandwidth / info.bytes_read_per_token if bandwidth else None,
    }
    print(jsonlib.dumps(report))


def _print_rate(title: str, values: list[float]) -> None:
    print(f"{title:22} {statistics.median(values):9.1f} tokens/s ({min(values):.1f}-{max(values):.1f})")


def _print_memory_limit(info: Info, rates: _Rates, bandwidth: float) -> None:
    limit = bandwidth / info.bytes_read_per_token
    share = statistics.median(rates.generation) / limit
    print(f"{'Memory limit':22} {limit:9.1f} tokens/s at {bandwidth / 1e9:.1f} GB/s; generation is {share:.0%} of it")


@option_flags(
    "load_options",
    SupervisorOptions,
    group="Model",
    without=("max_sessions", "system"),  # --sessions gives the one, and raw prompts have no use for the other
    shown_defaults={"speculation": "off"},
)
def bench(
    model: str,
    *,
    prompt_tokens: Annotated[int, ABOVE_ZERO] = 512,
    generate: Annotated[int, ABOVE_ZERO] = 128,
    sessions: Annotated[int, ABOVE_ZERO] = 8,
    rounds: Annotated[int, ABOVE_ZERO] = 3,
    json: bool = False,
    load_options: SupervisorOptions,
) -> None:
    """Measure a model's speed here, beside the limit that this machine's memory sets. Speculation is left off.

    Parameters
    ----------
    model
        A .gguf file, a checkpoint folder, or `org/name[@REVISION][:QUANT]` on the Hugging Face hub.
    prompt_tokens
        The length of the prompt, which is random tokens.
    generate
        The tokens in each reply.
    sessions
        How many generate at once, for the last figure.
    rounds
        How often to measure. The median is shown, with the least and the most.
    json
        Write JSON.
    """
    _refuse_unmeasured(load_options)

    async def load_and_measure() -> tuple[Info, _Rates]:
        async with supervising(model, load_options | {"speculation": "off", "max_sessions": sessions}) as supervisor:
            return supervisor.info, await _measure(supervisor, prompt_tokens, generate, sessions, rounds)

    info, rates = anyio.run(load_and_measure)
    bandwidth = memory_bandwidth(info.threads, load_options.get("cache_dir")) if info.device == "cpu" else None
    if json:
        _print_json(info, rates, bandwidth)
        return
    print(harmless(f"{info.model}: {info.architecture} {info.quant}; {info.kernels}, {info.threads} threads"))
    _print_rate(f"Prompt of {prompt_tokens}", rates.prompt)
    _print_rate("Generation", rates.generation)
    _print_rate(f"{sessions} sessions in all", rates.sessions)
    if bandwidth:
        _print_memory_limit(info, rates, bandwidth)
