"""How a server is set up, and the limits on what it takes."""

import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from prism.errors import RejectedInput
from prism.options import parse_size

MAX_DEPTH = 100
MAX_CONTAINERS = 100_000  # a million empty lists would hold up every stream for a second
MAX_BATCH = 128
_MAX_KEY_FILE = 1 << 20
_KEY = re.compile(r"[!-~]+")  # what a header can carry
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+")


def _check_key(key: str, place: str = "") -> str:
    if not _KEY.fullmatch(key):
        raise RejectedInput(f"{place}an API key must be printable ASCII with no spaces, and cannot be empty")
    return key


class Settings(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """`docs/http.md` explains each."""

    served_model_name: Annotated[str, Meta(min_length=1)] | None = None
    api_keys: Any = []  # checked below, by a message that does not quote it
    no_auth: bool = False
    allowed_hosts: list[str] = []
    cors_origins: list[str] = []
    timeout: Annotated[float, Meta(gt=0, le=1e9)] = 600.0
    max_body: int | str = "4MiB"

    def __post_init__(self) -> None:
        try:
            self.max_body = parse_size(self.max_body)
        except RejectedInput as error:
            raise RejectedInput(str(error).replace("memory", "max_body", 1)) from None
        if not isinstance(self.api_keys, list | tuple) or not all(isinstance(key, str) for key in self.api_keys):
            raise RejectedInput("api_keys must be a list of texts")
        for key in self.api_keys:
            _check_key(key)
        if self.api_keys and self.no_auth:
            raise RejectedInput("an API key was given together with the option to do without one")
        self.allowed_hosts = [host.lower() for host in self.allowed_hosts]
        self.cors_origins = [origin.lower().rstrip("/") for origin in self.cors_origins]
        for origin in self.cors_origins:
            if not _ORIGIN.fullmatch(origin):
                raise RejectedInput(f"an origin is written as https://example.com, not as {origin!r:.60}")


def _read_keys(path: Path) -> list[str]:
    """A key to a line. Blank lines, and lines that start with #, say nothing."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_KEY_FILE + 1)
    except OSError as error:
        raise RejectedInput(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise RejectedInput(f"{path}: the key file is not UTF-8 text") from None
    if len(text) > _MAX_KEY_FILE:
        raise RejectedInput(f"{path}: a key file may have at most {_MAX_KEY_FILE} characters")
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    if keys := [_check_key(line, f"{path}, line {number}: ") for number, line in lines if line and line[0] != "#"]:
        return keys
    raise RejectedInput(f"{path}: the key file has no key")


def gather_keys(key: str | None, file: Path | None) -> list[str]:
    return ([] if key is None else [_check_key(key.strip())]) + (_read_keys(file) if file else [])
