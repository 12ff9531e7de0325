"""Qwen 3, its mixture of experts and the first Bonsai models: Qwen 2 with a norm on each query and key head."""

from prism.models import llama
from prism.models.layers import Decoder


def describe(model: Decoder) -> None:
    """Add the forward pass to `model.plan`."""
    llama.describe(model, neighbours=False, normed_heads=True, experts=model.has("blk.0.ffn_gate_inp"))
