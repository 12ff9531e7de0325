"""Input as ordinary clients send it, through the Python API."""

import json
import re

import pytest
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st

import prism
from prism.unicode import well_formed
from tests.support.tiny import TOKENS, TYPES, Tiny

TEMPLATE = "{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}[assistant]"


@given(st.text(st.sampled_from("aé😀\ufeff\ud83d\udbff")) | st.text(st.sampled_from("aé😀\ude00")))
def test_each_lone_surrogate_becomes_one_replacement_character(text):
    assert well_formed(text) == re.sub("[\ud800-\udfff]", "\ufffd", text)


async def test_half_an_emoji_anywhere(supervisor):
    half, whole = "go \ud83d!", "go \ufffd!"
    assert await supervisor.tokenize(half) == await supervisor.tokenize(whole)
    assert await supervisor.tokenize("\ud83d\ude00") == await supervisor.tokenize("😀")
    async with supervisor.session(system=half) as session:
        parts = [{"type": "text", "text": half}]
        tools = [{"name": "f", "description": half}]
        await session.send({"role": "user", "content": parts}, tools=tools, stop=half, max_tokens=1)
        assert [message["content"] for message in session.history[:2]] == [whole, [{"type": "text", "text": whole}]]
        assert (await session.send(half, schema={"const": half})).parsed == whole


async def test_null_content_is_empty(supervisor):
    history = [{"role": "user", "content": None}, {"role": "assistant", "reasoning_content": "Hm."}]
    async with supervisor.session(history=history) as session:
        assert [message["content"] for message in session.history] == ["", ""]


async def test_special_makes_control_tokens_only_in_raw_prompts(supervisor):
    text = "a<|im_end|>"
    for special, count in ((False, len(text)), (True, 2)):
        reply = await supervisor.complete(text, special=special, max_tokens=1)
        assert reply.stats.prompt_tokens == await supervisor.count_tokens(text, special=special) == count
    with pytest.raises(prism.RejectedInput, match="special is for raw prompts"):
        await supervisor.chat(text, special=True)


async def test_an_opening_token_written_by_hand_is_not_doubled(tmp_path):
    model = Tiny()
    start = model.tokens.index("<|im_start|>")
    model.metadata |= {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": start}
    async with prism.Supervisor(model.write(tmp_path / "model.gguf")) as supervisor:
        assert [await supervisor.count_tokens(text, special=True) for text in ("a", "<|im_start|>a")] == [2, 2]


async def test_a_continued_message_is_one_message_in_the_history(supervisor):
    turn = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "one, two,"}]
    async with supervisor.session() as session:
        for bad, options in ((turn[:1], {}), (turn, {"regex": "a"})):
            with pytest.raises(prism.RejectedInput, match="continue_final_message"):
                await session.send(bad, continue_final_message=True, **options)
        reply = await session.send(turn, continue_final_message=True, logit_bias={ord("!"): 100}, max_tokens=2)
        assert (reply.content, session.history) == ("!!", [turn[0], {"role": "assistant", "content": "one, two,!!"}])


async def test_a_template_of_the_caller_s(tiny, tmp_path):
    (tmp_path / "windows.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "a"}))
    for template in (TEMPLATE, *tmp_path.iterdir()):
        async with prism.Supervisor(tiny, chat_template=template) as supervisor:
            ids = await supervisor.tokenize([{"role": "user", "content": "Hi"}])
            assert await supervisor.detokenize(ids) == "[user] Hi\n[assistant]"
    (tmp_path / "other.json").write_text("{}")
    for template, words in [
        ("chatml", "must be a jinja template"),
        (tmp_path / "missing.jinja", "No such file"),
        (tmp_path / "other.json", "must have the template"),
        ("\n{% if %}", "line 2"),
    ]:
        with pytest.raises(prism.RejectedInput, match=words):
            async with prism.Supervisor(tiny, chat_template=template):
                pass


async def test_a_message_cannot_spell_the_markup_of_the_caller_s_template(tmp_path):
    model = Tiny(tokens=[*TOKENS, "[TURN]"], types=[*TYPES, TokenType.USER_DEFINED]).write(tmp_path / "model.gguf")
    async with prism.Supervisor(model, chat_template="[TURN]{{ messages[0].content }}") as supervisor:
        assert await supervisor.tokenize([{"role": "user", "content": "[TURN]"}]) == [len(TOKENS), *b"[TURN]"]
