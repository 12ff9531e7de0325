"""The token worker: a model's tokenizer in JSON Lines, with no weights loaded."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from prism.options.values import Count, Positive
from prism.text.tokenizer import Tokenizer, check_tokenizer
from prism.weights.file import ModelFile
from prism.worker.lines import MAX_FRAME_BYTES, Fatal, Lines, Request, Unsigned, parse


class Launch(msgspec.Struct, frozen=True):
    """The ready record has each of these."""

    context: Positive
    reserved_output_tokens: Count
    max_frame_bytes: Annotated[int, msgspec.Meta(ge=1, le=MAX_FRAME_BYTES)]
    special_input: Literal["literal", "parse"]
    insert_special: Literal["none", "model"]

    def __post_init__(self) -> None:
        if self.reserved_output_tokens > self.context:
            raise ValueError("reserved_output_tokens cannot be more than context")


class _Count(Request, frozen=True, tag="count"):
    text: str


class _Encode(_Count, frozen=True, tag="encode"):
    pass


class _CountTokens(Request, frozen=True, tag="count_tokens"):
    token_ids: list[Unsigned]


class _EncodeTokens(_CountTokens, frozen=True, tag="encode_tokens"):
    pass


class TokenWorker:
    def __init__(self, model: Path, launch: Launch, lines: Lines) -> None:
        self._launch, self._lines = launch, lines
        with ModelFile(model) as file:
            check_tokenizer(file, len(file.value("tokenizer.ggml.tokens", list)))
            self._tokenizer = tokenizer = Tokenizer(file)
            self._fingerprint = file.sha256()
            ends = file.value("tokenizer.ggml.add_eos_token", bool, False)
        self._encode = tokenizer.encode_marked if launch.special_input == "parse" else tokenizer.encode
        inserts = launch.insert_special == "model"
        self._opening = tokenizer.opening if inserts else []
        self._closing = [tokenizer.end] if inserts and ends and tokenizer.end is not None else []

    def _admitted(self, request: _Count | _CountTokens) -> list[int] | None:
        if isinstance(request, _CountTokens):
            ids = request.token_ids
        else:
            try:
                ids = self._opening + self._encode(request.text) + self._closing
            except Exception:  # the library raises plain Exception
                return None
        fits = len(ids) <= self._launch.context - self._launch.reserved_output_tokens
        return ids if fits and max(ids, default=0) < len(self._tokenizer.tokens) else None

    def _answer(self, frame: bytes) -> None:
        request = parse(frame, _Count | _Encode | _CountTokens | _EncodeTokens) if frame.endswith(b"\n") else None
        if request is None:
            self._lines.write("error", id=None, code="invalid_request")
        elif (ids := self._admitted(request)) is None:
            self._lines.write("error", id=request.id, code="rejected_input")
        elif isinstance(request, _Encode | _EncodeTokens):
            self._lines.write("encoded", id=request.id, prompt_token_count=len(ids), token_ids=ids)
        else:
            self._lines.write("count", id=request.id, prompt_token_count=len(ids))

    def serve(self) -> None:
        self._lines.write(
            "ready",
            protocol="bonsai-token-worker-v1",
            model_sha256=self._fingerprint,
            vocab_size=len(self._tokenizer.tokens),
            **msgspec.structs.asdict(self._launch),
        )
        while frame := self._lines.read(self._launch.max_frame_bytes + 1):
            if len(frame.removesuffix(b"\n")) > self._launch.max_frame_bytes:
                raise Fatal("a frame is over the size limit")
            self._answer(frame)
