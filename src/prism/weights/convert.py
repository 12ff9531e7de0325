"""Convert a safetensors checkpoint to a GGUF file, a tensor at a time."""

import hashlib
import math
import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import ml_dtypes  # noqa: F401  (importing it teaches NumPy bfloat16)
import numpy as np
from filelock import FileLock
from gguf import MODEL_ARCH, GGUFWriter, get_tensor_name_map
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from prism.errors import ModelError
from prism.options import Quant
from prism.replies import Progress, ProgressCallback
from prism.storage import written_atomically
from prism.weights.checkpoint import SETTINGS_FILES, Checkpoint
from prism.weights.encode import FILE_TYPES, TYPE_IDS, encode, stored_type
from prism.weights.formats import FORMATS

_VERSION = 1  # raise it when the same checkpoint should convert to other bytes
_LEFT_OUT = re.compile(
    r"(model\.)?(visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector|masked_embedding)\..*|.*inv_freq"
)
_NESTED = re.compile(r"^(model\.language_model\.|language_model\.model\.)")
_EXPERT = re.compile(r"\.experts\.(\d+)\.")
# What the gguf package's table lacks, by the end of the checkpoint's name.
_NAMES = {
    "linear_attn.dt_bias": "ssm_dt.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}
_PROJECTIONS = {f"{side}_projection.weight": f"nextn.{side}_projection.weight" for side in ("pre", "post")}
_PREDICTION = re.compile(r"^(?:model\.)?mtp\.(?:layers\.(\d+)\.)?")


@dataclass
class _Source:
    """One GGUF tensor: a tensor of the checkpoint, or one for each expert."""

    shape: tuple[int, ...]
    pieces: dict[int | None, tuple[Any, str]] = field(default_factory=dict)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.shape if None in self.pieces else (len(self.pieces), *self.shape)

    def load(self) -> NDArray[Any]:
        pieces = [self.pieces[None]] if None in self.pieces else [self.pieces[n] for n in range(len(self.pieces))]
        tensors = [file.get_tensor(key) for file, key in pieces]
        return np.asarray(tensors[0] if None in self.pieces else np.stack(tensors)).reshape(self.whole_shape)


def _sources(checkpoint: Checkpoint, stack: ExitStack) -> dict[str, _Source]:
    recipe, sources = checkpoint.recipe, dict[str, _Source]()
    names = get_tensor_name_map(MODEL_ARCH[recipe.architecture.upper().removesuffix("-ASSISTANT")], recipe.layers + 1)
    for shard in checkpoint.weight_files():
        try:
            file: Any = stack.enter_context(safe_open(shard, "numpy"))
        except SafetensorError as error:
            raise ModelError(f"{shard.name} is damaged: {error}") from None
        for key in file.keys():  # noqa: SIM118  (it is not a mapping)
            if _LEFT_OUT.fullmatch(key) or (
                key.endswith("lm_head.weight") and recipe.config.get("tie_word_embeddings")
            ):
                continue
            plain, expert = (
                _EXPERT.sub(".experts.", _NESTED.sub("model.", key)).removeprefix("language_model."),
                _EXPERT.search(key),
            )
            if prediction := _PREDICTION.match(plain):
                if not recipe.predicts or prediction[1] not in (None, "0"):
                    continue
                plain = f"model.layers.{recipe.layers}.{'mtp.' * (not prediction[1])}{plain[prediction.end() :]}"
            own = next((name for ending, name in _NAMES.items() if plain.endswith(ending)), None)
            name = f"blk.{plain.split('.')[2]}.{own}" if own else names.get_name(plain, (".weight", ".bias"))
            if (name := _PROJECTIONS.get(plain, name)) is None:
                raise ModelError(f"tensor {key} has no place in the {recipe.architecture} architecture")
            if (dtype := file.get_slice(key).get_dtype()) not in ("F32", "F16", "BF16"):
                raise ModelError(f"tensor {key} has the type {dtype}, which is not supported")
            shape = tuple(file.get_slice(key).get_shape())
            source = sources.setdefault(name, _Source(shape[::2] if "conv1d" in name else shape))
            source.pieces[int(expert[1]) if expert else None] = file, key
    return sources


def _write(checkpoint: Checkpoint, path: Path, quant: Quant, progress: ProgressCallback, stack: ExitStack) -> None:
    writer = GGUFWriter(path, checkpoint.recipe.architecture)
    stack.callback(writer.close)
    writer.add_file_type(FILE_TYPES[quant])
    writer.add_quantization_version(2)
    sources, extra = _sources(checkpoint, stack), f"blk.{checkpoint.recipe.layers}."
    divisors = checkpoint.recipe.write(writer, predicts=f"{extra}nextn.eh_proj.weight" in sources)
    checkpoint.write_text(writer)
    jobs, total, done = [], 0, 0
    for name, source in sources.items():
        part, shape = re.sub(r"^blk\.\d+\.", "", name), source.whole_shape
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
        writer.write_tensor_data(data := encode(name, checkpoint.recipe.changed(part, source.load()), kind))
        progress(Progress("convert", quant, done := done + data.nbytes, total))
    if divisors is not None:
        writer.write_tensor_data(divisors)


@contextmanager
def _settings_checked() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ModelError(f"the checkpoint's settings lack {error}") from None
    except (TypeError, ValueError, ArithmeticError, AttributeError, IndexError, struct.error) as error:
        raise ModelError(f"the checkpoint's settings are not valid: {error}") from None


def convert(folder: Path, target: Path, quant: Quant, progress: ProgressCallback) -> None:
    with _settings_checked(), written_atomically(target, 0o666) as path, ExitStack() as stack:
        _write(Checkpoint(folder), path, quant, progress, stack)


def converted(folder: Path, cache: Path, progress: ProgressCallback, quant: Quant = "Q8_0") -> Path:
    """The GGUF of the checkpoint in `folder`. It is made once, and again if the checkpoint changes."""
    with _settings_checked():
        version = _VERSION + (checkpoint := Checkpoint(folder)).recipe.revision
        files = [
            *checkpoint.weight_files(),
            *(folder / name for name in SETTINGS_FILES if (folder / name).exists()),
        ]
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    target = cache / "models" / f"{hashlib.sha256(repr((version, stamps)).encode()).hexdigest()[:24]}-{quant}.gguf"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name("convert.lock")):
            if not target.exists():  # another process may have made it while this one waited
                convert(folder, target, quant, progress)
    return target
