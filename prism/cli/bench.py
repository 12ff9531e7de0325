"""`prism bench`"""

import json as jsonlib
import statistics
from typing import Annotated

import anyio
from cyclopts import Parameter, validators

from prism.actors.supervisor import Supervisor
from prism.bench.rates import shared_rate, single_rates
from prism.cli.flags import option_flags
from prism.cli.supervising import supervising
from prism.cli.terminal import harmless, note
from prism.errors import RejectedInput
from prism.options.supervisor import SupervisorOptions, TextOrPath
from prism.status import Info

Positive = Annotated[int, Parameter(validator=validators.Number(gt=0))]
_SHARED_PROMPT = 16


def _bandwidth(threads: int, cache_dir: TextOrPath | None) -> float:
    from prism.kernels.cpu.bandwidth import read_bandwidth
    from prism.kernels.cpu.compiler import Compiler
    from prism.kernels.cpu.machine import spare_memory
    from prism.kernels.cpu.targets import choose_target
    from prism.kernels.cpu.team import Team
    from prism.storage import cache_root

    team = Team(Compiler(choose_target(), cache_root(cache_dir) / "kernels"), threads)
    return read_bandwidth(team, min(1 << 30, spare_memory() // 2))


async def _round(supervisor: Supervisor, prompt: int, generate: int, sessions: int) -> tuple[float, ...]:
    if (longest := max(prompt + 1, _SHARED_PROMPT + generate)) > supervisor.info.context:
        raise RejectedInput(f"this needs a context of {longest}, but it is {supervisor.info.context}")
    alone = await single_rates(supervisor, prompt, generate)
    return *alone, await shared_rate(supervisor, sessions, _SHARED_PROMPT, generate)


@option_flags(
    "load_options",
    SupervisorOptions,
    group="Model",
    without=("max_sessions", "system"),
    shown_defaults={"speculation": "off"},
)
def bench(
    model: str,
    *,
    prompt_tokens: Positive = 512,
    generate: Positive = 128,
    sessions: Positive = 8,
    rounds: Positive = 3,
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
    if "chat_template" in load_options:
        raise RejectedInput("--chat-template changes nothing here, since the prompt is random tokens")
    asks_for_guesses = any(load_options.get(name) for name in ("draft", "draft_tokens", "mtp_from", "mtp_fixed"))
    if asks_for_guesses or load_options.get("speculation") not in (None, "auto", "off"):
        raise RejectedInput("guesses at random tokens say nothing of real text; measure speculation with `prism load`")

    async def measure() -> tuple[Info, list[tuple[float, ...]]]:
        async with supervising(model, load_options | {"speculation": "off", "max_sessions": sessions}) as supervisor:
            results = []
            for number in range(rounds):
                note(f"Round {number + 1} of {rounds}")
                results.append(await _round(supervisor, prompt_tokens, generate, sessions))
            return supervisor.info, results

    info, results = anyio.run(measure)
    rates = dict(zip(("prompt", "generation", "sessions"), map(sorted, zip(*results, strict=True)), strict=True))
    bandwidth = _bandwidth(info.threads, load_options.get("cache_dir")) if info.device == "cpu" else None
    limit = bandwidth and bandwidth / info.bytes_read_per_token
    if json:
        facts = {"model": info.model, "quant": info.quant, "kernels": info.kernels, "threads": info.threads}
        return print(jsonlib.dumps(facts | {"tokens_per_second": rates, "bandwidth": bandwidth, "limit": limit}))
    print(harmless(f"{info.model}: {info.architecture} {info.quant}; {info.kernels}, {info.threads} threads"))
    titles = f"Prompt of {prompt_tokens}", "Generation", f"{sessions} sessions in all"
    for title, values in zip(titles, rates.values(), strict=True):
        print(f"{title:22} {statistics.median(values):9.1f} tokens/s ({values[0]:.1f}-{values[-1]:.1f})")
    if bandwidth and limit:
        share = statistics.median(rates["generation"]) / limit
        print(
            f"{'Memory limit':22} {limit:9.1f} tokens/s at {bandwidth / 1e9:.1f} GB/s; generation is {share:.0%} of it"
        )
    return None
