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
from prism.options import Quant, as_quant
from prism.replies import ProgressCallback
from prism.storage import cache_root, written_atomically

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([^:@\s]+))?(?::([\w.-]+))?", re.ASCII)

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
    looks_local = spec.lower().endswith(".gguf") or spec.startswith((".", "/", "~"))
    return path.absolute() if looks_local or (spec and path.exists()) else None


def _hub_name(spec: str) -> re.Match[str]:
    if not (name := _HUB_NAME.fullmatch(spec)):
        raise ModelError("there is no such file or folder, and it is not a hub name like org/name[@REVISION][:QUANT]")
    return name


def source(
    spec: str, cache_dir: str | None, progress: ProgressCallback, *, checkpoint: bool, offline: bool = False
) -> Path:
    """A GGUF file or a checkpoint folder. With `checkpoint`, a repository's GGUF files are passed over."""
    if path := _local(spec):
        return path
    from prism.weights.hub import Repository

    name = _hub_name(spec)
    repository = Repository(name[1], name[2], cache_root(cache_dir) / "hub" if cache_dir else None)
    return repository.download(name[3], progress, checkpoint=checkpoint, offline=offline).absolute()


def locate(
    spec: str, cache_dir: str | None, progress: ProgressCallback, quant: Quant | None = None, hub: Hub = "if needed"
) -> Path:
    """Download and convert the model as needed."""
    suffix, note = None, None
    if not _local(spec):
        # Remembering the choice lets a cached model start with no network.
        suffix = _hub_name(spec)[3]
        note = cache_root(cache_dir) / "names" / hashlib.sha256(f"{spec}{quant or ''}".encode()).hexdigest()[:24]
        with suppress(OSError, ValueError):
            if hub != "always" and (known := Path(note.read_text())).suffix.lower() == ".gguf" and known.is_file():
                return known
    path = source(spec, cache_dir, progress, checkpoint=bool(quant), offline=hub == "never")
    if path.is_dir():
        from prism.weights.convert import converted

        path = converted(path, cache_root(cache_dir), progress, quant or as_quant(suffix or "Q8_0")).absolute()
    elif quant and path.exists():
        raise ModelError("quant is for checkpoints; a GGUF file keeps the types that it has")
    if note:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            with written_atomically(note) as temporary:
                temporary.write_text(str(path))
    return path
