"""Put the dialects' routes on Starlette's router."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from starlette import routing
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from prism.serve.dialect import Dialect, Route

ServeRequest: TypeAlias = Callable[[Dialect, Route | None, Request, Send], Awaitable[None]]
"""Answers a request that has been routed. The route is None for an unknown path."""


@dataclass(frozen=True)
class _Endpoint:
    """An ASGI application that passes a request on together with what it matched."""

    serve: ServeRequest
    dialect: Dialect
    route: Route | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.serve(self.dialect, self.route, Request(scope, receive), send)


class _RouterEntry(routing.Route):
    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass on a wrong method too. Starlette's own 405 would skip the guard, the log and the dialect's errors."""
        await self.app(scope, receive, send)


def build_router(dialects: Sequence[Dialect], serve: ServeRequest) -> routing.Router:
    """Return a router that gives every request to `serve`. The first dialect gets the paths that no other claims."""
    known: list[routing.Route] = []
    unknown: list[routing.Route] = []
    for dialect in dialects:
        for route in dialect.routes:
            known.append(_RouterEntry(route.pattern, _Endpoint(serve, dialect, route), methods=[route.method]))
        if dialect.unknown_paths:
            unknown.append(routing.Route(dialect.unknown_paths, _Endpoint(serve, dialect, None)))
    # In one router, a pattern of unknown paths would win over a known path with the wrong method.
    fallback = routing.Router(unknown, redirect_slashes=False, default=_Endpoint(serve, dialects[0], None))
    return routing.Router(known, redirect_slashes=False, default=fallback)
