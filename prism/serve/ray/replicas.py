"""A deployment's replicas, seen as one supervisor."""

from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from contextvars import Context
from typing import Any, Self, Unpack

import anyio
from msgspec.structs import asdict, replace
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle

from prism.errors import Overloaded, PrismError, SessionFault
from prism.messages import Message
from prism.options.calls import CallOptions
from prism.replies import Event, Reply
from prism.serve.overview import ReplicaSession
from prism.serve.ray.replica import Update
from prism.serve.ray.routing import chat_keys, raw_keys
from prism.status import Info, Status

_REPORT_SECONDS = 2.0


@contextmanager
def _translated() -> Iterator[None]:
    """Ray sends a request again only if no replica had accepted it, so a stream is never replayed."""
    try:
        yield
    except BackPressureError:
        raise Overloaded("too many requests are waiting for a replica") from None
    except RayServeException:
        raise PrismError("the deployment is not available") from None
    except RayError:
        raise SessionFault("the replica was lost", kind="replica_lost") from None


class RemoteStream:
    reply: Reply

    def __init__(self, batches: AsyncIterator[list[Update]]) -> None:
        self._batches = batches
        self._updates: deque[Update] = deque()
        self.prompt_tokens = self.generated_tokens = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if not self._updates:
            with _translated():
                self._updates += await anext(self._batches)
        news, self.prompt_tokens, self.generated_tokens = self._updates.popleft()
        if isinstance(news, PrismError):
            raise news
        if isinstance(news, Reply):
            self.reply = news
            raise StopAsyncIteration
        return news


class Replicas:
    def __init__(self) -> None:
        self._handle: DeploymentHandle | None = None
        self._info: Info | None = None
        self._reports: list[tuple[str, Info, Status]] = []

    async def attach(self, handle: DeploymentHandle) -> None:
        """Returns once a replica has answered."""
        self._handle = handle
        while not await self.refresh():
            await anyio.sleep(0.2)

    async def watch(self) -> None:
        while True:
            await anyio.sleep(_REPORT_SECONDS)
            await self.refresh()

    async def refresh(self) -> bool:
        """Ask every replica how it is. While one of them hangs, the last answers stand."""
        if self._handle is not None:
            with suppress(TimeoutError):
                try:
                    asking = self._handle.broadcast("report")
                    answers = await asking.results_async(timeout_s=_REPORT_SECONDS, return_exceptions=True)
                except (RayServeException, RayError):
                    answers = []
                self._reports = sorted((one for one in answers if isinstance(one, tuple)), key=lambda one: one[0])
        if infos := [info for _, info, _ in self._reports]:
            totals = {name: sum(getattr(one, name) for one in infos) for name in ("threads", "memory", "max_sessions")}
            self._info = replace(infos[0], context=min(info.context for info in infos), **totals)
        return bool(infos)

    @property
    def info(self) -> Info:
        if self._info is None:
            raise PrismError("no replica has started yet")
        return self._info

    def status(self) -> Status:
        self.info  # noqa: B018  (it raises until a replica has started)
        statuses = {name: status for name, _, status in self._reports}
        return Status(
            sessions=[
                ReplicaSession(**asdict(session), replica=name)
                for name, status in statuses.items()
                for session in status.sessions
            ],
            queued=sum(status.queued for status in statuses.values()),
            memory_used=sum(status.memory_used for status in statuses.values()),
            loader_pid=None,
            problem="no replica can serve" if all(status.problem for status in statuses.values()) else None,
        )

    @contextmanager
    def _calling(self, method: str, *arguments: object, **options: object) -> Iterator[Any]:
        """However the block ends, the replica's work ends with it."""
        if self._handle is None or not self._reports:
            raise PrismError("no replica is running")
        # Calls would otherwise inherit their HTTP request's id, and Ray's router loses one of two that share an id.
        response = Context().run(self._handle.options(method_name=method, **options).remote, *arguments)
        try:
            yield response
        except BaseException:
            response.cancel()
            raise

    @asynccontextmanager
    async def _stream(self, method: str, prompt: object, keys: str, options: object) -> AsyncIterator[RemoteStream]:
        with self._calling("stream", method, prompt, options, stream=True, session_id=keys) as batches:
            yield RemoteStream(batches)

    def stream(
        self, messages: list[Message], *, cache_salt: str | None = None, **options: Unpack[CallOptions]
    ) -> AbstractAsyncContextManager[RemoteStream]:
        return self._stream("stream", messages, chat_keys(messages, cache_salt), {**options, "cache_salt": cache_salt})

    def stream_complete(
        self, prompt: str | Sequence[int], *, cache_salt: str | None = None, **options: Unpack[CallOptions]
    ) -> AbstractAsyncContextManager[RemoteStream]:
        keys = raw_keys(prompt, cache_salt)
        return self._stream("stream_complete", prompt, keys, {**options, "cache_salt": cache_salt})

    async def _ask(self, method: str, argument: object, **options: object) -> Any:
        with self._calling("ask", method, argument, options) as response, _translated():
            if isinstance(answer := await response, PrismError):
                raise answer
        return answer

    async def tokenize(self, prompt: str, *, special: bool | None = None) -> list[int]:
        return list(await self._ask("tokenize", prompt, special=special))

    async def detokenize(self, ids: Sequence[int]) -> str:
        return str(await self._ask("detokenize", ids))
