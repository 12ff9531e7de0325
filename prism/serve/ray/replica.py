"""A replica: one supervisor, on the cores that Ray gave it."""

import asyncio
import sys
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import anyio
import ray
from ray import serve

from prism.actors.supervisor import Supervisor
from prism.errors import PrismError, SessionFault
from prism.options.calls import CallOptions
from prism.options.supervisor import SupervisorOptions
from prism.replies import Event, Reply, Token
from prism.serve.guard import is_loopback
from prism.status import Info, Status

StreamMethod: TypeAlias = Literal["stream", "stream_complete"]

# A message through Ray takes about 3 ms of CPU, which is a fifth of what a token does.
_GATHER_SECONDS = 0.05  # for each running stream
_MAX_GATHER_SECONDS = 0.25


class StreamUpdate(NamedTuple):
    """One step of a stream, on its way from a replica to a gateway."""

    item: Event | Reply | PrismError
    """An event, or else the reply or the error that ends the stream."""
    prompt_tokens: int = 0
    """The length of the prompt."""
    generated_tokens: int = 0
    """The tokens generated so far."""


class ReplicaReport(NamedTuple):
    """What a replica says about itself."""

    replica_id: str
    """Ray's name for it."""
    info: Info
    """Its supervisor's facts."""
    status: Status
    """Its supervisor's state."""


def _sendable(error: PrismError) -> PrismError:
    """Errors are returned and not raised, and without an actor's output, since Ray logs whatever is raised."""
    return SessionFault(error.cause, kind=error.kind) if isinstance(error, SessionFault) else error


def _assigned_budget() -> SupervisorOptions:
    """Replicas may share a node, so by default each takes the same share of its memory as of its cores."""
    context = ray.get_runtime_context()
    assigned = context.get_assigned_resources()
    (node,) = (node["Resources"] for node in ray.nodes() if node["NodeID"] == context.get_node_id())
    memory = assigned.get("memory") or node["memory"] * assigned["CPU"] / node["CPU"]
    return SupervisorOptions(threads=max(1, int(assigned["CPU"])), memory=int(memory))


def _stay_on_loopback() -> None:
    """Once a replica has started, Serve opens a gRPC port on every address, and has no option to say otherwise."""
    internals: Any = sys.modules.get("ray.serve._private.replica")
    node_address = ray.util.get_node_ip_address()
    if is_loopback(node_address) and hasattr(internals, "add_port_to_grpc_server"):
        add_port = internals.add_port_to_grpc_server
        host = f"[{node_address}]" if ":" in node_address else node_address
        internals.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", host))


class Replica:
    """The deployment that runs the model. `Replicas` calls its methods from a gateway."""

    async def __init__(self, model: str, options: SupervisorOptions) -> None:  # type: ignore[misc]  # Ray awaits it
        _stay_on_loopback()
        self._supervisor = Supervisor(model, **options | _assigned_budget())
        self._running_streams = 0
        self._closing = asyncio.Event()
        loaded = asyncio.get_running_loop().create_future()

        async def own_supervisor() -> None:  # one task must both enter and leave it
            async with self._supervisor:
                loaded.set_result(None)
                await self._closing.wait()

        self._owner_task = asyncio.create_task(own_supervisor())
        await asyncio.wait([self._owner_task, loaded], return_when=asyncio.FIRST_COMPLETED)
        if self._owner_task.done():
            self._owner_task.result()  # raises the reason why the model could not be loaded

    async def __del__(self) -> None:
        """Leave the supervisor. Ray awaits this once the running requests have ended."""
        if hasattr(self, "_owner_task") and not self._owner_task.done():
            self._closing.set()
            await self._owner_task

    async def check_health(self) -> None:
        """Raise while no session can be started. Ray replaces a replica that keeps failing this."""
        if self._supervisor.status().problem:
            raise PrismError("no actor can be started")

    async def report(self) -> ReplicaReport:
        """Return the replica's facts and state."""
        replica_id = serve.get_replica_context().replica_id.unique_id
        return ReplicaReport(replica_id, self._supervisor.info, self._supervisor.status())

    async def tokenize(self, prompt: str, special: bool | None) -> list[int] | PrismError:
        """Return the token ids of a text, or the error."""
        try:
            return await self._supervisor.tokenize(prompt, special=special)
        except PrismError as error:
            return _sendable(error)

    async def detokenize(self, ids: Sequence[int]) -> str | PrismError:
        """Return the text of token ids, or the error."""
        try:
            return await self._supervisor.detokenize(ids)
        except PrismError as error:
            return _sendable(error)

    async def stream(
        self, method: StreamMethod, prompt: object, cache_salt: str | None, options: CallOptions
    ) -> AsyncIterator[list[StreamUpdate]]:
        """Run one of the supervisor's streams, and give its updates in groups.

        The first text and the end are sent at once. What comes between is gathered, for longer on a busy replica.
        """
        updates: list[StreamUpdate] = []
        send_at = 0.0
        has_sent_text = False
        self._running_streams += 1
        try:
            async with getattr(self._supervisor, method)(prompt, cache_salt=cache_salt, **options) as stream:
                while True:
                    with anyio.move_on_at(send_at if updates else None) as gathering:
                        event = await anext(stream, None)
                    if gathering.cancelled_caught:
                        yield updates
                        has_sent_text = has_sent_text or not isinstance(updates[-1].item, Token)
                        if has_sent_text:
                            send_at = anyio.current_time() + self._gather_seconds()
                        updates = []
                    elif event is None:
                        break
                    else:
                        updates.append(StreamUpdate(event, stream.prompt_tokens, stream.generated_tokens))
            updates.append(StreamUpdate(stream.reply, stream.prompt_tokens, stream.generated_tokens))
        except PrismError as error:
            updates.append(StreamUpdate(_sendable(error)))
        finally:
            self._running_streams -= 1
        yield updates

    def _gather_seconds(self) -> float:
        return min(_GATHER_SECONDS * self._running_streams, _MAX_GATHER_SECONDS)
