"""Prompt and generation rates against llama.cpp, in turn and at equal threads: python -m bench.speed"""

import statistics
import time
from pathlib import Path

import anyio
import cyclopts
import numpy as np

import prism
from bench import llama_cpp
from bench.models import random_model
from bench.shapes import SHAPES

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def find_model(name: str) -> str:
    """`SHAPE:TYPE` is a random model. Anything else goes to Prism as it is."""
    return str(random_model(*name.split(":"))) if name.partition(":")[0] in SHAPES else name


async def prism_rates(supervisor: prism.Supervisor, prompt: int, generate: int) -> tuple[float, float]:
    """On the caller's clock, in a fresh session, with default sampling, and streaming each token."""
    tokens = np.random.default_rng().integers(100, min(30_000, supervisor.info.vocab_size), prompt + 1).tolist()
    async with supervisor.session() as session:
        await anyio.sleep(0.1 if supervisor.info.device == "cpu" else 2)  # the next spare actor is starting
        began = time.perf_counter()
        await session.complete(tokens[1:], max_tokens=1, ignore_eos=True)
        read = time.perf_counter()
        async with session.stream_complete(tokens[:1], max_tokens=generate, ignore_eos=True) as events:
            async for _ in events:
                pass
        return prompt / (read - began), events.reply.stats.generated_tokens / (time.perf_counter() - read)


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f}-{max(values):.1f})"


async def compare(
    name: str, device: str, threads: int | None, prompt: int, generate: int, rounds: int, peer: bool
) -> str:
    ours, theirs = [], []
    async with prism.Supervisor(find_model(name), threads=threads, device=device, speculation="off") as supervisor:
        info = supervisor.info
        for _ in range(rounds):
            if peer:
                theirs.append(llama_cpp.rates(Path(info.path), info.threads, prompt, generate, device))
            ours.append(await prism_rates(supervisor, prompt, generate))
    cells = [f"{name} ({info.kernels}, {info.threads} threads)"]
    for column in range(2):
        mine, other = [rates[column] for rates in ours], [rates[column] for rates in theirs]
        ratio = f"{statistics.median(mine) / statistics.median(other):.2f}x" if peer else ""
        cells += [spread(mine), spread(other) if peer else "", ratio]
    return f"| {' | '.join(cells)} |"


def main(
    *models: str,
    device: str = "cpu",
    threads: int | None = None,
    prompt: int = 512,
    generate: int = 128,
    rounds: int = 3,
    peer: bool = True,
) -> None:
    """Print tokens a second as the median (least-most) of the rounds. A model is SHAPE:TYPE, or what Prism takes."""
    print("| Model | Prompt: Prism | llama.cpp | Ratio | Generation: Prism | llama.cpp | Ratio |")
    print("|---" * 7 + "|")
    for name in models or ("1.7B:Q1_0", "8B:Q1_0", SMOLLM):
        print(anyio.run(compare, name, device, threads, prompt, generate, rounds, peer), flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
