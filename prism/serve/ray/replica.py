"""A replica: one supervisor, on the cores that Ray gave it."""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import Any, TypeAlias

import anyio
import ray
from ray import serve

from prism.actors.supervisor import Supervisor
from prism.errors import PrismError, SessionFault
from prism.replies import Event, Reply, Token
from prism.serve.guard import is_loopback
from prism.status import Info, Status

Update: TypeAlias = tuple[Event | Reply | PrismError, int, int]
"""What a stream has come to, with its prompt tokens and its generated tokens so far."""

# A message through Ray takes about 3 ms of CPU, which is a fifth of what a token does.
_GATHER_SECONDS = 0.05  # for each running stream
_MOST_GATHER_SECONDS = 0.25


def _sendable(error: PrismError) -> PrismError:
    """Errors travel as values and without an actor's last words, since Ray logs whatever is raised."""
    return SessionFault(error.cause, kind=error.kind) if isinstance(error, SessionFault) else error


def _budget() -> dict[str, Any]:
    """Replicas may share a node, so each takes the same share of its memory as of its cores."""
    context = ray.get_runtime_context()
    given = context.get_assigned_resources()
    (node,) = (node["Resources"] for node in ray.nodes() if node["NodeID"] == context.get_node_id())
    memory = given.get("memory") or node["memory"] * given["CPU"] / node["CPU"]
    return {"threads": max(1, int(given["CPU"])), "memory": int(memory)}


def _stay_on_loopback() -> None:
    """Once a replica has started, Serve opens a gRPC port on every address, and has no option to say otherwise."""
    internals: Any = sys.modules.get("ray.serve._private.replica")
    if is_loopback(own := ray.util.get_node_ip_address()) and hasattr(internals, "add_port_to_grpc_server"):
        add_port, host = internals.add_port_to_grpc_server, f"[{own}]" if ":" in own else own
        internals.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", host))


class Replica:
    async def __init__(self, model: str, options: dict[str, Any]) -> None:  # type: ignore[misc]  # Ray awaits it
        _stay_on_loopback()
        self._supervisor = Supervisor(model, **_budget() | options)
        self._streams = 0
        self._closing, loaded = asyncio.Event(), asyncio.get_running_loop().create_future()

        async def hold() -> None:  # one task must both enter and leave the supervisor
            async with self._supervisor:
                loaded.set_result(None)
                await self._closing.wait()

        self._holder = asyncio.create_task(hold())
        for first in (await asyncio.wait([self._holder, loaded], return_when=asyncio.FIRST_COMPLETED))[0]:
            first.result()

    async def __del__(self) -> None:  # Ray awaits this too, once the running requests have ended
        if hasattr(self, "_holder") and not self._holder.done():
            self._closing.set()
            await self._holder

    async def check_health(self) -> None:
        """Ray replaces a replica that keeps failing this."""
        if self._supervisor.status().problem:
            raise PrismError("no actor can be started")

    async def report(self) -> tuple[str, Info, Status]:
        return serve.get_replica_context().replica_id.unique_id, self._supervisor.info, self._supervisor.status()

    async def ask(self, method: str, argument: object, options: dict[str, Any]) -> object:
        try:
            return await getattr(self._supervisor, method)(argument, **options)
        except PrismError as error:
            return _sendable(error)

    async def stream(self, method: str, prompt: object, options: dict[str, Any]) -> AsyncIterator[list[Update]]:
        """The first text and the end are sent at once. What comes between is gathered, more so on a busy replica."""
        batch: list[Update] = []
        due = 0.0
        self._streams += 1
        try:
            async with getattr(self._supervisor, method)(prompt, **options) as events:
                while True:
                    with anyio.move_on_at(due if batch else None):
                        if (event := await anext(events, None)) is None:
                            break
                        batch.append((event, events.prompt_tokens, events.generated_tokens))
                        continue
                    yield batch
                    if due or not isinstance(batch[-1][0], Token):
                        due = anyio.current_time() + min(_GATHER_SECONDS * self._streams, _MOST_GATHER_SECONDS)
                    batch = []
            batch.append((events.reply, events.prompt_tokens, events.generated_tokens))
        except PrismError as error:
            batch.append((_sendable(error), 0, 0))
        finally:
            self._streams -= 1
        yield batch
