"""What all of a server's requests share."""

import os
import time
from functools import cached_property
from importlib.metadata import version
from pathlib import PurePath

from prism.errors import PrismError
from prism.serve.backend import Backend, Distant
from prism.serve.capacity import Capacity
from prism.serve.metrics import Metrics
from prism.serve.refusals import Refusal
from prism.serve.settings import Settings
from prism.status import Status

VERSION = version("prism-supervised-inference")
DEFAULT_MODEL = "default"


class Service:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.backend, self.settings = backend, settings
        self.metrics = Metrics(self.status)
        self.capacity = Capacity(settings)
        self.created = int(time.time())

    def status(self) -> Status | None:
        """None while there is no model."""
        try:
            return self.backend.status()
        except PrismError:
            return None

    async def refresh(self) -> None:
        if isinstance(self.backend, Distant):
            await self.backend.refresh()

    def check_loaded(self) -> None:
        try:
            self.backend.info  # noqa: B018  (it raises until then)
        except PrismError:
            raise Refusal(503, "the model is still loading", code="loading", headers={"retry-after": "5"}) from None

    @cached_property
    def model_name(self) -> str:
        """A hub name stays whole. Of a path, clients see only the last part."""
        model = self.backend.info.model
        if model.lower().endswith(".gguf") and ":" not in model:
            model = PurePath(model).stem
        elif model.startswith((".", "/", "~")) or os.path.isdir(model):  # noqa: PTH112
            model = PurePath(os.path.abspath(model)).name  # noqa: PTH100  (a link keeps its own name)
        return self.settings.served_model_name or model

    def parses_control_tokens(self, asked: bool | None, *, default: bool) -> bool:
        """Whether a raw prompt's spellings of control tokens are those tokens. A request cannot overrule the server."""
        if asked and not self.settings.special:
            raise Refusal(400, "special cannot be true: this server reads prompts only as plain text", "special")
        if asked is None:
            return default and self.settings.special
        return asked

    def check_model(self, name: str | None) -> None:
        if name not in (None, DEFAULT_MODEL, self.model_name):
            message = f"there is no model {name!r:.100}; this server has {self.model_name!r}"
            raise Refusal(404, message, "model", "model_not_found")
