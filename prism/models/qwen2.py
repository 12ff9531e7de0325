"""Qwen 2 and 2.5: Llama with biases on Q, K and V, and with the halves of each head rotated against each other."""

from prism.models import llama
from prism.models.layers import Decoder


def describe(model: Decoder) -> None:
    """Add the forward pass to `model.plan`."""
    llama.describe(model, neighbours=False)
