"""Guesses change how many passes a reply takes, and nothing else."""

import anyio
import pytest

import prism
from tests.support.checkpoints import PROMPT, write_assistant, write_checkpoint
from tests.support.tiny import TOKENS, Tiny, scripted

LONG = {"max_position_embeddings": 4096}
CALLS = [
    {"temperature": 0},
    {"seed": 1, "temperature": 0.1},
    {"seed": 2, "top_k": 2, "repeat_penalty": 1.1, "presence_penalty": 0.1, "logprobs": 1},
    {"seed": 3, "regex": "(abcab){9}c(abcab){9}", "ignore_eos": None},
    {"temperature": 0, "regex": "(xy){20}", "max_tokens": 25, "ignore_eos": None},
    {"temperature": 0, "logit_bias": {97: 100}, "stop": "a" * 31},
]


async def converse(model, **options):
    """What was said, and the statistics."""
    async with prism.Supervisor(model, threads=2, system="Be brief.", **options) as supervisor:
        async with supervisor.session() as session:
            replies = [await session.send("Go on", **{"max_tokens": 100, "ignore_eos": True} | call) for call in CALLS]
            async with session.stream("Left early", logit_bias={98: 100}) as events:
                for _ in range(40):
                    await anext(events)
            async with session.stream("Stopped", logit_bias={98: 100}, temperature=0) as events:
                for _ in range(40):
                    await anext(events)
                events.stop()
            replies += [events.reply, await session.send("And then?", temperature=0, max_tokens=30, logprobs=True)]
        said = [(reply.token_ids, reply.content, reply.finish_reason, reply.logprobs) for reply in replies]
        return said, [reply.stats for reply in replies], supervisor.info.speculation


def total(stats, name):
    return sum(getattr(one, name) for one in stats)


@pytest.mark.parametrize("name", ["qwen3-q8", "gemma4", "qwen35-moe"])
async def test_every_source_gives_the_tokens_of_plain_decoding(name, tmp_path):
    model = write_checkpoint(tmp_path / "model", name, predicts="qwen35" in name, **LONG)
    expected, plain, sources = await converse(model, speculation="off")
    assert (sources, total(plain, "drafted")) == ([], 0)
    ways = [({"speculation": "lookup"}, ["lookup"]), ({"draft": model, "mtp_fixed": True}, ["draft"])]
    if name == "gemma4":
        ways.append(({"draft": write_assistant(tmp_path / "assistant"), "mtp_fixed": True}, ["draft"]))
    if name == "qwen35-moe":
        ways += [({}, ["lookup", "mtp"]), ({"speculation": "mtp", "mtp_fixed": True, "draft_tokens": 5}, ["mtp"])]
    for options, names in ways:
        said, stats, sources = await converse(model, **options)
        assert (said, sources) == (expected, names), options
        assert total(stats, "drafted") > 0, options
        assert [one.forwards + one.accepted for one in stats[:6]] == [one.forwards for one in plain[:6]]
        assert [one.cached_tokens for one in stats[:6]] == [one.cached_tokens for one in plain[:6]]
        if options.get("draft") == model:  # a model is always right about its own greedy reply, in any turn
            assert stats[0].acceptance == stats[-1].acceptance == 1


async def test_a_prediction_block_from_another_file_and_of_another_type(tmp_path):
    bare, whole = (
        write_checkpoint(tmp_path / str(predicts), "qwen35", predicts=predicts) for predicts in (False, True)
    )
    replies = []
    for model, options in ((whole, {"speculation": "mtp"}), (bare, {"mtp_from": whole})):
        async with prism.Supervisor(model, mtp_fixed=True, **options) as supervisor:
            replies.append(await supervisor.complete(PROMPT[:70], max_tokens=180, temperature=0, ignore_eos=True))
    assert len({(tuple(reply.token_ids), reply.stats.drafted, reply.stats.accepted) for reply in replies}) == 1


async def test_guessing_stops_when_the_guesses_are_wrong(tiny, tmp_path):
    wrong = Tiny()
    wrong.tensors["output.weight"] *= -1
    async with prism.Supervisor(tiny, draft=wrong.write(tmp_path / "wrong.gguf")) as supervisor:
        stats = (await supervisor.chat("Hi", max_tokens=1000, temperature=100, seed=1, ignore_eos=True)).stats
    assert stats.drafted < 100


async def test_sessions_that_lose_their_caches_in_mid_round(tiny):
    async def replies(**options):
        found = {}

        async def one(seed):
            call = {"seed": seed, "temperature": 0.2, "max_tokens": 500, "ignore_eos": True}
            found[seed] = (await supervisor.chat(f"Hi {seed}", **call)).token_ids

        async with prism.Supervisor(tiny, **options) as supervisor, anyio.create_task_group() as group:
            for seed in range(4):
                group.start_soon(one, seed)
        return found, supervisor.info

    expected, info = await replies(speculation="off")
    memory = 2 * (info.weight_bytes + 700 * info.cache_bytes_per_token)
    assert (await replies(draft=tiny, mtp_fixed=True, memory=memory))[0] == expected


async def test_an_unsuitable_drafter_is_refused_by_name(tiny, tmp_path):
    other = scripted(["word"]).write(tmp_path / "other.gguf")
    hybrid, assistant = write_checkpoint(tmp_path / "hybrid", "qwen35"), write_assistant(tmp_path / "assistant")
    for model, options, words in [
        (
            tiny,
            {"draft": other},
            f"other.gguf: its vocabulary is not the model's: token 0 is 'word', not '{TOKENS[0]}'",
        ),
        (tiny, {"draft": tmp_path / "absent.gguf"}, "absent.gguf: No such file"),
        (hybrid, {"draft": assistant}, "assistant: it drafts for a gemma4 of width 96, not a qwen35"),
        (tiny, {"speculation": "mtp"}, "not for qwen3"),
        (hybrid, {"speculation": "mtp"}, "no multi-token prediction block"),
        (hybrid, {"mtp_from": tiny}, "tiny.gguf: multi-token prediction is for"),
    ]:
        with pytest.raises(prism.ModelError, match=words):
            async with prism.Supervisor(model, **options):
                pass
    for options in ({"speculation": "on"}, {"draft_tokens": 16}, {"draft": tiny, "speculation": "off"}):
        with pytest.raises(prism.RejectedInput, match=next(iter(options))):
            prism.Supervisor(tiny, **options)
