"""A checkpoint's rotary settings in GGUF's terms."""

import math
from typing import Any

import numpy as np
from gguf import GGUFWriter, RopeScalingType

from prism.errors import ModelError
from prism.kernels.operations import Vector

_NEVER_TURNS = 1e30


def write_rope(writer: GGUFWriter, settings: dict[str, Any], head_size: int, context: int) -> Vector | None:
    """Write the metadata, and give the `rope_freqs` tensor if the settings need one."""
    rope = {key: value for key, value in settings.items() if value is not None}
    older_kind = rope.pop("type", "default")
    kind = rope.pop("rope_type", older_kind)
    base = rope.pop("rope_theta")
    original = rope.pop("original_max_position_embeddings", context)
    size = int(head_size * rope.pop("partial_rotary_factor", 1))
    if size != head_size and not writer.arch.startswith(("qwen35", "gemma4")):
        raise ModelError("partial_rotary_factor is not supported")
    writer.add_rope_freq_base(base)
    writer.add_rope_dimension_count(head_size if kind == "proportional" else size)
    divisors = None
    if kind == "proportional":
        divisors = np.where(np.arange(head_size // 2) < size // 2, 1, _NEVER_TURNS)
    elif kind == "llama3":
        factor, low, high = (rope.pop(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
        turns = original / (2 * math.pi) * base ** -(np.arange(0, size, 2) / size)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        divisors = 1 / (kept + (1 - kept) / factor)
    elif kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(kind))
        factor = rope.pop("factor")
        writer.add_rope_scaling_factor(factor)
        writer.add_rope_scaling_orig_ctx_len(original)
        if kind == "yarn":
            writer.add_rope_scaling_yarn_beta_fast(rope.pop("beta_fast", 32.0))
            writer.add_rope_scaling_yarn_beta_slow(rope.pop("beta_slow", 1.0))
            if "attention_factor" in rope:  # it replaces the usual magnitude, whereas GGUF's key multiplies it
                writer.add_rope_scaling_attn_factors(rope.pop("attention_factor") / (1 + 0.1 * math.log(factor)))
    elif kind != "default":
        raise ModelError(f"RoPE scaling of type {kind!r} is not supported")
    unknown = [key for key, value in rope.items() if (key, value) != ("truncate", True)]
    if unknown:
        raise ModelError(f"the RoPE setting {unknown[0]} is not supported")
    return None if divisors is None else divisors.astype(np.float32)
