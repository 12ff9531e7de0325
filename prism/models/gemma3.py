"""Gemma 3, for text: most layers have a sliding window, and each branch is normed on the way out as well as in."""

from dataclasses import replace

from prism.kernels.operations import Activations
from prism.models.layers import Decoder

_LAYERS_OF_27B = 62


def windows(model: Decoder) -> list[int | None]:
    settings, key = model.settings, "attention.sliding_window_pattern"
    window, slides = settings.optional_count("attention.sliding_window") or None, settings.each_layer(key)
    slides = slides or [(layer + 1) % settings.count(key, 6) for layer in range(model.layers)]
    return [window if sliding else None for sliding in slides]


def add_branch(model: Decoder, norm: str, branch: Activations, x: Activations) -> Activations:
    return model.plan.pointwise("sum", x, model.norm(norm, branch))


def capped_logits(model: Decoder, x: Activations) -> None:
    logits = model.logits(x)
    if model.file.get(f"{model.settings.prefix}.final_logit_softcapping", float):
        model.plan.pointwise("cap", logits, number=model.settings.amount("final_logit_softcapping"))


def describe(model: Decoder) -> None:
    heads, hidden = model.heads(), model.settings.count("feed_forward_length")
    if model.layers == _LAYERS_OF_27B:  # no key says so
        heads = replace(heads, scale=(model.width / heads.queries) ** -0.5)
    rotaries = [model.settings.rotary(heads.size, sliding=sliding) for sliding in (False, True)]
    x = model.plan.pointwise("scale", model.embed(), number=model.width**0.5)
    for layer, window in enumerate(windows(model)):
        block = f"blk.{layer}"
        qkv = model.projections(block, model.norm(f"{block}.attn_norm", x), heads)
        mixed = model.attend(block, qkv, replace(heads, window=window), rotaries[bool(window)], normed=True).out
        x = add_branch(
            model, f"{block}.post_attention_norm", model.linear(f"{block}.attn_output", mixed, model.width), x
        )
        h = model.feed_forward(block, model.norm(f"{block}.ffn_norm", x), hidden, "gelu")
        x = add_branch(model, f"{block}.post_ffw_norm", h, x)
    capped_logits(model, x)
