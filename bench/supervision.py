"""What supervision costs and how fast it acts: python -m bench.supervision"""

import asyncio
import contextlib
import os
import signal
import statistics
import time
from collections.abc import AsyncIterator
from itertools import pairwise

import anyio
import cyclopts
import psutil

import prism
from bench.speed import find_model
from prism.bench.rates import shared_rate

LONG = [1000 + index % 5000 for index in range(6000)]


def report(name: str, seconds: list[float]) -> None:
    print(
        f"| {name} | {1000 * statistics.median(seconds):.1f} | {1000 * max(seconds):.1f} | {len(seconds)} |", flush=True
    )


@contextlib.asynccontextmanager
async def watching_the_loop(name: str) -> AsyncIterator[None]:
    """Report how late a task wakes that sleeps 1 ms at a time."""
    stalls = []

    async def watch() -> None:
        while True:
            began = time.perf_counter()
            await anyio.sleep(0.001)
            stalls.append(time.perf_counter() - began - 0.001)

    watcher = asyncio.ensure_future(watch())
    await anyio.sleep(0.01)
    yield
    await anyio.sleep(0.01)
    watcher.cancel()
    report(f"Lateness of the host's loop while {name}", stalls)


async def cancellation(supervisor: prism.Supervisor, name: str, prompt: list[int], held: list[int]) -> None:
    control, cores = [], []
    async with supervisor.session() as session:
        for attempt in range(12):
            if held:
                await session.complete(held, max_tokens=0)
            deadline = time.perf_counter() + (timeout := 0.2 + 0.013 * attempt)
            with contextlib.suppress(prism.DeadlineExceeded):
                await session.complete(held + prompt, timeout=timeout, ignore_eos=True)
            control.append(time.perf_counter() - deadline)
            while supervisor.status().sessions[0].state != "idle":  # an actor gives up its cores before it says so
                await anyio.sleep(0.0005)
            cores.append(time.perf_counter() - deadline)
    report(f"Deadline to control back, {name}", control)
    report(f"Deadline to cores free, {name}", cores)


async def gaps(supervisor: prism.Supervisor, *, stall: bool) -> list[float]:
    async with supervisor.session() as talker, supervisor.session() as reader, reader.stream_complete(LONG):
        times = []
        async with talker.stream_complete("One, two,", max_tokens=400, ignore_eos=True) as events:
            async for _ in events:
                times.append(time.perf_counter())
                if stall and len(times) % 10 == 0:
                    os.kill(reader.pid, signal.SIGCONT if len(times) % 20 == 0 else signal.SIGSTOP)
    return [later - earlier for earlier, later in pairwise(times)]


async def sessions(supervisor: prism.Supervisor) -> None:
    opening = []
    async with contextlib.AsyncExitStack() as stack:
        opened = []
        for _ in range(32):
            began = time.perf_counter()
            opened.append(await stack.enter_async_context(supervisor.session()))
            opening.append(time.perf_counter() - began)
        report("Opening a session, 32 in a row", opening)
        await opened[-1].complete([1000], max_tokens=8, ignore_eos=True)
        own = psutil.Process(opened[-1].pid).memory_full_info().uss - supervisor.status().sessions[-1].memory
        print(f"a session's own memory, beside its cache: {own / 2**20:.1f} MiB")


async def run(model: str, threads: int | None, held: int) -> None:
    print("| Milliseconds | Median | Worst | Samples |\n|---|---|---|---|")
    path = find_model(model)
    async with contextlib.AsyncExitStack() as stack:
        async with watching_the_loop("loading"):
            supervisor = await stack.enter_async_context(prism.Supervisor(path, threads=threads, speculation="off"))
        text = "The quick brown fox, 123. " * 40_000
        async with watching_the_loop("tokenizing a megabyte"):
            await supervisor.tokenize(text)
        await cancellation(supervisor, "generating", [1000], [])
        await cancellation(supervisor, "in a prompt", LONG, [])
        await cancellation(supervisor, f"{held} tokens into a prompt", LONG, (LONG * 6)[:held])
        report("Gap in a stream beside a 6,000-token prompt", await gaps(supervisor, stall=False))
        report("The same, with that session stopped and continued", await gaps(supervisor, stall=True))
        await sessions(supervisor)
        for count in (1, 2, 4, 8, 32, 64):
            print(f"{count} sessions: {await shared_rate(supervisor, count, 2, 24):.1f} tokens/s in all")
        print(f"loading took {supervisor.info.load_secs:.2f} s")


def main(model: str = "1.7B:Q1_0", *, threads: int | None = None, held: int = 6000) -> None:
    asyncio.run(run(model, threads, held))


if __name__ == "__main__":
    cyclopts.run(main)
