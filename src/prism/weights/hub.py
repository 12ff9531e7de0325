"""Pick a model's files in a Hugging Face repository, and download them to the hub's cache."""

import io
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import huggingface_hub
import msgspec
from huggingface_hub import errors
from tqdm import tqdm

from prism.errors import ModelError
from prism.options import Quant
from prism.replies import Progress, ProgressCallback
from prism.weights.checkpoint import SETTINGS_FILES
from prism.weights.file import PART
from prism.weights.resume import fetch_blob

_PREFERRED = ("Q1_0", "PQ2_0")  # a Bonsai repository's own packing
_NOT_MODELS = re.compile(r"mmproj|dspark|draft|imatrix|(^|/)mtp-", re.IGNORECASE)


def _of_quant(files: list[str], quant: str) -> list[str]:
    stems = {name: part[1] if (part := PART.fullmatch(name)) else name[: -len(".gguf")] for name in files}
    ending = [name for name in files if re.search(rf"(^|[-./_]){re.escape(quant)}$", stems[name], re.IGNORECASE)]
    return ending or [name for name in files if re.search(rf"(^|[-./]){re.escape(quant)}[-./_]", name, re.IGNORECASE)]


def choose_files(listing: Iterable[str], quant: str | None, *, checkpoint: bool = False) -> list[str]:
    """One GGUF file or its parts, or else the files of a safetensors checkpoint."""
    names = sorted(listing)
    ggufs = [name for name in names if name.lower().endswith(".gguf") and not _NOT_MODELS.search(name)]
    parts = {name: part for name in ggufs if (part := PART.fullmatch(name))}
    models = [] if checkpoint else [name for name in ggufs if name not in parts or int(parts[name][2]) == 1]
    shards = [name for name in names if re.fullmatch(r"model[^/]*\.safetensors", name)]
    if quant:
        chosen = _of_quant(models, quant)
    else:
        chosen = next(filter(None, (_of_quant(models, name) for name in _PREFERRED)), models)
    if len(chosen) == 1:
        return [name for name in parts if parts[name][1] == parts[chosen[0]][1]] if chosen[0] in parts else chosen
    if shards and "config.json" in names and (quant or "Q8_0").upper() in get_args(Quant):
        return [name for name in names if name in SETTINGS_FILES] + shards
    if models:
        problem = "several files fit" if chosen else f"no file fits {quant}"
        raise ModelError(f"{problem}; add :QUANT to choose one of {', '.join(chosen or models)}")
    if shards:
        raise ModelError(f"it has no GGUF file, and its checkpoint converts to {', '.join(get_args(Quant))} only")
    raise ModelError(f"it holds no {'' if checkpoint else 'GGUF or '}safetensors model")


def _reporter(name: str, progress: ProgressCallback) -> Any:
    class Reporter(tqdm):  # type: ignore[misc, type-arg, unused-ignore]
        def __init__(self, **options: Any) -> None:
            super().__init__(total=options.get("total"), initial=options.get("initial", 0), file=io.StringIO())

        def display(self, *_: object, **__: object) -> None:  # type: ignore[override, unused-ignore]
            progress(Progress("download", name, int(self.n), int(self.total or 0)))

    return Reporter


def _numbered(progress: ProgressCallback, file: str, files: list[str]) -> ProgressCallback:
    weights = [name for name in files if name.lower().endswith((".gguf", ".safetensors"))]
    index = weights.index(file) + 1 if file in weights else 0
    return lambda step: progress(msgspec.structs.replace(step, index=index, count=len(weights)))


def _reason(error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "the repository is gated: accept its terms on the hub and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the hub has no such repository, or it is private and HF_TOKEN does not open it"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repository has no such revision"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the hub answered with status {error.response.status_code}"
    detail = f"{type(error).__name__}: {str(error)[:200]}"
    return f"it is not in the cache, and the hub cannot be reached or broke off ({detail})"


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None
    cache: Path | None

    def _fetch(self, file: str, progress: ProgressCallback) -> Path:
        fetch_blob(self.name, file, self.revision, self.cache, progress)
        bars = _reporter(file, progress)
        return Path(
            str(
                huggingface_hub.hf_hub_download(
                    self.name, file, revision=self.revision, cache_dir=self.cache, tqdm_class=bars
                )
            )
        )

    def _cached(self, quant: str | None, checkpoint: bool) -> Path | None:
        with suppress(OSError, ValueError, ModelError):
            found = huggingface_hub.snapshot_download(
                self.name, revision=self.revision, cache_dir=self.cache, local_files_only=True
            )
            folder = Path(str(found))
            return _model_in(
                folder,
                choose_files((str(p.relative_to(folder)) for p in folder.rglob("*")), quant, checkpoint=checkpoint),
            )
        return None

    def download(self, quant: str | None, progress: ProgressCallback, *, checkpoint: bool, offline: bool) -> Path:
        """The local GGUF file or checkpoint folder. Without the hub, what its cache already holds will do."""
        problem = "it is not in the cache; get it with `prism pull`"
        if not offline:
            try:
                info = huggingface_hub.model_info(self.name, revision=self.revision, timeout=20)
                files = choose_files((file.rfilename for file in info.siblings or []), quant, checkpoint=checkpoint)
                paths = [self._fetch(file, _numbered(progress, file, files)) for file in files]
                return _model_in(paths[0].parents[files[0].count("/")], files)
            except ModelError:
                raise
            except Exception as error:  # the hub's client lets through the errors of whichever HTTP library it uses
                problem = _reason(error)
        if path := self._cached(quant, checkpoint):
            return path
        raise ModelError(problem)


def _model_in(folder: Path, files: list[str]) -> Path:
    return folder / files[0] if files[0].lower().endswith(".gguf") else folder
