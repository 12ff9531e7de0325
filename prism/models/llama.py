"""Llama, and the many models that share its layout, SmolLM2 among them."""

from prism.models.layers import Decoder


def describe(model: Decoder, *, neighbours: bool = True, normed_heads: bool = False, experts: bool = False) -> None:
    """Add the forward pass to `model.plan`.

    `neighbours` rotates dimension 2i against 2i + 1, `normed_heads` norms each query and key head, and `experts` makes
    the feed-forward layers mixtures.
    """
    heads = model.heads()
    rotary = model.hparams.rotary(heads.size, neighbours=neighbours)
    x = model.embed()  # (tokens, width)
    for layer in range(model.layers):
        block = f"blk.{layer}"
        qkv = model.projections(block, model.norm(f"{block}.attn_norm", x), heads)
        mixed = model.attend(block, qkv, heads, rotary, normed=normed_heads).out  # (tokens, heads * size)
        x = model.linear(f"{block}.attn_output", mixed, model.width, plus=x)
        h = model.norm(f"{block}.ffn_norm", x)
        if experts:
            x = model.plan.pointwise("sum", x, model.experts(block, h))
        else:
            x = model.feed_forward(block, h, model.hparams.count("feed_forward_length", layer=layer), plus=x)
    model.logits(x)
