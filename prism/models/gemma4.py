"""Gemma 4, for text: Gemma 3 with shapes that vary by layer, shared caches, per-layer embeddings and experts."""

from dataclasses import replace

from prism.errors import ModelError
from prism.kernels.operations import Activations, Attend, Heads, Rotary
from prism.models.gemma3 import add_branch, capped_logits, windows
from prism.models.layers import Decoder


def _per_layer_inputs(model: Decoder, x: Activations, size: int) -> Activations:
    plan = model.plan
    width = size * model.layers
    looked_up = plan.embed(model.file.matrix("per_layer_token_embd.weight", model.embeddings.rows, width))
    projected = plan.pointwise("scale", model.linear("per_layer_model_proj", x, width), number=model.width**-0.5)
    normed = model.norm("per_layer_proj_norm", projected, size)
    return plan.pointwise("sum", normed, plan.pointwise("scale", looked_up, number=size**0.5), number=0.5**0.5)


def _attend(
    model: Decoder, block: str, h: Activations, heads: Heads, rotary: Rotary, cache_owner: Attend | None
) -> Attend:
    if cache_owner:
        if cache_owner.heads != heads:
            raise ModelError(f"{block} shares the cache of a layer with other heads")
        model.file.used |= {f"{block}.attn_{name}.weight" for name in ("k", "v", "k_norm")}  # some files keep these
        qkv = [model.linear(f"{block}.attn_q", h, heads.queries * heads.size)]
    elif model.has(f"{block}.attn_k") and not model.has(f"{block}.attn_v"):
        q = model.linear(f"{block}.attn_q", h, heads.queries * heads.size)
        k = model.linear(f"{block}.attn_k", h, heads.keys * heads.size)
        qkv = [q, k, k]
    else:
        qkv = model.projections(block, h, heads)
    return model.attend(block, qkv, heads, rotary, normed=True, cache_of=cache_owner)


def _feed_forward(model: Decoder, block: str, x: Activations, hidden: int) -> Activations:
    dense = model.feed_forward(block, model.norm(f"{block}.ffn_norm", x), hidden, "gelu")
    if not model.has(f"{block}.ffn_gate_inp"):
        return dense
    weight = model.file.vector(f"{block}.ffn_gate_inp.scale", model.width) * model.width**-0.5
    h = model.norm(f"{block}.pre_ffw_norm_2", x)
    routed_by = model.plan.rms_norm(x, weight, model.epsilon)
    sparse = model.experts(block, h, "gelu", routed_by=routed_by)
    return add_branch(model, f"{block}.post_ffw_norm_2", sparse, model.norm(f"{block}.post_ffw_norm_1", dense))


def rotaries_of(model: Decoder) -> tuple[Rotary, Rotary]:
    """The rotary embedding of the layers that see every position, and that of the layers with a window."""
    full = model.hparams.rotary(model.heads().size)
    sliding = model.hparams.rotary(model.heads(suffix="_swa").size, sliding=True)
    return full, sliding


def heads_of(model: Decoder, layer: int, window: int | None) -> Heads:
    """A layer's attention shape. Scores are not scaled, and values are normed."""
    heads = model.heads(layer, "_swa" if window else "")
    return replace(heads, scale=1, window=window, norm_values=True)


def finish_layer(model: Decoder, layer: int, mixed: Activations, x: Activations) -> Activations:
    """What follows attention in a layer: its output projection, and the feed-forward branch."""
    block = f"blk.{layer}"
    x = add_branch(model, f"{block}.post_attention_norm", model.linear(f"{block}.attn_output", mixed, model.width), x)
    h = _feed_forward(model, block, x, model.hparams.count("feed_forward_length", layer=layer))
    return add_branch(model, f"{block}.post_ffw_norm", h, x)


def scaled_output(model: Decoder, block: str, x: Activations) -> Activations:
    """A layer's output, times its own scale if it has one."""
    scale = model.file.optional_vector(f"{block}.layer_output_scale.weight", 1)
    return x if scale is None else model.plan.pointwise("scale", x, number=float(scale[0]))


def describe(model: Decoder) -> None:
    """Add the forward pass to `model.plan`."""
    hparams = model.hparams
    plan = model.plan
    first_sharing = model.layers - hparams.optional_count("attention.shared_kv_layers")
    full_rotary, sliding_rotary = rotaries_of(model)
    x = plan.pointwise("scale", model.embed(), number=model.width**0.5)
    size = hparams.optional_count("embedding_length_per_layer_input")
    extras = _per_layer_inputs(model, x, size) if size else None
    cache_owners: dict[int | None, Attend] = {}  # the last layer of each kind that has a cache
    for layer, window in enumerate(windows(model)):
        block = f"blk.{layer}"
        heads = heads_of(model, layer, window)
        cache_owner = cache_owners.get(window) if layer >= first_sharing else None
        rotary = sliding_rotary if window else full_rotary
        attention = _attend(model, block, model.norm(f"{block}.attn_norm", x), heads, rotary, cache_owner)
        cache_owners[window] = cache_owner or attention
        x = finish_layer(model, layer, attention.out, x)
        if extras:
            h = plan.pointwise("gelu", model.linear(f"{block}.inp_gate", x, size), plan.select(extras, [layer], size))
            x = add_branch(model, f"{block}.post_norm", model.linear(f"{block}.proj", h, model.width), x)
        x = scaled_output(model, block, x)
    capped_logits(model, x)
