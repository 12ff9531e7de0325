"""The routes under `/v1/models`."""

from typing import Literal

import msgspec

from prism.serve.exchange import HttpExchange
from prism.serve.service import Service


class ModelCard(msgspec.Struct):
    """A model that is served."""

    id: str
    """The name by which clients know it."""
    object: Literal["model"]
    """The kind of reply."""
    created: int
    """When the server started, as a Unix time."""
    owned_by: str
    """It is always `prism`."""
    max_model_len: int
    """The most tokens in a conversation, under the name that vLLM gives it."""


class ModelList(msgspec.Struct):
    """The models that are served."""

    object: Literal["list"]
    """The kind of reply."""
    data: list[ModelCard]
    """There is always exactly one."""


def _card(service: Service) -> ModelCard:
    return ModelCard(service.model_name, "model", service.started_at, "prism", service.backend.info.context)


async def retrieve_model(exchange: HttpExchange) -> ModelCard:
    """Give one model, by its name."""
    exchange.service.check_model(exchange.request.path_params["id"])
    return _card(exchange.service)


async def list_models(exchange: HttpExchange) -> ModelList:
    """List the model that is served."""
    return ModelList("list", [_card(exchange.service)])
