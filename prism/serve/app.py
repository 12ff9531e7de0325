"""The ASGI application: the life of each request, from its checks to its log line."""

import math
import time
from contextlib import suppress
from typing import Unpack

import anyio
import msgspec
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from prism.actors.log import log
from prism.serve.backend import Backend
from prism.serve.bodies import read_body
from prism.serve.dialect import Dialect, Route
from prism.serve.exchange import HttpExchange
from prism.serve.guard import Guard
from prism.serve.native.dialect import NativeDialect
from prism.serve.openai.dialect import OpenAIDialect
from prism.serve.options import ServerOptions, server_config
from prism.serve.refusals import NO_RETRY, Refusal, UnknownRoute, model_unavailable, refusal_for, shutting_down
from prism.serve.router import build_router
from prism.serve.service import Service

DIALECTS = (NativeDialect(), OpenAIDialect())

_CLIENT_DISCONNECTED = 499  # the status that nginx logs for this; it is never sent
_SEND_ERROR_SECONDS = 1.0  # how long an error waits for a client that has stopped reading


class App:
    """An ASGI application that serves a supervisor over HTTP.

    The supervisor has the options for loading the model, and its owner enters and leaves it. Until it has been entered,
    the status is `loading`. `ServerOptions` explains the keywords. A bad one raises `RejectedInput`.
    """

    def __init__(self, supervisor: Backend, **options: Unpack[ServerOptions]) -> None:
        config = server_config(options)
        self._service = Service(supervisor, config, DIALECTS)
        self._guard = Guard(config)
        self._running: set[anyio.CancelScope] = set()
        self._drain_deadline = math.inf
        self._http: ASGIApp = build_router(DIALECTS, self._serve)
        if config.cors_origins:
            self._http = CORSMiddleware(
                self._http,
                allow_origins=config.cors_origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["retry-after", "x-request-id", "x-should-retry"],
            )

    def drain(self, seconds: float) -> None:
        """Refuse new requests, and give the accepted ones at most this long to finish."""
        self._drain_deadline = min(self._drain_deadline, anyio.current_time() + seconds)
        for scope in self._running:
            scope.deadline = min(scope.deadline, self._drain_deadline)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one ASGI connection."""
        if scope["type"] == "http":
            scope = dict(scope)  # the router writes to it, and it may belong to an outer application
            if scope["path"] == scope.get("root_path", ""):
                scope["path"] += "/"
            await self._http(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})

    async def _serve(self, dialect: Dialect, route: Route | None, request: Request, send: Send) -> None:
        exchange = HttpExchange(self._service, request, send)
        metrics = self._service.metrics
        path = route.path if route else None
        is_counted = route is not None and route.body_type is not None
        status = _CLIENT_DISCONNECTED
        if is_counted:
            metrics.in_flight += 1
        try:
            if refusal := await self._try_to_answer(exchange, dialect, route):
                status = await _refuse(exchange, dialect, refusal)
            elif exchange.ended:
                status = 200
        finally:
            self._service.capacity.release(exchange.id)
            seconds = time.perf_counter() - exchange.arrived_at
            if path and is_counted:
                metrics.in_flight -= 1
                metrics.count_request(path, status, seconds)
            write_log = log().info if is_counted or status in (401, 403) else log().debug
            write_log("request", id=exchange.id, route=path, status=status, secs=round(seconds, 4))

    async def _try_to_answer(self, exchange: HttpExchange, dialect: Dialect, route: Route | None) -> Refusal | None:
        """Return why the request failed, or None if it was answered or its client has gone."""
        timeout = self._service.config.timeout
        scope = anyio.CancelScope(deadline=anyio.current_time() + timeout)
        self._running.add(scope)
        try:
            with scope:
                await self._answer(exchange, dialect, self._admit(exchange, route))
                return None
        except ClientDisconnect:
            return None
        except Exception as error:
            return self._refusal_for(error)
        finally:
            self._running.remove(scope)
        if scope.deadline >= self._drain_deadline:
            return shutting_down()
        message = f"the request did not finish within the server's limit of {timeout:g} s"
        return Refusal(504, message, code="deadline_exceeded", headers=NO_RETRY)

    def _refusal_for(self, error: Exception) -> Refusal:
        refusal = refusal_for(error)
        if refusal.code == "model_error":
            status = self._service.status()
            if status and status.problem:  # the request is not to blame, so it is worth sending again
                return model_unavailable()
        return refusal

    def _admit(self, exchange: HttpExchange, route: Route | None) -> Route:
        """Return the route if it may run. The guard comes first, so that a caller without a key learns nothing."""
        self._guard.check_host_and_origin(exchange.request)
        if route is None or route.needs != "nothing":
            exchange.tenant = self._guard.authenticate(exchange.request)
            exchange.is_admin = self._guard.is_admin(exchange.tenant)
        if route is None:
            raise UnknownRoute(routes=self._service.route_names)
        if exchange.request.method not in route.allowed_methods:
            raise Refusal(405, f"this route takes {route.method}", headers={"allow": ", ".join(route.allowed_methods)})
        if route.needs == "model":
            if self._drain_deadline < math.inf:
                raise shutting_down()
            self._service.check_loaded()
        return route

    async def _answer(self, exchange: HttpExchange, dialect: Dialect, route: Route) -> None:
        if route.body_type is None:
            await _run_handler(exchange, route)
            return
        body: object = await read_body(exchange, dialect, route.body_type)
        with self._service.capacity.request_slot():
            await _run_handler(exchange, route, body)


async def _run_handler(exchange: HttpExchange, route: Route, *body: object) -> None:
    async with anyio.create_task_group() as group:

        async def cancel_on_disconnect() -> None:
            await exchange.wait_for_disconnect()
            group.cancel_scope.cancel()

        group.start_soon(cancel_on_disconnect)
        reply = await route.handler(exchange, *body)
        if reply is not None:
            reply = msgspec.json.encode(reply)  # frees the objects, which are far larger, before a slow client reads
            await exchange.respond(reply)
        group.cancel_scope.cancel()


async def _refuse(exchange: HttpExchange, dialect: Dialect, refusal: Refusal) -> int:
    """Tell the client, if that is still possible. Returns the status to count and log."""
    status = dialect.error_status(refusal.status)
    with anyio.move_on_after(_SEND_ERROR_SECONDS), suppress(Refusal):  # a shorter `client_timeout` raises
        if not exchange.started:
            await exchange.respond(dialect.error_body(refusal), status, refusal.headers)
        elif exchange.is_stream and not exchange.ended:
            await exchange.write(dialect.error_event(refusal), last=True)
    return status
