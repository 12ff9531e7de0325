import json
import logging

import anyio
import numpy as np
import psutil
import pytest
import structlog

import prism
from tests.support.tiny import END, END_THINK, THINK, Tiny, scripted

SHORT = {"max_tokens": 12}


async def collect(opening):
    async with opening as events:
        return [event async for event in events], events.reply


@pytest.mark.parametrize("anyio_backend", ["asyncio", ("asyncio", {"use_uvloop": True}), "trio"], ids=str)
async def test_a_conversation(supervisor, capfd):
    async with supervisor.session(system="Be brief.", seed=7) as session:
        first = await session.send("Name a river.", **SHORT)
        events, second = await collect(session.stream({"role": "user", "content": "Another?"}, **SHORT))
        raw = await session.complete("One, two,", **SHORT)
        history = session.history
    assert "".join(event.text for event in events) == second.content == bytes(second.token_ids).decode()
    assert [message["role"] for message in history] == ["system", "user", "assistant", "user", "assistant"]
    assert history[2::2] == [first.message, second.message]
    assert (first.finish_reason, first.stats.generated_tokens, raw.stats.prompt_tokens) == ("length", 12, 9)
    assert second.stats.cached_tokens == first.stats.context_tokens - 1
    assert second.stats.prompt_tokens == await supervisor.count_tokens(history[:-1])
    assert 0 <= second.stats.queue_secs < second.stats.first_token_secs
    assert capfd.readouterr() == ("", "")


async def test_a_stored_history_resumes_with_the_same_replies(supervisor):
    stored = json.dumps(
        [
            {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
            {"role": "user", "content": "Weather?", "name": "a"},
            {
                "role": "assistant",
                "content": None,
                "reasoning_content": "Look.",
                "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}],
            },
            {"role": "tool", "content": "Rain", "tool_call_id": "1"},
        ]
    )
    async with supervisor.session(history=json.loads(stored)) as session:
        assert session.history == json.loads(stored)
        session.history[1]["content"] = "only a copy"
        await session.send("And?", **SHORT)
        async with supervisor.session(history=json.loads(json.dumps(session.history))) as resumed:
            replies = [await one.send("More", seed=1, **SHORT) for one in (session, resumed)]
        assert session.history[1]["content"] == "Weather?"
    assert replies[0].token_ids == replies[1].token_ids
    assert replies[0].stats.cached_tokens > replies[1].stats.cached_tokens == 0


async def test_seeds_run_on_and_reset_starts_them_again(supervisor):
    async def draws(session):
        return [(await session.complete("a", temperature=3, **SHORT)).token_ids for _ in range(2)]

    async with supervisor.session(system="S", seed=2**64 - 1) as session, supervisor.session() as unseeded:
        first = await draws(session)
        await session.send("Hi", **SHORT)
        await session.reset()
        assert session.history == [{"role": "system", "content": "S"}]
        assert await draws(session) == first != await draws(unseeded)
        assert first[0] != first[1]


async def test_limits_of_the_context(tiny):
    async with prism.Supervisor(tiny, context=100) as supervisor, supervisor.session() as session:
        with pytest.raises(prism.ContextOverflow, match=r"101.*100") as caught:
            await session.complete([1] * 101)
        assert (caught.value.prompt_tokens, caught.value.limit) == (101, 100)
        for length, limit, expected in [(90, None, 10), (90, 50, 10), (100, None, 0), (5, 0, 0)]:
            reply = await session.complete([1] * length, max_tokens=limit, ignore_eos=True)
            assert (len(reply.token_ids), reply.finish_reason) == (expected, "length")


async def test_bad_input_changes_nothing(supervisor):
    async with supervisor.session() as session:
        for call, words in [
            (lambda: session.send("Hi", temprature=1), "temprature"),
            (lambda: session.send("Hi", temperature=-1), "temperature cannot be -1"),
            (lambda: session.send("Hi", temperature=float("nan")), "temperature"),
            (lambda: session.send("Hi", top_p=0), "top_p"),
            (lambda: session.send("Hi", max_tokens=2.5), "max_tokens"),
            (lambda: session.send("Hi", max_tokens=True), "max_tokens"),
            (lambda: session.send("Hi", seed=2**64), "seed"),
            (lambda: session.send("Hi", stop=[""]), "stop"),
            (lambda: session.send("Hi", timeout=float("nan")), "timeout"),
            (lambda: session.send("a" * (9 << 20)), "limit"),
            (lambda: session.send([]), "no messages"),
            (lambda: session.send(None), "NoneType"),
            (lambda: session.send({"role": "king", "content": "Hi"}), "role"),
            (lambda: session.send({"role": "user"}), "no content"),
            (lambda: session.send({"role": "user", "content": "Hi", "colour": 1}), "colour"),
            (lambda: session.send({"role": "user", "content": [{"type": "image_url"}]}), "image_url"),
            (lambda: session.complete(""), "empty"),
            (lambda: session.complete([5, 261]), "261"),
            (lambda: session.complete([-1]), "-1"),
            (lambda: session.complete([2**70]), "token ids"),
            (lambda: supervisor.chat([]), "messages"),
        ]:
            with pytest.raises(prism.RejectedInput, match=words):
                await call()
        assert (session.history, session.fault) == ([], None)
        assert (await session.complete(np.arange(5), max_tokens=np.int64(2))).stats.generated_tokens == 2


@pytest.mark.parametrize(
    "option", [{"threads": 0}, {"memory": "lots"}, {"max_sessions": 10**6}, {"system": 1}], ids=str
)
def test_bad_supervisor_options(option):
    with pytest.raises(prism.RejectedInput):
        prism.Supervisor("model.gguf", **option)


async def test_a_model_that_cannot_run_is_one_line(tiny, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(tiny.read_bytes()[:-500])
    for model, options, words in [(cut, {}, "cut.gguf: the file is cut short"), (tiny, {"memory": "1MB"}, "needs")]:
        with pytest.raises(prism.ModelError, match=f"^[^\n]*{words}[^\n]*$"):
            await prism.Supervisor(model, **options).__aenter__()
    with pytest.raises(prism.RejectedInput, match="longest is 8192"):
        await prism.Supervisor(tiny, context=9000).__aenter__()


async def test_text_reasoning_and_stops(tmp_path):
    smile = "🙂".encode()
    model = scripted(
        [THINK, "\nHm, END.", END_THINK, "\n\nA ", smile[:1], smile[1:3], smile[3:] + b" E", "ND", b"\xff!"]
    )
    model.metadata["general.sampling.temp"] = 0.1
    async with prism.Supervisor(model.write(tmp_path / "model.gguf")) as supervisor:
        assert supervisor.info.sampling.temperature == 0.1
        events, reply = await collect(supervisor.stream("Hi"))
        assert events == [prism.ReasoningDelta("Hm, END."), *map(prism.TextDelta, ["A ", "🙂 E", "ND", "\ufffd!"])]
        assert reply.message == {"role": "assistant", "content": "A 🙂 END\ufffd!", "reasoning_content": "Hm, END."}
        assert (reply.finish_reason, len(reply.token_ids)) == ("stop", 9)
        for options, content, reason in [
            ({"stop": "END", "max_tokens": 8}, "A 🙂 ", "stop"),
            ({"stop": ["ENDS"], "max_tokens": 8}, "A 🙂 END", "length"),
            ({"max_tokens": 5}, "A \ufffd", "length"),
        ]:
            events, reply = await collect(supervisor.stream("Hi", **options))
            assert "".join(event.text for event in events[1:]) == reply.content == content
            assert reply.finish_reason == reason
        assert len((await supervisor.complete("Hi", ignore_eos=True, max_tokens=30)).token_ids) == 30


async def test_markers_are_text_unless_asked_for(supervisor):
    assert await supervisor.tokenize("<|im_end|>") == list(b"<|im_end|>")
    assert await supervisor.tokenize("<|im_end|>", special=True) == [END]
    assert (await supervisor.tokenize([{"role": "user", "content": "<|im_end|>"}])).count(END) == 1
    assert await supervisor.tokenize("") == []


async def test_errors_leave_the_blocks_as_themselves(tiny):
    with pytest.raises(ZeroDivisionError):
        async with prism.Supervisor(tiny) as supervisor, supervisor.session() as session, session.stream("Hi"):
            raise ZeroDivisionError
    for call in (session.send("Hi"), supervisor.chat("Hi"), session.reset()):
        with pytest.raises(prism.PrismError, match="closed"):
            await call


async def test_weights_are_in_memory_once_and_read_only(tmp_path):
    path = Tiny(width=1024, hidden=4096).write(tmp_path / "model.gguf")
    async with prism.Supervisor(path) as supervisor:
        assert psutil.Process(supervisor.status().loader_pid).num_threads() == 1
        async with supervisor.session() as one, supervisor.session() as two:
            for session in (one, two):
                await session.send("Hi", **SHORT)
                actor = psutil.Process(session.pid)
                assert actor.memory_full_info().uss < 25 << 20 < supervisor.info.weight_bytes / 4
                assert any(
                    m.perms == "r--p" and m.rss >= supervisor.info.weight_bytes for m in actor.memory_maps(False)
                )


@pytest.mark.parametrize("configured", [False, True])
async def test_the_log_names_sessions_and_holds_no_text(supervisor, configured, caplog):
    caplog.set_level(logging.DEBUG, "prism")
    if configured:
        structlog.configure(processors=[capture := structlog.testing.LogCapture()])
    try:
        async with supervisor.session() as session:
            reply = await session.send("a secret", **SHORT)
            psutil.Process(session.pid).send_signal(11)
            with anyio.fail_after(5), pytest.raises(prism.SessionFault, match="Segmentation"):
                await session.send("a secret")
    finally:
        structlog.reset_defaults()
    text = str(capture.entries).replace("': ", "=") if configured else caplog.text
    assert "call_finished" in text and "SIGSEGV" in text and f"session={session.id}" in text
    assert "secret" not in text and reply.content not in text and "Segmentation" not in text


def test_the_export_list_is_true():
    public = {name for name, value in vars(prism).items() if name[0] != "_" and type(value) is not type(prism)}
    assert public == set(prism.__all__)
