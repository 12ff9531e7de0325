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
from typing import Annotated, Any, Generic, Literal, TypeAlias, TypeVar

import msgspec

from prism.errors import ContextOverflow, ModelError, Overloaded, PrismError, RejectedInput, SessionFault
from prism.messages import Prompt
from prism.options import Count, Device, KvCache, Options, Positive, Quant, Speculation
from prism.replies import Event, Info, Progress, Reply

T = TypeVar("T")

MAX_REQUEST_BYTES = 8 << 20
MAX_FRAME_BYTES = 64 << 20

# The page that an actor shares with the host is 64-bit words. The last two are only ever shown.
CANCELLED_CALL, PROGRESS, CACHED_TOKENS, GENERATED_TOKENS = range(4)
PAGE_BYTES = 32

# The table that all actors share is a word for each core, then a ticket, a pid and a place in the convoy for each
# actor, then two words for the convoy as a whole.
MAX_CORES = 1024
SLOTS = 4096
MAX_SESSIONS = SLOTS // 2
TABLE_BYTES = 8 * (MAX_CORES + 3 * SLOTS + 2)


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Fetch(_Message, frozen=True):
    model: str
    cache_dir: str | None
    quant: Quant | None
    runnable: bool = True  # refuse an unsupported architecture before downloading its weights


class Fetched(_Message, frozen=True):
    path: str


class Load(_Message, frozen=True):
    """The supervisor's options. A restart fills in what the first load resolved."""

    model: str
    max_sessions: Positive
    max_queue: Count
    hang_timeout: Annotated[float, msgspec.Meta(ge=0.25)]
    threads: Positive | None = None
    context: Positive | None = None
    memory: int | None = None
    system: str | None = None
    chat_template: str | None = None
    cache_dir: str | None = None
    quant: Quant | None = None
    device: Device = "cpu"
    kv_cache: KvCache = "f16"
    guessing: Speculation = Speculation()
    path: str = ""
    other_path: str = ""  # of the draft, or of the file with the prediction block
    fingerprint: str | None = None


class Loaded(_Message, frozen=True):
    info: Info
    block_bytes: int
    blocks: int  # of cache that the budget has room for


class Fork(_Message, frozen=True):
    """With it come the actor's socket, its stderr and its page."""

    slot: int
    constraints: bool  # calls have used them, so the loader should make them ready for all its actors


class Forked(_Message, frozen=True):
    pid: int


class Reap(_Message, frozen=True):
    """The loader reaps only when asked, so a pid that the host knows cannot pass to another process."""

    pid: int


class Reaped(_Message, frozen=True):
    code: int  # as subprocess gives it


class Started(_Message, frozen=True):
    pass


class Generate(_Message, frozen=True):
    prompt: Prompt
    options: Options
    random_state: tuple[int, int]
    borrowed: bool
    streamed: bool
    blocks: int = 0  # of cache that the actor may hold already


class Tokenize(_Message, frozen=True):
    prompt: Prompt
    result: Literal["ids", "count", "text"]  # a count takes in the opening token, which `Generate` adds to a text


class Grant(_Message, frozen=True):
    blocks: int


class Evict(_Message, frozen=True):
    """Drop the cache and every grant."""


class Wake(_Message, frozen=True):
    """Look at the page."""


class Accepted(_Message, frozen=True):
    """The prompt and the options have passed every check."""


class Delta(_Message, frozen=True):
    event: Event
    prompt_tokens: Count
    tokens: Count


class Need(_Message, frozen=True):
    blocks: Positive  # in all


class Finished(_Message, frozen=True):
    reply: Reply
    blocks: Count  # of cache that the actor still holds
    problem: str | None = None  # why the reply does not fit its schema


class Tokens(_Message, frozen=True):
    count: Count
    packed: bytes  # as int32, which the host can unpack without stalling its loop
    text: str = ""


class Cancelled(_Message, frozen=True):
    pass


class Failed(_Message, frozen=True):
    kind: str
    text: str
    overflow: tuple[int, int, bool, str] | None = None
    option: str | None = None

    @classmethod
    def of(cls, error: PrismError) -> "Failed":
        overflow = error.args if isinstance(error, ContextOverflow) else None
        text = str(error)[:4096].encode(errors="backslashreplace").decode()
        return cls(type(error).__name__, text, overflow, error.option if isinstance(error, RejectedInput) else None)

    def error(self) -> PrismError:
        if self.overflow:
            return ContextOverflow(*self.overflow)
        if self.kind == "RejectedInput":
            return RejectedInput(self.text, self.option)
        kinds: dict[str, type[PrismError]] = {"ModelError": ModelError, "Overloaded": Overloaded}
        return kinds.get(self.kind, SessionFault)(self.text)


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
