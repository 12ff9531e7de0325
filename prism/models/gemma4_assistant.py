"""Gemma 4's drafter: a few narrow layers that take the model's last hidden state, and attend to the model's cache."""

from dataclasses import replace

from prism.errors import ModelError
from prism.kernels.operations import Attend
from prism.models.gemma3 import windows
from prism.models.gemma4 import finish_layer, heads_of, rotaries_of, scaled_output
from prism.models.layers import Decoder

ARCHITECTURE = "gemma4-assistant"


def describe(assistant: Decoder, model: Decoder) -> None:
    """Add the assistant's forward pass to `assistant.plan`. `model` is the Gemma 4 that it drafts for."""
    hparams = assistant.hparams
    plan = assistant.plan
    width = hparams.count("embedding_length_out")
    if model.hparams.prefix != "gemma4" or width != model.width:
        raise ModelError(f"it drafts for a gemma4 of width {width}, not a {model.hparams.prefix} of {model.width}")
    assistant.layers = min(hparams.count("block_count"), len(assistant.file.tensors))
    hparams.optional_count("context_length")
    hparams.optional_count("embedding_length_per_layer_input")
    # Centroids only narrow the search for the best token, so the whole output matrix does as well.
    assistant.file.used |= {name for name in assistant.file.tensors if name.startswith("masked_embd")}
    cache_owners = {bool(op.heads.window): op for op in model.plan.operations if isinstance(op, Attend) and op.k}
    full_rotary, sliding_rotary = rotaries_of(assistant)
    given = plan.take(width)
    embedded = plan.pointwise("scale", model.embed(plan), number=width**0.5)
    x = assistant.linear("nextn.pre_projection", plan.join(embedded, given), assistant.width)
    for layer, window in enumerate(windows(assistant)):
        block = f"blk.{layer}"
        heads = heads_of(assistant, layer, window)
        cache_owner = cache_owners.get(bool(window))
        if cache_owner is None or (cache_owner.heads.keys, cache_owner.heads.size) != (heads.keys, heads.size):
            raise ModelError(f"its layer {layer} does not fit the model's cache")
        q = assistant.linear(f"{block}.attn_q", assistant.norm(f"{block}.attn_norm", x), heads.queries * heads.size)
        rotary = sliding_rotary if window else full_rotary
        attention = assistant.attend(block, [q], heads, rotary, normed=True, cache_of=cache_owner)
        plan.operations[-1] = replace(attention, ahead=1)
        x = scaled_output(assistant, block, finish_layer(assistant, layer, attention.out, x))
    x = assistant.norm("output_norm", x)
    plan.hidden = assistant.linear("nextn.post_projection", x, width)
    assistant.project(plan.last(x))
