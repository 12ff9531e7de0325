import asyncio
import os
import random
import signal
import sys
import time
from contextlib import AsyncExitStack

import anyio
import psutil
import pytest

import prism
from prism.actors import batcher_keeper, shared
from prism.machine import spare_memory, usable_cores
from prism.options.values import parse_size
from tests.support.arena import ledger_of
from tests.support.batches import kill_batcher, open_sessions, say_in_turn, say_together
from tests.support.processes import cpu_seconds, eventually, wait_until

ENDLESS = {"ignore_eos": True}


async def test_the_queue_is_bounded_and_first_come(tiny):
    async with prism.Supervisor(tiny, max_sessions=1, max_queue=3) as supervisor:
        order = []

        async def call(number):
            await supervisor.chat("Hi", max_tokens=1)
            order.append(number)

        async with supervisor.session() as session:
            with pytest.raises(prism.DeadlineExceeded):
                await supervisor.chat("Hi", timeout=0.05)
            calls = [asyncio.ensure_future(call(number)) for number in range(3)]
            await eventually(lambda: supervisor.status().queued == 3)
            with pytest.raises(prism.Overloaded):
                await supervisor.session().__aenter__()
            assert await supervisor.count_tokens("Hi") == 2
            async with session.stream("Hi"):
                for overlapping in (session.send("Hi"), session.reset()):
                    with pytest.raises(prism.SessionBusy):
                        await overlapping
            calls.pop(1).cancel()
        await asyncio.gather(*calls)
        assert order == [0, 2]
        async with supervisor.session():
            assert [row.pooled for row in supervisor.status().sessions] == [False]


async def test_an_unread_stream_holds_no_core_and_no_memory_that_others_need(tiny):
    async with prism.Supervisor(tiny) as supervisor:
        info, expected = supervisor.info, await supervisor.complete("a" * 1000, seed=1, max_tokens=2000, **ENDLESS)
    memory = info.weight_bytes + 3072 * info.cache_bytes_per_token
    async with prism.Supervisor(tiny, threads=1, memory=memory, hang_timeout=0.5) as supervisor:
        assert supervisor.info.context == 3072
        async with supervisor.stream_complete("a" * 1000, seed=1, max_tokens=2000, **ENDLESS) as events:
            await anyio.sleep(1)
            (row,) = supervisor.status().sessions
            used = cpu_seconds(row.pid)
            await supervisor.complete("b" * 3000, max_tokens=5, timeout=20)
            assert row.state == "running" and row.tokens < 2000 and cpu_seconds(row.pid) - used < 0.05
            assert (await events.drain()).token_ids == expected.token_ids


async def test_32_long_conversations_under_a_small_budget(tiny):
    async def converse(supervisor, number):
        async with supervisor.session(seed=number) as session:
            return [(await session.send(f"{number} " * 60, max_tokens=150, **ENDLESS)).token_ids for _ in range(3)]

    async with prism.Supervisor(tiny) as supervisor:
        info, expected = supervisor.info, [await converse(supervisor, number) for number in range(32)]
    memory = info.weight_bytes + 2500 * info.cache_bytes_per_token
    async with prism.Supervisor(tiny, memory=memory) as supervisor:
        everyone, most, waited = asyncio.gather(*(converse(supervisor, number) for number in range(32))), 0, False
        while not everyone.done():
            status = supervisor.status()
            most, waited = max(most, status.memory_used), waited or any(s.state == "waiting" for s in status.sessions)
            await anyio.sleep(0.01)
        assert everyone.result() == expected
        assert waited and 0.9 * memory < most <= memory


async def test_cache_memory_is_committed_as_used_and_really_given_back(slow):
    async with prism.Supervisor(slow) as supervisor:
        size = supervisor.info.cache_bytes_per_token * 3000
        memory = supervisor.info.weight_bytes + size * 3 // 2
    async with prism.Supervisor(slow, memory=memory, context=8192, max_queue=0) as supervisor:  # noqa: SIM117
        async with supervisor.session() as one, supervisor.session() as two:
            await one.complete("a" * 10, max_tokens=1)
            committed = lambda: 512 * os.fstat(ledger_of(supervisor).arena).st_blocks  # noqa: E731
            own = lambda: psutil.Process(one.pid).memory_full_info().uss  # noqa: E731
            before = own()
            assert 0 < committed() < 0.1 * size
            await one.complete("a" * 3000, max_tokens=1)
            await eventually(lambda: 0.9 * size < committed() < 1.3 * size and own() - before < 0.3 * size)
            async with two.stream_complete("b" * 3000):
                await eventually(lambda: [row.memory > 0 for row in supervisor.status().sessions] == [False, True])
                with pytest.raises(prism.Overloaded, match="waiting"):
                    await one.complete("a" * 3000)
            with pytest.raises(prism.ContextOverflow, match="8000 tokens, but the memory budget holds"):
                await one.complete("a" * 8000)
            await two.reset()
            assert (supervisor.status().memory_used, one.fault) == (supervisor.info.weight_bytes, None)
            await eventually(lambda: committed() == 0)


async def busy(stack, supervisor, count):
    sessions = [await stack.enter_async_context(supervisor.session()) for _ in range(count)]
    for session in sessions:
        await stack.enter_async_context(session.stream("x" * 30_000))
    return [session.pid for session in sessions]


async def shares(pids, seconds=1.0):
    """Cores' worth of time that each process uses."""
    began, before = time.monotonic(), [cpu_seconds(pid) for pid in pids]
    await anyio.sleep(seconds)
    return [(cpu_seconds(pid) - used) / (time.monotonic() - began) for pid, used in zip(pids, before, strict=True)]


@pytest.mark.parametrize("batching", [True, False], ids=["the batcher is gone", "no batching"])
async def test_actors_take_turns_and_a_stopped_or_dead_one_loses_the_cores(slow, batching, monkeypatch):
    monkeypatch.setattr(batcher_keeper, "_RESTART_DELAYS", (600,))
    supervisor = prism.Supervisor(slow, threads=1, hang_timeout=600, batching=batching)
    async with supervisor, AsyncExitStack() as stack:
        if batching:
            await kill_batcher(supervisor)
        pids = await busy(stack, supervisor, 4)
        await eventually(lambda: all(row.tokens for row in supervisor.status().sessions))
        used = await shares(pids)
        assert sum(used) < 1.2 and min(used) > 0.3 * max(used) > 0
        for number in (signal.SIGSTOP, signal.SIGKILL, signal.SIGSTOP):
            pids.remove(pid := wait_until(lambda: holder_among(supervisor, pids)))
            os.kill(pid, number)
            await has_worked(pids, 0.1)


def holder_among(supervisor, pids):
    """The process that has the cores, if it is one of these."""
    words = memoryview(os.pread(turns_of(supervisor), shared.TURNS_BYTES, 0)).cast("q")
    pid = words[shared.PIDS + words[shared.HOLDER] % shared.SLOTS]
    return pid if pid in pids else None


def turns_of(supervisor):
    return supervisor._spawner._turns.descriptor


async def has_worked(pids, seconds):
    goals = {pid: cpu_seconds(pid) + seconds for pid in pids}
    await eventually(lambda: all(cpu_seconds(pid) > goal for pid, goal in goals.items()))


async def test_a_batcher_and_its_members_keep_to_the_budget(slow):
    async with prism.Supervisor(slow, threads=1) as supervisor, AsyncExitStack() as stack:
        pids = await busy(stack, supervisor, 4)
        await eventually(lambda: supervisor.status().counts.batched_passes > 2)
        batcher, *members = await shares([*supervisor.status().batcher_pids, *pids])
        assert batcher + sum(members) < 1.2 and batcher > sum(members)


async def test_one_alone_gets_every_core(slow):
    async with prism.Supervisor(slow, threads=2) as supervisor, AsyncExitStack() as stack:
        (pid,) = await busy(stack, supervisor, 1)
        await anyio.sleep(1)
        first, second = (thread.user_time + thread.system_time for thread in psutil.Process(pid).threads())
        assert second > 0.5 * first > 0


@pytest.mark.parametrize("batching", [True, False])
async def test_nonsense_in_the_table_of_turns_stops_nobody(tiny, batching):
    size = shared.TURNS_BYTES
    # No word of these could be a pid, so no other process on the machine is woken.
    nonsense = [b"\x7f" * size, b"\xff" * size, b"\x80" * size, random.Random(0).randbytes(size), bytes(size)]
    supervisor = prism.Supervisor(tiny, threads=2, batching=batching)
    async with supervisor, open_sessions(supervisor, 3) as sessions:
        expected = await say_in_turn(sessions, max_tokens=60)
        for junk in nonsense:
            calls = asyncio.ensure_future(say_together(sessions, max_tokens=60))
            for _ in range(5):
                os.pwrite(turns_of(supervisor), junk, 0)
                await anyio.sleep(0.01)
            assert await calls == expected
        assert supervisor.status().counts.batcher_restarts == 0


def test_cgroups_and_the_affinity_mask_set_the_defaults(tmp_path):
    def machine(name, membership, files):
        for path, text in {
            "proc/self/cgroup": membership,
            **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
        }.items():
            (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / path).write_text(text)
        return usable_cores(tmp_path / name), spare_memory(tmp_path / name)

    limits = {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "max"}
    limits |= {"a/memory.max": "9000", "a/memory.current": "5000", "a/memory.stat": "anon 4000\ninactive_file 1000"}
    assert machine("two", "0::/a/b\n", limits) == (1, 4000)
    limits = {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}
    limits |= {"memory/memory.limit_in_bytes": "2000", "memory/memory.usage_in_bytes": "1000"}
    assert machine("one", "4:cpu,cpuacct:/docker/x\n3:memory:/docker/x\n", limits) == (1, 800)
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, [min(allowed)])
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.skipif(sys.platform != "linux" or usable_cores() < 2, reason="it describes two of Linux's CPUs")
@pytest.mark.parametrize(("speed", "is_used"), [(1024, True), (700, True), (1, False)])
def test_slow_cores_are_left_out_only_if_they_would_slow_the_team(tmp_path, speed, is_used):
    for rank, cpu in enumerate(os.sched_getaffinity(0)):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        folder.mkdir(parents=True)
        (folder / "cpu_capacity").write_text(f"{speed if rank else 1024}\n")
    assert usable_cores(tmp_path) == (usable_cores(tmp_path / "unknown") if is_used else 1)


def test_sizes():
    assert list(map(parse_size, ["6GiB", "1.5 gb", "512M", "77", 5])) == [6 << 30, 1_500_000_000, 512 << 20, 77, 5]
