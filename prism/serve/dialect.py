"""What an HTTP API consists of: its routes, and its way of writing errors."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, get_type_hints

from starlette.routing import compile_path

from prism.serve.refusals import Refusal


@dataclass(frozen=True)
class Route:
    """A method and a path, with the function that answers them."""

    method: Literal["GET", "POST"]
    """The HTTP method. A GET route answers HEAD too."""
    pattern: str
    """The path in Starlette's syntax, such as `/v1/models/{id}` or `/files/{name:path}`."""
    handler: Callable[..., Awaitable[object]]
    """It takes an `HttpExchange`, and a `body` if the route has one. It returns the reply, or None if it has written
    the reply itself. Its annotations and its docstring go into the OpenAPI document."""
    needs: Literal["nothing", "key", "model"] = "model"
    """What is checked before the handler runs. A route that needs the model to be loaded needs the key too."""
    other_content_type: str | None = None
    """A content type that the reply may have instead of JSON."""
    example: Mapping[str, Any] | None = None
    """A request body for the OpenAPI document."""

    @cached_property
    def path(self) -> str:
        """The path as clients, logs and metrics see it, which is without its parameters' types."""
        _, path, _ = compile_path(self.pattern)
        return path

    @cached_property
    def body_type(self) -> type | None:
        """The struct that the request's body is checked against, or None if the route takes no body."""
        return get_type_hints(self.handler).get("body")

    @property
    def allowed_methods(self) -> list[str]:
        """The methods that the route answers."""
        return ["GET", "HEAD"] if self.method == "GET" else [self.method]


class Dialect(ABC):
    """One HTTP API. A request is refused in the dialect of the route that its path matched."""

    routes: ClassVar[Sequence[Route]]
    """Its routes. Several dialects may have routes under one prefix."""
    error_type: ClassVar[type]
    """The struct that `error_body` returns, for the OpenAPI document."""
    unknown_paths: ClassVar[str | None] = None
    """A pattern of the paths that this dialect refuses if no dialect has a route for them."""

    @abstractmethod
    def error_body(self, refusal: Refusal) -> object:
        """Return the JSON body of a response that is only this refusal."""

    @abstractmethod
    def error_event(self, refusal: Refusal) -> bytes:
        """Return the event with which this refusal ends a stream that has already started."""

    def error_status(self, status: int) -> int:
        """Return the HTTP status that this dialect sends for a refusal's status."""
        return status

    def check_fields(self, body: Mapping[str, Any], body_type: type) -> None:  # noqa: B027  (overriding is optional)
        """Raise a `Refusal` for a field that `body_type` lacks and that must not be ignored. By default all may be."""
