"""Tokens a second on the caller's clock, in fresh sessions, with default sampling and each token streamed."""

import random
import time
from contextlib import AsyncExitStack

import anyio

from prism.actors.session import Session
from prism.actors.supervisor import Supervisor
from prism.errors import PrismError


def random_tokens(supervisor: Supervisor, count: int) -> list[int]:
    """Make a prompt of low token ids, which keeps it clear of the control tokens at the end of a vocabulary."""
    return random.choices(range(min(30_000, supervisor.info.vocab_size)), k=count)


async def wait_for_spare_actor(supervisor: Supervisor) -> None:
    """Let the next spare actor start, which would otherwise take a core from the measurement."""
    await anyio.sleep(0.1 if supervisor.info.device == "cpu" else 2)


async def prompt_rate(session: Session, tokens: list[int]) -> float:
    """Measure prefill, counting only the tokens that the session has not cached."""
    began = time.perf_counter()
    reply = await session.complete(tokens, max_tokens=1, ignore_eos=True)
    seconds = time.perf_counter() - began
    return (reply.stats.prompt_tokens - reply.stats.cached_tokens) / seconds


async def generation_rate(prompts: dict[Session, list[int]], count: int) -> float:
    """Measure the total rate while every session generates `count` tokens. Their prompts are computed beforehand."""
    failures: list[PrismError] = []

    async def generate(session: Session) -> None:
        try:
            async with session.stream_complete(prompts[session], max_tokens=count, ignore_eos=True) as events:
                await events.drain()
        except PrismError as error:  # the task group would wrap it in an exception group
            failures.append(error)

    for session, prompt in prompts.items():
        await session.complete(prompt, max_tokens=0)
    began = time.perf_counter()
    async with anyio.create_task_group() as group:
        for session in prompts:
            group.start_soon(generate, session)
    if failures:
        raise failures[0]
    return len(prompts) * count / (time.perf_counter() - began)


async def single_rates(supervisor: Supervisor, prompt: int, generate: int) -> tuple[float, float]:
    """Measure one session's prefill of `prompt` tokens, and then its decode of `generate` from an empty context."""
    async with supervisor.session() as session:
        await wait_for_spare_actor(supervisor)
        prefill = await prompt_rate(session, random_tokens(supervisor, prompt))
        decode = await generation_rate({session: random_tokens(supervisor, 1)}, generate)
        return prefill, decode


async def shared_rate(supervisor: Supervisor, sessions: int, prompt: int, generate: int) -> float:
    """Measure the total decode rate of this many sessions at once, each with a prompt of its own."""
    async with AsyncExitStack() as stack:
        opened = [await stack.enter_async_context(supervisor.session()) for _ in range(sessions)]
        await wait_for_spare_actor(supervisor)
        return await generation_rate({session: random_tokens(supervisor, prompt) for session in opened}, generate)
