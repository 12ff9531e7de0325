"""What the HTTP application asks of a model. A `Supervisor` is one as it stands, and so are replicas on Ray."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol, Unpack, runtime_checkable

from prism.messages import Message
from prism.options.calls import CallOptions
from prism.replies import Event, Reply
from prism.status import Info, Status


class Events(Protocol):
    def __aiter__(self) -> AsyncIterator[Event]: ...

    @property
    def prompt_tokens(self) -> int: ...

    @property
    def generated_tokens(self) -> int: ...

    @property
    def reply(self) -> Reply: ...


class Backend(Protocol):
    @property
    def info(self) -> Info:
        """Raises `PrismError` until the model has been loaded."""

    def status(self) -> Status: ...

    def stream(
        self, messages: list[Message], *, cache_salt: str | None = None, **options: Unpack[CallOptions]
    ) -> AbstractAsyncContextManager[Events]: ...

    def stream_complete(
        self, prompt: str | Sequence[int], *, cache_salt: str | None = None, **options: Unpack[CallOptions]
    ) -> AbstractAsyncContextManager[Events]: ...

    async def tokenize(self, prompt: str, *, special: bool | None = None) -> list[int]: ...

    async def detokenize(self, ids: Sequence[int], /) -> str: ...


@runtime_checkable
class Distant(Protocol):
    """A backend whose `status` is a copy."""

    async def refresh(self) -> object: ...
