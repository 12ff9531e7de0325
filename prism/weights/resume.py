"""Download one file into the hub's cache, so that a later try or a later process can resume it.

The hub's client does not resume across processes, and waits for as long as a server asks.
"""

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from filelock import FileLock
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined, unused-ignore]

from prism.errors import ModelError
from prism.weights.retry import retried

_PARTIAL_CONTENT = 206
_REPORT_BYTES = 1 << 18


@dataclass(frozen=True)
class Download:
    """One file of a repository, at one commit."""

    name: str
    """The file's path within the repository."""
    url: str
    """Where the hub serves it."""
    report: Callable[[int, int], None]
    """Called with the bytes so far, and the file's size."""
    check_start: Callable[[bytes], None] | None
    """Called with the file's first bytes, and may refuse it by raising."""

    def _append(self, partial: Path, size: int | None) -> None:
        with partial.open("ab") as file:
            if size is not None and file.tell() >= size:
                return
            headers = build_hf_headers() | {"Range": f"bytes={file.tell()}-", "Accept-Encoding": "identity"}
            timeout = huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
            session = huggingface_hub.get_session()
            with session.stream("GET", self.url, headers=headers, timeout=timeout, follow_redirects=True) as response:
                hf_raise_for_status(response)
                if response.status_code != _PARTIAL_CONTENT:  # the server sends it all again
                    file.truncate(file.seek(0))
                reported = file.tell()
                for piece in response.iter_bytes():
                    if self.check_start and file.tell() == 0:
                        self.check_start(piece)
                    file.write(piece)
                    if file.tell() - reported >= _REPORT_BYTES or file.tell() == size:
                        reported = file.tell()
                        self.report(reported, size or 0)
            if size is not None and file.tell() < size:
                raise ConnectionError(f"{self.name} ended after {file.tell()} of {size} bytes")

    def _fetch(self, blob: Path, size: int | None) -> None:
        partial = blob.with_name(f"{blob.name}.incomplete")
        partial.touch()
        retried(lambda: self._append(partial, size), progress=lambda: partial.stat().st_size)
        if re.fullmatch("[0-9a-f]{64}", blob.name):  # the hub has no SHA-256 of small files
            with partial.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            if digest != blob.name:
                partial.unlink()
                raise ModelError(f"{self.name} arrived damaged: its SHA-256 is not the hub's; try again")
        partial.replace(blob)

    def into(self, repository: Path, snapshot: Path) -> None:
        """Lay it out as the hub's client does: the content in `blobs`, and a link to that in the snapshot."""
        link = snapshot / self.name
        if link.exists():
            return
        remote = retried(lambda: huggingface_hub.get_hf_file_metadata(self.url))
        if not re.fullmatch(r"\w[\w.-]*", remote.etag or ""):
            raise ModelError(f"the hub gave no usable ETag for {self.name}")
        blob = repository / "blobs" / str(remote.etag)
        lock = repository.parent / ".locks" / repository.name / f"{remote.etag}.lock"
        for path in (link, blob, lock):
            path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            if link.exists():  # another process fetched it while this one waited
                return
            if not blob.exists():
                self._fetch(blob, remote.size)
            link.unlink(missing_ok=True)  # it may point to a blob that was deleted
            try:
                link.symlink_to(os.path.relpath(blob.resolve(), link.parent.resolve()))
            except OSError:  # some file systems have no links
                blob.replace(link)
