"""Download a large file into the hub's cache so that a later process can resume it, which the hub's client does not."""

import hashlib
import re
from pathlib import Path

import huggingface_hub
from filelock import FileLock
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined, unused-ignore]

from prism.errors import ModelError
from prism.replies import Progress, ProgressCallback

_PARTIAL_CONTENT = 206


def _append(url: str, partial: Path, size: int, name: str, progress: ProgressCallback) -> None:
    with partial.open("ab") as file:
        if file.tell() >= size:
            return
        headers = build_hf_headers() | {"Range": f"bytes={file.tell()}-", "Accept-Encoding": "identity"}
        timeout = huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        with huggingface_hub.get_session().stream(
            "GET", url, headers=headers, timeout=timeout, follow_redirects=True
        ) as response:
            response.raise_for_status()
            if response.status_code != _PARTIAL_CONTENT:
                file.truncate(file.seek(0))
            for piece in response.iter_bytes(1 << 18):
                file.write(piece)
                progress(Progress("download", name, file.tell(), size))


def fetch_blob(
    repository: str, name: str, revision: str | None, cache: Path | None, progress: ProgressCallback
) -> None:
    """Put a file's content where the hub's client will find it. Small files have no SHA-256, and are left to it."""
    url = huggingface_hub.hf_hub_url(repository, name, revision=revision)
    remote = huggingface_hub.get_hf_file_metadata(url)
    if not remote.size or not remote.etag or not re.fullmatch("[0-9a-f]{64}", remote.etag):
        return
    folder = Path(cache or huggingface_hub.constants.HF_HUB_CACHE) / repo_folder_name(
        repo_id=repository, repo_type="model"
    )
    blob = folder / "blobs" / remote.etag
    if blob.exists() or (folder / "snapshots" / str(remote.commit_hash) / name).exists():
        return
    blob.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(blob.with_suffix(".lock")):
        if not blob.exists():
            _append(url, partial := blob.with_suffix(".incomplete"), remote.size, name, progress)
            with partial.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            if digest != remote.etag:
                partial.unlink()
                raise ModelError(f"{name} arrived damaged: its SHA-256 is not the hub's; try again")
            partial.replace(blob)
    blob.with_suffix(".lock").unlink(missing_ok=True)
