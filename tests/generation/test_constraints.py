"""The final check of a constrained reply, and the limits on a constraint, through real sessions."""

import json
import os
import resource
import signal
import socket

import psutil
import pytest

import prism
from tests.support.processes import eventually, is_gone
from tests.support.templates import TEMPLATES
from tests.support.tiny import END, Tiny, scripted

BIG = 1234567890123456789
SLOW_REGEX = "(?i)" + r"\p{Any}" * 3000
# The grammar allows only [7,7], which the check refuses.
SEVEN = {"type": "integer", "minimum": 7, "maximum": 7}
UNIQUE = {"type": "array", "items": SEVEN, "minItems": 2, "maxItems": 2, "uniqueItems": True}


def running(model, folder, **options):
    return prism.Supervisor(model.write(folder / "model.gguf"), threads=1, **options)


def tool(value, **more):
    return {"name": "files.read", "parameters": {"properties": {"value": value}, "required": ["value"]}, **more}


@pytest.mark.parametrize("style", TEMPLATES)
async def test_numbers_stay_exact_in_every_style_of_call(style, tmp_path):
    optional = {"never": {"not": {}}, "path": {"anyOf": [{"not": {}}, {"enum": ["a"], "format": "path"}]}}
    definition = tool({"enum": [BIG, BIG + 1]}, strict=True)
    definition["parameters"]["properties"] |= optional
    async with running(Tiny(template=TEMPLATES[style]), tmp_path) as supervisor:
        for seed in range(4):
            options = {"seed": seed, "think": False, "temperature": 5, "logit_bias": {END: 30}}
            reply = await supervisor.chat("Hi", tools=[definition], tool_choice="files.read", **options)
            arguments = json.loads(reply.tool_calls[0]["function"]["arguments"])
            assert arguments.pop("value") in (BIG, BIG + 1)
            assert arguments in ({}, {"path": "a"})
        assert (await supervisor.chat("Hi", schema={"enum": [BIG, BIG + 1]}, think=False)).parsed in (BIG, BIG + 1)


async def test_a_reply_that_fails_the_check_is_rolled_back(supervisor):
    async with supervisor.session() as session:
        with pytest.raises(prism.InvalidReply, match=r"at \$, \[7,7\] has non-unique elements"):
            await session.send("Hi", schema=UNIQUE)
        with pytest.raises(prism.InvalidReply):
            async with session.stream("Hi", schema=UNIQUE) as events:
                await events.drain()
        assert (session.history, session.fault) == ([], None)
        assert (await session.send("Hi", schema=UNIQUE, strict=False)).parsed == [7, 7]
        assert (await session.send("Hi", schema=UNIQUE, max_tokens=2)).finish_reason == "length"
        async with session.stream("Hi", schema=UNIQUE) as events:
            await anext(events)
            await eventually(lambda: supervisor.status().sessions[0].state == "idle")  # the actor has run to the end
            events.stop()
        assert (events.reply.content, events.reply.finish_reason) == ("[", "cancelled")


async def test_a_call_is_checked_unless_its_tool_is_not_strict(tmp_path):
    async with running(scripted(["<tool_call>"], template=TEMPLATES["json"]), tmp_path) as supervisor:
        one = {"parallel_tool_calls": False, "seed": 0}
        for options in ({"tools": [tool(UNIQUE, strict=True)]}, {"tools": [tool(UNIQUE)], "tool_choice": "required"}):
            with pytest.raises(prism.InvalidReply, match=r"files\.read does not fit .* at \$\.value, \[7,7\]"):
                await supervisor.chat("Hi", **options, **one)
        reply = await supervisor.chat("Hi", tools=[tool(UNIQUE, strict=False)], tool_choice="required", **one)
        assert json.loads(reply.tool_calls[0]["function"]["arguments"]) == {"value": [7, 7]}


async def test_a_refusal_is_whole(supervisor):
    broken = tool({"type": "string", "pattern": "(a"})
    for options, words in [
        (
            {"tools": [{"name": "ping"}, broken], "tool_choice": "required"},
            "the tool files.read .*/properties/value.*'.a'",
        ),
        ({"regex": "a" * 2000 + "(?<=a)b"}, "look-around, including look-ahead and look-behind, is not supported"),
        ({"grammar": "root ::= missing"}, "'missing' not found"),
    ]:
        with pytest.raises(prism.RejectedInput, match=words):
            await supervisor.chat("Hi", **options)
    reply = await supervisor.chat("Hi", tools=[broken | {"strict": False}], tool_choice="required", max_tokens=1)
    assert reply.finish_reason == "length"


async def test_no_reference_is_fetched(supervisor):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/schema"
        with pytest.raises(prism.RejectedInput, match="not fetched"):
            await supervisor.chat("Hi", schema={"$ref": url})
        assert (await supervisor.chat("Hi", schema={"$schema": url, "const": 1})).parsed == 1
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


async def test_a_slow_constraint_is_refused_or_cancelled_and_never_latches(tiny):
    async with prism.Supervisor(tiny, hang_timeout=1) as supervisor, supervisor.session() as session:
        actor = psutil.Process(session.pid)
        assert (await session.send("Hi", regex="a")).content == "a"
        with pytest.raises(prism.DeadlineExceeded):
            await session.send("Hi", regex=SLOW_REGEX, timeout=0.2)
        with pytest.raises(prism.RejectedInput, match="regex cannot be enforced: it took more than 5 s of CPU"):
            await session.send("Hi", regex=SLOW_REGEX * 8)
        assert (await session.send("Hi", regex="b")).content == "b"
        (worker,) = actor.children()
        worker.kill()  # between calls, which the next one must not notice
        await eventually(lambda: is_gone(worker.pid))
        assert (await session.send("Hi", regex="c")).content == "c"
        await eventually(lambda: not actor.children())
        assert session.fault is None


async def test_a_constraint_under_a_tight_limit_on_memory(supervisor):
    async with supervisor.session() as session:
        actor = psutil.Process(session.pid)
        await session.send("Hi", regex="a")
        (worker,) = actor.children()
        worker.kill()
        await eventually(lambda: is_gone(worker.pid))
        actor.rlimit(resource.RLIMIT_AS, (actor.memory_info().vms + (16 << 20),) * 2)
        assert (await session.send("Hi", regex="b")).content == "b"
        with pytest.raises(prism.RejectedInput, match="ran out of memory"):
            await session.send("Hi", regex=r"\w" * 100_000)
        assert session.fault is None


async def test_the_death_of_an_actor_ends_its_constraint_s_process(supervisor):
    async with supervisor.session() as session:
        actor = psutil.Process(session.pid)
        with pytest.raises(prism.SessionFault, match="SIGKILL"):
            async with session.stream("Hi", regex=SLOW_REGEX) as events:
                await eventually(actor.children)
                (worker,) = actor.children()
                await eventually(lambda: worker.name() == "prism-grammar")  # by then it has closed the actor's socket
                worker.suspend()
                os.kill(session.pid, signal.SIGKILL)
                await events.drain()
        await eventually(lambda: not psutil.pid_exists(worker.pid))  # not even as a zombie
