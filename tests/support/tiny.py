"""Small GGUF models, written without Prism's converter."""

from dataclasses import dataclass, field

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter, TokenType, quants

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
SPELLING = {byte: chr(byte) for byte in PRINTABLE}
SPELLING |= {byte: chr(256 + rank) for rank, byte in enumerate(sorted(set(range(256)) - set(PRINTABLE)))}
MARKERS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]
START, END, THINK, END_THINK = range(256, 260)
TOKENS = [SPELLING[byte] for byte in range(256)] + MARKERS + ["ĠĠ"]
TYPES = [TokenType.NORMAL] * 256 + [TokenType.CONTROL] * 2 + [TokenType.USER_DEFINED] * 2 + [TokenType.NORMAL]
PACKED = {"Q1_0": (41, 1, 128), "Q2_0": (42, 2, 64), "Q2_0_g128": (42, 2, 128), "PQ2_0": (142, 2, 128)}
KINDS = [*PACKED, "PTQ1_0", "Q8_0", "F16", "BF16", "F32"]
# The gguf package cannot make all of these, so their blocks are random but for the half floats at these bytes.
RANDOM = {"Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2]}
RANDOM |= {"Q5_K": [0, 2], "Q6_K": [208], "IQ4_NL": [0], "IQ4_XS": [0], "TQ1_0": [52], "TQ2_0": [64]}
RANDOM |= {kind: [0] for kind in ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "MXFP4")}


def set_scales(blocks, kind, at, scales):
    """Two types keep their scale in a way of their own."""
    halves = scales.astype("<f2")
    if kind == "MXFP4":
        blocks[..., :1] = np.rint(np.log2(scales)) + 128
    elif kind == "IQ1_M":
        nibbles = halves.view("<u2") >> np.arange(0, 16, 4) & 15
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4
    else:
        blocks[..., at : at + 2] = halves.view(np.uint8)


def _random_blocks(weights, kind):
    number, random = GGMLQuantizationType[kind], np.random.RandomState(int(abs(weights.flat[0]) * 1e9) % 2**32)
    count, size = GGML_QUANT_SIZES[number]
    blocks = random.randint(0, 256, (len(weights), weights.shape[1] // count, size), np.uint8)
    halves = random.uniform(0.5, 1, (len(RANDOM[kind]), *blocks.shape[:2], 1))
    for _ in range(2):  # the second time, with scales that give rows the size of those in `weights`
        for at, half in zip(RANDOM[kind], halves, strict=True):
            set_scales(blocks, kind, at, half)
        stored = quants.dequantize(blocks.reshape(len(weights), -1), number)
        halves *= np.sqrt((weights**2).mean(1) / (np.float64(stored) ** 2).mean(1))[:, None, None]
    return blocks.reshape(len(weights), -1).view(np.int8), int(number), stored


def _base_three(weights):
    groups = weights.reshape(len(weights), -1, 128)
    scales = np.abs(groups).max(-1, keepdims=True).astype("<f2")
    levels = np.where(np.abs(groups) > scales / 4, np.sign(groups), 0).astype(int)
    runs = np.split(np.pad(levels + 1, ((0, 0), (0, 0), (0, 2))), [80, 120], -1)
    numbers = np.concatenate([3 ** np.arange(4, -1, -1) @ run.reshape(*run.shape[:2], 5, -1) for run in runs], -1)
    data = np.concatenate([(-(-numbers * 256 // 243)).astype(np.uint8), scales.view(np.uint8)], -1)
    return data.reshape(len(weights), -1).view(np.int8), 143, (levels * np.float32(scales)).reshape(weights.shape)


def encode(weights, kind):
    """The bytes of a matrix as rows, its type id, and the weights that those bytes stand for."""
    if kind in RANDOM:
        return _random_blocks(weights, kind)
    if kind == "PTQ1_0":
        return _base_three(weights)
    if kind not in PACKED:
        data = quants.quantize(weights.astype(np.float32), GGMLQuantizationType[kind])
        return data.view(np.int8), int(GGMLQuantizationType[kind]), quants.dequantize(data, GGMLQuantizationType[kind])
    number, bits, group = PACKED[kind]
    groups = weights.reshape(len(weights), -1, group)
    scales = (np.abs(groups).mean(-1, keepdims=True) + 1e-7).astype("<f2")
    levels = np.where(groups >= 0, 1, -1) if bits == 1 else np.clip(np.rint(groups / scales), -1, 2).astype(int)
    codes = (levels + 1) // 2 if bits == 1 else levels + 1
    packed = (codes.reshape(*codes.shape[:2], -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)
    data = np.concatenate([scales.view(np.uint8), packed], -1).reshape(len(weights), -1)
    return data.view(np.int8), number, (levels * scales.astype(np.float32)).reshape(weights.shape)


def add_metadata(writer, metadata):
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, str: writer.add_string}
    for key, value in metadata.items():
        if value is not None:
            adders.get(type(value), writer.add_array)(key, value)


@dataclass
class Tiny:
    """A random model. Edit `tensors` and `metadata`, then `write` it."""

    architecture: str = "qwen3"
    kind: str = "F32"
    layers: int = 2
    width: int = 128
    hidden: int = 256
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 32
    context: int = 8192
    template: str | None = CHATML
    seed: int = 0
    tokens: list = field(default_factory=TOKENS.copy)
    types: list = field(default_factory=TYPES.copy)

    def __post_init__(self):
        random, width = np.random.RandomState(self.seed), self.width
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        block = {"attn_norm": [width], "attn_q": [queries, width], "attn_k": [keys, width], "attn_v": [keys, width]}
        block |= {"attn_output": [width, queries], "ffn_norm": [width], "ffn_down": [width, self.hidden]}
        block |= {"ffn_gate": [self.hidden, width], "ffn_up": [self.hidden, width]}
        if self.architecture == "qwen3":
            block |= {"attn_q_norm": [self.head_size], "attn_k_norm": [self.head_size]}
        shapes = {"token_embd": [len(self.tokens), width], "output_norm": [width], "output": [len(self.tokens), width]}
        shapes |= {f"blk.{layer}.{name}": shape for layer in range(self.layers) for name, shape in block.items()}
        self.tensors = {
            f"{name}.weight": random.randn(*shape) / shape[1] ** 0.5 if shape[1:] else random.uniform(0.5, 1.5, shape)
            for name, shape in shapes.items()
        }
        self.tensors["token_embd.weight"] *= width**0.5
        # Replies are mostly lower-case letters, so that they tokenize again as they were made.
        self.tensors["output.weight"] *= np.where(np.isin(np.arange(len(self.tokens)), range(97, 123)), 6, 0.01)[
            :, None
        ]
        own = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": width,
            "feed_forward_length": self.hidden,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": 10000.0,
        }
        self.metadata = {f"{self.architecture}.{key}": value for key, value in own.items()} | {
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "qwen2",
            "tokenizer.ggml.tokens": self.tokens,
            "tokenizer.ggml.token_type": [int(kind) for kind in self.types],
            "tokenizer.ggml.merges": ["Ġ Ġ"],
            "tokenizer.ggml.eos_token_id": self.tokens.index("<|im_end|>"),
            "tokenizer.chat_template": self.template,
        }

    def write(self, path):
        """Afterwards `stored` has the weights as the file holds them."""
        writer, self.stored = GGUFWriter(path, self.architecture), {}
        add_metadata(writer, self.metadata)
        for name, tensor in self.tensors.items():
            if tensor.ndim == 1:
                writer.add_tensor(name, tensor.astype(np.float32))
                self.stored[name] = tensor
            else:
                data, number, self.stored[name] = encode(tensor, self.kind)
                writer.add_tensor(name, data, raw_shape=tensor.shape, raw_dtype=number)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def scripted(pieces, **options):
    """A model that answers anything with these pieces (text, bytes or marker ids), a token for each, and then stops."""
    texts = [piece.encode() if isinstance(piece, str) else piece for piece in pieces if not isinstance(piece, int)]
    spelled = ["".join(SPELLING[byte] for byte in text) for text in texts]
    size = -(-(len(pieces) + 1) // 32) * 32
    model = Tiny(
        layers=1, width=size, tokens=spelled + TOKENS, types=[TokenType.NORMAL] * len(texts) + TYPES, **options
    )
    numbers = iter(range(len(texts)))
    ids = [len(texts) + piece if isinstance(piece, int) else next(numbers) for piece in [*pieces, END]]
    for name, tensor in model.tensors.items():
        tensor[:] = "norm" in name
    model.tensors["token_embd.weight"][:, 0] = 1
    model.tensors["token_embd.weight"][ids[:-1]] = np.eye(size)[1 : len(ids)]
    model.tensors["output.weight"][ids, range(len(ids))] = 10
    return model
