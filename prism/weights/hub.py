"""Get a model from a Hugging Face repository, or from the hub's cache."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.file_download import repo_folder_name

from prism.errors import ModelError
from prism.status import Progress, ProgressCallback
from prism.storage import written_atomically
from prism.weights.checkpoint import Checkpoint
from prism.weights.header import leading_architecture
from prism.weights.names import SETTINGS_FILES, choose_files, is_gguf
from prism.weights.recipes import RECIPES
from prism.weights.resume import Download
from prism.weights.retry import asked_pause, retried

_LISTING_TIMEOUT = 20


class HubUnavailable(ModelError):
    """The hub did not list a repository's files, so a copy in the cache is the best that can be had."""


def _reason(error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "the repository is gated: accept its terms on the hub and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the hub has no such repository, or it is private and HF_TOKEN does not open it"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repository has no such revision"
    if isinstance(error, errors.HfHubHTTPError):
        pause = asked_pause(error.response.headers)
        advice = f"; try again in {pause:.0f} s" if pause else ""
        return f"the hub answered with status {error.response.status_code}{advice}"
    detail = f"{type(error).__name__}: {str(error)[:200]}"
    return f"it is not whole in the cache, and the hub cannot be reached or broke off ({detail})"


def _refuse_architecture(start: bytes) -> None:
    known = [architecture for architecture, _ in RECIPES.values()]
    architecture = leading_architecture(start)
    if architecture is not None and architecture not in known:
        raise ModelError(f"architecture {architecture!r} is not supported; Prism runs {', '.join(known)}")


def _stays_inside(name: str) -> bool:
    return not {"", ".", ".."} & set(name.split("/"))


class Repository:
    """A model on the hub. With `checkpoint`, GGUF files are passed over."""

    def __init__(
        self, name: str, revision: str | None, quant: str | None, cache: Path | None, *, checkpoint: bool
    ) -> None:
        self._name = name
        self._revision = revision or "main"
        self._quant = quant
        self._checkpoint = checkpoint
        root = Path(cache or huggingface_hub.constants.HF_HUB_CACHE).expanduser().resolve()
        self._folder = root / repo_folder_name(repo_id=name, repo_type="model")
        if not _stays_inside(self._revision):
            raise ModelError(f"{self._revision!r} is not the name of a revision")
        self._reference = self._folder / "refs" / self._revision  # holds the commit that the revision stood for

    def cached(self) -> Path | None:
        """The GGUF file or checkpoint folder, if the hub's cache holds the whole of it."""
        with suppress(OSError, ValueError, ModelError):
            commit = self._reference.read_text().strip() if self._reference.exists() else self._revision
            snapshot = self._folder / "snapshots" / commit
            present = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]
            first = choose_files(present, self._quant, checkpoint=self._checkpoint)[0]
            if is_gguf(first):
                return snapshot / first
            Checkpoint(snapshot).weight_files(present)
            return snapshot
        return None

    def download(self, progress: ProgressCallback, *, insist: bool, runnable: bool) -> Path:
        """The GGUF file or checkpoint folder of the newest commit.

        Without `insist`, the hub gets one try at listing the files. With `runnable`, a GGUF file of an unsupported
        architecture is refused by its first bytes.
        """
        try:
            info = retried(self._info) if insist else self._info()
        except Exception as error:  # the hub's client lets through the errors of whichever HTTP library it uses
            raise HubUnavailable(_reason(error)) from None
        if not re.fullmatch(r"\w+", info.sha or ""):
            raise ModelError("the hub did not say which commit it listed")
        listing = [file.rfilename for file in info.siblings or [] if _stays_inside(file.rfilename)]
        files = choose_files(listing, self._quant, checkpoint=self._checkpoint)
        snapshot = self._folder / "snapshots" / info.sha
        if is_gguf(files[0]):
            self._fetch(files, snapshot, progress, runnable=runnable)
            model: Path = snapshot / files[0]
        else:
            self._fetch_checkpoint(listing, snapshot, progress)
            model = snapshot
        self._note_commit(info.sha)  # only now, so that an interrupted update leaves the older commit in use
        return model

    def _info(self) -> Any:
        revision = None if self._revision == "main" else self._revision
        return huggingface_hub.model_info(self._name, revision=revision, timeout=_LISTING_TIMEOUT)

    def _note_commit(self, commit: str) -> None:
        if commit != self._revision:
            with suppress(OSError):  # the cache may be read-only, and already hold every file
                self._reference.parent.mkdir(parents=True, exist_ok=True)
                with written_atomically(self._reference, 0o666) as temporary:
                    temporary.write_text(commit)

    def _fetch_checkpoint(self, listing: list[str], snapshot: Path, progress: ProgressCallback) -> None:
        """The small files come first, since they show whether the weights would be of any use."""
        self._fetch(["config.json"], snapshot, progress)
        checkpoint = Checkpoint(snapshot)
        self._fetch([name for name in SETTINGS_FILES if name in listing], snapshot, progress)
        checkpoint.check_settings()
        self._fetch(checkpoint.weight_files(listing), snapshot, progress)

    def _fetch(self, files: list[str], snapshot: Path, progress: ProgressCallback, *, runnable: bool = False) -> None:
        for number, name in enumerate(files, 1):
            numbering = (0, 0) if name in SETTINGS_FILES else (number, len(files))

            def report(done: int, total: int, name: str = name, numbering: tuple[int, int] = numbering) -> None:
                progress(Progress("download", name, done, total, *numbering))

            url = huggingface_hub.hf_hub_url(self._name, name, revision=snapshot.name)
            download = Download(name, url, report, _refuse_architecture if runnable else None)
            try:
                download.into(self._folder, snapshot)
            except ModelError:
                raise
            except Exception as error:
                if isinstance(error, OSError) and error.errno:  # a full disk is no fault of the hub's
                    raise
                raise ModelError(_reason(error)) from None
