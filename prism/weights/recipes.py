"""What conversion does for each family of checkpoints: its own metadata, and its changes to tensors."""

import math
from typing import Any, ClassVar

import numpy as np
from gguf import GGUFWriter
from numpy.typing import NDArray
from typing_extensions import override

from prism.errors import ModelError
from prism.weights.rope import write_rope

Array = NDArray[Any]

_UNSUPPORTED = (
    *("quantization_config", "quantization", "compression_config"),
    *("attn_logit_softcapping", "mlp_only_layers", "transformers_weights"),
)


class Recipe:
    """Qwen 2, and what the others start from."""

    defaults: ClassVar[dict[str, Any]] = {}
    """What transformers assumes where `config.json` is silent."""
    activation = "silu"
    """The only `hidden_act` that is accepted."""
    predicts = False
    """Whether a multi-token prediction block is kept."""
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")
    """The entries of `layer_types` that are accepted."""
    layer_overrides: tuple[str, ...] = ()
    """What `per_layer_config` may set."""

    def __init__(self, architecture: str, config: dict[str, Any]) -> None:
        self.architecture = architecture
        self.config = self.defaults | config
        self.layers: int = self.config["num_hidden_layers"]
        self.heads: int = self.config["num_attention_heads"]
        self.head_size: int = self.config.get("head_dim") or self.config["hidden_size"] // self.heads
        self._check_config()
        self._check_layers()

    def _check_config(self) -> None:
        activation = self.config.get("hidden_activation") or self.config.get("hidden_act") or self.activation
        if activation != self.activation:
            raise ModelError(f"hidden_act {activation!r} is not supported")
        for key in _UNSUPPORTED:
            if self.config.get(key):
                raise ModelError(f"a checkpoint with {key} is not supported")
        for name in self.config.get("architectures") or []:
            _, has_task, task = name.rpartition("For")
            if has_task and task not in ("CausalLM", "ConditionalGeneration"):
                raise ModelError(f"it is a {name[:80]}, and only models that generate text are supported")
        if self.config.get("is_causal") is False:
            raise ModelError("attention that is not causal is not supported")
        if self.config.get("decoder_sparse_step", 1) != 1 or not self.config.get("norm_topk_prob", True):
            raise ModelError("experts need a decoder_sparse_step of 1 and norm_topk_prob, as GGUF can say nothing else")

    def _check_layers(self) -> None:
        for kind in self.config.get("layer_types") or []:
            if kind not in self.layer_types:
                raise ModelError(f"the layer type {kind!r} is not supported")
        for overrides in (self.config.get("per_layer_config") or {}).values():
            for key in overrides:
                if key not in self.layer_overrides:
                    raise ModelError(f"{key} in per_layer_config is not supported")

    def _rope(self) -> dict[str, Any]:
        config = self.config
        older = {
            "rope_theta": config.get("rope_theta", 10000.0),
            "partial_rotary_factor": config.get("partial_rotary_factor"),
        }
        rope = older | dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
        original = config.get("original_max_position_embeddings")
        if original:  # in transformers, this key comes first
            rope["original_max_position_embeddings"] = original
        return rope

    def write(self, writer: GGUFWriter, *, predicts: bool) -> Array | None:
        """Write the architecture's metadata, and give the `rope_freqs` tensor if it needs one."""
        config = self.config
        self.blocks = self.layers + 1 if predicts else self.layers
        writer.add_block_count(self.blocks)
        if predicts:
            writer.add_nextn_predict_layers(1)
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_head_count(self.heads)
        writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
        if self.architecture.endswith("moe") or config.get("enable_moe_block"):
            writer.add_expert_count(config.get("num_experts") or config["num_local_experts"])
            writer.add_expert_used_count(config.get("top_k_experts") or config["num_experts_per_tok"])
            writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
        return self._write_layers(writer)

    def _write_layers(self, writer: GGUFWriter) -> Array | None:
        config = self.config
        writer.add_feed_forward_length(config.get("intermediate_size") or config["moe_intermediate_size"])
        writer.add_head_count_kv(config.get("num_key_value_heads") or self.heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        window = config.get("sliding_window", 4096)
        if config.get("use_sliding_window") and window:
            writer.add_sliding_window(window)
        return write_rope(writer, self._rope(), self.head_size, config["max_position_embeddings"])

    def changed(self, name: str, tensor: Array) -> Array:
        """A tensor as GGUF keeps it. `name` is GGUF's, without its block."""
        return tensor


class Llama(Recipe):
    """Llama, whose query and key rows are reordered for GGUF's rotary pairs."""

    @override
    def changed(self, name: str, tensor: Array) -> Array:
        if not name.startswith(("attn_q.", "attn_k.")):
            return tensor
        # GGUF's llama rotates neighbours, where transformers pairs each dimension with the one half a head on.
        return tensor.reshape(-1, 2, self.head_size // 2, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)


class Qwen3(Recipe):
    """Qwen 3, whose head size does not follow from its width."""

    defaults: ClassVar[dict[str, Any]] = {"head_dim": 128}


class Qwen3Experts(Recipe):
    """Qwen 3's mixture of experts."""

    defaults: ClassVar[dict[str, Any]] = {"norm_topk_prob": False}


class Qwen35(Recipe):
    """Qwen 3.5, whose V heads are reordered, and whose norms are stored less one."""

    defaults: ClassVar[dict[str, Any]] = {"partial_rotary_factor": 0.25, "head_dim": 256}
    predicts = True
    layer_types = ("full_attention", "linear_attention")

    def _write_layers(self, writer: GGUFWriter) -> Array | None:
        config = self.config
        size = self.config["linear_key_head_dim"]
        if config["linear_value_head_dim"] != size:
            raise ModelError("linear attention with keys and values of different sizes is not supported")
        writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
        writer.add_ssm_state_size(size)
        writer.add_ssm_group_count(config["linear_num_key_heads"])
        writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
        writer.add_ssm_inner_size(size * config["linear_num_value_heads"])
        writer.add_full_attention_interval(config.get("full_attention_interval", 4))
        kinds = config.get("layer_types")
        if kinds:
            kinds = [*kinds, "full_attention"][: self.blocks]
            writer.add_array(
                f"{self.architecture}.attention.recurrent_layers", [kind == "linear_attention" for kind in kinds]
            )
        if self.architecture.endswith("moe"):
            writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])
        writer.add_rope_dimension_sections([*super()._rope().get("mrope_section", [11, 11, 10]), 0])
        return super()._write_layers(writer)

    def _rope(self) -> dict[str, Any]:
        return {key: value for key, value in super()._rope().items() if not key.startswith("mrope_")}

    def _tiled(self, tensor: Array, axis: int = 0) -> Array:
        """V heads from transformers' order, which groups those of a K head, to GGUF's, which takes K heads in turn."""
        keys = self.config["linear_num_key_heads"]
        values = self.config["linear_num_value_heads"]
        order = np.arange(tensor.shape[axis]).reshape(keys, values // keys, -1).swapaxes(0, 1).ravel()
        return tensor.take(order, axis)

    @override
    def changed(self, name: str, tensor: Array) -> Array:
        if name.startswith(("attn_qkv.", "ssm_conv1d.")):
            values = 2 * self.config["linear_num_key_heads"] * self.config["linear_key_head_dim"]
            return np.concatenate([tensor[:values], self._tiled(tensor[values:])])
        if name == "ssm_a":
            return self._tiled(-np.exp(tensor.astype(np.float32)))
        if name.startswith(("attn_gate.", "ssm_alpha.", "ssm_beta.", "ssm_dt.")):
            return self._tiled(tensor)
        if name.startswith("ssm_out."):
            return self._tiled(tensor, axis=1)
        if name.endswith("norm.weight") and name != "ssm_norm.weight":
            return tensor.astype(np.float32) + 1
        return tensor


class Gemma3(Recipe):
    """Gemma 3, which has sliding windows, and whose norms are stored less one."""

    activation = "gelu_pytorch_tanh"
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
    }

    @property
    def _slides(self) -> list[bool]:
        pattern = self.config.get("sliding_window_pattern", 6)
        kinds = self.config.get("layer_types")
        if kinds:
            return [kinds[layer] == "sliding_attention" for layer in range(self.layers)]
        return [(layer + 1) % pattern != 0 for layer in range(self.layers)]

    def _rope(self) -> dict[str, Any]:
        rope = super()._rope()
        return dict(rope.get("full_attention", rope))

    def _write_windows(self, writer: GGUFWriter) -> None:
        config = self.config
        sliding = super()._rope().get("sliding_attention", {"rope_theta": config.get("rope_local_base_freq", 10000.0)})
        if sliding.get("rope_type", "default") != "default" or sliding.keys() - {"rope_type", "rope_theta"}:
            raise ModelError("RoPE scaling in layers with a sliding window is not supported")
        if config.get("use_bidirectional_attention") not in (None, False, "vision"):
            raise ModelError("attention that is not causal is not supported")
        writer.add_rope_freq_base_swa(sliding["rope_theta"])
        writer.add_sliding_window(config["sliding_window"])
        writer.add_sliding_window_pattern(self._slides)
        if config.get("final_logit_softcapping"):
            writer.add_final_logit_softcapping(config["final_logit_softcapping"])

    def _write_layers(self, writer: GGUFWriter) -> Array | None:
        self._write_windows(writer)
        return super()._write_layers(writer)

    @override
    def changed(self, name: str, tensor: Array) -> Array:
        if name.endswith("norm.weight"):
            tensor = tensor.astype(np.float32) + 1
        if name != "attn_q_norm.weight":
            return tensor
        # GGUF has no key for the attention's scale, so any difference from what readers assume goes into the queries.
        assumed = self.config["hidden_size"] / self.heads if self.layers == 62 else self.head_size
        return tensor * math.sqrt(assumed / self.config["query_pre_attn_scalar"])


class Gemma4(Gemma3):
    """Gemma 4, whose shapes vary by layer, and whose tensors need no changes."""

    defaults: ClassVar[dict[str, Any]] = {
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "sliding_window": 512,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }
    layer_overrides = ("head_dim", "num_key_value_heads")  # the tensors' shapes check these for every layer

    @property
    def _slides(self) -> list[bool]:
        return [*super()._slides[:-1], False]  # transformers lets the last layer see everything, whatever is listed

    def _full_attention_overrides(self) -> dict[str, Any]:
        config = self.config
        if "per_layer_config" in config:
            by_layer = {int(layer): own for layer, own in (config["per_layer_config"] or {}).items()}  # "05" is 5
            return dict(by_layer.get(self._slides.index(False), {}))
        keys = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
        return {"head_dim": config["global_head_dim"], "num_key_value_heads": keys}

    def _write_layers(self, writer: GGUFWriter) -> Array | None:
        config = self.config
        slides = self._slides
        self._write_windows(writer)
        overrides = self._full_attention_overrides()
        size = overrides.get("head_dim") or self.head_size
        keys = config["num_key_value_heads"]
        global_keys = overrides.get("num_key_value_heads") or keys
        shared = config.get("num_kv_shared_layers", 0)
        hidden = config["intermediate_size"]
        first_wide = self.layers - shared if config.get("use_double_wide_mlp") else self.layers
        writer.add_feed_forward_length([2 * hidden if layer >= first_wide else hidden for layer in range(self.layers)])
        writer.add_head_count_kv([keys if sliding else global_keys for sliding in slides])
        writer.add_shared_kv_layers(shared)
        writer.add_embedding_length_per_layer_input(config.get("hidden_size_per_layer_input") or 0)
        for suffix, length in (("", size), ("_swa", self.head_size)):
            for key in ("attention.key_length", "attention.value_length"):
                writer.add_uint32(f"{self.architecture}.{key}{suffix}", length)
        writer.add_rope_dimension_count_swa(self.head_size)
        return write_rope(writer, self._rope(), size, config["max_position_embeddings"])

    @override
    def changed(self, name: str, tensor: Array) -> Array:
        return tensor


class Gemma4Assistant(Gemma4):
    """Gemma 4's drafter."""

    def _write_layers(self, writer: GGUFWriter) -> Array | None:
        writer.add_embedding_length_out(self.config["backbone_hidden_size"])
        writer.add_nextn_predict_layers(self.layers)
        return super()._write_layers(writer)


RECIPES: dict[str, tuple[str, type[Recipe]]] = {
    "llama": ("llama", Llama),
    "qwen2": ("qwen2", Recipe),
    "qwen3": ("qwen3", Qwen3),
    "qwen3_moe": ("qwen3moe", Qwen3Experts),
    "qwen3_5": ("qwen35", Qwen35),
    "qwen3_5_moe": ("qwen35moe", Qwen35),
    "gemma3": ("gemma3", Gemma3),
    "gemma4": ("gemma4", Gemma4),
    "gemma4_assistant": ("gemma4-assistant", Gemma4Assistant),
}
"""By `model_type`, without `_text`."""
