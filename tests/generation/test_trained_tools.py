"""Tools on SmolLM2 1.7B, which is trained for them, with the prompt that Prism gives a template that has none."""

import json

import pytest

import prism
from tests.support.templates import LISTING
from tests.support.tools import called

pytestmark = pytest.mark.slow


def get_weather(city: str) -> str:
    """Give the current weather in a city.

    Args:
        city: The city's name.
    """
    return f"Fog in {city}, 11 C"


def set_timer(minutes: int) -> None:
    """Start a timer.

    Args:
        minutes: How long it runs.
    """


OPTIONS = {"tools": [get_weather, set_timer], "temperature": 0, "max_tokens": 100}
TWO_CITIES = "What is the weather in Oslo and in Lima?"
TWO_CALLS = [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Lima"})]


def running(**options):
    return prism.Supervisor("HuggingFaceTB/SmolLM2-1.7B-Instruct", context=2048, **options)


async def test_two_calls_and_no_call_for_a_plain_question():
    async with running() as supervisor:
        both = await supervisor.chat(TWO_CITIES, **OPTIONS)
        assert (called(both), both.content, both.finish_reason) == (TWO_CALLS, "", "tool_calls")
        for question, word in (("Say hello", "hello"), ("What is the capital of Italy?", "rome")):
            plain = await supervisor.chat(question, **OPTIONS)
            assert plain.tool_calls == [] and word in plain.content.lower()


async def test_a_whole_tool_loop():
    async with running() as supervisor, supervisor.session() as session:
        reply = await session.send("What is the weather in Oslo?", **OPTIONS)
        (call,) = reply.tool_calls
        result = get_weather(**json.loads(call["function"]["arguments"]))
        answer = await session.send({"role": "tool", "tool_call_id": call["id"], "content": result}, **OPTIONS)
        assert answer.finish_reason == "stop" and "11" in answer.content


async def test_strict_calls_come_in_the_trained_form_and_fit_their_schema():
    cities = {"type": "object", "properties": {"city": {"enum": ["OSL", "LIM"]}}, "required": ["city"]}
    tool = {"name": "mcp.weather/get:v1", "description": "Give a city's weather.", "parameters": cities, "strict": True}
    async with running() as supervisor:
        reply = await supervisor.chat(TWO_CITIES, **OPTIONS | {"tools": [tool]})
        assert called(reply) == [(tool["name"], {"city": "OSL"}), (tool["name"], {"city": "LIM"})]
        assert (await supervisor.detokenize(reply.token_ids)).startswith("<tool_call>[")


async def test_a_users_template_in_the_form_of_the_model_card():
    async with running(chat_template=LISTING) as supervisor:
        assert called(await supervisor.chat(TWO_CITIES, **OPTIONS)) == TWO_CALLS
