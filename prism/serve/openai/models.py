"""`/v1/models`"""

from typing import Literal

import msgspec

from prism.serve.call import Call


class ModelCard(msgspec.Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(msgspec.Struct):
    object: Literal["list"]
    data: list[ModelCard]


async def retrieve_model(call: Call) -> ModelCard:
    """One model, by its name."""
    service = call.service
    service.check_model(call.request.path_params.get("id"))
    return ModelCard(service.model_name, "model", service.created, "prism", call.backend.info.context)


async def list_models(call: Call) -> ModelList:
    """The model that is served."""
    return ModelList("list", [await retrieve_model(call)])
