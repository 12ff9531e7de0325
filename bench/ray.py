"""Replicas on a private Ray cluster, against a plain server: python -m bench.ray

It runs itself in a network namespace that has only loopback.
"""

import asyncio
import os
import statistics
import subprocess
import sys
from contextlib import suppress

import cyclopts
import psutil

from bench.serve import PLAIN, closed_loop
from bench.speed import find_model
from tests.support.cluster import is_isolated, isolated
from tests.support.server import client_of, scrape, serving


async def steady_rate(url: str, clients: int, seconds: float) -> float:
    """By the server's count, between two moments at which every client is waiting for a reply."""
    load, marks = asyncio.ensure_future(closed_loop(url, clients, sys.maxsize, prompt=16, tokens=64)), []
    async with client_of(url) as client:
        for pause in (3, seconds):
            await asyncio.sleep(pause)
            metrics = await scrape(client)
            marks.append((metrics["prism_tokens_generated_total"], metrics["prism_uptime_seconds_total"]))
    assert load.cancel(), load.exception()
    return (marks[1][0] - marks[0][0]) / (marks[1][1] - marks[0][1])


async def measure(name: str, url: str, clients: int, seconds: float) -> float:
    await closed_loop(url, 8, 48, prompt=1, tokens=1)  # fill the pools, so that no session is forked on the clock
    _, firsts = await closed_loop(url, 1, 40, prompt=1, tokens=1)
    rate = await steady_rate(url, clients, seconds)
    print(f"| {name} | {rate:.1f} | {1000 * statistics.median(firsts):.1f} |", flush=True)
    return rate


def confine(cores: set[int]) -> None:
    """This process and all below it: the clients, the gateway, Ray and the replicas."""
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, cores)


def main(model: str = "1.7B:Q1_0", *, clients: int = 4, seconds: float = 12) -> int:
    """Every server and replica has one thread. `clients` is for each."""
    plain = find_model(model), "--threads", 1, *PLAIN
    if not is_isolated():
        return subprocess.run(isolated(sys.executable, "-m", "bench.ray", *sys.argv[1:]), check=False).returncode
    print("| | Tokens/s | First token, ms |\n|---|---|---|")
    with serving(*plain) as server:
        asyncio.run(measure("No Ray", server.url, clients, seconds))
    with serving(*plain, "--ray", "local", "--replicas", 2) as server:
        two = asyncio.run(measure("Two replicas", server.url, 2 * clients, seconds))
    with serving(*plain, "--ray", "local") as server:
        one = asyncio.run(measure("One replica", server.url, clients, seconds))
        confine({min(os.sched_getaffinity(0))})
        confined = asyncio.run(measure("One replica, with everything on its core", server.url, clients, seconds))
    print(f"Two replicas give {two / one:.2f} times one, and {two / confined:.2f} times one with no core to spare.")
    return 0


if __name__ == "__main__":
    cyclopts.run(main)
