"""An OpenAI-compatible server as a target. Each turn is a streamed chat completion."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit

import aiohttp  # it takes 30 microseconds of CPU for each streamed event, where httpx2 takes 73
import anyio
import msgspec

from prism.errors import DeadlineExceeded, ModelError, RejectedInput
from prism.load_testing.live_request import LiveRequest
from prism.load_testing.server_events import StreamedReply
from prism.load_testing.target import ServerError
from prism.load_testing.workload import UserTurn
from prism.messages import Message

_MAX_LISTING_BYTES = 1 << 20


class _ListedModel(msgspec.Struct):
    id: str


class _ModelListing(msgspec.Struct):
    data: list[_ListedModel]


class ServerClient:
    """A `TargetClient` that keeps the history itself, and sends all of it in each turn."""

    def __init__(self, server: "ServerTarget", seed: int) -> None:
        self._server = server
        self._seed = seed
        self._history: list[Message] = []

    async def send(self, turn: UserTurn, request: LiveRequest) -> None:
        """Stream the reply to a turn. Raises `ServerError`, or `DeadlineExceeded` for a `deadline` fault."""
        record = request.record
        messages = [*self._history, *turn.messages]
        body = {
            **turn.options,
            "model": self._server.facts["model"],
            "messages": messages,
            "seed": self._seed,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        record.queue_secs = perf_counter() - request.due
        request.note_sent()
        reply = await self._stream(body, request)

        record.prompt_tokens = reply.usage.prompt_tokens
        record.generated_tokens = reply.usage.completion_tokens or len(request.piece_times)
        if details := reply.usage.prompt_tokens_details:
            record.cached_tokens = details.cached_tokens
        content = "".join(reply.content)
        request.note_reply(content, "".join(reply.reasoning))
        self._history = [*messages, {"role": "assistant", "content": content}]

    async def _stream(self, body: object, request: LiveRequest) -> StreamedReply:
        reply = StreamedReply(request.note_piece)
        with anyio.move_on_after(request.deadline_secs) as scope:
            async with self._server.request("POST", "chat/completions", msgspec.json.encode(body)) as response:
                while data := await response.content.readany():
                    reply.feed(data)
                    if request.pause_secs:
                        await request.pause()
                reply.feed(b"\n")  # the last line may have no ending
        if scope.cancelled_caught:
            raise DeadlineExceeded("the request was dropped at its deadline")
        if reply.finished:
            return reply
        if response.content_type != "text/event-stream":
            raise ServerError("bad_reply", f"the reply is {response.content_type:.60}, not a stream of events")
        raise ServerError("disconnected", "the stream ended before its reply did")

    def signal_actor(self, number: int) -> None:
        """Refuse. A test of a server never has faults that send signals."""
        raise TypeError("a server's processes are not the test's own")

    async def replace_actor(self) -> None:
        """Do nothing, since a server's processes are its own concern."""

    async def wait_until_stopped(self) -> bool:
        """Return False, since a server does not say when it has stopped work on a dropped request."""
        return False

    async def aclose(self) -> None:
        """Do nothing, since no connection outlasts its request."""


class ServerTarget:
    """A server as a `Target`. Get one from `open_server`."""

    def __init__(self, api_root: str, http: aiohttp.ClientSession) -> None:
        self._api_root = api_root
        self._http = http
        self.facts: dict[str, Any] = {"url": api_root}

    def client(self, seed: int) -> ServerClient:
        """A client for a new conversation."""
        return ServerClient(self, seed)

    async def sample_memory(self) -> dict[str, int]:
        """Return no figures, since a server does not show its memory."""
        return {}

    async def choose_model(self, name: str | None) -> None:
        """Send all requests to this model, or to the first that the server lists."""
        self.facts["model"] = name or await self._first_model()

    async def _first_model(self) -> str:
        async with self.request("GET", "models") as response:
            listing = bytearray()
            while len(listing) <= _MAX_LISTING_BYTES and (data := await response.content.readany()):
                listing += data
            models = msgspec.json.decode(listing, type=_ModelListing).data
        if not models:
            raise ModelError(f"{self._api_root} lists no model; name one with --model-name")
        return models[0].id

    @asynccontextmanager
    async def request(
        self, method: str, route: str, body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Give a response with status 200. An error of HTTP or JSON, in the block too, becomes a `ServerError`."""
        url = f"{self._api_root}/{route}"
        try:
            async with self._http.request(method, url, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    start = await response.content.read(300)
                    excerpt = " ".join(start.decode(errors="replace").split())
                    raise ServerError(f"http_{response.status}", f"{route} gave status {response.status}: {excerpt}")
                yield response
        except (aiohttp.ClientError, OSError) as error:
            kind = "no_connection" if isinstance(error, aiohttp.ClientConnectorError) else "disconnected"
            # The text of a response's error quotes the URL, and its repr the headers.
            raise ServerError(kind, f"{getattr(error, 'message', error)!s:.300}") from None
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ServerError("bad_reply", f"{route} gave what is not OpenAI's JSON: {error}") from None


def _api_root(url: str) -> str:
    """The root of the API, from a server's address, that root itself, or its route for chat."""
    try:
        parts = urlsplit(url)
        if not parts.hostname or parts.port == 0:
            raise ValueError("it needs a host, as in http://localhost:8080")
    except ValueError as error:
        raise RejectedInput(f"the URL is not valid: {error}") from None
    if "@" in parts.netloc or parts.query:
        raise RejectedInput("the URL goes into the report, so it may have no password or query; use --api-key")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


def _headers(api_key: str | None) -> dict[str, str]:
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if key := (api_key or "").strip():
        if not (key.isascii() and key.isprintable()):
            raise RejectedInput("the API key has characters that a header cannot hold")
        headers["Authorization"] = f"Bearer {key}"
    return headers


@asynccontextmanager
async def open_server(url: str, api_key: str | None) -> AsyncIterator[ServerTarget]:
    """Give the server at a URL as a target, without sending it anything yet. Raises `RejectedInput`."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise RejectedInput("loading a URL needs asyncio or uvloop") from None
    api_root = _api_root(url)
    async with aiohttp.ClientSession(
        headers=_headers(api_key),
        # llama-server closes a connection after a stream without saying so, and retrying would hide real failures.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(),  # none, since the test has its own
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as http:
        yield ServerTarget(api_root, http)
