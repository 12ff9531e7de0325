"""Random-weight models in the shapes of published ones."""

from pathlib import Path

import numpy as np
from gguf import GGUFWriter, TokenType

from bench.llama_cpp import CACHE, source
from bench.shapes import SHAPES, Shape
from prism.storage import written_atomically
from prism.weights.file import ModelFile
from prism.weights.formats import FORMATS
from tests.support.tiny import CHATML, add_metadata, set_scales

# Each type's id, the bytes at which its blocks have half floats, and roughly the size of its levels.
TYPES = {
    "Q1_0": (41, [0], 1),
    "Q2_0": (42, [0], 1),
    "PQ2_0": (142, [0], 1),
    "PTQ1_0": (143, [26], 1),
    "TQ2_0": (35, [64], 1),
    "Q4_0": (2, [0], 5),
    "Q4_K": (12, [0, 2], 300),
    "Q5_K": (13, [0, 2], 600),
    "Q6_K": (14, [208], 1400),
    "Q8_0": (8, [0], 74),
    "IQ1_S": (19, [0], 7),
    "IQ1_M": (29, [0], 7),
    "IQ2_XXS": (16, [0], 50),
    "IQ2_XS": (17, [0], 50),
    "IQ2_S": (22, [0], 50),
    "IQ3_XXS": (18, [0], 150),
    "IQ3_S": (21, [0], 140),
    "MXFP4": (39, [0], 6),
}
_FLOAT = ("ffn_gate_inp", "ssm_conv1d", "ssm_alpha", "ssm_beta")


def _blocks(random: np.random.Generator, quant: str, shape: tuple[int, ...]) -> np.ndarray:
    number, places, level = TYPES[quant]
    form = FORMATS[number]
    blocks = np.frombuffer(random.bytes(form.size(int(np.prod(shape)))), np.uint8).reshape(-1, form.block_bytes).copy()
    if "Q2_0" in quant:
        blocks &= ~((blocks & 0x55) << 1)  # ternary weights have no code 3
    scales = random.uniform(0.5, 1.5, (len(blocks), 1)) * shape[-1] ** -0.5 / level
    if quant == "Q2_0":  # Bonsai has a scale for each 128 weights, which this type stores twice
        scales = scales[::2].repeat(2, 0)
    for at in places:
        set_scales(blocks, quant, at, scales)
    return blocks.view(np.int8)


def _mixed(shape: Shape, key: str, usual: str) -> str:
    """Q4_K_M and Q5_K_M give more bits to the output, and to two matrices in half of the layers."""
    if not key.startswith("blk."):
        return usual if key == "token_embd" and "output" in shape.tensors else "Q6_K"
    layer, layers = int(key.split(".")[1]), shape.metadata[".block_count"]
    favoured = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    return "Q6_K" if favoured and key.endswith(("attn_v", "ffn_down")) else usual


def _describe(writer: GGUFWriter, shape: Shape) -> None:
    add_metadata(writer, {shape.architecture * (key[0] == ".") + key: value for key, value in shape.metadata.items()})
    size = shape.tensors["token_embd"][0]
    with ModelFile(source() / "models/ggml-vocab-qwen2.gguf") as qwen:
        tokens, types = (list(qwen.metadata[f"tokenizer.ggml.{key}"][:size]) for key in ("tokens", "token_type"))
        writer.add_token_merges(qwen.metadata["tokenizer.ggml.merges"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens + [f"word{number}" for number in range(len(tokens), size)])
    writer.add_token_types([*map(int, types), *[int(TokenType.NORMAL)] * (size - len(types))])
    writer.add_eos_token_id(min(151645, size - 1))
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHATML)


def random_model(name: str, quant: str) -> Path:
    path = CACHE / f"random-{name.replace('/', '-')}-{quant}.gguf"
    if path.exists():
        return path
    random, shape = np.random.default_rng(0), SHAPES[name]
    source()
    with written_atomically(path) as temporary:
        _describe(writer := GGUFWriter(temporary, shape.architecture), shape)
        for key, size in shape.tensors.items():
            full = key[:-1] if key.endswith(".") else f"{key}.weight"
            if len(size) == 1:
                writer.add_tensor(full, np.full(size, -0.1 if full.endswith("ssm_a") else 1, np.float32))
            elif key.endswith(_FLOAT):
                writer.add_tensor(full, random.normal(0, size[-1] ** -0.5, size).astype(np.float32))
            else:
                kind = _mixed(shape, key, quant.removesuffix("_M")) if quant.endswith("_K_M") else quant
                writer.add_tensor(full, _blocks(random, kind, size), raw_shape=size, raw_dtype=TYPES[kind][0])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return path
