"""Load a large model, generate, and report the peak memory of all processes: python -m bench.scale"""

import asyncio

import cyclopts
import psutil

import prism
from bench.speed import find_model


async def run(path: str) -> None:
    lowest = before = psutil.virtual_memory().available

    async def watch() -> None:
        nonlocal lowest
        while True:
            lowest = min(lowest, psutil.virtual_memory().available)
            await asyncio.sleep(0.05)

    watcher = asyncio.ensure_future(watch())
    async with (
        prism.Supervisor(path, speculation="off") as supervisor,
        supervisor.session(system="Be brief.") as session,
    ):
        replies = [
            await session.send(f"Tell me of river number {n}. " * 4, max_tokens=16, ignore_eos=True) for n in range(3)
        ]
    watcher.cancel()
    info, stats = supervisor.info, replies[-1].stats
    print(f"file {info.file_bytes / 1e9:.2f} GB; weights {info.weight_bytes / 1e9:.2f} GB")
    print(f"loaded in {info.load_secs:.0f} s")
    print(f"peak beyond the weights: {(before - lowest - info.weight_bytes) / 1e9:.2f} GB")
    print(f"third turn: prompt {stats.prefill_tok_s:.1f} tokens/s, generation {stats.decode_tok_s:.1f} tokens/s")


def main(model: str = "bonsai2-27B:PQ2_0") -> None:
    asyncio.run(run(find_model(model)))


if __name__ == "__main__":
    cyclopts.run(main)
