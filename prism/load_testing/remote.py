"""Load an OpenAI-compatible server, through streamed chat completions."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import anyio
import msgspec

from prism.errors import DeadlineExceeded, ModelError, RejectedInput
from prism.load_testing.target import Call, ServerError
from prism.load_testing.work import Turn
from prism.messages import Message

MAX_LINE_BYTES = 1 << 20


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


_chunk = msgspec.json.Decoder(_Chunk).decode


class _Reply:
    """Gathers server-sent events."""

    def __init__(self, call: Call) -> None:
        self._call, self._rest = call, b""
        self.content: list[str] = []
        self.reasoning: list[str] = []
        self.usage, self.finished = _Usage(), False

    def feed(self, data: bytes) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        if len(self._rest) > MAX_LINE_BYTES:
            raise ServerError("bad_reply", f"a line of the stream is over {MAX_LINE_BYTES} bytes")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()):
                if payload == b"[DONE]":
                    self.finished = True
                else:
                    self._take(_chunk(payload))

    def _take(self, chunk: _Chunk) -> None:
        if chunk.error:
            raise ServerError("stream_error", f"the stream ended with the error {chunk.error!s:.300}")
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices or ():
            if (delta := choice.delta) and (delta.content or delta.reasoning_content or delta.reasoning):
                self._call.hear()
                self.content.append(delta.content or "")
                self.reasoning.append(delta.reasoning_content or delta.reasoning or "")
            if choice.finish_reason:
                self.finished = True


class RemoteTalk:
    def __init__(self, server: "Remote", seed: int) -> None:
        self._server, self._seed = server, seed
        self._history: list[Message] = []

    async def say(self, turn: Turn, call: Call) -> None:
        messages, reply, request = [*self._history, *turn.messages], _Reply(call), call.request
        body = {name: value for name, value in turn.options.items() if value is not None}
        body |= {"model": self._server.facts["model"], "messages": messages, "seed": self._seed}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        request.queue_secs = perf_counter() - call.due
        call.sent()
        with anyio.move_on_after(call.deadline) as scope:
            async with self._server.asking("chat/completions", body) as response:
                while data := await response.content.readany():
                    reply.feed(data)
                    if call.pause:
                        await call.dawdle()
                reply.feed(b"\n")
        if scope.cancelled_caught:
            raise DeadlineExceeded("the request was dropped at its deadline")
        if not reply.finished:
            if response.content_type != "text/event-stream":
                raise ServerError("bad_reply", f"the reply is {response.content_type:.60}, not a stream of events")
            raise ServerError("disconnected", "the stream ended before its reply did")
        content, usage = "".join(reply.content), reply.usage
        request.prompt_tokens, request.generated_tokens = (
            usage.prompt_tokens,
            usage.completion_tokens or len(call.heard),
        )
        request.cached_tokens = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
        call.replied(content, "".join(reply.reasoning))
        self._history = [*messages, {"role": "assistant", "content": content}]

    def signal(self, number: int) -> None:
        raise TypeError("a server's processes are not the test's own")

    async def stopped(self) -> bool:
        return False

    async def renew(self) -> None:
        pass

    async def aclose(self) -> None:
        pass


class Remote:
    def __init__(self, base: str, client: aiohttp.ClientSession) -> None:
        self._base, self._client = base, client
        self.facts: dict[str, Any] = {"url": base}

    def talk(self, seed: int) -> RemoteTalk:
        return RemoteTalk(self, seed)

    async def memory(self) -> dict[str, int]:
        return {}

    @asynccontextmanager
    async def asking(self, route: str, body: object = None) -> AsyncIterator[aiohttp.ClientResponse]:
        """Whatever goes wrong, in the block too, becomes a `ServerError`."""
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            async with self._client.request(
                method, f"{self._base}/{route}", data=data, allow_redirects=False
            ) as response:
                if response.status != 200:
                    words = " ".join((await response.content.read(300)).decode(errors="replace").split())
                    raise ServerError(f"http_{response.status}", f"{route} gave status {response.status}: {words}")
                yield response
        except (aiohttp.ClientError, OSError) as error:
            kind = "no_connection" if isinstance(error, aiohttp.ClientConnectorError) else "disconnected"
            # The text of a response's error quotes the URL, and its repr the headers.
            raise ServerError(kind, f"{getattr(error, 'message', error)!s:.300}") from None
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ServerError("bad_reply", f"{route} gave what is not OpenAI's JSON: {error}") from None

    async def first_model(self) -> str:
        async with self.asking("models") as response:
            listing = bytearray()
            while len(listing) <= MAX_LINE_BYTES and (data := await response.content.readany()):
                listing += data
            if not (models := msgspec.json.decode(listing, type=_Models).data):
                raise ModelError(f"{self._base} lists no model; name one with --model-name")
        return models[0].id


def _base(url: str) -> str:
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


@asynccontextmanager
async def connected(url: str, api_key: str | None) -> AsyncIterator[Remote]:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise RejectedInput("loading a URL needs asyncio or uvloop") from None
    base, headers = _base(url), {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if api_key := (api_key or "").strip():
        if not (api_key.isascii() and api_key.isprintable()):
            raise RejectedInput("the API key has characters that a header cannot hold")
        headers["Authorization"] = f"Bearer {api_key}"
    # llama-server closes a connection after a stream without saying so, and retrying would hide real failures.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=aiohttp.ClientTimeout(), cookie_jar=aiohttp.DummyCookieJar()
    ) as client:
        yield Remote(base, client)
