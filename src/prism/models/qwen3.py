"""Qwen 3 and the first Bonsai models: Qwen 2 with a norm on each query and key head."""

from prism.kernels.plan import Plan
from prism.models import llama
from prism.models.layers import Decoder, Settings


def describe(settings: Settings) -> Plan:
    return llama.forward(Decoder(settings), norm_heads=True)
