"""Qwen 3.5, its mixture of experts and Bonsai 2: gated DeltaNet, with gated attention in every fourth layer."""

import numpy as np

from prism.errors import ModelError
from prism.kernels.operations import Activations, DeltaNet, DeltaShape, Rotary, padded
from prism.models.layers import MAX_HEAD_SIZE, Decoder

_MOST_TAPS = 16


def _delta_net(model: Decoder, block: str, h: Activations, x: Activations) -> Activations:
    hparams = model.hparams
    file = model.file
    plan = model.plan
    shape = DeltaShape(*(hparams.count(f"ssm.{key}") for key in ("group_count", "time_step_rank", "state_size")))
    heads = shape.value_heads
    inner = hparams.count("ssm.inner_size")
    taps = hparams.count("ssm.conv_kernel")
    if inner != heads * shape.size or heads % shape.key_heads or shape.size > MAX_HEAD_SIZE or taps > _MOST_TAPS:
        raise ModelError(f"{shape} with ssm.inner_size {inner} and {taps} taps is not supported")
    qkv = model.linear(f"{block}.attn_qkv", h, shape.channels)
    z = model.linear(f"{block}.attn_gate", h, inner)
    alpha, beta = model.linear(f"{block}.ssm_alpha", h, heads), model.linear(f"{block}.ssm_beta", h, heads)
    filters = file.vector(f"{block}.ssm_conv1d.weight", shape.channels, taps)
    filters = np.pad(filters.T, ((0, 0), (0, padded(shape.channels) - shape.channels)))  # (taps, padded channels)
    rate = file.vector(f"{block}.ssm_a", heads)
    bias = file.vector(f"{block}.ssm_dt.bias", heads)
    mixed = plan.add(DeltaNet(Activations(inner), qkv, alpha, beta, shape, filters, rate, bias, model.epsilon)).out
    mixed = plan.pointwise("silu", z, model.norm(f"{block}.ssm_norm", mixed, shape.size))
    if model.basis.heads_grouped and model.basis.rotates(f"{block}.ssm_out.weight"):
        grouped_order = np.arange(heads).reshape(-1, shape.key_heads).T.ravel()
        mixed = plan.select(mixed, grouped_order.tolist(), shape.size)
    return model.linear(f"{block}.ssm_out", mixed, model.width, plus=x)


def _attention(model: Decoder, block: str, h: Activations, x: Activations, rotary: Rotary) -> Activations:
    heads = model.heads()
    both, k, v = model.projections(block, h, heads, gated=True)
    q, gate = (model.plan.select(both, range(first, 2 * heads.queries, 2), heads.size) for first in range(2))
    mixed = model.attend(block, [q, k, v], heads, rotary, normed=True).out
    return model.linear(f"{block}.attn_output", model.plan.pointwise("sigmoid", gate, mixed), model.width, plus=x)


def _experts(model: Decoder, block: str, h: Activations, x: Activations) -> Activations:
    plan = model.plan
    hidden = model.hparams.count("expert_shared_feed_forward_length")
    share = plan.product(model.file.matrix(f"{block}.ffn_gate_inp_shexp.weight", model.width), h)
    shared = plan.pointwise("one sigmoid", share, model.feed_forward(block, h, hidden, suffix="_shexp"))
    return plan.pointwise("sum", x, plan.pointwise("sum", model.experts(block, h), shared))


def _layer(model: Decoder, block: str, x: Activations, rotary: Rotary | None) -> Activations:
    """With no `rotary`, it is a DeltaNet layer."""
    h = model.norm(f"{block}.attn_norm", x)
    x = _attention(model, block, h, x, rotary) if rotary else _delta_net(model, block, h, x)
    h = model.norm(f"{block}.post_attention_norm", x)
    if model.has(f"{block}.ffn_gate_inp"):
        return _experts(model, block, h, x)
    return model.feed_forward(block, h, model.hparams.count("feed_forward_length"), plus=x)


def describe(model: Decoder) -> None:
    """Add the forward pass to `model.plan`."""
    hparams = model.hparams
    rotary = hparams.rotary(model.heads().size)  # for text, the sections of M-RoPE all have the same position
    interval = hparams.count("full_attention_interval", 4)
    listed = hparams.each_layer("attention.recurrent_layers")
    x = model.embed()
    for layer in range(model.layers):
        recurrent = listed[layer] if listed else (layer + 1) % interval != 0
        x = _layer(model, f"blk.{layer}", x, None if recurrent else rotary)
    model.logits(x)


def describe_prediction(extra: Decoder, model: Decoder) -> None:
    """The block after the last layer. From a token and the hidden state before it, it guesses the token after."""
    plan = extra.plan
    block = f"blk.{extra.layers}"
    rows = model.embeddings.rows
    hidden = extra.norm(f"{block}.nextn.hnorm", plan.take(extra.width))
    table = f"{block}.nextn.embed_tokens"
    if extra.has(table):
        embedded = plan.embed(extra.file.matrix(f"{table}.weight", rows, extra.width))
    else:
        embedded = model.embed(plan)
    joined = plan.join(extra.norm(f"{block}.nextn.enorm", embedded), hidden)  # (tokens, 2 * width)
    x = extra.linear(f"{block}.nextn.eh_proj", joined, extra.width)
    x = _layer(extra, block, x, extra.hparams.rotary(extra.heads().size))
    norm = f"{block}.nextn.shared_head_norm"
    if extra.has(norm):
        plan.hidden = extra.norm(norm, x)
    else:
        plan.hidden = plan.rms_norm(x, model.file.vector("output_norm.weight", extra.width), extra.epsilon)
    head = f"{block}.nextn.shared_head_head"
    if extra.has(head):
        extra.linear(head, plan.last(plan.hidden), rows)
    else:
        model.project(plan.last(plan.hidden), plan)
