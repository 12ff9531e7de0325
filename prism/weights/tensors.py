"""Find a checkpoint's tensors, and give each its name in GGUF."""

import re
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes  # noqa: F401  (importing it teaches NumPy bfloat16)
import numpy as np
from gguf import MODEL_ARCH, TensorNameMap, get_tensor_name_map
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from prism.errors import ModelError
from prism.weights.checkpoint import Checkpoint
from prism.weights.recipes import Recipe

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
_EMBEDDING = "token_embd.weight"
_HEAD = "output.weight"
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class _Stored:
    """A tensor in an open safetensors file."""

    file: Any
    key: str

    @property
    def view(self) -> Any:
        return self.file.get_slice(self.key)


@dataclass
class TensorSource:
    """Where one GGUF tensor comes from in the checkpoint."""

    shape: tuple[int, ...]
    """The shape of one piece."""
    pieces: dict[int | None, _Stored] = field(default_factory=dict)
    """One tensor under the key None, or one for each expert under its number."""

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """The GGUF tensor's shape, with the experts, if there are any, as the first axis."""
        return self.shape if None in self.pieces else (len(self.pieces), *self.shape)

    def load(self) -> NDArray[Any]:
        """Read the values."""
        tensors = {expert: stored.file.get_tensor(stored.key) for expert, stored in self.pieces.items()}
        whole = tensors[None] if None in tensors else np.stack([tensors[expert] for expert in range(len(tensors))])
        return np.asarray(whole).reshape(self.whole_shape)


def _stored_tensors(checkpoint: Checkpoint, stack: ExitStack) -> list[_Stored]:
    holders: dict[str, dict[str, Any]] = {}  # for each key, the open files that have it, by name
    for shard in checkpoint.weight_files(checkpoint.files()):
        try:
            file: Any = stack.enter_context(safe_open(checkpoint.folder / shard, "numpy"))
        except SafetensorError as error:
            raise ModelError(f"{shard} is damaged: {error}") from None
        for key in file.keys():  # noqa: SIM118  (it is not a mapping)
            holders.setdefault(key, {})[shard] = file
    index = checkpoint.index()
    tensors = []
    for key, files in holders.items():
        shard = index.get(key, "") if len(files) > 1 else next(iter(files))
        if shard not in files:
            raise ModelError(f"tensor {key} is in {' and '.join(files)}, and the index does not say which to take")
        tensors.append(_Stored(files[shard], key))
    return tensors


def _gguf_name(key: str, recipe: Recipe, known: TensorNameMap) -> str | None:
    """None for a tensor that text generation does not use."""
    if _LEFT_OUT.fullmatch(key):
        return None
    plain = _EXPERT.sub(".experts.", _NESTED.sub("model.", key)).removeprefix("language_model.")
    prediction = _PREDICTION.match(plain)
    if prediction:
        layer = prediction[1]
        if not recipe.predicts or layer not in (None, "0"):
            return None
        part = plain[prediction.end() :]
        plain = f"model.layers.{recipe.layers}.{part}" if layer else f"model.layers.{recipe.layers}.mtp.{part}"
    if plain in _PROJECTIONS:
        return _PROJECTIONS[plain]
    for ending, own in _NAMES.items():
        if plain.endswith(ending):
            return f"blk.{plain.split('.')[2]}.{own}"
    name = known.get_name(plain, (".weight", ".bias"))
    if name is None:
        raise ModelError(f"tensor {key} has no place in the {recipe.architecture} architecture")
    return name


def _same_values(one: TensorSource, other: TensorSource) -> bool:
    if one.shape != other.shape:
        return False
    rows = one.shape[0]
    for first in range(0, rows, _ROWS_AT_ONCE):
        last = min(first + _ROWS_AT_ONCE, rows)
        ours, theirs = (source.pieces[None].view[first:last].astype(np.float32) for source in (one, other))
        if not np.array_equal(ours, theirs):
            return False
    return True


def _tie_embeddings(sources: dict[str, TensorSource], checkpoint: Checkpoint) -> None:
    """As in transformers, either tied tensor stands for both, and two that differ are not tied after all."""
    if not checkpoint.may_tie_embeddings:
        if _HEAD not in sources:
            raise ModelError("tensor lm_head.weight is missing, and tie_word_embeddings is false")
    elif _HEAD in sources and _EMBEDDING not in sources:
        sources[_EMBEDDING] = sources.pop(_HEAD)
    elif _HEAD in sources and "output.bias" not in sources and _same_values(sources[_HEAD], sources[_EMBEDDING]):
        del sources[_HEAD]


def find_sources(checkpoint: Checkpoint, stack: ExitStack) -> dict[str, TensorSource]:
    """Every tensor that the GGUF file needs, by its name there. `stack` holds the files open."""
    recipe = checkpoint.recipe
    known = get_tensor_name_map(MODEL_ARCH[recipe.architecture.upper().removesuffix("-ASSISTANT")], recipe.layers + 1)
    sources: dict[str, TensorSource] = {}
    for stored in _stored_tensors(checkpoint, stack):
        name = _gguf_name(stored.key, recipe, known)
        if name is None:
            continue
        dtype = stored.view.get_dtype()
        if dtype not in ("F32", "F16", "BF16"):
            raise ModelError(f"tensor {stored.key} has the type {dtype}, which is not supported")
        shape = tuple(stored.view.get_shape())
        pieces = sources.setdefault(name, TensorSource(shape[::2] if "conv1d" in name else shape)).pieces
        numbered = _EXPERT.search(stored.key)
        expert = int(numbered[1]) if numbered else None
        if pieces and (expert is None or expert in pieces or None in pieces):
            other = pieces.get(expert) or next(iter(pieces.values()))
            raise ModelError(f"tensors {other.key} and {stored.key} would both become {name}")
        pieces[expert] = stored
    for name, source in sources.items():
        absent = set(range(len(source.pieces))) - source.pieces.keys()
        if absent and None not in source.pieces:
            raise ModelError(f"expert {min(absent)} of tensor {name} is missing")
    _tie_embeddings(sources, checkpoint)
    return sources
