"""Everything that Prism's processes say to each other: tagged structs in length-prefixed MessagePack.

host -> fetcher    Fetch                     answered by any number of Progress, then Fetched or Failed
host -> loader     Load                      Loaded or Failed
                   Fork (with descriptors)   Forked or Failed
                   Reap                      Reaped
actor -> host      Started or Failed         once, when it is ready for work
host -> actor      Generate                  Accepted if it is streamed, any number of Delta and Need, and
                                             then Finished; or at any point Cancelled or Failed
                   Tokenize                  Tokens, Cancelled or Failed
                   Grant, Evict, Wake        at any time, unanswered
"""

import struct
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import msgspec

from prism.errors import ContextOverflow, FaultKind, ModelError, Overloaded, PrismError, RejectedInput, SessionFault
from prism.options.calls import CallConfig
from prism.options.supervisor import MAX_SESSIONS, MAX_THREADS, Quant, SupervisorConfig
from prism.options.values import Count, Positive
from prism.prompts import Prompt
from prism.replies import Event, Reply
from prism.status import Info, Progress

T = TypeVar("T")

MAX_REQUEST_BYTES = 8 << 20
MAX_FRAME_BYTES = 64 << 20

# The page that an actor shares with the host is 64-bit words. The last two are only for `Supervisor.status`.
CANCELLED_CALL, PROGRESS, CACHED_TOKENS, GENERATED_TOKENS = range(4)
PAGE_BYTES = 32

# The table that all actors share is a word for each core, then a ticket, a pid and a place in the convoy for each
# actor, then two words for the convoy as a whole.
SLOTS = 2 * MAX_SESSIONS
TABLE_BYTES = 8 * (MAX_THREADS + 3 * SLOTS + 2)


class _Tagged(msgspec.Struct, frozen=True, tag=True):
    pass


class Fetch(_Tagged, frozen=True):
    """Find, download or convert a model."""

    model: str
    cache_dir: str | None
    quant: Quant | None
    runnable: bool = True  # refuse an unsupported architecture before downloading its weights


class Fetched(_Tagged, frozen=True):
    """Where the model's GGUF file is."""

    path: str


class Load(_Tagged, frozen=True):
    """What to load, and how. For a restart, `config` holds what the first load resolved."""

    model: str
    config: SupervisorConfig
    path: str = ""
    other_path: str = ""  # of the draft, or of the file with the prediction block
    fingerprint: str | None = None


class Loaded(_Tagged, frozen=True):
    """The model is ready, and actors can be forked."""

    info: Info
    block_bytes: int
    blocks: int  # of cache that the budget has room for


class Fork(_Tagged, frozen=True):
    """Start an actor. With this message come the actor's socket, its stderr and its page."""

    slot: int
    constraints: bool  # calls have used them, so the loader should make them ready for all its actors


class Forked(_Tagged, frozen=True):
    """The new actor's process."""

    pid: int


class Reap(_Tagged, frozen=True):
    """Kill and reap an actor. The loader reaps only when asked, so that no pid is reused while the host holds it."""

    pid: int


class Reaped(_Tagged, frozen=True):
    """How the actor ended."""

    code: int  # as subprocess gives it


class Started(_Tagged, frozen=True):
    """The actor is ready for requests."""


class Generate(_Tagged, frozen=True):
    """Write a reply."""

    prompt: Prompt
    options: CallConfig
    random_state: tuple[int, int]
    borrowed: bool
    streamed: bool
    blocks: int = 0  # of cache that the actor may hold already


class Tokenize(_Tagged, frozen=True):
    """Turn a prompt into tokens, or tokens into text."""

    prompt: Prompt
    result: Literal["ids", "count", "text"]  # a count takes in the opening token, which `Generate` adds to a text


class Grant(_Tagged, frozen=True):
    """The actor may hold this many blocks of KV cache in all."""

    blocks: int


class Evict(_Tagged, frozen=True):
    """Drop the cache and every grant."""


class Wake(_Tagged, frozen=True):
    """Makes an actor that is waiting look at the cancel flag."""


class Accepted(_Tagged, frozen=True):
    """The prompt and the options have passed every check."""


class Delta(_Tagged, frozen=True):
    """One event of a streamed reply, with the counts of tokens so far."""

    event: Event
    prompt_tokens: Count
    tokens: Count


class Need(_Tagged, frozen=True):
    """The actor waits for a `Grant`."""

    blocks: Positive  # in all


class Finished(_Tagged, frozen=True):
    """The whole reply."""

    reply: Reply
    blocks: Count  # of cache that the actor still holds
    problem: str | None = None  # why the reply does not fit its schema


class Tokens(_Tagged, frozen=True):
    """The answer to `Tokenize`."""

    count: Count
    packed: bytes  # as int32, which the host can unpack without stalling its loop
    text: str = ""


class Cancelled(_Tagged, frozen=True):
    """The actor saw the cancel flag before it had accepted the request."""


class Failed(_Tagged, frozen=True):
    """An error on its way from a child to the host."""

    class_name: str
    text: str
    overflow: tuple[int, int, bool, str] | None = None
    option: str | None = None
    fault_kind: FaultKind = "crashed"

    @classmethod
    def of(cls, error: PrismError) -> "Failed":
        """The message that carries this error."""
        return cls(
            class_name=type(error).__name__,
            text=str(error)[:4096].encode(errors="backslashreplace").decode(),
            overflow=error.args if isinstance(error, ContextOverflow) else None,
            option=error.option if isinstance(error, RejectedInput) else None,
            fault_kind=error.kind if isinstance(error, SessionFault) else "crashed",
        )

    def error(self) -> PrismError:
        """The error to raise in the host. One that it does not know is a fault."""
        if self.overflow:
            return ContextOverflow(*self.overflow)
        match self.class_name:
            case "RejectedInput":
                return RejectedInput(self.text, self.option)
            case "ModelError":
                return ModelError(self.text)
            case "Overloaded":
                return Overloaded(self.text)
        return SessionFault(self.text, kind=self.fault_kind)


Request: TypeAlias = Generate | Tokenize
ToActor: TypeAlias = Request | Grant | Evict | Wake
Outcome: TypeAlias = Finished | Tokens | Cancelled | Failed
FromActor: TypeAlias = Started | Accepted | Delta | Need | Outcome
ToChild: TypeAlias = Fetch | Load | Fork | Reap
FromChild: TypeAlias = Progress | Fetched | Loaded | Forked | Reaped | Failed

_LENGTH = struct.Struct("<I")


class ProtocolError(Exception):
    """The other side sent something that is not a message, or a message out of turn."""


def frame(message: msgspec.Struct) -> bytes:
    """A message's bytes, after their length."""
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


def request_frame(message: msgspec.Struct) -> bytes:
    """The frame of a message that holds a caller's text."""
    try:
        data = frame(message)
    except UnicodeEncodeError as error:
        raise RejectedInput(f"the text is not valid Unicode: it has a lone surrogate at {error.start}") from None
    if len(data) > MAX_REQUEST_BYTES:
        raise RejectedInput(f"the request takes {len(data)} bytes, but the limit is {MAX_REQUEST_BYTES}")
    return data


class Frames(Generic[T]):
    """Cuts a byte stream into messages."""

    def __init__(self, kind: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(kind)
        self.buffer = bytearray()

    def pop(self) -> T | None:
        """Take the first whole message from `buffer`, if there is one. Raises `ProtocolError`."""
        if len(self.buffer) < _LENGTH.size:
            return None
        end = _LENGTH.size + _LENGTH.unpack_from(self.buffer)[0]
        if end > MAX_FRAME_BYTES:
            raise ProtocolError("a frame over the size limit")
        if len(self.buffer) < end:
            return None
        body = self.buffer[_LENGTH.size : end]
        del self.buffer[:end]
        try:
            return self._decoder.decode(body)
        except (ValueError, RecursionError):  # their text could quote a conversation
            raise ProtocolError("a frame that is not a message") from None
