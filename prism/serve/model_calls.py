"""Run a handler's calls to the model, and count them in the metrics."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TypeAlias, TypeVar

import anyio

from prism.errors import SessionFault
from prism.replies import Event, Reply
from prism.serve.backend import BackendStream
from prism.serve.exchange import HttpExchange

T = TypeVar("T")
R = TypeVar("R")

OnEvent: TypeAlias = Callable[[Event, BackendStream], Awaitable[None]]
"""It is called with each event of a reply, and with the stream, which has the token counts so far."""


async def run_call(
    exchange: HttpExchange, call: AbstractAsyncContextManager[BackendStream], on_event: OnEvent | None = None
) -> Reply:
    """Run one call to its end. It is read as a stream even if the client wants none, so that the metrics are live."""
    metrics = exchange.service.metrics
    counted = 0
    counted_at = exchange.arrived_at
    try:
        async with call as stream:
            async for event in stream:
                now = time.perf_counter()
                if on_event:
                    await on_event(event, stream)
                if new_tokens := stream.generated_tokens - counted:
                    metrics.count_tokens(new_tokens, now - counted_at, are_first=counted == 0)
                    counted += new_tokens
                    counted_at = now
    except SessionFault as fault:
        metrics.faults[fault.kind] += 1
        raise
    metrics.count_reply(stream.reply.stats, counted)
    return stream.reply


async def run_batch(exchange: HttpExchange, work: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
    """Run `work` on the items concurrently, and return the results in order.

    No more run at once than there are sessions, so that a batch's size alone cannot fill the queue.
    """
    results: dict[int, R] = {}
    remaining = enumerate(items)

    async def work_on_remaining() -> None:
        for index, item in remaining:
            results[index] = await work(item)

    concurrency = min(len(items), exchange.backend.info.max_sessions)
    async with anyio.create_task_group() as group:
        for _ in range(concurrency - 1):
            group.start_soon(work_on_remaining)
        await work_on_remaining()
    return [results[index] for index in range(len(items))]
