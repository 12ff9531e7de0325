"""What constraints, tools and log-probabilities cost, and how parsing grows: python -m bench.agents"""

import statistics
import time

import anyio
import cyclopts

import prism
from bench.speed import find_model
from prism.text.calls.gemma_style import GemmaCalls
from prism.text.calls.json_style import JsonCalls
from prism.text.calls.tagged_style import TaggedCalls
from prism.tools import as_tools
from tests.support.tools import TOOLS

ROW = {"name": {"type": "string", "maxLength": 24}, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
ROWS = {"type": "object", "properties": ROW, "required": list(ROW), "additionalProperties": False}
CASES = {
    "none": {"ignore_eos": True},
    "schema: many short fields": {"schema": {"type": "array", "items": ROWS, "minItems": 100}},
    "schema: one long string": {"schema": {"type": "string", "minLength": 2000}},
    "regex": {"regex": r"([A-Z][a-z]+( [a-z]+){3,9}\. ){100}"},
    "required tool": {
        "tools": [
            {
                "name": "f",
                "parameters": {
                    "properties": {"k": {"type": "array", "items": ROWS, "minItems": 100}},
                    "required": ["k"],
                },
            }
        ],
        "tool_choice": "f",
    },
    "logprobs=5": {"logprobs": 5, "ignore_eos": True},
}
CALLS = {
    JsonCalls: '<tool_call>{"name":"save","arguments":{"text":"',
    TaggedCalls: "<tool_call><function=save><parameter=text>",
    GemmaCalls: '<|tool_call>call:save{text:<|"|>',
}


async def compare(model: str, tokens: int, rounds: int) -> None:
    rates: dict[str, list[float]] = {name: [] for name in CASES}
    starts: dict[str, list[float]] = {name: [] for name in CASES}  # seconds for one token after a cached prompt
    async with prism.Supervisor(find_model(model), speculation="off") as supervisor, supervisor.session() as session:
        for seed in range(rounds):
            for name, options in CASES.items():
                # The same length of prompt for each, since attention's cost grows with it.
                prompt = [100] * 200
                async with session.stream_complete(
                    prompt, parse=True, max_tokens=tokens, seed=seed, **options
                ) as events:
                    rates[name].append((await events.drain()).stats.decode_tok_s)
                began = time.perf_counter()
                await session.complete(prompt, parse=True, max_tokens=1, **options)
                starts[name].append(time.perf_counter() - began)
    for name, values in rates.items():
        ratio = statistics.median(value / free for value, free in zip(values, rates["none"], strict=True))
        extra = 1000 * (statistics.median(starts[name]) - statistics.median(starts["none"]))
        print(f"{name:28} {statistics.median(values):7.1f} tokens/s {ratio:7.1%} {extra:6.1f} ms more for each call")


def main(model: str = "1.7B:Q1_0", *, tokens: int = 128, rounds: int = 5) -> None:
    anyio.run(compare, model, tokens, rounds)
    for style, start in CALLS.items():
        costs = []
        for count in (1000, 100_000):
            parser, began = style(as_tools(TOOLS)), time.perf_counter()
            for piece in (start, *["a <b"] * count):
                parser.feed(piece)
            costs.append(f"{1e6 * (time.perf_counter() - began) / count:.1f} µs a token over {count:,}")
        print(f"parsing {style.name}: {'; '.join(costs)}")


if __name__ == "__main__":
    cyclopts.run(main)
