"""Parse a GGUF header. Every count is checked against the file's size before anything is allocated for it."""

import math
import os
import re
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from prism.errors import ModelError
from prism.kernels.memory import round_up
from prism.weights.formats import FORMATS, Q2_0_ID, Q2_0_LEGACY, Format

MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 16  # of metadata keys, and of tensors
MAX_STRINGS = 1 << 21  # in all arrays together

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")
# The magic, the version, two counts and the key's length; then the key, the type of a string and a short length.
_LEADING_ARCHITECTURE = re.compile(rb"GGUF.{28}general\.architecture\x08\0{3}(.)\0{7}", re.DOTALL)


@dataclass(frozen=True)
class Tensor:
    """Where a tensor lies in its file."""

    name: str
    """GGUF's name for it."""
    shape: tuple[int, ...]
    """In NumPy's order, which is the reverse of the file's."""
    format: Format
    """Its type."""
    offset: int
    """In bytes from the start of the file."""

    @property
    def size(self) -> int:
        """Its length in bytes."""
        return self.format.size(math.prod(self.shape))


class Header(NamedTuple):
    """What a GGUF file holds before its tensors' data."""

    metadata: dict[str, Any]
    """The values by key. Arrays of numbers are NumPy arrays, and arrays of strings are lists."""
    tensors: dict[str, Tensor]
    """By name, in the order of their data."""


class _Entry(NamedTuple):
    offset: int
    name: str
    shape: tuple[int, ...]
    kind: int


class _Cursor:
    """Reads the start of a file as needed. A mapping would crash the process if the file were cut meanwhile."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._data = b""
        self.size = os.fstat(descriptor).st_size
        self.position = 0
        self._strings = 0

    def _reach(self, end: int) -> None:
        if end > min(self.size, MAX_HEADER_BYTES):
            limit = "the end of the file" if end > self.size else f"the limit of {MAX_HEADER_BYTES >> 20} MiB"
            raise ModelError(f"the header runs past {limit}: the file is cut short or damaged")
        if end > len(self._data):
            wanted = min(max(end, 4 * len(self._data), 1 << 20), MAX_HEADER_BYTES)
            self._data += os.pread(self._descriptor, wanted - len(self._data), len(self._data))
            if end > len(self._data):
                raise ModelError("the file shrank while it was being read")

    def take(self, count: int) -> bytes:
        self._reach(self.position + count)
        self.position += count
        return self._data[self.position - count : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def strings(self, count: int) -> list[str]:
        self._reach(self.position + 8 * count)
        self._strings += count
        if self._strings > MAX_STRINGS:
            raise ModelError(f"the header holds more than {MAX_STRINGS} strings")
        found = []
        data = self._data
        end = self.position
        length_at = _LENGTH.unpack_from
        for _ in range(count):  # a vocabulary makes this the parser's hot loop
            start = end + 8
            if start > len(data):
                self._reach(start)
                data = self._data
            end = start + length_at(data, start - 8)[0]
            if end > len(data):
                self._reach(end)
                data = self._data
            found.append(data[start:end].decode())
        self.position = end
        return found

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.strings(1)[0]
        if kind == _ARRAY:
            kind = self.number("I")
            count = self.number("Q")
            if kind == _STRING:
                return self.strings(count)
            if kind in _NUMBERS:
                element = np.dtype(f"<{_NUMBERS[kind]}")
                return np.frombuffer(self.take(count * element.itemsize), element)
        raise ModelError(f"metadata key {key[:80]!r} has the unsupported value type {kind}")


def _check_start(cursor: _Cursor) -> None:
    start = cursor.take(min(cursor.size, 24))
    if start.startswith(b"version https://git-lfs"):
        raise ModelError("this is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
    if start.lstrip().startswith(b"<"):
        raise ModelError("this is a web page, not a GGUF file; the download went wrong")
    if not start.startswith(b"GGUF"):
        raise ModelError("this is not a GGUF file" if start else "the file is empty")
    cursor.position = 4
    version = cursor.number("I")
    if version not in (2, 3):
        raise ModelError(f"GGUF version {version} is not supported; Prism reads little-endian versions 2 and 3")


def _entry(cursor: _Cursor) -> _Entry:
    name = cursor.strings(1)[0]
    rank = cursor.number("I")
    if not 1 <= rank <= 4:
        raise ModelError(f"tensor {name[:80]!r} has {rank} dimensions")
    shape = tuple(reversed([cursor.number("Q") for _ in range(rank)]))
    kind = cursor.number("I")
    offset = cursor.number("Q")
    if kind not in FORMATS:
        raise ModelError(f"tensor {name[:80]!r} has the unknown type {kind}")
    if 0 in shape or shape[-1] % FORMATS[kind].block_weights:
        raise ModelError(f"tensor {name[:80]!r} has the shape {shape}, which does not fit {FORMATS[kind].name}")
    return _Entry(offset, name, shape, kind)


def _q2_format(entries: list[_Entry], alignment: int, data_bytes: int) -> Format:
    """The layout of type 42 under which the tensors follow each other and fill the file."""

    def fits(candidate: Format) -> bool:
        end = 0
        for offset, _, shape, kind in entries:
            chosen = candidate if kind == Q2_0_ID else FORMATS[kind]
            if offset != round_up(end, alignment) or shape[-1] % chosen.block_weights:
                return False
            end = offset + chosen.size(math.prod(shape))
        return end <= data_bytes <= round_up(end, alignment)

    fitting = list(filter(fits, (FORMATS[Q2_0_ID], Q2_0_LEGACY)))
    if len(fitting) != 1:
        verdict = "both groups of 64 and of 128" if fitting else "neither groups of 64 nor of 128; is the file whole?"
        raise ModelError(f"the sizes of its Q2_0 tensors fit {verdict}")
    return fitting[0]


def _locate_tensors(entries: list[_Entry], metadata: dict[str, Any], cursor: _Cursor) -> dict[str, Tensor]:
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise ModelError("general.alignment is not a power of two")
    end = start = round_up(cursor.position, alignment)
    formats = FORMATS
    if any(entry.kind == Q2_0_ID for entry in entries):
        labels = [str(metadata.get(key)) for key in ("general.quantization_version", "oxibonsai.quant_format")]
        if "TQ2_0_G128" in labels:
            raise ModelError("OxiBonsai's TQ2_0_G128 layout is not supported")
        formats = FORMATS | {Q2_0_ID: _q2_format(entries, alignment, cursor.size - start)}
    tensors: dict[str, Tensor] = {}
    for offset, name, shape, kind in entries:
        if name in tensors:
            raise ModelError(f"tensor {name[:80]!r} is listed twice")
        if start + offset < end or offset % alignment:
            raise ModelError(f"tensor {name[:80]!r} is misaligned or overlaps another")
        tensors[name] = Tensor(name, shape, formats[kind], start + offset)
        end = start + offset + tensors[name].size
        if end > cursor.size:
            raise ModelError(f"the file is cut short: tensor {name[:80]!r} ends at byte {end} of {cursor.size}")
    return tensors


def leading_architecture(start: bytes) -> str | None:
    """The architecture, if these first bytes of a file name it. Writers put that key first."""
    key = _LEADING_ARCHITECTURE.match(start)
    if not key:
        return None
    length = key[1][0]
    name = start[key.end() : key.end() + length]
    return name.decode(errors="replace") if len(name) == length else None


def read_header(descriptor: int) -> Header:
    """Parse and check the header of an open file. Raises `ModelError` if it is not sound GGUF."""
    cursor = _Cursor(descriptor)
    _check_start(cursor)
    tensor_count = cursor.number("Q")
    key_count = cursor.number("Q")
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise ModelError(f"the header is damaged: it claims {tensor_count} tensors and {key_count} metadata keys")
    metadata: dict[str, Any] = {}
    try:
        for _ in range(key_count):
            key = cursor.strings(1)[0]
            if key in metadata:
                raise ModelError(f"metadata key {key[:80]!r} is listed twice")
            metadata[key] = cursor.value(key)
        entries = sorted(_entry(cursor) for _ in range(tensor_count))
    except UnicodeDecodeError:
        raise ModelError("the header is damaged: it holds text that is not UTF-8") from None
    return Header(metadata, _locate_tensors(entries, metadata, cursor))
