"""From what a user calls a model to a GGUF file on this machine.

The hub's client and the converter are imported only when needed, since a cached model should start at once.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from prism.errors import ModelError
from prism.options.supervisor import Quant, as_quant
from prism.status import ProgressCallback
from prism.storage import cache_root, written_atomically
from prism.weights.names import CONVERSION_VERSION, is_gguf, may_be_model, parts_of

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([^:@\s]+))?(?::([\w.-]+))?", re.ASCII)
_CONVERTED = re.compile(r"[0-9a-f]{24}(?:-v(\d+))?-\w+\.gguf")  # version 1 had no number in its names

Hub = Literal["if needed", "always", "never"]


@contextmanager
def naming(model: str) -> Iterator[None]:
    """Give an error one line that names the model and the cause."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{model}: {' '.join(str(error).split())}") from None
    except OSError as error:
        other = f" ({error.filename})" if error.filename and str(error.filename) != model else ""
        raise ModelError(f"{model}: {error.strerror or error}{other}") from None
    except MemoryError:
        raise ModelError(f"{model}: there is not enough memory for it") from None


def _local(spec: str) -> Path | None:
    """What looks like a path never goes to the hub."""
    path = Path(os.path.expanduser(spec))
    looks_local = is_gguf(spec) or spec.startswith((".", "/", "~"))
    return path.absolute() if looks_local or (spec and path.exists()) else None


def _hub_name(spec: str) -> re.Match[str]:
    name = _HUB_NAME.fullmatch(spec)
    if not name:
        raise ModelError("there is no such file or folder, and it is not a hub name like org/name[@REVISION][:QUANT]")
    return name


def _from_hub(
    spec: str, cache_dir: str | None, progress: ProgressCallback, hub: Hub, *, checkpoint: bool, runnable: bool
) -> tuple[Path, bool]:
    """A GGUF file or a checkpoint folder, and whether it was chosen from the hub's own list of files."""
    from prism.weights.hub import HubUnavailable, Repository

    name, revision, quant = _hub_name(spec).groups()
    cache = cache_root(cache_dir) / "hub" if cache_dir else None
    repository = Repository(name, revision, quant, cache, checkpoint=checkpoint)
    cached = repository.cached()
    if hub != "never":
        try:
            return repository.download(progress, insist=hub == "always" or not cached, runnable=runnable), True
        except HubUnavailable as error:
            if not cached:
                raise ModelError(str(error)) from None
    if not cached:
        raise ModelError("it is not in the cache, or not whole; get it with `prism pull`")
    return cached, False


def checkpoint_folder(spec: str, cache_dir: str | None, progress: ProgressCallback) -> Path:
    """The folder of a checkpoint, downloaded as needed. A repository's GGUF files are passed over."""
    folder = _local(spec) or _from_hub(spec, cache_dir, progress, "if needed", checkpoint=True, runnable=False)[0]
    if not folder.is_dir():
        raise ModelError("this is not a checkpoint folder")
    return folder


def _as_gguf(
    path: Path, cache_dir: str | None, progress: ProgressCallback, quant: Quant | None, tag: str | None
) -> Path:
    if path.is_dir():
        from prism.weights.convert import converted

        return converted(path, cache_root(cache_dir), progress, quant or as_quant(tag or "Q8_0")).absolute()
    if quant and path.exists():
        raise ModelError("quant is for checkpoints; a GGUF file keeps the types that it has")
    return path


def _remembered(note: Path) -> Path | None:
    """The file that a hub name led to before, if it is whole and this version would still use it."""
    with suppress(OSError, ValueError):
        path = Path(note.read_text())
        conversion = _CONVERTED.fullmatch(path.name)
        if conversion and conversion[1] != str(CONVERSION_VERSION):
            return None
        is_whole = all(path.with_name(part).is_file() for part in parts_of(path.name))
        if is_gguf(path.name) and may_be_model(path.name) and is_whole:
            return path
    return None


def _remember(note: Path, path: Path) -> None:
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        with written_atomically(note) as temporary:
            temporary.write_text(str(path))


def locate(
    spec: str,
    cache_dir: str | None,
    progress: ProgressCallback,
    quant: Quant | None = None,
    hub: Hub = "if needed",
    *,
    runnable: bool = False,
) -> Path:
    """Download and convert the model as needed.

    With `runnable`, the download of a GGUF file stops at once if its architecture is not supported. A caller that
    wants only the tokenizer leaves that off.
    """
    path = _local(spec)
    if path:
        return _as_gguf(path, cache_dir, progress, quant, None)
    tag = _hub_name(spec)[3]
    # Remembering the choice lets a cached model start with no network.
    note = cache_root(cache_dir) / "names" / hashlib.sha256(f"{spec}{quant or ''}".encode()).hexdigest()[:24]
    path = None if hub == "always" else _remembered(note)
    if path:
        return path
    source, is_confirmed = _from_hub(spec, cache_dir, progress, hub, checkpoint=bool(quant), runnable=runnable)
    path = _as_gguf(source, cache_dir, progress, quant, tag)
    if is_confirmed:  # the cache may hold only some of a repository, so a choice among its files is not final
        _remember(note, path)
    return path
