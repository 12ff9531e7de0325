"""Random-weight models in Bonsai's shapes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGUFWriter

from bench.llama_cpp import CACHE, source
from prism.storage import written_atomically
from prism.weights.file import ModelFile
from prism.weights.formats import FORMATS

VOCABULARY = 151_669
TYPES = {FORMATS[number].name: number for number in (41, 42, 142, 8)}
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int
    heads: int
    tied: bool
    kv_heads: int = 8
    head_size: int = 128


SHAPES = {
    "1.7B": Shape(28, 2048, 6144, 16, tied=True),
    "4B": Shape(36, 2560, 9728, 32, tied=True),
    "8B": Shape(36, 4096, 12288, 32, tied=False),
}


def _tensor_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    width, queries, keys = shape.width, shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    block = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_q_norm": (shape.head_size,),
        "attn_k_norm": (shape.head_size,),
        "attn_output": (width, queries),
        "ffn_norm": (width,),
        "ffn_gate": (shape.hidden, width),
        "ffn_up": (shape.hidden, width),
        "ffn_down": (width, shape.hidden),
    }
    tensors: dict[str, tuple[int, ...]] = {"token_embd": (VOCABULARY, width), "output_norm": (width,)}
    tensors |= {} if shape.tied else {"output": (VOCABULARY, width)}
    return tensors | {f"blk.{layer}.{name}": size for layer in range(shape.layers) for name, size in block.items()}


def _blocks(random: np.random.Generator, kind: int, rows: int, columns: int) -> np.ndarray:
    form = FORMATS[kind]
    blocks = random.integers(0, 256, (rows, columns // form.block_weights, form.block_bytes), np.uint8)
    if "Q2_0" in form.name:
        blocks &= ~((blocks & 0x55) << 1)  # ternary weights have no code 3
    size = columns**-0.5 / (74 if form.name == "Q8_0" else 1)
    blocks[..., :2] = random.uniform(0.5 * size, 1.5 * size, (*blocks.shape[:2], 1)).astype("<f2").view(np.uint8)
    return blocks.view(np.int8)


def _describe(writer: GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    with ModelFile(source() / "models/ggml-vocab-qwen2.gguf") as qwen:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_list(qwen.metadata["tokenizer.ggml.tokens"][:VOCABULARY])
        writer.add_token_types(qwen.metadata["tokenizer.ggml.token_type"][:VOCABULARY].tolist())
        writer.add_token_merges(qwen.metadata["tokenizer.ggml.merges"])
    writer.add_eos_token_id(151645)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHATML)


def random_model(size: str, quant: str) -> Path:
    path = CACHE / f"random-{size}-{quant}.gguf"
    if path.exists():
        return path
    random, kind, shapes = np.random.default_rng(0), TYPES[quant], _tensor_shapes(SHAPES[size])
    source()
    with written_atomically(path) as temporary:
        writer = GGUFWriter(temporary, "qwen3")
        _describe(writer, SHAPES[size])
        for name, shape in shapes.items():
            if len(shape) == 1:
                writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
            else:
                writer.add_tensor(f"{name}.weight", _blocks(random, kind, *shape), raw_shape=shape, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return path
