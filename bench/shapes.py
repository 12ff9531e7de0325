"""The shapes of published models, as GGUF metadata and tensors. `-N` keeps only the first N layers."""

from typing import Any, NamedTuple

import numpy as np

Tensors = dict[str, tuple[int, ...]]

VOCABULARY = 151_669


class Shape(NamedTuple):
    architecture: str
    metadata: dict[str, Any]  # keys that start with a dot are the architecture's
    tensors: Tensors


def _attention(width: int, heads: int, keys: int, size: int, *, gated: bool = False) -> Tensors:
    matrices = {
        "attn_q": (heads * size * (1 + gated), width),
        "attn_k": (keys * size, width),
        "attn_v": (keys * size, width),
    }
    return matrices | {"attn_output": (width, heads * size), "attn_q_norm": (size,), "attn_k_norm": (size,)}


def _feed_forward(width: int, hidden: int, suffix: str = "", *stack: int) -> Tensors:
    inward = {f"ffn_{name}{suffix}": (*stack, hidden, width) for name in ("gate", "up")}
    return inward | {f"ffn_down{suffix}": (*stack, width, hidden)}


def _experts(width: int, count: int, hidden: int) -> tuple[dict[str, Any], Tensors]:
    metadata = {".expert_count": count, ".expert_used_count": 8, ".expert_feed_forward_length": hidden}
    return metadata, {"ffn_gate_inp": (count, width)} | _feed_forward(width, hidden, "_exps", count)


def _model(
    name: str,
    metadata: dict[str, Any],
    blocks: list[Tensors],
    sizes: tuple[Any, ...],
    *,
    tied: bool,
    vocabulary: int = VOCABULARY,
) -> Shape:
    width, hidden, heads, keys, size = sizes
    common = {".block_count": len(blocks), ".context_length": 32768, ".embedding_length": width}
    common |= {".feed_forward_length": hidden, ".attention.head_count": heads, ".attention.head_count_kv": keys}
    common |= {".attention.key_length": size, ".attention.value_length": size}
    tensors: Tensors = {"token_embd": (vocabulary, width), "output_norm": (width,)}
    tensors |= {} if tied else {"output": (vocabulary, width)}
    for layer, block in enumerate(blocks):
        tensors |= {f"blk.{layer}.{key}": shape for key, shape in ({"attn_norm": (width,)} | block).items()}
    return Shape(name, common | {".attention.layer_norm_rms_epsilon": 1e-6, ".rope.freq_base": 1e6} | metadata, tensors)


def qwen3(
    layers: int,
    width: int,
    hidden: int,
    heads: int,
    keys: int = 8,
    *,
    tied: bool = False,
    experts: int = 0,
    vocabulary: int = VOCABULARY,
) -> Shape:
    metadata, mlp = _experts(width, experts, hidden) if experts else ({}, _feed_forward(width, hidden))
    block = _attention(width, heads, keys, 128) | {"ffn_norm": (width,)} | mlp
    return _model(
        "qwen3moe" if experts else "qwen3",
        metadata,
        [block] * layers,
        (width, hidden, heads, keys, 128),
        tied=tied,
        vocabulary=vocabulary,
    )


def qwen35(layers: int, width: int, hidden: int, heads: int, keys: int, values: int, *, experts: int = 0) -> Shape:
    metadata, mlp = _experts(width, experts, hidden) if experts else ({}, _feed_forward(width, hidden))
    if experts:
        metadata[".expert_shared_feed_forward_length"] = hidden
        mlp |= _feed_forward(width, hidden, "_shexp") | {"ffn_gate_inp_shexp": (width,)}
    inner, channels = 128 * values, 128 * (32 + values)
    metadata |= {
        ".ssm.group_count": 16,
        ".ssm.time_step_rank": values,
        ".ssm.state_size": 128,
        ".ssm.inner_size": inner,
    }
    metadata |= {".ssm.conv_kernel": 4, ".rope.dimension_count": 64, ".rope.dimension_sections": [11, 11, 10, 0]}
    delta = {"attn_qkv": (channels, width), "attn_gate": (inner, width), "ssm_out": (width, inner), "ssm_norm": (128,)}
    delta |= {"ssm_alpha": (values, width), "ssm_beta": (values, width), "ssm_conv1d": (channels, 4)}
    delta |= {"ssm_a.": (values,), "ssm_dt.bias.": (values,)}
    mixers = [delta, delta, delta, _attention(width, heads, keys, 256, gated=True)] * (layers // 4)
    blocks = [mixer | {"post_attention_norm": (width,)} | mlp for mixer in mixers]
    name, sizes = "qwen35moe" if experts else "qwen35", (width, hidden, heads, keys, 256)
    return _model(name, metadata, blocks, sizes, tied=False, vocabulary=248_320)


def rotated(shape: Shape, block: int) -> Shape:
    """With Bonsai 2's Hadamard transform. llama.cpp reads past these keys, and so does less work."""
    names = [name for name, size in shape.tensors.items() if size[1:] and name != "token_embd"]
    names = [name for name in names if not name.endswith(("ssm_alpha", "ssm_beta", "ssm_conv1d"))]
    widths = sorted({shape.tensors[name][-1] for name in names})
    keys = {
        "version": 1,
        "block_size": block,
        "transform": "normalized-sylvester-walsh-hadamard",
        "gdn_v_grouped": True,
    }
    keys |= {"axis": "input-last-dimension", "sign_mode": "explicit", "sign_widths": widths}
    keys |= {"sign_values": np.random.default_rng(0).choice([-1, 1], sum(widths)).tolist()}
    keys |= {"weight_names": [f"{name}.weight" for name in names], "inverse_weight_names": ["token_embd.weight"]}
    return shape._replace(metadata=shape.metadata | {f"prism.hadamard.{key}": value for key, value in keys.items()})


def _gemma_block(width: int, hidden: int, heads: int, keys: int, size: int) -> Tensors:
    norms = dict.fromkeys(("post_attention_norm", "ffn_norm", "post_ffw_norm"), (width,))
    return _attention(width, heads, keys, size) | _feed_forward(width, hidden) | norms


def gemma3(layers: int, *sizes: int) -> Shape:
    return _model("gemma3", {".attention.sliding_window": 512}, [_gemma_block(*sizes)] * layers, sizes, tied=True)


def gemma4(layers: int, width: int, hidden: int, heads: int, keys: int, *, experts: int = 0) -> Shape:
    """Without experts, it has per-layer embeddings."""
    slides = [(layer + 1) % 6 > 0 for layer in range(layers)]
    metadata, more = (
        _experts(width, experts, 704) if experts else ({}, {"inp_gate": (256, width), "proj": (width, 256)})
    )
    norms = (
        ("ffn_gate_inp.scale.", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2") if experts else ("post_norm",)
    )
    more |= dict.fromkeys(norms, (width,))
    metadata |= {".attention.sliding_window": 512, ".attention.sliding_window_pattern": slides}
    metadata |= {".attention.key_length_swa": 256, ".attention.value_length_swa": 256, ".rope.dimension_count_swa": 256}
    metadata |= {".embedding_length_per_layer_input": 0 if experts else 256, ".final_logit_softcapping": 30.0}
    blocks = [_gemma_block(width, hidden, heads, keys, 256 if sliding else 512) | more for sliding in slides]
    shape = _model("gemma4", metadata, blocks, (width, hidden, heads, keys, 512), tied=True)
    shape.tensors["rope_freqs"] = (256,)
    if not experts:
        shape.tensors["per_layer_token_embd"] = (VOCABULARY, 256 * layers)
        shape.tensors.update(per_layer_model_proj=(256 * layers, width), per_layer_proj_norm=(256,))
    return shape


SHAPES = {
    "1.7B": qwen3(28, 2048, 6144, 16, tied=True),
    "1.7B/14": qwen3(2, 2048, 6144, 16, tied=True, vocabulary=VOCABULARY // 14),
    "4B": qwen3(36, 2560, 9728, 32, tied=True),
    "8B": qwen3(36, 4096, 12288, 32),
    "bonsai2-2B": rotated(qwen35(24, 2048, 6144, 8, 2, 16), 512),
    "bonsai2-27B": rotated(qwen35(64, 5120, 17408, 24, 4, 48), 1024),
    "gemma3-1B": gemma3(26, 1152, 6912, 4, 1, 256),
    "gemma4-E2B-18": gemma4(18, 1536, 6144, 8, 1),
    "qwen3-30B-A3B-8": qwen3(8, 2048, 768, 32, 4, experts=128),
    "qwen35-35B-A3B-4": qwen35(4, 2048, 512, 16, 2, 32, experts=256),
    "gemma4-26B-A4B-6": gemma4(6, 2816, 2112, 16, 2, experts=128),
}
