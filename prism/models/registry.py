"""Find a file's architecture, and refuse a file that holds anything which the architecture would leave out."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from prism.errors import ModelError
from prism.kernels.plan import Plan
from prism.models import gemma3, gemma4, hadamard, llama, qwen2, qwen3, qwen35
from prism.models.hyperparameters import Hyperparameters
from prism.models.layers import Decoder
from prism.weights.file import ModelFile

ARCHITECTURES: dict[str, Callable[[Decoder], None]] = {
    "llama": llama.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3moe": qwen3.describe,
    "qwen35": qwen35.describe,
    "qwen35moe": qwen35.describe,
    "gemma3": gemma3.describe,
    "gemma4": gemma4.describe,
}
MAX_CONTEXT = 1 << 24

_DESCRIPTIVE = {"vocab_size", "rope.scaling.finetuned", "rope.scaling.original_context_length", "tensor_data_layout"}
# These say nothing to text, or are repeated by the shapes of the tensors that they are about.
_DESCRIPTIVE |= {
    "rope.dimension_sections",
    "feed_forward_length",
    "expert_feed_forward_length",
    "attention.shared_kv_layers",
}


@dataclass(frozen=True)
class ModelDescription:
    """What a checked file says of its model. No matrix has been read yet."""

    architecture: str
    """The file's `general.architecture`."""
    plan: Plan
    """The forward pass."""
    layers: int
    """The number of layers, without any prediction block."""
    width: int
    """The size of the hidden state."""
    longest_context: int
    """The most positions that the model supports."""
    decoder: Decoder
    """What built the plan, for a drafter to build on."""


def refuse_unused(file: ModelFile, architecture: str) -> None:
    """Raise `ModelError` if the file has a tensor, or a key that affects arithmetic, which nothing has read."""
    for key, value in file.metadata.items():
        family, _, name = key.partition(".")
        switched_off = not isinstance(value, str | list) and not np.any(value)
        is_arithmetic = (family == architecture and name not in _DESCRIPTIVE) or key.startswith(hadamard.PREFIX)
        if is_arithmetic and key not in file.used and not switched_off:
            raise ModelError(f"metadata key {key[:80]!r} could change the arithmetic, and is not supported")
    unused = file.tensors.keys() - file.used
    if unused:
        raise ModelError(f"tensor {min(unused)[:80]!r} has no place in the {architecture} architecture")


def describe(file: ModelFile) -> ModelDescription:
    """Check the file and describe its forward pass, without reading its matrices."""
    architecture = file.value("general.architecture", str)
    if architecture not in ARCHITECTURES:
        raise ModelError(f"architecture {architecture[:80]!r} is not supported; Prism runs {', '.join(ARCHITECTURES)}")
    if file.get("general.type", str) == "adapter":
        raise ModelError("it is a LoRA adapter, not a model, and adapters are not supported")
    if not file.value(f"{architecture}.attention.causal", bool, True):
        raise ModelError("attention that is not causal is not supported")
    hparams = Hyperparameters(file, architecture)
    decoder = Decoder(hparams)
    if not 0 < decoder.layers <= len(file.tensors):
        raise ModelError(f"it claims {decoder.layers} layers, and has {len(file.tensors)} tensors")
    ARCHITECTURES[architecture](decoder)
    context = min(hparams.count("context_length"), MAX_CONTEXT)
    if f"{architecture}.attention.sliding_window" not in file.used:  # up to its length, a window changes nothing
        context = min(context, hparams.optional_count("attention.sliding_window") or context)
    refuse_unused(file, architecture)
    if decoder.basis.unused:
        name = min(decoder.basis.unused)
        raise ModelError(f"{hadamard.PREFIX}.weight_names lists {name[:80]!r}, which is not one of its matrices")
    return ModelDescription(architecture, decoder.plan, decoder.layers, decoder.width, context, decoder)
