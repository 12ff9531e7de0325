"""Write a reply's bytes as `delta` records."""

import codecs
from collections.abc import Iterator

from prism.worker.lines import JsonLines
from prism.worker.requests import RequestFailed

MAX_DELTA_BYTES = 16 << 10
MAX_OUTPUT_BYTES = 4 << 20


def _split_for_records(data: bytes) -> Iterator[str]:
    """Cut valid UTF-8 between characters, into pieces that fit a record."""
    start = 0
    while start < len(data):
        # A character that the slice cuts in two is left out here, and starts the next piece.
        text = data[start : start + MAX_DELTA_BYTES].decode(errors="ignore")
        start += len(text.encode())
        yield text


class DeltaWriter:
    """Writes the output of one request, as whole characters and within the protocol's limits."""

    def __init__(self, lines: JsonLines, request_id: int) -> None:
        self._lines = lines
        self._request_id = request_id
        self._total_bytes = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, piece: bytes) -> None:
        """Write a token's bytes. An incomplete character waits for the next token. Raises `RequestFailed`."""
        self._write_text(self._decoder.decode(piece))

    def finish(self) -> None:
        """Write an incomplete character that is still waiting, as U+FFFD. Raises `RequestFailed`."""
        self._write_text(self._decoder.decode(b"", final=True))

    def _write_text(self, text: str) -> None:
        data = text.encode()
        self._total_bytes += len(data)
        if self._total_bytes > MAX_OUTPUT_BYTES:
            raise RequestFailed("generation_failed", "output_limit")
        for piece in _split_for_records(data):
            self._lines.write("delta", id=self._request_id, text=piece)
