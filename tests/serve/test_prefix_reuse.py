"""A conversation keeps its cached prefix however a client writes its messages back."""

import pytest

from prism.messages import as_messages
from prism.serve.ray.routing_keys import chat_keys
from tests.support.server import chat_body
from tests.support.templates import TEMPLATES
from tests.support.tiny import Tiny

HI = {"role": "user", "content": "Hi"}
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
PING = {"type": "function", "function": {"name": "ping", "parameters": NO_ARGUMENTS}}


def as_parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


async def ask(client, messages, **fields):
    response = await client.post("/v1/chat/completions", json=chat_body(messages, **fields))
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"], response.json()["usage"]


async def test_a_tool_loop_with_null_content_reuses_the_prefix(served, tmp_path):
    async with served(Tiny(template=TEMPLATES["json"]).write(tmp_path / "m.gguf")) as (_, client):
        fields = {"tools": [PING], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
        messages = [HI]
        reply, usage = await ask(client, messages, **fields)
        for _ in range(2):
            assert reply["content"] is None
            messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "pong"}]
            previous_prompt_tokens = usage["prompt_tokens"]
            reply, usage = await ask(client, messages, **fields)
            assert usage["prompt_tokens_details"]["cached_tokens"] > previous_prompt_tokens


async def test_content_sent_back_as_a_list_reuses_the_prefix(client):
    reply, first = await ask(client, [HI])
    _, second = await ask(client, [as_parts(HI), as_parts(reply), HI])
    assert second["prompt_tokens_details"]["cached_tokens"] >= first["total_tokens"] - 1


@pytest.mark.parametrize("content", [None, "", [{"type": "text", "text": ""}]])
def test_ray_routes_by_what_messages_mean(content):
    calls = [{"id": "1", "type": "function", "function": {"name": "ping", "arguments": "{}"}}]
    result = {"role": "tool", "tool_call_id": "1", "content": "pong"}

    def keys(messages, salt=None):
        return chat_keys(as_messages(messages), salt)

    written = keys([as_parts(HI), {"role": "assistant", "content": content, "tool_calls": calls}, result])
    assert written == keys([HI, {"role": "assistant", "content": "", "tool_calls": calls}, result])
    assert written.previous_prompt == keys([HI]).prompt != keys([HI], "salted").prompt
    assert written.prompt != written.previous_prompt
