"""Pick a model's files in a Hugging Face repository, and download them to the hub's cache."""

import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm import tqdm

from prism.errors import ModelError
from prism.replies import Progress, ProgressCallback
from prism.weights.checkpoint import SETTINGS_FILES

_PREFERRED = ("Q1_0", "PQ2_0")  # a Bonsai repository's own packing
_NOT_MODELS = re.compile("mmproj|dspark", re.IGNORECASE)


def _of_quant(files: list[str], quant: str) -> list[str]:
    ending = [name for name in files if re.search(rf"(^|[-./_]){re.escape(quant)}\.gguf$", name, re.IGNORECASE)]
    return ending or [name for name in files if re.search(rf"(^|[-./]){re.escape(quant)}[-./_]", name, re.IGNORECASE)]


def choose_files(listing: Iterable[str], quant: str | None) -> list[str]:
    """One GGUF file, or else the files of a safetensors checkpoint."""
    names = sorted(listing)
    ggufs = [name for name in names if name.lower().endswith(".gguf") and not _NOT_MODELS.search(name)]
    shards = [name for name in names if re.fullmatch(r"model[^/]*\.safetensors", name)]
    if quant:
        chosen = _of_quant(ggufs, quant)
    else:
        chosen = next(filter(None, (_of_quant(ggufs, name) for name in _PREFERRED)), ggufs)
    if len(chosen) == 1:
        return chosen
    if shards and "config.json" in names and (quant or "Q8_0").upper() == "Q8_0":
        return [name for name in names if name in SETTINGS_FILES] + shards
    if ggufs:
        problem = "several files fit" if chosen else f"no file fits {quant}"
        raise ModelError(f"{problem}; add :QUANT to choose one of {', '.join(chosen or ggufs)}")
    raise ModelError("its checkpoint converts to Q8_0 only" if shards else "it holds no GGUF or safetensors model")


def _reporter(name: str, progress: ProgressCallback) -> Any:
    class Reporter(tqdm):  # type: ignore[misc, type-arg, unused-ignore]
        def __init__(self, **options: Any) -> None:
            super().__init__(total=options.get("total"), initial=options.get("initial", 0), file=io.StringIO())

        def display(self, *_: object, **__: object) -> None:  # type: ignore[override, unused-ignore]
            progress(Progress("download", name, int(self.n), int(self.total or 0)))

    return Reporter


def _reason(error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "the repository is gated: accept its terms on the hub and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the hub has no such repository, or it is private and HF_TOKEN does not open it"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repository has no such revision"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the hub answered with status {error.response.status_code}"
    return f"it is not in the cache, and the hub cannot be reached ({str(error).strip().splitlines()[:1]})"


def download(
    repository: str, revision: str | None, quant: str | None, cache: Path | None, progress: ProgressCallback
) -> Path:
    """The local GGUF file or checkpoint folder. Without the hub, what its cache already holds will do."""
    try:
        info = huggingface_hub.model_info(repository, revision=revision, timeout=20)
        files = choose_files((file.rfilename for file in info.siblings or []), quant)
        paths = [
            huggingface_hub.hf_hub_download(
                repository, name, revision=revision, cache_dir=cache, tqdm_class=_reporter(name, progress)
            )
            for name in files
        ]
        return Path(str(paths[0])) if len(files) == 1 else Path(str(paths[0])).parent
    except ModelError:
        raise
    except Exception as error:  # the hub's client lets through the errors of whichever HTTP library it uses
        try:
            folder = Path(
                str(
                    huggingface_hub.snapshot_download(
                        repository, revision=revision, cache_dir=cache, local_files_only=True
                    )
                )
            )
            files = choose_files((str(path.relative_to(folder)) for path in folder.rglob("*")), quant)
        except (OSError, ValueError, ModelError):
            raise ModelError(_reason(error)) from None
        return folder / files[0] if len(files) == 1 else folder
