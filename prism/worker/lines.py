"""JSON Lines as both workers speak them: strict requests in, and flushed records out."""

import fcntl
import json
import os
from pathlib import Path
from typing import Annotated, Any

import msgspec

MAX_FRAME_BYTES = 1 << 20

Unsigned = Annotated[int, msgspec.Meta(ge=0)]  # msgspec cannot state the upper bound, so `parse` checks it


class Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Request(Strict, frozen=True, tag_field="op"):
    id: Unsigned


class Fatal(Exception):
    """The worker must exit. The text is fixed, so it is safe to show."""


def _unique(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a duplicate key")


def _within_64_bits(digits: str) -> None:
    if int(digits) >> 64:
        raise ValueError("too large an integer")


def parse(frame: bytes, kinds: Any) -> Any:
    """The request, or None if the frame is not exactly one of `kinds`."""
    try:
        request = msgspec.json.decode(frame, type=kinds)
        json.loads(frame.decode(), object_pairs_hook=_unique, parse_int=_within_64_bits)
    except (ValueError, RecursionError):
        return None
    return request


def claim(descriptor: int) -> int:
    """A private copy of an output. What any library writes to the original now goes nowhere."""
    copy = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
    return copy


class Lines:
    """The process's stdin and stdout."""

    def __init__(self) -> None:
        self._input = open(0, "rb", closefd=False)  # noqa: SIM115  (it lasts as long as the process)
        self._output = claim(1)

    def read(self, most: int) -> bytes:
        """A line with its LF; or without one, `most` bytes or the last of the input."""
        try:
            return self._input.readline(most)
        except OSError:
            raise Fatal("the input cannot be read") from None

    def write(self, kind: str, **fields: object) -> None:
        rest = memoryview(msgspec.json.encode({"type": kind, **fields}) + b"\n")
        try:
            while rest:
                rest = rest[os.write(self._output, rest) :]
        except OSError:
            raise Fatal("the output cannot be written") from None
