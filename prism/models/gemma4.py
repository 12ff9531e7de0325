"""Gemma 4, for text: Gemma 3 with shapes that vary by layer, shared caches, per-layer embeddings and experts."""

from dataclasses import replace

from prism.errors import ModelError
from prism.kernels.operations import Activations, Attend, Heads, Rotary
from prism.models.gemma3 import add_branch, capped_logits, windows
from prism.models.layers import Decoder


def _per_layer_inputs(model: Decoder, x: Activations, size: int) -> Activations:
    plan, width = model.plan, size * model.layers
    looked_up = plan.embed(model.file.matrix("per_layer_token_embd.weight", model.embeddings.rows, width))
    projected = plan.pointwise("scale", model.linear("per_layer_model_proj", x, width), number=model.width**-0.5)
    normed = model.norm("per_layer_proj_norm", projected, size)
    return plan.pointwise("sum", normed, plan.pointwise("scale", looked_up, number=size**0.5), number=0.5**0.5)


def _attend(model: Decoder, block: str, h: Activations, heads: Heads, rotary: Rotary, lender: Attend | None) -> Attend:
    if lender:
        if lender.heads != heads:
            raise ModelError(f"{block} shares the cache of a layer with other heads")
        model.file.used |= {f"{block}.attn_{name}.weight" for name in ("k", "v", "k_norm")}  # some files keep these
        qkv = [model.linear(f"{block}.attn_q", h, heads.queries * heads.size)]
    elif model.has(f"{block}.attn_k") and not model.has(f"{block}.attn_v"):
        q, k = (
            model.linear(f"{block}.attn_{name}", h, n * heads.size)
            for name, n in (("q", heads.queries), ("k", heads.keys))
        )
        qkv = [q, k, k]
    else:
        qkv = model.projections(block, h, heads)
    return model.attend(block, qkv, heads, rotary, normed=True, cache_of=lender)


def _feed_forward(model: Decoder, block: str, x: Activations, hidden: int) -> Activations:
    dense = model.feed_forward(block, model.norm(f"{block}.ffn_norm", x), hidden, "gelu")
    if not model.has(f"{block}.ffn_gate_inp"):
        return dense
    weight = model.file.vector(f"{block}.ffn_gate_inp.scale", model.width) * model.width**-0.5
    h, routed_by = model.norm(f"{block}.pre_ffw_norm_2", x), model.plan.rms_norm(x, weight, model.epsilon)
    sparse = model.experts(block, h, "gelu", routed_by=routed_by)
    return add_branch(model, f"{block}.post_ffw_norm_2", sparse, model.norm(f"{block}.post_ffw_norm_1", dense))


def rotaries_of(model: Decoder) -> list[Rotary]:
    """For the layers that see everything, and for those with a window."""
    return [model.settings.rotary(model.heads(0, "_swa" * slides).size, sliding=slides) for slides in (False, True)]


def heads_of(model: Decoder, layer: int, window: int | None) -> Heads:
    return replace(model.heads(layer, "_swa" * bool(window)), scale=1, window=window, norm_values=True)


def finish_layer(model: Decoder, layer: int, mixed: Activations, x: Activations) -> Activations:
    block = f"blk.{layer}"
    x = add_branch(model, f"{block}.post_attention_norm", model.linear(f"{block}.attn_output", mixed, model.width), x)
    h = _feed_forward(model, block, x, model.settings.count("feed_forward_length", layer=layer))
    return add_branch(model, f"{block}.post_ffw_norm", h, x)


def scaled_output(model: Decoder, block: str, x: Activations) -> Activations:
    scale = model.file.optional_vector(f"{block}.layer_output_scale.weight", 1)
    return x if scale is None else model.plan.pointwise("scale", x, number=float(scale[0]))


def describe(model: Decoder) -> None:
    settings, plan = model.settings, model.plan
    first_sharing = model.layers - settings.optional_count("attention.shared_kv_layers")
    rotaries = rotaries_of(model)
    x = plan.pointwise("scale", model.embed(), number=model.width**0.5)
    size = settings.optional_count("embedding_length_per_layer_input")
    extras = _per_layer_inputs(model, x, size) if size else None
    lenders: dict[int | None, Attend] = {}  # the last layer of each kind that has a cache
    for layer, window in enumerate(windows(model)):
        block, heads = f"blk.{layer}", heads_of(model, layer, window)
        lender = lenders.get(window) if layer >= first_sharing else None
        attention = _attend(model, block, model.norm(f"{block}.attn_norm", x), heads, rotaries[bool(window)], lender)
        lenders[window] = lender or attention
        x = finish_layer(model, layer, attention.out, x)
        if extras:
            h = plan.pointwise("gelu", model.linear(f"{block}.inp_gate", x, size), plan.select(extras, [layer], size))
            x = add_branch(model, f"{block}.post_norm", model.linear(f"{block}.proj", h, model.width), x)
        x = scaled_output(model, block, x)
    capped_logits(model, x)
