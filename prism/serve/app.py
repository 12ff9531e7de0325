"""The ASGI application: the life of each request, from its checks to its log line."""

import math
import time
from contextlib import suppress
from typing import Any

import anyio
import msgspec
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from prism.actors.log import log
from prism.errors import PrismError
from prism.options.values import checked
from prism.serve.backend import Backend
from prism.serve.bodies import read_object, shaped
from prism.serve.call import Call, sse
from prism.serve.guard import Guard
from prism.serve.openai.unsupported import check_supported
from prism.serve.refusals import NO_RETRY, RETRY_SOON, NativeError, Refusal, refusal_for
from prism.serve.route import Route
from prism.serve.routes import ROUTE_NAMES, find
from prism.serve.service import Service
from prism.serve.settings import Settings

_CLIENT_LEFT = 499  # as in nginx's logs; it is never sent
_LAST_WORDS_SECONDS = 1.0  # for an error to reach a client that has stopped reading


class App:
    """Serves a supervisor that its owner enters and leaves. Until it has been entered, the status is `loading`.

    `docs/serving.md` explains the settings. A bad one raises `RejectedInput`.
    """

    def __init__(self, supervisor: Backend, **settings: Any) -> None:
        self._service = service = Service(supervisor, checked(settings, Settings))
        self._guard = Guard(service.settings)
        self._running: set[anyio.CancelScope] = set()
        self._closing_at = math.inf
        self._entry: ASGIApp = self._serve
        if origins := service.settings.cors_origins:
            exposed = ["retry-after", "x-request-id", "x-should-retry"]
            self._entry = CORSMiddleware(self._serve, origins, ["GET", "POST"], ["*"], expose_headers=exposed)

    def drain(self, seconds: float) -> None:
        """Refuse new work, and give the requests in hand at most this long."""
        self._closing_at = min(self._closing_at, anyio.current_time() + seconds)
        for scope in self._running:
            scope.deadline = min(scope.deadline, self._closing_at)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._entry(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        route, parameters = find(path)
        call = Call(self._service, Request({**scope, "path_params": parameters}, receive), send)
        metrics, status = self._service.metrics, _CLIENT_LEFT
        counted = route is not None and route.body is not None
        metrics.in_flight += counted
        try:
            if refusal := await self._attempt(call, route):
                status = await _refuse(call, refusal, openai=path.startswith("/v1/"), lost=route is None)
            elif call.ended:
                status = 200
        finally:
            self._service.capacity.release(call.id)
            metrics.in_flight -= counted
            seconds, name = time.perf_counter() - call.began, route.path if route else None
            if name and counted:
                metrics.count_request(name, status, seconds)
            note = log().info if counted or status in (401, 403) else log().debug
            note("request", id=call.id, route=name, status=status, secs=round(seconds, 4))

    async def _attempt(self, call: Call, route: Route | None) -> Refusal | None:
        """Why the request failed, unless it was answered or its client has gone."""
        timeout = self._service.settings.timeout
        scope = anyio.CancelScope(deadline=anyio.current_time() + timeout)
        self._running.add(scope)
        try:
            with scope:
                await self._answer(call, self._admit(call, route))
                return None
        except ClientDisconnect:
            return None
        except Exception as error:
            refusal = refusal_for(error)
            if refusal.code == "model_error" and (status := self._service.status()) and status.problem:
                return refusal_for(PrismError())
            return refusal
        finally:
            self._running.remove(scope)
        if scope.deadline >= self._closing_at:
            return _shutting_down()
        message = f"the request did not finish within the server's limit of {timeout:g} s"
        return Refusal(504, message, code="deadline_exceeded", headers=NO_RETRY)

    def _admit(self, call: Call, route: Route | None) -> Route:
        self._guard.check_source(call.request)
        if route is None or route.needs != "nothing":
            call.tenant = self._guard.tenant(call.request)
            call.is_admin = self._guard.is_admin(call.tenant)
        if route is None:
            raise Refusal(404, "there is no such route", code="not_found")
        if call.request.method not in (allowed := ["GET", "HEAD"] if route.method == "GET" else ["POST"]):
            raise Refusal(405, f"this route takes {route.method}", headers={"allow": ", ".join(allowed)})
        if route.needs == "model":
            if self._closing_at < math.inf:
                raise _shutting_down()
            self._service.check_loaded()
        return route

    async def _answer(self, call: Call, route: Route) -> None:
        if route.body is None:
            await _run_handler(call, route)
            return
        body = await _read_body(call, route.body, openai=route.path.startswith("/v1/"))
        with self._service.capacity.working():
            await _run_handler(call, route, body)


async def _read_body(call: Call, kind: type, *, openai: bool) -> object:
    """Only the fields that the route knows outlive this call."""
    body = await read_object(call)
    if openai:
        check_supported(body, kind)
    return shaped(body, kind)


async def _run_handler(call: Call, route: Route, *body: object) -> None:
    async with anyio.create_task_group() as group:

        async def stop_if_abandoned() -> None:
            with suppress(Exception):  # behind Ray's proxy, the news can come as an error
                while (await call.request.receive())["type"] != "http.disconnect":
                    pass
            group.cancel_scope.cancel()

        group.start_soon(stop_if_abandoned)
        if (reply := await route.handler(call, *body)) is not None:
            reply = msgspec.json.encode(reply)  # the objects are far larger, and need not wait for a slow reader
            await call.respond(reply)
        group.cancel_scope.cancel()


def _shutting_down() -> Refusal:
    return Refusal(503, "the server is shutting down", code="shutting_down", headers=RETRY_SOON)


async def _refuse(call: Call, refusal: Refusal, *, openai: bool, lost: bool) -> int:
    status = 400 if openai and refusal.status == 422 else refusal.status
    body: object = refusal.openai() if openai else NativeError(refusal.message)
    if lost and status == 404 and not openai:
        body = NativeError("not_found", refusal.message, ROUTE_NAMES)
    with anyio.move_on_after(_LAST_WORDS_SECONDS), suppress(Refusal):  # a shorter `client_timeout` raises
        if not call.started:
            await call.respond(body, status, refusal.headers)
        elif call.is_stream and not call.ended:
            await call.write(sse(body, "" if openai else "error"), last=True)
    return status
