"""From what a user calls a model to a GGUF file on this machine."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from prism.errors import ModelError
from prism.replies import ProgressCallback
from prism.storage import cache_root, written_atomically

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([^:@\s]+))?(?::([\w.-]+))?", re.ASCII)


def _from_hub(spec: str, cache_dir: str | None, progress: ProgressCallback) -> Path:
    if not (name := _HUB_NAME.fullmatch(spec)):
        raise ModelError("there is no such file or folder, and it is not a hub name like org/name[@REVISION][:QUANT]")
    # Remembering the choice lets a cached model start with no network, and without importing the hub's client.
    note = cache_root(cache_dir) / "names" / hashlib.sha256(spec.encode()).hexdigest()[:24]
    with suppress(OSError, ValueError):
        if (known := Path(note.read_text())).suffix.lower() == ".gguf" and known.is_file():
            return known
    from prism.weights.hub import download

    path = download(name[1], name[2], name[3], cache_root(cache_dir) / "hub" if cache_dir else None, progress)
    path = _as_gguf(path, cache_dir, progress).absolute()
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        with written_atomically(note) as temporary:
            temporary.write_text(str(path))
    return path


def _as_gguf(path: Path, cache_dir: str | None, progress: ProgressCallback) -> Path:
    if not path.is_dir():
        return path
    from prism.weights.convert import converted

    return converted(path, cache_root(cache_dir), progress)


def locate(spec: str, cache_dir: str | None, progress: ProgressCallback) -> Path:
    """Download and convert the model as needed. What looks like a path never goes to the hub."""
    path = Path(spec).expanduser()
    if spec.lower().endswith(".gguf") or spec.startswith((".", "/", "~")) or (spec and path.exists()):
        return _as_gguf(path, cache_dir, progress).absolute()
    return _from_hub(spec, cache_dir, progress)
