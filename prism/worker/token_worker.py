"""The token worker: a model's tokenizer in JSON Lines, with no weights loaded."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from prism.options.values import Count, Positive
from prism.text.tokenizer import Tokenizer, check_tokenizer
from prism.weights.file import ModelFile
from prism.worker.lines import MAX_FRAME_BYTES, FatalError, JsonLines, Unsigned, WorkerRequest, parse_request


class TokenWorkerConfig(msgspec.Struct, frozen=True):
    """What is fixed for the life of the process. The ready record has each of these fields."""

    context: Positive
    """The most tokens in an input and the reserved output together."""
    reserved_output_tokens: Count
    """The part of the context that an input may not take."""
    max_frame_bytes: Annotated[int, msgspec.Meta(ge=1, le=MAX_FRAME_BYTES)]
    """The longest request, without its line feed."""
    special_input: Literal["literal", "parse"]
    """Whether the spelling of a control token is plain text, or is that token."""
    insert_special: Literal["none", "model"]
    """Whether a text gets the opening and closing tokens that the model's metadata asks for."""

    def __post_init__(self) -> None:
        if self.reserved_output_tokens > self.context:
            raise ValueError("reserved_output_tokens cannot be more than context")


class _CountText(WorkerRequest, frozen=True, tag="count"):
    text: str


class _EncodeText(_CountText, frozen=True, tag="encode"):
    pass


class _CountTokens(WorkerRequest, frozen=True, tag="count_tokens"):
    token_ids: list[Unsigned]


class _EncodeTokens(_CountTokens, frozen=True, tag="encode_tokens"):
    pass


class TokenWorker:
    """Counts and encodes tokens for an owner. It reads the tokenizer when it is made, and may raise `ModelError`."""

    def __init__(self, model: Path, config: TokenWorkerConfig, lines: JsonLines) -> None:
        self._config = config
        self._lines = lines
        with ModelFile(model) as file:
            check_tokenizer(file, len(file.value("tokenizer.ggml.tokens", list)))
            self._tokenizer = Tokenizer(file)
            self._fingerprint = file.sha256()
            wants_end_token = file.value("tokenizer.ggml.add_eos_token", bool, False)
        self._opening: list[int] = []
        self._closing: list[int] = []
        if config.insert_special == "model":
            self._opening = self._tokenizer.opening
            if wants_end_token and self._tokenizer.end is not None:
                self._closing = [self._tokenizer.end]

    def serve(self) -> None:
        """Write the ready record, and answer requests until the input ends. Raises `FatalError`."""
        self._lines.write(
            "ready",
            protocol="bonsai-token-worker-v1",
            model_sha256=self._fingerprint,
            vocab_size=len(self._tokenizer.tokens),
            **msgspec.structs.asdict(self._config),
        )
        while frame := self._lines.read(self._config.max_frame_bytes + 1):
            if len(frame.removesuffix(b"\n")) > self._config.max_frame_bytes:
                raise FatalError("a frame is over the size limit")
            self._answer(frame)

    def _answer(self, frame: bytes) -> None:
        request = parse_request(frame, _CountText | _EncodeText | _CountTokens | _EncodeTokens)
        if request is None or not frame.endswith(b"\n"):
            self._lines.write("error", id=None, code="invalid_request")
            return
        ids = request.token_ids if isinstance(request, _CountTokens) else self._encode(request.text)
        if ids is None or not self._is_acceptable(ids):
            self._lines.write("error", id=request.id, code="rejected_input")
        elif isinstance(request, _EncodeText | _EncodeTokens):
            self._lines.write("encoded", id=request.id, prompt_token_count=len(ids), token_ids=ids)
        else:
            self._lines.write("count", id=request.id, prompt_token_count=len(ids))

    def _encode(self, text: str) -> list[int] | None:
        """None if the tokenizer fails."""
        encode = self._tokenizer.encode_marked if self._config.special_input == "parse" else self._tokenizer.encode
        try:
            return self._opening + encode(text) + self._closing
        except Exception:  # the library raises plain Exception
            return None

    def _is_acceptable(self, ids: list[int]) -> bool:
        room = self._config.context - self._config.reserved_output_tokens
        return len(ids) <= room and max(ids, default=0) < len(self._tokenizer.tokens)
