"""The worker: one session, driven in JSON Lines. `docs/worker.md` has the protocol."""

import codecs
from collections.abc import Iterator
from importlib.metadata import version
from typing import Annotated, Any

import anyio
import msgspec
from msgspec import UNSET, Meta, UnsetType

from prism.actors.session import Session
from prism.actors.supervisor import Supervisor
from prism.actors.tasks import Deadline
from prism.errors import DeadlineExceeded, PrismError
from prism.options.sampling import Sampling, SamplingOptions
from prism.options.values import Positive
from prism.replies import Reply, Token
from prism.worker.lines import MAX_FRAME_BYTES, Fatal, Lines, Request, Strict, Unsigned, parse

DEFAULT_CONTEXT = 8192
MAX_MESSAGES = 128
MAX_TIMEOUT_SECONDS = 600
MAX_DELTA_BYTES = 16 << 10
MAX_OUTPUT_BYTES = 4 << 20
PROTOCOL_SAMPLING = SamplingOptions(
    temperature=1.0, top_p=0.95, top_k=20, min_p=0.0, repeat_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0
)
"""The sampling options that the protocol has, with its defaults for them."""

_TEMPLATE_OPTIONS: dict[str, Any] = {"reasoning_effort": "xhigh", "preserve_thinking": True}


class Launch(msgspec.Struct, frozen=True, kw_only=True):
    """What is fixed for the life of the process."""

    seed: int
    backend: str
    context: Positive | None = None
    max_output_tokens: Positive
    sampling: Sampling
    thinking: bool
    cache_reuse: bool
    reasons: bool


class _Message(Strict, frozen=True):
    role: str
    content: str
    reasoning_content: str | UnsetType = UNSET


class _Count(Request, frozen=True, tag="count"):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Unsigned


class _Complete(_Count, frozen=True, tag="complete"):
    timeout_seconds: Unsigned


class _Reset(Request, frozen=True, tag="reset"):
    pass


class _Failure(Exception):
    """Its arguments are the record's `error` and `reason`."""


def _in_order(messages: list[_Message]) -> bool:
    return messages[-1].role == "user" and all(
        message.role == "assistant"
        or (message.reasoning_content is UNSET and (message.role == "user" or (message.role, index) == ("system", 0)))
        for index, message in enumerate(messages)
    )


def _pieces(data: bytes) -> Iterator[str]:
    """Valid UTF-8, cut between characters into pieces that fit a record."""
    start = 0
    while text := data[start : start + MAX_DELTA_BYTES].decode(errors="ignore"):  # the next piece has a cut character
        start += len(text.encode())
        yield text


class _Deltas:
    """One request's output."""

    def __init__(self, lines: Lines, request_id: int) -> None:
        self._lines, self._id, self._size = lines, request_id, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, piece: bytes, *, last: bool = False) -> None:
        data = self._decoder.decode(piece, final=last).encode()
        self._size += len(data)
        if self._size > MAX_OUTPUT_BYTES:
            raise _Failure("generation_failed", "output_limit")
        for text in _pieces(data):
            self._lines.write("delta", id=self._id, text=text)


class _Worker:
    def __init__(self, supervisor: Supervisor, session: Session, launch: Launch, lines: Lines) -> None:
        self._supervisor, self._session, self._launch, self._lines = supervisor, session, launch, lines
        self._context = launch.context or min(DEFAULT_CONTEXT, supervisor.info.context)
        self._sampling = msgspec.structs.asdict(launch.sampling)
        del self._sampling["repeat_last_n"]  # the protocol has no such setting
        # Apart from the session's, which an idle actor's death sets: the owner must hear of a latch before it meets it.
        self._latched = False

    def announce(self) -> None:
        info, launch = self._supervisor.info, self._launch
        self._lines.write(
            "ready",
            protocol="bonsai-swift-worker-v1",
            runtime="bonsai-prism-runtime",
            model_sha256=info.fingerprint,
            template_sha256=info.template_fingerprint,
            vocab_size=info.vocab_size,
            seed=launch.seed,
            backend=launch.backend,
            context_tokens=self._context,
            max_output_tokens=launch.max_output_tokens,
            max_frame_bytes=MAX_FRAME_BYTES,
            max_output_bytes=MAX_OUTPUT_BYTES,
            **self._sampling,
            thinking=launch.thinking,
            **_TEMPLATE_OPTIONS,
            cache_reuse=launch.cache_reuse,
            speculation=bool(info.speculation),
            adapters=False,
            prism_commit=version("prism-supervised-inference"),
            qualification="none",
        )

    async def answer(self, frame: bytes) -> None:
        request = parse(frame, _Count | _Complete | _Reset)
        try:
            match request:
                case _Complete():
                    await self._complete(request)
                case _Count():
                    count = len(await self._admit(request, Deadline(None)))
                    self._lines.write(
                        "count", id=request.id, prompt_tokens=count, reserved_output_tokens=request.max_tokens
                    )
                case _Reset():
                    self._lines.write("reset", id=request.id, ready=await self._reset())
                case _:
                    raise _Failure("invalid_request", "malformed")
        except _Failure as failure:
            self._report(request and request.id, *failure.args)

    def _report(self, request_id: int | None, error: str, reason: str) -> None:
        fields: dict[str, object] = {"reason": reason} if self._launch.reasons else {}
        if error == "generation_failed":
            fields["reset_required"] = self._latched = self._latched or self._session.fault is not None
        self._lines.write("error", id=request_id, error=error, **fields)

    async def _admit(self, request: _Count, deadline: Deadline) -> list[int]:
        """The prompt's tokens."""
        if self._latched:
            raise _Failure("rejected_input", "latched")
        if not 0 < request.max_tokens <= self._launch.max_output_tokens:
            raise _Failure("rejected_input", "max_tokens")
        if not _in_order(request.messages):
            raise _Failure("rejected_input", "roles")
        try:
            prompt = await self._supervisor.tokenize(
                msgspec.to_builtins(request.messages),
                think=self._launch.thinking and self._supervisor.info.reasons,
                template_options=_TEMPLATE_OPTIONS,
                timeout=deadline.remaining,
            )
        except DeadlineExceeded:
            raise _Failure("generation_failed", "deadline") from None
        except PrismError:
            raise _Failure("rejected_input", "template") from None
        if len(prompt) + request.max_tokens > self._context:
            raise _Failure("rejected_input", "context_overflow")
        return prompt

    async def _generate(self, prompt: list[int], max_tokens: int, deadline: Deadline, deltas: _Deltas) -> Reply:
        options: dict[str, Any] = self._sampling | {"max_tokens": max_tokens, "reuse": self._launch.cache_reuse}
        try:
            async with self._session.stream_complete(
                prompt, tokens=True, timeout=deadline.remaining, **options
            ) as events:
                async for event in events:
                    if isinstance(event, Token):
                        deltas.write(event.piece or await self._spelling(event.id))
        except PrismError as error:
            raise _Failure(
                "generation_failed", "deadline" if isinstance(error, DeadlineExceeded) else "fault"
            ) from None
        return events.reply

    async def _spelling(self, control_token: int) -> bytes:
        """An owner takes tokens with no text for a broken worker."""
        return (await self._supervisor.detokenize([control_token])).encode()

    async def _complete(self, request: _Complete) -> None:
        if not 0 < request.timeout_seconds <= MAX_TIMEOUT_SECONDS:
            raise _Failure("invalid_request", "timeout_seconds")
        deadline, deltas = Deadline(request.timeout_seconds), _Deltas(self._lines, request.id)
        reply = await self._generate(await self._admit(request, deadline), request.max_tokens, deadline, deltas)
        self._latched = True  # the random state has moved on, so from here a failure cannot be rolled back
        deltas.write(b"", last=True)
        if not deadline.remaining:
            raise _Failure("generation_failed", "deadline")
        self._latched = False
        counts = {"prompt_tokens": reply.stats.prompt_tokens, "generated_tokens": reply.stats.generated_tokens}
        self._lines.write("complete", id=request.id, **counts, finish_reason=reply.finish_reason)
        if not deadline.remaining:
            raise Fatal("a deadline passed while the reply's last record was being written")

    async def _reset(self) -> bool:
        self._latched = True
        try:
            await self._session.reset()
        except PrismError:
            return False
        self._latched = False
        return True


async def serve(supervisor: Supervisor, launch: Launch, lines: Lines) -> None:
    """Load the model, and answer requests until the input ends."""
    async with supervisor, supervisor.session(seed=launch.seed) as session:
        worker = _Worker(supervisor, session, launch, lines)
        worker.announce()
        # A thread does the waiting, so that supervision goes on between requests.
        while frame := await anyio.to_thread.run_sync(lines.read, MAX_FRAME_BYTES):
            if not frame.endswith(b"\n"):
                raise Fatal("a frame is over the size limit, or the input ended inside it")
            await worker.answer(frame)
