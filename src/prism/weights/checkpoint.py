"""A Hugging Face checkpoint folder, and its settings in GGUF's terms."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFWriter, RopeScalingType

from prism.errors import ModelError
from prism.kernels.plan import Vector
from prism.weights.vocabulary import write_vocabulary

ARCHITECTURES = ("llama", "qwen2", "qwen3")
SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
)
END_TOKENS_KEY = "prism.end_token_ids"


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = self._json("config.json", required=True)
        self.architecture: str = self.config.get("model_type", "")
        if self.architecture not in ARCHITECTURES:
            raise ModelError(
                f"model type {self.architecture!r} is not supported; Prism runs {', '.join(ARCHITECTURES)}"
            )
        if self.config.get("hidden_act", "silu") != "silu":
            raise ModelError(f"hidden_act {self.config['hidden_act']!r} is not supported")
        if self.config.get("quantization_config"):
            raise ModelError("a checkpoint with a quantization_config is not supported; use a GGUF file")
        self.heads: int = self.config["num_attention_heads"]
        self.head_size: int = self.config.get("head_dim") or self.config["hidden_size"] // self.heads

    def _json(self, name: str, *, required: bool = False) -> dict[str, Any]:
        path = self.folder / name
        if not path.exists():
            if required:
                raise ModelError(f"{name} is missing")
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ModelError(f"{name} is not a JSON object: {error}") from None

    def weight_files(self) -> list[Path]:
        shards = set(self._json("model.safetensors.index.json").get("weight_map", {}).values()) or {"model.safetensors"}
        for name in shards:
            if not (self.folder / name).is_file():
                raise ModelError(f"{name} is missing")
        return sorted(self.folder / name for name in shards)

    def write_shape(self, writer: GGUFWriter) -> None:
        config = self.config
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(config.get("num_key_value_heads") or self.heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
        if config.get("use_sliding_window") and config.get("sliding_window"):
            writer.add_sliding_window(config["sliding_window"])

    def write_rope(self, writer: GGUFWriter) -> Vector | None:
        """Write the rotary settings, and give the `rope_freqs` tensor if they need one."""
        rope = {"rope_theta": self.config.get("rope_theta", 10000.0)}
        rope |= self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        rope = {key: value for key, value in rope.items() if value is not None}
        legacy_kind = rope.pop("type", "default")
        kind, base = rope.pop("rope_type", legacy_kind), rope.pop("rope_theta")
        original = rope.pop("original_max_position_embeddings", self.config["max_position_embeddings"])
        if rope.pop("partial_rotary_factor", self.config.get("partial_rotary_factor") or 1) != 1:
            raise ModelError("partial_rotary_factor is not supported")
        writer.add_rope_freq_base(base)
        divisors = None
        if kind == "llama3":
            factor, low, high = (rope.pop(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
            turns = original / (2 * math.pi) * base ** -(np.arange(0, self.head_size, 2) / self.head_size)
            kept = np.clip((turns - low) / (high - low), 0, 1)
            divisors = (1 / (kept + (1 - kept) / factor)).astype(np.float32)
        elif kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(kind))
            writer.add_rope_scaling_factor(factor := rope.pop("factor"))
            writer.add_rope_scaling_orig_ctx_len(original)
            if kind == "yarn":
                writer.add_rope_scaling_yarn_beta_fast(rope.pop("beta_fast", 32.0))
                writer.add_rope_scaling_yarn_beta_slow(rope.pop("beta_slow", 1.0))
                if "attention_factor" in rope:  # it replaces the usual magnitude, whereas GGUF's key multiplies it
                    writer.add_rope_scaling_attn_factors(rope.pop("attention_factor") / (1 + 0.1 * math.log(factor)))
        elif kind != "default":
            raise ModelError(f"RoPE scaling of type {kind!r} is not supported")
        if unknown := [key for key, value in rope.items() if (key, value) != ("truncate", True)]:
            raise ModelError(f"the RoPE setting {unknown[0]} is not supported")
        return divisors

    def write_text(self, writer: GGUFWriter) -> None:
        ids = write_vocabulary(writer, self._json("tokenizer.json", required=True), self.config["vocab_size"])
        settings, generation = self._json("tokenizer_config.json"), self._json("generation_config.json")

        def declared(kind: str) -> list[int]:
            token = settings.get(f"{kind}_token")
            found = [ids.get(token["content"] if isinstance(token, dict) else token or "")]
            for source in (generation, self.config):
                value = source.get(f"{kind}_token_id")
                found += value if isinstance(value, list) else [value]
            return [index for index in dict.fromkeys(found) if index is not None and 0 <= index < len(ids)]

        if starts := declared("bos"):
            writer.add_bos_token_id(starts[0])
        if ends := declared("eos"):
            writer.add_eos_token_id(ends[0])
            writer.add_array(END_TOKENS_KEY, ends)
        separate = self.folder / "chat_template.jinja"
        if template := separate.read_text("utf-8-sig") if separate.exists() else settings.get("chat_template"):
            writer.add_chat_template(template)
        for name, add in {
            "temperature": writer.add_sampling_temp,
            "top_k": writer.add_sampling_top_k,
            "top_p": writer.add_sampling_top_p,
            "min_p": writer.add_sampling_min_p,
            "repetition_penalty": writer.add_sampling_penalty_repeat,
        }.items():
            if generation.get(name) is not None:
                add(generation[name])
