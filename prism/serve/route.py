"""A route. Its handler's annotations give the shapes of its request and its reply."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_type_hints


@dataclass(frozen=True)
class Route:
    method: Literal["GET", "POST"]
    path: str
    handler: Callable[..., Awaitable[object]]
    needs: Literal["nothing", "key", "model"] = "model"  # a route that needs the model needs the key too
    also_gives: str | None = None  # a content type other than JSON

    @cached_property
    def body(self) -> type | None:
        return get_type_hints(self.handler).get("body")
