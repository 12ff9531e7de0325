"""Check API keys, and read them from a file. No error quotes a key."""

import re
from pathlib import Path

from prism.errors import RejectedInput

_MAX_FILE_CHARACTERS = 1 << 20
_KEY = re.compile(r"[!-~]+")  # what a header can carry


def check_key(key: str, location: str = "") -> str:
    """Return the key if a client could send it. Otherwise raise a `RejectedInput` that starts with `location`."""
    if not _KEY.fullmatch(key):
        raise RejectedInput(f"{location}an API key must be printable ASCII with no spaces, and cannot be empty")
    return key


def _read_keys(path: Path) -> list[str]:
    """The file has one key on each line. Blank lines, and lines that start with #, are skipped."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_CHARACTERS + 1)
    except OSError as error:
        raise RejectedInput(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise RejectedInput(f"{path}: the key file is not UTF-8 text") from None
    if len(text) > _MAX_FILE_CHARACTERS:
        raise RejectedInput(f"{path}: a key file may have at most {_MAX_FILE_CHARACTERS} characters")
    keys = []
    for number, line in enumerate(text.split("\n"), 1):
        key = line.strip()
        if key and not key.startswith("#"):
            keys.append(check_key(key, f"{path}, line {number}: "))
    if not keys:
        raise RejectedInput(f"{path}: the key file has no key")
    return keys


def gather_keys(key: str | None, file: Path | None) -> list[str]:
    """Return the key that was given directly, followed by those in the file. Raises `RejectedInput`."""
    keys = []
    if key is not None:
        keys.append(check_key(key.strip()))
    if file:
        keys += _read_keys(file)
    return keys
