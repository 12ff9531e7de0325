"""Read what `prism chat` is given on stdin and in files."""

import errno
import io
import json
import re
import select
import sys
from pathlib import Path

import msgspec

from prism.actors.protocol import MAX_REQUEST_BYTES
from prism.cli.terminal import note
from prism.errors import RejectedInput

_SECONDS_BEFORE_HINT = 3


def stdin_is_terminal() -> bool:
    """Say whether a person can type on stdin, which may also be closed."""
    return sys.stdin is not None and sys.stdin.isatty()


def read_piped_text() -> str:
    """Return the text on stdin without the blank lines around it, or "" if it is no pipe or file."""
    if sys.stdin is None or stdin_is_terminal():
        return ""
    ready, _, _ = select.select([sys.stdin], [], [], _SECONDS_BEFORE_HINT)
    if not ready:  # a parent may have left its own stdin open, with nothing to come
        note("Waiting for text on stdin. If there is none, run this with < /dev/null.")
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig").read(MAX_REQUEST_BYTES + 1)
    except OSError as error:
        if error.errno == errno.EBADF:  # nohup leaves a stdin that is open only for writing
            return ""
        raise RejectedInput(f"the input cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise RejectedInput(f"the input is not UTF-8 text: {error.reason} at byte {error.start}") from None
    if len(text) > MAX_REQUEST_BYTES:  # checked before trimming, which could bring a cut text under the limit
        raise RejectedInput(f"the input is over the limit of {MAX_REQUEST_BYTES} bytes")
    return re.sub(r"\A\s*\n", "", text).rstrip()  # the first line keeps its indentation


def read_schema(path: Path) -> object:
    """Return the JSON Schema in a file. Raises `RejectedInput`."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_REQUEST_BYTES + 1)
        if len(data) > MAX_REQUEST_BYTES:
            raise ValueError(f"it is over {MAX_REQUEST_BYTES} bytes")
        # From bytes, it takes a BOM and UTF-16 too. Fractions stay as written, since a float would round them.
        schema = json.loads(data, parse_float=msgspec.Raw)
    except (OSError, ValueError, RecursionError) as error:
        raise RejectedInput(f"the schema {path} cannot be read as JSON: {error}") from None
    if not isinstance(schema, dict):
        raise RejectedInput(f"the schema {path} is not a JSON object")
    return schema
