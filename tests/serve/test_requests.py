"""What clients of OpenAI, llama.cpp and vLLM really send, and what each field must mean."""

import json

import openai
import pytest

from tests.support.server import chat_body, events_in
from tests.support.templates import TEMPLATES
from tests.support.tiny import END, START, Tiny, scripted

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
HI = {"role": "user", "content": "Hi"}
MARKED = "<|im_start|>a<|im_end|>"
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def text_body(prompt="a", **fields):
    return {"model": "default", "prompt": prompt, "temperature": 0, "max_tokens": 1} | fields


def tool(name):
    return {"type": "function", "function": {"name": name, "parameters": NO_ARGUMENTS}}


async def answer(client, route, body):
    response = await client.post(route, content=json.dumps(body), headers={"content-type": "application/json"})
    assert response.status_code == 200, response.text
    return response.json()


async def said(client, body):
    return (await answer(client, CHAT, body))["choices"][0]["message"]


async def prompt_tokens(client, route, body):
    return (await answer(client, route, body))["usage"]["prompt_tokens"]


async def test_control_tokens_are_parsed_only_where_asked_or_expected(client):
    assert await prompt_tokens(client, COMPLETIONS, text_body(MARKED)) == 3
    assert await prompt_tokens(client, COMPLETIONS, text_body([MARKED, MARKED])) == 6
    assert await prompt_tokens(client, COMPLETIONS, text_body(MARKED, special=False)) == len(MARKED)
    assert await prompt_tokens(client, CHAT, chat_body(MARKED)) == 19 + len(MARKED)
    for fields, ids in [({}, list(MARKED.encode())), ({"special": True}, [START, 97, END])]:
        assert (await answer(client, "/tokenize", {"text": MARKED} | fields))["token_ids"] == ids
        assert (await answer(client, "/batch/tokenize", {"texts": [MARKED]} | fields))["results"][0]["token_ids"] == ids
        assert (await answer(client, "/generate", {"prompt": MARKED, "max_tokens": 0} | fields))["token_ids"] == ids


async def test_a_request_cannot_overrule_a_server_that_reads_prompts_as_text(served, tiny):
    async with served(tiny, {"special": False}) as (_, client):
        assert await prompt_tokens(client, COMPLETIONS, text_body(MARKED)) == len(MARKED)
        for route in (COMPLETIONS, "/generate", "/stream/generate"):
            refused = await client.post(route, json=text_body(MARKED, special=True))
            assert refused.status_code == 400 and "plain text" in refused.text


async def test_the_opening_token_comes_once_or_not_at_all(served, tmp_path):
    model = Tiny()
    model.metadata |= {"tokenizer.ggml.bos_token_id": START, "tokenizer.ggml.add_bos_token": True}
    async with served(model.write(tmp_path / "m.gguf")) as (_, client):
        for body, count in [(text_body(), 2), (text_body(add_special_tokens=False), 1), (text_body(None), 1)]:
            assert await prompt_tokens(client, COMPLETIONS, body) == count
        for prompt in ("a", "<|im_start|>a"):
            reply = await answer(client, "/generate", {"prompt": prompt, "special": True, "max_tokens": 0})
            assert reply["token_ids"] == [START, 97]


async def test_sampling_defaults_are_the_models_own_and_a_seed_of_minus_one_is_random(served, tmp_path):
    model = Tiny()
    model.metadata |= {"general.sampling.temp": 3.0, "general.sampling.top_k": 5, "general.sampling.min_p": 0.2}
    model.metadata |= {"general.sampling.top_p": 0.8, "general.sampling.penalty_repeat": 1.5}
    async with served(model.write(tmp_path / "m.gguf")) as (supervisor, client):
        for fields in [{}, {"top_k": 0, "min_p": 0, "top_p": 1, "repeat_penalty": 1}]:
            options = {"seed": 3, "max_tokens": 40} | fields
            message = await said(client, chat_body(temperature=None, **options))
            assert message["content"] == (await supervisor.chat([HI], **options)).content
            completion = await answer(client, COMPLETIONS, text_body(temperature=None, **options))
            assert completion["choices"][0]["text"] == (await supervisor.complete("a", **options)).content
        random = chat_body(temperature=None, seed=-1, max_tokens=60)
        assert await said(client, random) != await said(client, random)


async def test_limits_and_stop_strings(served, tiny):
    async with served(tiny, context=64) as (_, client):
        for route, body in [
            (CHAT, chat_body(max_tokens=-1)),
            (CHAT, chat_body(max_completion_tokens=-1)),
            (COMPLETIONS, text_body(max_tokens=-1)),
            (COMPLETIONS, text_body(max_tokens=None, n_predict=-1)),
        ]:
            assert (await answer(client, route, body))["usage"]["total_tokens"] == 64
        first = (await said(client, chat_body()))["content"][0]
        assert (await said(client, chat_body(stop=[*map(str, range(63)), first])))["content"] == ""


async def test_half_an_emoji_becomes_the_replacement_character(client):
    for sent, read in [
        ("a\ud83d...", "a\ufffd..."),
        ("\ude00\ud83d\ud83d\ude00\ude00", "\ufffd\ufffd😀\ufffd"),
        ("\\ud83d\ude00 \\\ud83d", "\\ud83d\ufffd \\\ufffd"),
    ]:
        assert (await answer(client, "/tokenize", {"text": sent}))["token_ids"] == list(read.encode())
    assert await said(client, chat_body("\ud83d")) == await said(client, chat_body("\ufffd"))


async def test_a_schema_is_followed_wherever_it_is_put(client):
    schema = {"const": {"n": 0.5}}
    for response_format in [
        {"type": "json_object", "schema": schema},
        {"type": "json_schema", "schema": schema},
        {"type": "json_object", "json_schema": {"schema": schema}},
        {"type": "json_schema", "json_schema": {"name": "s", "schema": schema, "strict": False}},
    ]:
        message = await said(client, chat_body(response_format=response_format, max_tokens=99))
        assert json.loads(message["content"]) == schema["const"]
    bare = {"type": "json_schema", "json_schema": {"name": "s"}}
    assert (await said(client, chat_body(response_format=bare)))["content"].startswith("{")


async def test_other_spellings_of_a_conversation_mean_the_same(served, tmp_path):
    function = {"name": "f", "arguments": '{"a": 1}'}
    call = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]}
    async with served(Tiny(template=TEMPLATES["json"]).write(tmp_path / "m.gguf")) as (_, client):
        for other, usual in [
            ([{"role": "assistant", "content": None}], [{"role": "assistant", "content": ""}]),
            ([{"role": "assistant", "content": []}], [{"role": "assistant", "content": ""}]),
            ([{"role": "assistant", "refusal": "No."}], [{"role": "assistant", "content": "No."}]),
            (
                [{"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}],
                [{"role": "assistant", "content": "No."}],
            ),
            ([{"role": "assistant", "reasoning": "Hm."}], [{"role": "assistant", "reasoning_content": "Hm."}]),
            (
                [{"role": "assistant", "function_call": function}, {"role": "function", "name": "f", "content": None}],
                [call, {"role": "tool", "tool_call_id": "1", "content": ""}],
            ),
        ]:
            replies = [await answer(client, CHAT, chat_body([HI, *middle, HI])) for middle in (other, usual)]
            assert replies[0]["choices"] == replies[1]["choices"]
            assert replies[0]["usage"]["prompt_tokens"] == replies[1]["usage"]["prompt_tokens"]


async def test_the_older_functions_get_the_older_reply(client):
    body = chat_body(functions=[tool("f")["function"]], function_call={"name": "f"}, max_tokens=99)
    async with openai.AsyncOpenAI(base_url=f"{client.base_url}/v1", api_key="unused") as api:
        (choice,) = (await api.chat.completions.create(**body)).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert (choice.message.function_call.name, json.loads(choice.message.function_call.arguments)) == ("f", {})
    *chunks, _ = events_in((await client.post(CHAT, json=body | {"stream": True})).text)
    _, *middle, last = [data["choices"][0] for _, data in chunks]
    pieces = [one["delta"]["function_call"] for one in middle]
    assert "".join(piece.get("name", "") for piece in pieces) == "f" and last["finish_reason"] == "function_call"
    assert "".join(piece["arguments"] for piece in pieces) == choice.message.function_call.arguments


async def test_only_allowed_tools_are_called(served, tmp_path):
    long_name = "files.read/" + "x" * 70
    model = scripted(["<tool_call>\n", '{"name": "erase", "arguments": {}}\n', "</tool_call>"])
    async with served(model.write(tmp_path / "m.gguf")) as (_, client):
        body = chat_body(tools=[tool("erase"), tool(long_name)], parallel_tool_calls=False, max_tokens=200)
        assert (await said(client, body))["tool_calls"][0]["function"]["name"] == "erase"

        async def called(mode):
            allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": long_name}}]}
            message = await said(client, body | {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}})
            return [call["function"]["name"] for call in message.get("tool_calls", [])]

        assert await called("required") == [long_name]
        assert "erase" not in await called("auto")


@pytest.mark.parametrize("reasoning", ["", "{# <think> </think> enable_thinking #}"])
async def test_every_reasoning_effort_reaches_the_template(served, tmp_path, reasoning):
    model = Tiny(template="{{ messages[0].content }}{{ reasoning_effort }}" + reasoning)
    async with served(model.write(tmp_path / "m.gguf")) as (_, client):
        for effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max"):
            assert await prompt_tokens(client, CHAT, chat_body(reasoning_effort=effort)) == len("Hi" + effort)
        assert await prompt_tokens(client, CHAT, chat_body(chat_template_kwargs={"reasoning_effort": 0.25})) == 6


async def test_the_last_message_can_be_continued(supervisor, client):
    start = {"role": "assistant", "content": "one,"}
    expected = await supervisor.chat([HI, start], continue_final_message=True, temperature=0, max_tokens=4)
    for body in [
        chat_body([HI, start], continue_final_message=True, add_generation_prompt=False),
        chat_body([HI, start], continue_final_message=True),
        chat_body([HI, start | {"prefix": True}]),
    ]:
        reply = await answer(client, CHAT, body)
        assert reply["choices"][0]["message"]["content"] == expected.content
        assert reply["usage"]["prompt_tokens"] == expected.stats.prompt_tokens


async def test_fields_that_change_nothing_are_accepted(client):
    hints = {"prompt_cache_key": "k", "prompt_cache_retention": "24h", "prompt_cache_options": {"ttl": "30m"}}
    hints |= {"safety_identifier": "s", "service_tier": "flex", "store": False, "metadata": {}, "verbosity": "medium"}
    hints |= {"prediction": {"type": "content", "content": "a"}, "modalities": ["text"], "function_call": "none"}
    assert await said(client, chat_body(**hints)) == await said(client, chat_body())
    fresh = await answer(client, CHAT, chat_body(cache_prompt=False))
    assert fresh["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


async def test_what_cannot_be_honoured_is_refused_by_name(client):
    unknown = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("other")]}}
    for route, fields, words in [
        (CHAT, {"special": True}, "special"),
        (CHAT, {"echo": True}, "echo"),
        (CHAT, {"verbosity": "low"}, "verbosity"),
        (CHAT, {"top_n_sigma": 2}, "top_n_sigma"),
        (CHAT, {"add_generation_prompt": False}, "continue_final_message"),
        (CHAT, {"add_generation_prompt": True, "continue_final_message": True}, "new message"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "c"}}]}, "custom"),
        (CHAT, {"tool_choice": {"type": "custom", "custom": {"name": "c"}}}, "custom"),
        (CHAT, {"tools": [tool("f")], "tool_choice": unknown}, "other"),
        (CHAT, {"tools": [tool("f")], "functions": [{"name": "g"}]}, "only one"),
        (CHAT, {"messages": [HI, {"role": "assistant", "audio": {"id": "a"}}, HI]}, "audio"),
        (CHAT, {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}}, "disagree"),
        (CHAT, {"response_format": {"type": "text", "schema": {}}}, "cannot be text"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}}, "schema is required"),
        (COMPLETIONS, {"tools": [tool("f")]}, "tools"),
        (COMPLETIONS, {"reasoning_effort": "low"}, "reasoning_effort"),
        (COMPLETIONS, {"prompt": None}, "null"),
    ]:
        refused = await client.post(route, json=(chat_body() if route == CHAT else text_body()) | fields)
        assert refused.status_code == 400 and words in refused.json()["error"]["message"], refused.text


async def test_numbers_stay_exact_and_a_reply_is_checked(client):
    async def answer(schema, **more):
        wrapped = {"type": "json_schema", "json_schema": {"name": "x", "schema": "SCHEMA", **more}}
        body = json.dumps(chat_body(response_format=wrapped, max_tokens=200)).replace('"SCHEMA"', schema)
        return await client.post("/v1/chat/completions", content=body, headers={"content-type": "application/json"})

    for number in ("12345678901234567890123", "0.1234567890123456789012"):
        assert (await answer(f'{{"const": {number}}}')).json()["choices"][0]["message"]["content"] == number
    twice = '{"items": {"type": "null"}, "type": "array", "minItems": 2, "maxItems": 2, "uniqueItems": true}'
    refused = await answer(twice)
    assert (refused.status_code, refused.json()["error"]["code"]) == (500, "invalid_reply")
    assert "non-unique" in refused.json()["error"]["message"]
    assert (await answer(twice, strict=False)).status_code == 200
