"""Rates with a long context already in the cache, against llama.cpp at its best settings: python -m bench.long"""

from pathlib import Path

import anyio
import cyclopts

import prism
from bench import llama_cpp
from bench.speed import find_model
from prism.bench.rates import generation_rate, prompt_rate, random_tokens

PROMPT, REPLY = 256, 64
PEER_SETTINGS = (("-fa", "on"), ("-fa", "off"), ("-fa", "on", "-ctk", "q8_0", "-ctv", "q8_0"))


async def our_rates(path: str, depth: int, kv_cache: str) -> tuple[float, float, int]:
    async with (
        prism.Supervisor(path, speculation="off", kv_cache=kv_cache) as supervisor,
        supervisor.session() as session,
    ):
        held = random_tokens(supervisor, depth)
        await session.complete(held, max_tokens=0)
        reading = await prompt_rate(session, held + random_tokens(supervisor, PROMPT))
        return reading, await generation_rate({session: held}, REPLY), supervisor.info.threads


def main(model: str = "1.7B/14:Q1_0", *, depths: tuple[int, ...] = (4096, 16384)) -> None:
    """The default is a fourteenth of the 1.7B shape, since llama.cpp takes long to fill each cache."""
    path = find_model(model)
    print("| Cached | KV cache | Prompt: Prism | llama.cpp | Ratio | Generation: Prism | llama.cpp | Ratio |")
    print("|---" * 8 + "|")
    for depth in depths:
        ours = {kind: anyio.run(our_rates, path, depth, kind) for kind in ("f16", "q8")}
        tried = [
            llama_cpp.rates(Path(path), ours["f16"][2], PROMPT, REPLY, "cpu", "-d", depth, *settings)
            for settings in PEER_SETTINGS
        ]
        best = list(map(max, zip(*tried, strict=True)))
        for kind, rates in ours.items():
            cells = (
                f"{mine:.0f} | {other:.0f} | {mine / other:.2f}x" for mine, other in zip(rates, best, strict=False)
            )
            print(f"| {depth:,} | {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
