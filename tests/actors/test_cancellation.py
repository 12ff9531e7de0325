import asyncio
import os
import signal
import time

import anyio
import pytest

import prism
from tests.support.processes import cpu_seconds, eventually
from tests.support.tiny import CHATML, Tiny

LONG_PROMPT = {"turn": "x" * 30_000}
LONG_REPLY = {"turn": "Go on", "ignore_eos": True}


async def by_timeout(session, work):
    with pytest.raises(prism.DeadlineExceeded):
        await session.send(**work, timeout=0.2)


async def by_scope(session, work):
    with anyio.move_on_after(0.2) as scope:
        await session.send(**work)
    assert scope.cancelled_caught


async def by_task(session, work):
    task = asyncio.ensure_future(session.send(**work))
    await anyio.sleep(0.2)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def by_leaving(session, work):
    async with session.stream(**work) as events:
        await anyio.sleep(0.2)
    with pytest.raises(prism.PrismError, match="no reply"):
        _ = events.reply


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_every_way_of_cancelling_stops_the_work_and_rolls_back(slow, anyio_backend):
    async with prism.Supervisor(slow) as supervisor:
        async with supervisor.session(seed=1) as session:
            expected = [(await session.send(text, max_tokens=8)).token_ids for text in ("a" * 200, "b")]
        for way in [by_timeout, by_scope, by_leaving] + [by_task] * (anyio_backend == "asyncio"):
            for work in (LONG_PROMPT, LONG_REPLY):
                async with supervisor.session(seed=1) as session:
                    first = await session.send("a" * 200, max_tokens=8)
                    history, pid = session.history, session.pid
                    await way(session, work)
                    await eventually(lambda: supervisor.status().sessions[0].state == "idle", 1)
                    used = cpu_seconds(pid)
                    await anyio.sleep(0.1)
                    assert cpu_seconds(pid) - used < 0.03
                    assert (session.history, session.fault, session.pid) == (history, None, pid)
                    second = await session.send("b", max_tokens=8)
                    assert [first.token_ids, second.token_ids] == expected
                    assert second.stats.cached_tokens >= first.stats.context_tokens - 1


async def test_stop_keeps_exactly_what_was_read(supervisor):
    async with supervisor.session() as session:
        for leave in (True, False):
            said = ""
            async with session.stream(**LONG_REPLY) as events:
                async for event in events:
                    if len(said := said + event.text) == 5:
                        await anyio.sleep(0.05)  # the actor runs ahead
                        events.stop()
                        if leave:
                            break
            assert (events.reply.content, events.reply.finish_reason) == (said, "cancelled")
            assert bytes(events.reply.token_ids).decode() == session.history[-1]["content"] == said
        async with session.stream("Never mind") as events:
            events.stop()
        assert session.history[-1] == {"role": "assistant", "content": ""}


async def test_a_deadline_holds_while_nobody_reads(slow):
    async with prism.Supervisor(slow) as supervisor, supervisor.session() as session:
        async with session.stream(**LONG_PROMPT, timeout=0.1) as events:
            await eventually(lambda: supervisor.status().sessions[0].state == "idle", 1)
            with pytest.raises(prism.DeadlineExceeded):
                await anext(events)
        assert session.history == []


async def test_cancelling_while_tokenizing_is_no_fault(supervisor):
    async with supervisor.session() as session:
        pid = session.pid
        with pytest.raises(prism.DeadlineExceeded):
            await session.send("<think> a1" * 700_000, timeout=0.1)
        assert (await session.send("Hi", max_tokens=3)).stats.generated_tokens == 3
        assert (session.fault, session.pid) == (None, pid)


async def test_a_brief_stop_is_forgiven(supervisor):
    async with supervisor.session() as session, session.stream("Hi", max_tokens=2000) as events:
        os.kill(session.pid, signal.SIGSTOP)
        await anyio.sleep(0.3)
        os.kill(session.pid, signal.SIGCONT)
        assert len((await events.drain()).token_ids) == 2000


async def test_a_runaway_template_harms_only_its_own_call(tmp_path):
    spin = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    cases = {
        "spin": spin,
        "grow": "{{ ('a' * 4000000000) | length }}",
        "flood": spin.replace("{% end", "text{% end", 1),
    }
    template = "".join(
        f"{{% if messages[-1].content == '{name}' %}}{body}{{% endif %}}" for name, body in cases.items()
    )
    path = Tiny(template=template + CHATML).write(tmp_path / "model.gguf")
    async with prism.Supervisor(path, hang_timeout=1) as supervisor, supervisor.session() as session:
        with pytest.raises(prism.DeadlineExceeded):
            await session.send("spin", timeout=0.1)
        began = time.monotonic()
        await session.send("Hi", max_tokens=1)
        assert time.monotonic() - began < 3  # it did not have to wait for the template's own limit
        for name, words in [("grow", "MemoryError"), ("flood", "more than"), ("spin", "ran for more than")]:
            with pytest.raises(prism.ModelError, match=words):
                await session.send(name)
        assert (await session.send("Hi", max_tokens=3)).stats.generated_tokens == 3
