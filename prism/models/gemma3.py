"""Gemma 3, for text: most layers have a sliding window, and each branch is normed on the way out as well as in."""

from dataclasses import replace

from prism.kernels.operations import Activations
from prism.models.layers import Decoder

_LAYERS_OF_27B = 62


def windows(model: Decoder) -> list[int | None]:
    """Each layer's sliding window, or None where it sees every position."""
    key = "attention.sliding_window_pattern"
    window = model.hparams.optional_count("attention.sliding_window") or None
    slides = model.hparams.each_layer(key)
    if not slides:
        period = model.hparams.count(key, 6)
        slides = [(layer + 1) % period != 0 for layer in range(model.layers)]
    return [window if sliding else None for sliding in slides]


def add_branch(model: Decoder, norm: str, branch: Activations, x: Activations) -> Activations:
    """x + norm(branch)"""
    return model.plan.pointwise("sum", x, model.norm(norm, branch))


def capped_logits(model: Decoder, x: Activations) -> None:
    """End the plan with the logits, under a soft cap if the file has one."""
    logits = model.logits(x)
    if model.file.get(f"{model.hparams.prefix}.final_logit_softcapping", float):
        model.plan.pointwise("cap", logits, number=model.hparams.amount("final_logit_softcapping"))


def describe(model: Decoder) -> None:
    """Add the forward pass to `model.plan`."""
    heads = model.heads()
    hidden = model.hparams.count("feed_forward_length")
    if model.layers == _LAYERS_OF_27B:  # no key says so
        heads = replace(heads, scale=(model.width / heads.queries) ** -0.5)
    full_rotary = model.hparams.rotary(heads.size)
    sliding_rotary = model.hparams.rotary(heads.size, sliding=True)
    x = model.plan.pointwise("scale", model.embed(), number=model.width**0.5)
    for layer, window in enumerate(windows(model)):
        block = f"blk.{layer}"
        qkv = model.projections(block, model.norm(f"{block}.attn_norm", x), heads)
        rotary = sliding_rotary if window else full_rotary
        mixed = model.attend(block, qkv, replace(heads, window=window), rotary, normed=True).out
        h = model.linear(f"{block}.attn_output", mixed, model.width)
        x = add_branch(model, f"{block}.post_attention_norm", h, x)
        h = model.feed_forward(block, model.norm(f"{block}.ffn_norm", x), hidden, "gelu")
        x = add_branch(model, f"{block}.post_ffw_norm", h, x)
    capped_logits(model, x)
