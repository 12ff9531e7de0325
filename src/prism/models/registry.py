"""Find a file's architecture, and refuse a file that holds anything which the architecture would leave out."""

from dataclasses import dataclass

import numpy as np

from prism.errors import ModelError
from prism.kernels.plan import Plan
from prism.models import llama, qwen2, qwen3
from prism.models.layers import Settings
from prism.weights.file import ModelFile

ARCHITECTURES = {"llama": llama.describe, "qwen2": qwen2.describe, "qwen3": qwen3.describe}
MAX_CONTEXT = 1 << 24

_DESCRIPTIVE = {"vocab_size", "rope.scaling.finetuned", "rope.scaling.original_context_length", "tensor_data_layout"}


@dataclass(frozen=True)
class Model:
    architecture: str
    plan: Plan
    layers: int
    width: int
    longest_context: int


def _refuse_unused(file: ModelFile, architecture: str) -> None:
    for key, value in file.metadata.items():
        family, _, name = key.partition(".")
        switched_off = not isinstance(value, str | list) and not np.any(value)
        unread = family == architecture and key not in file.used and name not in _DESCRIPTIVE and not switched_off
        if unread or key.startswith("prism.hadamard."):
            raise ModelError(f"metadata key {key[:80]!r} could change the arithmetic, and is not supported")
    for name in file.tensors.keys() - file.used:
        raise ModelError(f"tensor {name[:80]!r} has no place in the {architecture} architecture")


def describe(file: ModelFile) -> Model:
    """Check the file and describe its forward pass, without reading its matrices."""
    if file.value("split.count", int, 1) > 1:
        raise ModelError("a model split over several files is not supported; join them with llama-gguf-split --merge")
    architecture = file.value("general.architecture", str)
    if architecture not in ARCHITECTURES:
        raise ModelError(f"architecture {architecture[:80]!r} is not supported; Prism runs {', '.join(ARCHITECTURES)}")
    if file.value(f"{architecture}.expert_count", int, 0):
        raise ModelError("mixture-of-experts models are not supported")
    if not file.value(f"{architecture}.attention.causal", bool, True):
        raise ModelError("attention that is not causal is not supported")
    settings = Settings(file, architecture)
    plan = ARCHITECTURES[architecture](settings)
    # Up to its length, a sliding window changes nothing.
    window = max(0, file.value(f"{architecture}.attention.sliding_window", int, 0)) or MAX_CONTEXT
    context = min(settings.count("context_length"), window, MAX_CONTEXT)
    _refuse_unused(file, architecture)
    return Model(architecture, plan, settings.count("block_count"), settings.count("embedding_length"), context)
