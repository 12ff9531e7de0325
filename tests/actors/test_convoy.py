"""Sessions that share their passes over the weights stay as separate as any others."""

import mmap
import os
import random
import signal
from pathlib import Path

import anyio
import psutil
import pytest

import prism
from prism.actors.protocol import TABLE_BYTES
from tests.support.processes import eventually
from tests.support.tiny import Tiny

CALL = {"max_tokens": 40, "ignore_eos": True, "temperature": 5}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """More weights than a convoy is formed for."""
    model = Tiny(layers=4, width=512, hidden=1024, heads=8, kv_heads=4, head_size=64)
    return model.write(tmp_path_factory.mktemp("models") / "large.gguf")


async def together(supervisor, count, meanwhile):
    """Each session's tokens or error, and its actor's switches of its own accord."""
    results = {}

    async def generate(seed):
        async with supervisor.session() as session:
            actor = psutil.Process(session.pid)
            try:
                results[seed] = (
                    (await session.complete([1, 2, 3], seed=seed, **CALL)).token_ids,
                    actor.num_ctx_switches().voluntary,
                )
            except prism.SessionFault as error:
                results[seed] = error, 0

    async with anyio.create_task_group() as group:
        for seed in range(count):
            group.start_soon(generate, seed)
        await eventually(lambda: sum(row.generated_tokens > 1 for row in supervisor.status().sessions) >= count - 1, 30)
        await meanwhile()
    return [results[seed] for seed in range(count)]


@pytest.mark.parametrize("threads", [1, 2])
async def test_sessions_take_turns_by_slice_and_no_fault_spreads(large, threads):
    async def nothing():
        pass

    async def harm():
        for row, number in zip(supervisor.status().sessions[1:], (signal.SIGKILL, signal.SIGSTOP), strict=False):
            os.kill(row.pid, number)

    async def scribble():
        """Any actor could. Small numbers look like places, slots and tickets."""
        loader, noise = Path(f"/proc/{supervisor.status().loader_pid}/fd"), random.Random(0)
        table = next(path for path in loader.iterdir() if path.stat().st_size == TABLE_BYTES)
        with table.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped, memoryview(mapped).cast("q") as words:
            for _ in range(10):
                for first in (0, 1024, 1024 + 2 * 4096, len(words) - 2):  # not the pids, which name real processes
                    for at in range(first, min(first + 12, len(words))):
                        words[at] = noise.choice([noise.randrange(-3, 20), noise.randrange(-(2**63), 2**63)])
                await anyio.sleep(0.01)

    async with prism.Supervisor(large, threads=threads, speculation="off", hang_timeout=1) as supervisor:
        async with supervisor.session() as session:
            alone = [(await session.complete([1, 2, 3], seed=seed, **CALL)).token_ids for seed in range(6)]
        calm = await together(supervisor, 6, nothing)
        assert [tokens for tokens, _ in calm] == alone
        assert sum(switches for _, switches in calm) > 6 * 40 * 3  # in mid-pass: it has ten slices
        harmed = [tokens for tokens, _ in await together(supervisor, 6, harm)]
        assert sum(isinstance(one, prism.SessionFault) for one in harmed) == 2
        assert sum(one == other for one, other in zip(harmed, alone, strict=True)) == 4
        if psutil.LINUX:
            assert [tokens for tokens, _ in await together(supervisor, 6, scribble)] == alone
