"""What speculation gains on real prompts, and what it costs where it cannot help: python -m bench.speculation"""

import asyncio
import inspect
import statistics
import textwrap
import time

import cyclopts

import prism
from bench.speed import SMOLLM, find_model

NOTE = (
    "The harbour at Skarvik freezes over in late November, and stays closed until the middle of March. During those "
    "months the mail comes by sledge from the railhead, twice a week if the weather allows. The shop keeps flour, "
    "lamp oil and rope, and orders everything else in the autumn. Most families mend their nets in the long shed "
    "behind the church, where the stove is never allowed to go out."
)
MISSPELT = NOTE.replace("weather", "wether").replace("flour", "flowr")
CODE = inspect.getsource(textwrap.shorten)
TASKS = {
    "Quoting a text": f"Repeat this text exactly:\n\n{NOTE}",
    "Editing a text": f"Fix the spelling in this text:\n\n{MISSPELT}",
    "Editing code": f"Rename the function to `abridge`:\n\n```python\n{CODE}```",
    "Open chat": "What should I see on a first visit to Lisbon?",
    "A story": "Tell me a story about a lighthouse keeper.",
}


async def timed(
    supervisor: prism.Supervisor, question: str, sessions: int, **options
) -> tuple[float, list[prism.Reply]]:
    """Tokens a second in all, on the caller's clock, with the prompts cached."""
    await asyncio.gather(*(supervisor.chat(question, max_tokens=0) for _ in range(sessions)))
    began = time.perf_counter()
    replies = await asyncio.gather(*(supervisor.chat(question, seed=seed, **options) for seed in range(sessions)))
    return sum(len(reply.token_ids) for reply in replies) / (time.perf_counter() - began), replies


async def compare(model: str, cases: list[tuple[str, str, int, dict]], rounds: int) -> None:
    async with prism.Supervisor(model, speculation="off") as plain, prism.Supervisor(model) as guessing:
        for title, question, sessions, options in cases:
            rates = []
            for _ in range(rounds):
                (off, expected), (on, replies) = [
                    await timed(one, question, sessions, **options) for one in (plain, guessing)
                ]
                assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in expected]
                rates.append((off, on, on / off))
            off, on, ratio = map(statistics.median, zip(*rates, strict=True))
            drafted, accepted = (
                sum(getattr(reply.stats, name) for reply in replies) for name in ("drafted", "accepted")
            )
            print(f"| {title} | {off:.0f} | {on:.0f} | {ratio:.2f}x | {accepted} of {drafted} |", flush=True)


def main(*, rounds: int = 5) -> None:
    print("| Task | Off | Auto | Ratio | Guesses kept |\n|---|---|---|---|---|")
    cases = [(title, question, 1, {"temperature": 0, "max_tokens": 128}) for title, question in TASKS.items()]
    cases += [("Open chat, sampled", TASKS["Open chat"], 1, {"max_tokens": 128})]
    cases += [
        (f"{title}, 8 sessions", TASKS[title], 8, {"max_tokens": 64}) for title in ("Open chat", "Quoting a text")
    ]
    asyncio.run(compare(SMOLLM, cases, rounds))
    noise = {"max_tokens": 32, "temperature": 3, "ignore_eos": True}
    cases = [(f"`1.7B:Q1_0`, no repeats, {count} at once", "Hi", count, noise) for count in (1, 8)]
    asyncio.run(compare(find_model("1.7B:Q1_0"), cases, rounds))


if __name__ == "__main__":
    cyclopts.run(main)
