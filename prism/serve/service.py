"""What all of a server's requests share."""

import os
import time
from functools import cached_property
from importlib.metadata import version
from pathlib import PurePath

from prism.errors import PrismError
from prism.serve.backend import Backend, RemoteBackend
from prism.serve.capacity import Capacity
from prism.serve.dialect import Dialect
from prism.serve.metrics import Metrics
from prism.serve.options import ServerConfig
from prism.serve.refusals import Refusal
from prism.status import Status

VERSION = version("prism-supervised-inference")
DEFAULT_MODEL = "default"


def _public_name(model: str) -> str:
    """A name on the hub stays whole. Of a path, clients see only the last part."""
    if model.lower().endswith(".gguf") and ":" not in model:
        return PurePath(model).stem
    if model.startswith((".", "/", "~")) or os.path.isdir(model):  # noqa: PTH112
        return PurePath(os.path.abspath(model)).name  # noqa: PTH100  (a link keeps its own name)
    return model


class Service:
    """The model, the configuration and the counters of one `App`."""

    def __init__(self, backend: Backend, config: ServerConfig, dialects: tuple[Dialect, ...]) -> None:
        self.backend = backend
        """The model."""
        self.config = config
        """The server's options."""
        self.dialects = dialects
        """The HTTP APIs that are served."""
        self.route_names = [f"{route.method} {route.path}" for dialect in dialects for route in dialect.routes]
        """Every route, written like `POST /generate`."""
        self.metrics = Metrics(self.status)
        """What has been counted so far."""
        self.capacity = Capacity(config)
        """The limits on all requests together."""
        self.started_at = int(time.time())
        """When the server started, as a Unix time."""

    @cached_property
    def model_name(self) -> str:
        """The name by which clients know the model."""
        return self.config.served_model_name or _public_name(self.backend.info.model)

    def status(self) -> Status | None:
        """Return the backend's status, or None while there is no model."""
        try:
            return self.backend.status()
        except PrismError:
            return None

    async def refresh_status(self) -> None:
        """Make sure that the next `status` is up to date."""
        if isinstance(self.backend, RemoteBackend):
            await self.backend.refresh()

    def check_loaded(self) -> None:
        """Refuse a request that comes before the model has been loaded."""
        try:
            self.backend.info  # noqa: B018  (it raises until then)
        except PrismError:
            raise Refusal(503, "the model is still loading", code="loading", headers={"retry-after": "5"}) from None

    def check_model(self, name: str | None) -> None:
        """Refuse a request that names a model other than the one that is served."""
        if name not in (None, DEFAULT_MODEL, self.model_name):
            message = f"there is no model {name!r:.100}; this server has {self.model_name!r}"
            raise Refusal(404, message, "model", "model_not_found")

    def parses_control_tokens(self, requested: bool | None, *, default: bool) -> bool:
        """Return whether a raw prompt may spell out control tokens. A request cannot overrule the server."""
        if requested and not self.config.special:
            raise Refusal(400, "special cannot be true: this server reads prompts only as plain text", "special")
        if requested is None:
            return default and self.config.special
        return requested
