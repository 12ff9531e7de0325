"""Qwen 2 and 2.5: Llama with biases on Q, K and V, and with the halves of each head rotated against each other."""

from prism.kernels.plan import Plan
from prism.models import llama
from prism.models.layers import Decoder, Settings


def describe(settings: Settings) -> Plan:
    return llama.forward(Decoder(settings))
