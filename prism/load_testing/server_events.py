"""Read a streamed chat completion from any OpenAI-compatible server. Fields that a test does not use are skipped."""

from collections.abc import Callable
from typing import Any

import msgspec

from prism.load_testing.target import ServerError

MAX_LINE_BYTES = 1 << 20


class _ChunkDelta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # some servers' name for `reasoning_content`


class _ChunkChoice(msgspec.Struct, gc=False):
    delta: _ChunkDelta | None = None
    finish_reason: str | None = None


class _ChunkPromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _ChunkUsage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _ChunkPromptDetails | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_ChunkChoice] | None = None
    usage: _ChunkUsage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class StreamedReply:
    """Gathers a reply from server-sent events, and calls `on_piece` for each piece of its content or reasoning."""

    def __init__(self, on_piece: Callable[[], None]) -> None:
        self._on_piece = on_piece
        self._partial_line = b""
        self.content: list[str] = []
        """The pieces of the content."""
        self.reasoning: list[str] = []
        """The pieces of the reasoning."""
        self.usage = _ChunkUsage()
        """The server's counts of tokens, if it has given any."""
        self.finished = False
        """Whether the server has said that the reply is complete."""

    def feed(self, data: bytes) -> None:
        """Take the next bytes of the stream. Raises `ServerError`, or msgspec's errors for what is not a chunk."""
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        if len(self._partial_line) > MAX_LINE_BYTES:
            raise ServerError("bad_reply", f"a line of the stream is over {MAX_LINE_BYTES} bytes")
        for line in lines:
            if line.startswith(b"data:"):
                payload = line.removeprefix(b"data:").strip()
                if payload == b"[DONE]":
                    self.finished = True
                elif payload:
                    self._add(_decode_chunk(payload))

    def _add(self, chunk: _Chunk) -> None:
        if chunk.error:
            raise ServerError("stream_error", f"the stream ended with the error {chunk.error!s:.300}")
        if chunk.usage:
            self.usage = chunk.usage
        for choice in chunk.choices or ():
            delta = choice.delta
            if delta and (delta.content or delta.reasoning_content or delta.reasoning):
                self._on_piece()
                self.content.append(delta.content or "")
                self.reasoning.append(delta.reasoning_content or delta.reasoning or "")
            if choice.finish_reason:
                self.finished = True
