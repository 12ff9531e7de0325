"""Convert a safetensors checkpoint to a Q8_0 GGUF, a tensor at a time."""

import hashlib
import math
import struct
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (importing it teaches NumPy bfloat16)
import numpy as np
from filelock import FileLock
from gguf import (
    GGML_QUANT_SIZES,
    MODEL_ARCH,
    GGMLQuantizationType,
    GGUFWriter,
    LlamaFileType,
    get_tensor_name_map,
    quants,
)
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from prism.errors import ModelError
from prism.replies import Progress, ProgressCallback
from prism.storage import written_atomically
from prism.weights.checkpoint import SETTINGS_FILES, Checkpoint

_VERSION = 1  # raise it when the same checkpoint should convert to other bytes
_ROWS_AT_ONCE = 1024


def _stored_type(shape: tuple[int, ...]) -> GGMLQuantizationType:
    return GGMLQuantizationType.Q8_0 if len(shape) == 2 and shape[1] % 32 == 0 else GGMLQuantizationType.F32


def _encode(checkpoint: Checkpoint, name: str, tensor: NDArray[Any]) -> NDArray[Any]:
    if checkpoint.architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
        # GGUF's llama rotates neighbours, where transformers pairs each dimension with the one half a head on.
        halves = tensor.reshape(-1, 2, checkpoint.head_size // 2, *tensor.shape[1:])
        tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
    pieces = []
    for first in range(0, len(tensor), _ROWS_AT_ONCE):
        rows = tensor[first : first + _ROWS_AT_ONCE].astype(np.float32)
        if not np.isfinite(rows).all():
            raise ModelError(f"tensor {name} holds values that are not finite")
        pieces.append(quants.quantize(rows, _stored_type(tensor.shape)))
    return np.concatenate(pieces)


def _write(checkpoint: Checkpoint, path: Path, progress: ProgressCallback, stack: ExitStack) -> None:
    writer = GGUFWriter(path, checkpoint.architecture)
    stack.callback(writer.close)
    writer.add_file_type(LlamaFileType.MOSTLY_Q8_0)
    checkpoint.write_shape(writer)
    checkpoint.write_text(writer)
    divisors = checkpoint.write_rope(writer)
    names = get_tensor_name_map(MODEL_ARCH[checkpoint.architecture.upper()], checkpoint.config["num_hidden_layers"])
    sources, total = [], 0
    for shard in checkpoint.weight_files():
        try:
            file: Any = stack.enter_context(safe_open(shard, "numpy"))
        except SafetensorError as error:
            raise ModelError(f"{shard.name} is damaged: {error}") from None
        for key in file.keys():  # noqa: SIM118  (it is not a mapping)
            tied = key == "lm_head.weight" and checkpoint.config.get("tie_word_embeddings")
            if tied or key.endswith("rotary_emb.inv_freq"):
                continue
            if (name := names.get_name(key, (".weight", ".bias"))) is None:
                raise ModelError(f"tensor {key} has no place in the {checkpoint.architecture} architecture")
            if (dtype := file.get_slice(key).get_dtype()) not in ("F32", "F16", "BF16"):
                raise ModelError(f"tensor {key} has the type {dtype}, which is not supported")
            shape = tuple(file.get_slice(key).get_shape())
            weights, size = GGML_QUANT_SIZES[_stored_type(shape)]
            size *= math.prod(shape) // weights
            writer.add_tensor_info(name, shape, np.dtype(np.float32), size, _stored_type(shape))
            sources.append((file, key, name))
            total += size
    if divisors is not None:
        writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    done = 0
    for file, key, name in sources:
        writer.write_tensor_data(data := _encode(checkpoint, name, file.get_tensor(key)))
        progress(Progress("convert", "Q8_0", done := done + data.nbytes, total))
    if divisors is not None:
        writer.write_tensor_data(divisors)


def converted(folder: Path, cache: Path, progress: ProgressCallback) -> Path:
    """The GGUF of the checkpoint in `folder`. It is made once, and again if the checkpoint changes."""
    try:
        checkpoint = Checkpoint(folder)
        files = [*checkpoint.weight_files(), *(folder / name for name in SETTINGS_FILES if (folder / name).exists())]
        stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        target = cache / "models" / f"{hashlib.sha256(repr((_VERSION, stamps)).encode()).hexdigest()[:24]}-Q8_0.gguf"
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(target.with_name("convert.lock")):
                if not target.exists():  # another process may have made it while this one waited
                    with written_atomically(target) as path, ExitStack() as stack:
                        _write(checkpoint, path, progress, stack)
    except KeyError as error:
        raise ModelError(f"the checkpoint's settings lack {error}") from None
    except (TypeError, ValueError, ArithmeticError, AttributeError, struct.error) as error:
        raise ModelError(f"the checkpoint's settings are not valid: {error}") from None
    return target
