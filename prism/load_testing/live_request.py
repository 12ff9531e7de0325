"""A request while it is being sent and read, with the arrival time of each piece of its reply."""

import hashlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from time import perf_counter

import anyio

from prism.load_testing.report import RequestRecord


@dataclass(eq=False, slots=True)
class LiveRequest:
    """What the driver, the target and the fault injector share about one request. Its times are `perf_counter`'s."""

    record: RequestRecord
    """What the report will say about it."""
    due: float
    """When it was due to be sent."""
    piece_times: "array[float]" = field(default_factory=lambda: array("d"))
    """When each piece of the reply arrived."""
    ended: float | None = None
    """When it ended, or None while it is running."""
    reply_digest: bytes | None = None
    """A hash of the reply, once all of it has arrived."""
    deadline_secs: float | None = None
    """The timeout that a `deadline` fault gives it."""
    pause_secs: float = 0.0
    """The pause that a `slow` fault asks of its reader, until the reader takes it."""
    on_progress: Callable[[], None] | None = None
    """A function to call when the request has been sent, and after each piece."""

    @property
    def wait_ends(self) -> Sequence[float]:
        """When each wait for a piece ended. The wait that a request was given up in counts too, or it would hide."""
        if self.ended and self.record.given_up:
            return [*self.piece_times, self.ended]
        return self.piece_times

    def note_sent(self) -> None:
        """Note that the request is on its way."""
        if self.on_progress:
            self.on_progress()

    def note_piece(self) -> None:
        """Note that a piece of the reply has just arrived."""
        self.piece_times.append(perf_counter())
        if self.on_progress:
            self.on_progress()

    def note_reply(self, *parts: object) -> None:
        """Note the whole reply. Only its hash is kept, which is enough to compare it with a solo run."""
        self.reply_digest = hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()

    async def pause(self) -> None:
        """Stop reading for `pause_secs`, once."""
        seconds = self.pause_secs
        self.pause_secs = 0.0
        await anyio.sleep(seconds)

    def finish(self) -> None:
        """End the request now, and write its latencies into its record."""
        record = self.record
        pieces = len(self.piece_times)
        self.ended = perf_counter()
        record.total_secs = self.ended - self.due
        if record.outcome != "ok":  # only a whole reply comes with a count of its tokens
            record.generated_tokens = pieces
        if ends := self.wait_ends:
            record.first_token_secs = ends[0] - self.due
            record.longest_gap_secs = max((later - earlier for earlier, later in pairwise(ends)), default=None)
        if pieces > 1:
            later_tokens = max(record.generated_tokens, pieces) - 1
            record.per_token_secs = (self.piece_times[-1] - self.piece_times[0]) / later_tokens
