"""Convert a safetensors checkpoint to a GGUF file, a tensor at a time."""

import hashlib
import math
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import numpy as np
from filelock import FileLock
from gguf import GGUFWriter

from prism.options.supervisor import Quant
from prism.status import Progress, ProgressCallback
from prism.storage import written_atomically
from prism.weights.checkpoint import Checkpoint, settings_checked
from prism.weights.encode import FILE_TYPES, TYPE_IDS, encode, stored_type
from prism.weights.formats import FORMATS
from prism.weights.names import CONVERSION_VERSION, SETTINGS_FILES
from prism.weights.tensors import find_sources


def _write(checkpoint: Checkpoint, path: Path, quant: Quant, progress: ProgressCallback, stack: ExitStack) -> None:
    writer = GGUFWriter(path, checkpoint.recipe.architecture)
    stack.callback(writer.close)
    writer.add_file_type(FILE_TYPES[quant])
    writer.add_quantization_version(2)
    sources = find_sources(checkpoint, stack)
    extra = f"blk.{checkpoint.recipe.layers}."
    divisors = checkpoint.write_metadata(writer, predicts=f"{extra}nextn.eh_proj.weight" in sources)
    jobs = []
    total = done = 0
    for name, source in sources.items():
        part = re.sub(r"^blk\.\d+\.", "", name)
        shape = source.whole_shape
        kind = stored_type(part, shape, "Q8_0" if name.startswith(extra) and quant in ("Q1_0", "Q2_0") else quant)
        size = FORMATS[TYPE_IDS[kind]].size(math.prod(shape))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, cast("Any", TYPE_IDS[kind]))
        jobs.append((name, part, source, kind))
        total += size
    if divisors is not None:
        writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, part, source, kind in jobs:
        data = encode(name, checkpoint.recipe.changed(part, source.load()), kind)
        writer.write_tensor_data(data)
        done += data.nbytes
        progress(Progress("convert", quant, done, total))
    if divisors is not None:
        writer.write_tensor_data(divisors)


def convert(folder: Path, target: Path, quant: Quant, progress: ProgressCallback) -> None:
    """Write the checkpoint in `folder` to `target`, which appears whole or not at all."""
    with settings_checked(), written_atomically(target, 0o666) as path, ExitStack() as stack:
        _write(Checkpoint(folder), path, quant, progress, stack)


def converted(folder: Path, cache: Path, progress: ProgressCallback, quant: Quant = "Q8_0") -> Path:
    """The GGUF of the checkpoint in `folder`. It is made once, and again if the checkpoint changes."""
    checkpoint = Checkpoint(folder)
    present = checkpoint.files()
    names = checkpoint.weight_files(present) + [name for name in SETTINGS_FILES if name in present]
    files = [folder / name for name in names]
    stamps = [(file.name, str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    digest = hashlib.sha256(repr(stamps).encode()).hexdigest()[:24]
    target = cache / "models" / f"{digest}-v{CONVERSION_VERSION}-{quant}.gguf"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name("convert.lock")):
            if not target.exists():  # another process may have made it while this one waited
                convert(folder, target, quant, progress)
    return target
