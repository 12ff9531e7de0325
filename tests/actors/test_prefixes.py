import psutil

import prism
from tests.support.tiny import CHATML, Tiny

FEW = {"max_tokens": 6, "seed": 1}


def say(role, content):
    return {"role": role, "content": content}


async def test_regenerating_and_editing_reuse_whole_messages(supervisor):
    messages = [say("user", "a" * 300)]
    first = await supervisor.chat(messages, **FEW)
    again = await supervisor.chat(messages, **FEW)
    assert (again.token_ids, again.stats.cached_tokens) == (first.token_ids, first.stats.prompt_tokens - 1)
    for last in ("What next?", "What else?"):
        reply = await supervisor.chat([*messages, first.message, say("user", last)], **FEW)
        assert reply.stats.prompt_tokens - reply.stats.cached_tokens >= len(last)
        assert reply.stats.cached_tokens >= first.stats.context_tokens - 1


async def test_borrowers_cannot_probe_each_other(tiny):
    async with prism.Supervisor(tiny, max_sessions=1) as supervisor:

        async def cached(guess, *, prepare=False, **options):
            await supervisor.chat([say("system", "s" * 99), say("user", "my pin is 1234")], **FEW)
            messages = [say("system", "s" * 99), say("user", guess)]
            if prepare:  # a call that never reaches the cache must not vouch for what is in it
                async with supervisor.stream(messages):
                    pass
            return (await supervisor.chat(messages, **FEW, **options)).stats.cached_tokens

        wrong = await cached("xx xxx xx xxxx")
        assert await cached("my pin is 1235") == wrong > 99
        assert await cached("my pin is 1235", prepare=True) == wrong
        assert await cached("my pin is 1234", cache_salt="other") == 0
        for later, expected in [("my pin is 1235", 0), ("my pin is 1234 and", 14)]:
            await supervisor.complete("my pin is 1234", **FEW)
            assert (await supervisor.complete(later, **FEW)).stats.cached_tokens == expected


async def test_interleaved_conversations_each_keep_their_cache(supervisor):
    chats = [[say("system", "Be brief.")] for _ in range(3)]
    for turn in range(3):
        for number, messages in enumerate(chats):
            messages.append(say("user", f"{number}" * 100))
            reply = await supervisor.chat(messages, **FEW)
            messages.append(reply.message)
            assert not turn or reply.stats.prompt_tokens - reply.stats.cached_tokens < 130


async def test_a_template_that_rewrites_earlier_turns(tmp_path):
    template = CHATML + "{{ '<think>\\n\\n</think>' }}"  # as Qwen's, it leaves this out of earlier turns
    path = Tiny(template=template).write(tmp_path / "model.gguf")
    async with prism.Supervisor(path) as supervisor, supervisor.session() as session:
        first, second = await session.send("a" * 300, **FEW), await session.send("b", **FEW)
        assert second.stats.cached_tokens == first.stats.prompt_tokens - 4
        assert (await supervisor.chat(session.history[:-1], **FEW)).token_ids == second.token_ids


async def test_the_supervisors_system_prompt_is_computed_once_and_shared(slow):
    system = "Be brief. " * 400
    async with prism.Supervisor(slow) as supervisor, supervisor.session(system=system) as session:
        expected = await session.send("Hi", **FEW)
    async with prism.Supervisor(slow, system=system) as supervisor, supervisor.session() as session:
        for reply in (await session.send("Hi", **FEW), await supervisor.chat("Hi", cache_salt="x", **FEW)):
            assert (reply.token_ids, reply.stats.cached_tokens) == (expected.token_ids, supervisor.info.system_tokens)
        size = supervisor.info.system_tokens * supervisor.info.cache_bytes_per_token
        assert psutil.Process(session.pid).memory_full_info().uss < 0.6 * size and size > 24e6
        await session.complete("Something else", **FEW)  # it writes over its view of the shared pages
        assert (await supervisor.chat("Hi", **FEW)).token_ids == expected.token_ids
