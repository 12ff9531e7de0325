"""Limits on connections, so that silent clients can neither shut others out nor use up the actors' descriptors."""

import asyncio
import resource
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from prism.actors.log import log
from prism.errors import RejectedInput

KEEP_ALIVE_SECONDS = 75  # longer than clients and balancers keep an idle connection, so that they close it first
_DEFAULT_CONNECTIONS = 1024
_DESCRIPTORS_PER_SESSION = 4  # three for its actor, and a share of the actors that are starting or ending
_OTHER_DESCRIPTORS = 64
_MAX_DESCRIPTORS = 10_240  # the most that macOS allows


def allow_descriptors(wanted: int = _MAX_DESCRIPTORS) -> int:
    """Raise this process's limit on open files towards `wanted`, as far as the system allows. Returns the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return wanted
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    with suppress(ValueError):  # macOS has a ceiling below its hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def connection_limit(asked: int | None, *, sessions: int, requests: int) -> int:
    """Return how many connections to allow, leaving descriptors for the sessions' actors.

    `requests` is how many may be running or queued at once. Raises `RejectedInput` if `asked` does not fit.
    """
    wanted = asked or max(_DEFAULT_CONNECTIONS, 2 * requests)
    reserved = _OTHER_DESCRIPTORS + _DESCRIPTORS_PER_SESSION * sessions
    descriptors = allow_descriptors(wanted + reserved)
    if wanted + reserved <= descriptors:
        return wanted
    if asked:
        raise RejectedInput(
            f"{asked} connections and {sessions} sessions need {asked + reserved} open files, "
            f"but the limit (ulimit -n) is {descriptors}"
        )
    # Where not even the sessions fit, a server with a few clients still works.
    limit = max(descriptors - reserved, descriptors // 8)
    if limit < requests:
        log().warning("few_descriptors", descriptors=descriptors, max_connections=limit)
    return limit


class HttpConnection(H11Protocol):
    """uvicorn's connection, which waits for a client only so long, and makes room for itself in a full server.

    uvicorn alone has no limit on the time for headers or for unsent bytes, and its own limit on connections refuses
    newcomers, health checks among them. The application limits the waits within a request, where it can say why.
    """

    def __init__(self, *, limit: int, client_timeout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limit = limit
        self._client_timeout = client_timeout
        self._waiting_since = self.loop.time()
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Start the wait for headers. In a full server, drop the connection that has waited longest for its client."""
        super().connection_made(transport)
        self._wait_at_most(self._client_timeout)
        if len(self.connections) > self._limit:
            waiting = [one for one in self.connections if isinstance(one, HttpConnection) and one._waits_for_client()]
            longest_waiting = min(waiting, key=lambda one: one._waiting_since)
            longest_waiting._drop()

    def connection_lost(self, exc: Exception | None) -> None:
        """Stop waiting."""
        super().connection_lost(exc)
        self._stop_timer()

    def data_received(self, data: bytes) -> None:
        """Count only a new request as progress, or a client could keep its connection by sending single bytes."""
        earlier_request = self.cycle
        super().data_received(data)
        if self.cycle is not earlier_request:
            self._waiting_since = self.loop.time()

    def on_response_complete(self) -> None:
        """Free what had arrived of a refused body, and wait for the next request."""
        self.cycle.body = bytearray()
        self._wait_for_next_request()
        super().on_response_complete()

    def pause_writing(self) -> None:
        """Limit the wait for a client that has stopped reading."""
        super().pause_writing()
        self._wait_at_most(self._client_timeout)

    def resume_writing(self) -> None:
        """Go back to the longer limit, now that the client reads again."""
        super().resume_writing()
        self._wait_for_next_request()

    def _is_between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _waits_for_client(self) -> bool:
        return self._is_between_requests() or self.cycle.more_body or self.flow.write_paused

    def _wait_for_next_request(self) -> None:
        self._wait_at_most(KEEP_ALIVE_SECONDS + self._client_timeout)

    def _wait_at_most(self, seconds: float) -> None:
        self._stop_timer()
        self._waiting_since = self.loop.time()
        self._timer = self.loop.call_later(seconds, self._time_out)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _time_out(self) -> None:
        if self._is_between_requests() or self.flow.write_paused:
            self._drop()

    def _drop(self) -> None:
        self.connections.discard(self)  # now, so that the next newcomer drops another
        self.transport.abort()  # `close` would wait for the client to read what is left
