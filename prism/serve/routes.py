"""The table of routes."""

from functools import cache
from typing import Any

import msgspec

from prism.serve import native, watching
from prism.serve.call import Call
from prism.serve.openai import chat, completions, models
from prism.serve.openapi import describe
from prism.serve.route import Route
from prism.serve.service import VERSION


class Index(msgspec.Struct):
    service: str
    version: str
    routes: list[str]


async def index(call: Call) -> Index:
    """The server's version and routes."""
    return Index("prism", VERSION, ROUTE_NAMES)


async def openapi(call: Call) -> dict[str, Any]:
    """This document."""
    return _document() | {"servers": [{"url": call.request.scope.get("root_path") or "/"}]}


@cache
def _document() -> dict[str, Any]:
    return describe(ROUTES)


_EVENTS = "text/event-stream"
ROUTES = [
    Route("GET", "/", index, "key"),
    Route("GET", "/health", watching.ready, "nothing"),
    Route("GET", "/health/live", watching.live, "nothing"),
    Route("GET", "/health/ready", watching.ready, "nothing"),
    Route("GET", "/ready", watching.ready, "nothing"),
    Route("GET", "/metrics", watching.metrics, "key", "text/plain"),
    Route("GET", "/status", watching.overview),
    Route("GET", "/openapi.json", openapi, "key"),
    Route("GET", "/models", native.models),
    Route("POST", "/tokenize", native.tokenize),
    Route("POST", "/batch/tokenize", native.batch_tokenize),
    Route("POST", "/generate", native.generate),
    Route("POST", "/batch/generate", native.batch_generate),
    Route("POST", "/stream/generate", native.stream_generate, also_gives=_EVENTS),
    Route("GET", "/v1/models", models.list_models),
    Route("GET", "/v1/models/{id}", models.retrieve_model),
    Route("POST", "/v1/chat/completions", chat.chat, also_gives=_EVENTS),
    Route("POST", "/v1/completions", completions.complete, also_gives=_EVENTS),
]
ROUTE_NAMES = [f"{route.method} {route.path}" for route in ROUTES]
_BY_PATH = {route.path: route for route in ROUTES}


def find(path: str) -> tuple[Route | None, dict[str, str]]:
    """A path's route and parameters. A model's name may have slashes."""
    if (name := path.removeprefix("/v1/models/")) and name != path:
        return _BY_PATH["/v1/models/{id}"], {"id": name}
    return _BY_PATH.get(path or "/"), {}
