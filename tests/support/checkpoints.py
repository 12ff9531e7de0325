"""Small random Hugging Face checkpoints. `tests/models/make_fixtures.py` runs the same ones through transformers."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.support.tiny import CHATML, MARKERS, TOKENS

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = np.random.RandomState(1).randint(0, 256, 150).tolist()
POSITIONS = [0, 1, 63, 64, 100, 149]

_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_BASE = {"num_hidden_layers": 2, "max_position_embeddings": 256, "rope_theta": 10000.0, "rms_norm_eps": 1e-5}
_BASE |= {"vocab_size": 270, "num_attention_heads": 6, "num_key_value_heads": 2, "tie_word_embeddings": False}
# Rows that are no multiple of 32 stay float32 in conversion, which makes for a sharp comparison.
_FLOAT = _BASE | {"hidden_size": 72, "intermediate_size": 100, "head_dim": 12}
_QUANTISED = _BASE | {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16}
CONFIGS = {
    "llama": _FLOAT | {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama-3": _FLOAT | {"model_type": "llama", "rope_scaling": {"rope_type": "llama3", **_LLAMA3}},
    "llama-linear": _FLOAT | {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 2.0}},
    "qwen2": _FLOAT | {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3-yarn": _FLOAT | {"model_type": "qwen3", "head_dim": 20, "rope_scaling": _YARN},
    "qwen3-yarn-tuned": _FLOAT
    | {"model_type": "qwen3", "rope_scaling": _YARN | {"beta_fast": 4, "beta_slow": 0.5, "attention_factor": 1.3}},
    "llama-q8": _QUANTISED | {"model_type": "llama"},
    "qwen2-q8": _QUANTISED | {"model_type": "qwen2"},
    "qwen3-q8": _QUANTISED | {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
}


def _shapes(config):
    width, hidden, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
    mlp = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    block = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    for part, matrices in (("self_attn", attention), ("mlp", mlp)):
        for name, shape in matrices.items():
            block[f"{part}.{name}_proj.weight"] = shape
            if config.get("mlp_bias") or (config["model_type"] == "qwen2" and name in ("q", "k", "v")):
                block[f"{part}.{name}_proj.bias"] = shape[:1]
    if config["model_type"] == "qwen3":
        block |= {"self_attn.q_norm.weight": (size,), "self_attn.k_norm.weight": (size,)}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head.weight": (config["vocab_size"], width)}
    layers = range(config["num_hidden_layers"])
    return shapes | {f"model.layers.{layer}.{name}": shape for layer in layers for name, shape in block.items()}


def write_checkpoint(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.RandomState(0)
    tensors = {
        name: random.uniform(0.5, 1.5, shape) if "norm" in name else random.randn(*shape) / shape[-1] ** 0.5
        for name, shape in _shapes(config).items()
    }
    tensors = {name: tensor.astype(np.float32).astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tokenizer = {
        "added_tokens": [{"id": TOKENS.index(text), "content": text, "special": "|" in text} for text in MARKERS],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        "model": {"type": "BPE", "vocab": {text: index for index, text in enumerate(TOKENS)}, "merges": [["Ġ", "Ġ"]]},
    }
    settings = {"eos_token": "<|im_end|>", "chat_template": CHATML}
    for name, content in {"config": config, "tokenizer": tokenizer, "tokenizer_config": settings}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
