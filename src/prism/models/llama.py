"""Llama, and the many models that share its layout, SmolLM2 among them."""

from prism.kernels.plan import Plan
from prism.models.layers import Decoder, Settings


def forward(model: Decoder, *, norm_heads: bool = False) -> Plan:
    x = model.embed()
    for layer in range(model.layers):
        block = f"blk.{layer}"
        x = model.attention(block, model.norm(f"{block}.attn_norm", x), plus=x, norm_heads=norm_heads)
        x = model.feed_forward(block, model.norm(f"{block}.ffn_norm", x), plus=x)
    return model.logits(x)


def describe(settings: Settings) -> Plan:
    return forward(Decoder(settings, rotate_neighbours=True))
