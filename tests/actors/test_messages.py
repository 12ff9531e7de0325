"""The ways to write a message mean the same, and a history gives each back as it was written."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prism.messages import as_messages

FEW = {"max_tokens": 2, "seed": 1}
CALL = {"id": "call_1", "type": "function", "function": {"name": "ping", "arguments": "{}"}}
TEXTS = st.text(st.characters(codec="utf-8"), max_size=5)
PARTS = st.lists(TEXTS.map(lambda text: {"type": "text", "text": text}), min_size=1, max_size=3)


def in_a_list(text):
    return [{"type": "text", "text": text}]


@given(role=st.sampled_from(["system", "developer", "user", "assistant", "tool"]), content=TEXTS | PARTS)
def test_a_message_comes_back_as_it_was_written(role, content):
    (message,) = as_messages({"role": role, "content": content})
    assert message.as_dict() == {"role": role, "content": content}


async def test_a_history_saved_by_0_2_0_opens_whole(supervisor):
    saved = json.loads((Path(__file__).with_name("fixtures") / "history-1.json").read_text())
    async with supervisor.session(history=saved) as session:
        assert session.history == saved
        await session.send("More.", **FEW)
        assert session.history[:-2] == saved


@pytest.mark.parametrize(
    ("first", "second"), [("", None), (None, ""), ("Wait.", in_a_list("Wait.")), (in_a_list("Wait."), "Wait.")]
)
async def test_a_message_that_is_written_another_way_is_still_cached(supervisor, first, second):
    def conversation(content):
        return [
            {"role": "user", "content": "Ping it."},
            {"role": "assistant", "content": content, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "call_1", "content": "r" * 300},
        ]

    await supervisor.chat(conversation(first), **FEW)
    stats = (await supervisor.chat(conversation(second), **FEW)).stats
    assert stats.cached_tokens == stats.prompt_tokens - 1


async def test_long_content_in_a_list_keeps_its_session(supervisor):
    """Another conversation with the same system prompt must not take it for a short one, and overwrite it."""
    system = {"role": "system", "content": "s" * 40}
    long = [system, {"role": "user", "content": in_a_list("a" * 400)}]
    await supervisor.chat(long, **FEW)
    await supervisor.chat([system, {"role": "user", "content": "b"}], **FEW)
    stats = (await supervisor.chat(long, **FEW)).stats
    assert stats.cached_tokens == stats.prompt_tokens - 1
