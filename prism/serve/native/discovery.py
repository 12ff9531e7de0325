"""The routes that tell a client what the server offers."""

from typing import Any

import msgspec

from prism.serve.exchange import HttpExchange
from prism.serve.openapi import openapi_document
from prism.serve.service import DEFAULT_MODEL, VERSION


class ServerIndex(msgspec.Struct):
    """What the server is, and its routes."""

    service: str
    """It is always `prism`."""
    version: str
    """Prism's version."""
    routes: list[str]
    """Every route, written like `POST /generate`."""


class NativeModel(msgspec.Struct):
    """A model that is served."""

    id: str
    """What a request's `model_id` calls it."""
    name: str
    """The name by which clients know it."""
    description: str
    """Its architecture, quantization and context."""
    format: str
    """The format of its file."""
    loaded: bool
    """Whether it is in memory."""


class NativeModelList(msgspec.Struct):
    """The models that are served."""

    models: list[NativeModel]
    """There is always exactly one."""


async def index(exchange: HttpExchange) -> ServerIndex:
    """Give the server's version and routes."""
    return ServerIndex("prism", VERSION, exchange.service.route_names)


async def openapi(exchange: HttpExchange) -> dict[str, Any]:
    """Give this OpenAPI document."""
    mounted_at = exchange.request.scope.get("root_path") or "/"
    return openapi_document(exchange.service.dialects) | {"servers": [{"url": mounted_at}]}


async def models(exchange: HttpExchange) -> NativeModelList:
    """List the model that is served."""
    info = exchange.backend.info
    description = f"{info.architecture}, {info.quant}, {info.context} tokens of context"
    return NativeModelList([NativeModel(DEFAULT_MODEL, exchange.service.model_name, description, "gguf", loaded=True)])
