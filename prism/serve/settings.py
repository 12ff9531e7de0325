"""How a server is set up, and the limits on what it takes."""

import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from prism.errors import RejectedInput
from prism.options.values import Positive, parse_size

MAX_DEPTH = 100
MAX_CONTAINERS = 100_000  # a million empty lists would hold up every stream for a second
MAX_BATCH = 128
_USUAL_BODY_MEMORY = 64 << 20
_MAX_KEY_FILE = 1 << 20
_KEY = re.compile(r"[!-~]+")  # what a header can carry
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+")


def _check_key(key: str, place: str = "") -> str:
    if not _KEY.fullmatch(key):
        raise RejectedInput(f"{place}an API key must be printable ASCII with no spaces, and cannot be empty")
    return key


def _size(name: str, size: int | str) -> int:
    try:
        return parse_size(size)
    except RejectedInput as error:
        raise RejectedInput(str(error).replace("memory", name, 1)) from None


class Settings(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """`docs/serving.md` explains each."""

    served_model_name: Annotated[str, Meta(min_length=1)] | None = None
    api_keys: Any = []  # checked below, by a message that does not quote it
    admin_key: Any = None  # likewise
    no_auth: bool = False
    allowed_hosts: list[str] = []
    cors_origins: list[str] = []
    timeout: Annotated[float, Meta(gt=0, le=1e9)] = 600.0
    client_timeout: Annotated[float, Meta(gt=0, le=1e9)] = 30.0
    max_body: int | str = "4MiB"
    body_memory: int | str | None = None
    max_requests: Positive | None = None
    special: bool = True

    def __post_init__(self) -> None:
        self._resolve_sizes()
        self._check_keys()
        self.allowed_hosts = [host.lower() for host in self.allowed_hosts]
        self.cors_origins = [origin.lower().rstrip("/") for origin in self.cors_origins]
        for origin in self.cors_origins:
            if not _ORIGIN.fullmatch(origin):
                raise RejectedInput(f"an origin is written as https://example.com, not as {origin!r:.60}")

    def _resolve_sizes(self) -> None:
        self.max_body = _size("max_body", self.max_body)
        if self.body_memory is None:
            self.body_memory = max(_USUAL_BODY_MEMORY, 4 * self.max_body)
            return
        self.body_memory = _size("body_memory", self.body_memory)
        if self.body_memory < 2 * self.max_body:
            raise RejectedInput(f"body_memory must be at least twice max_body, which is {self.max_body} bytes")

    def _check_keys(self) -> None:
        if not isinstance(self.api_keys, list | tuple) or not all(isinstance(key, str) for key in self.api_keys):
            raise RejectedInput("api_keys must be a list of texts")
        for key in self.api_keys:
            _check_key(key)
        if self.api_keys and self.no_auth:
            raise RejectedInput("an API key was given together with the option to do without one")
        if self.admin_key is not None:
            if not isinstance(self.admin_key, str) or not self.api_keys:
                raise RejectedInput("admin_key must be a text, and needs API keys for the other callers")
            _check_key(self.admin_key)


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
