"""JSON Lines as both workers speak them: strict requests in, and flushed records out."""

import fcntl
import json
import os
from pathlib import Path
from typing import Annotated, Any

import msgspec

MAX_FRAME_BYTES = 1 << 20

Unsigned = Annotated[int, msgspec.Meta(ge=0)]
"""An integer from 0 to 2^64 - 1. msgspec cannot state the upper bound, so `parse_request` checks it."""


class WorkerRequest(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="op"):
    """What every request of either worker has. Its `op` says which subclass it is."""

    id: Unsigned
    """A number of the owner's choice, which the worker only copies into its replies."""


class FatalError(Exception):
    """The worker must exit. The text is fixed, so it is safe to show."""


def _refuse_duplicate_keys(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a duplicate key")


def _refuse_beyond_64_bits(digits: str) -> None:
    if not 0 <= int(digits) < 2**64:
        raise ValueError("an integer out of range")


def parse_request(frame: bytes, kinds: Any) -> Any:
    """Return the request, or None if the frame is not exactly one of the union `kinds`."""
    try:
        request = msgspec.json.decode(frame, type=kinds)
        # A second pass makes the two checks that msgspec cannot.
        json.loads(frame.decode(), object_pairs_hook=_refuse_duplicate_keys, parse_int=_refuse_beyond_64_bits)
    except (ValueError, RecursionError):
        return None
    return request


def take_over_output(descriptor: int) -> int:
    """Return a private copy of an output's descriptor. What any library writes to the original now goes nowhere."""
    copy = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
    return copy


class JsonLines:
    """The process's stdin and stdout. A failure of either raises `FatalError`."""

    def __init__(self) -> None:
        self._input = open(0, "rb", closefd=False)  # noqa: SIM115  (it lasts as long as the process)
        self._output = take_over_output(1)

    def read(self, max_bytes: int) -> bytes:
        """Return a line with its line feed, which is missing only after `max_bytes` or at the end of the input."""
        try:
            return self._input.readline(max_bytes)
        except OSError:
            raise FatalError("the input cannot be read") from None

    def write(self, kind: str, **fields: object) -> None:
        """Write one record whose `type` is `kind`, with no buffering."""
        unwritten = memoryview(msgspec.json.encode({"type": kind, **fields}) + b"\n")
        try:
            while unwritten:
                written = os.write(self._output, unwritten)
                unwritten = unwritten[written:]
        except OSError:
            raise FatalError("the output cannot be written") from None
