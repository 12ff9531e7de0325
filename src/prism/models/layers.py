"""The layers that architectures share. Each reads its settings and weights from the file, and adds steps to a plan."""

import math
from dataclasses import dataclass

import numpy as np

from prism.errors import ModelError
from prism.kernels.matrix import Matrix
from prism.kernels.plan import Activations, Heads, Plan, Rotary, Vector
from prism.weights.file import ModelFile

MAX_HEAD_SIZE = 1024
MAX_GROUP = 256


@dataclass(frozen=True)
class Settings:
    """An architecture's own metadata keys."""

    file: ModelFile
    prefix: str

    def count(self, key: str, default: int | None = None) -> int:
        if (value := self.file.value(f"{self.prefix}.{key}", int, default)) < 1:
            raise ModelError(f"metadata key {self.prefix}.{key} is {value}, but must be positive")
        return value

    def amount(self, key: str, default: float | None = None) -> float:
        if (value := self.file.value(f"{self.prefix}.{key}", float, default)) <= 0:
            raise ModelError(f"metadata key {self.prefix}.{key} is {value}, but must be positive")
        return value


def _yarn_kept(settings: Settings, base: float, size: int) -> Vector:
    """For each pair, the share of its frequency that YaRN leaves unscaled."""
    original = settings.count("rope.scaling.original_context_length", settings.count("context_length"))

    def pair_turning(turns: float) -> float:
        return size * math.log(original / (2 * math.pi * turns)) / (2 * math.log(base))

    low = max(0, math.floor(pair_turning(settings.amount("rope.scaling.yarn_beta_fast", 32))))
    high = min(size - 1, math.ceil(pair_turning(settings.amount("rope.scaling.yarn_beta_slow", 1))))
    return np.asarray(1 - np.clip((np.arange(size // 2) - low) / max(0.001, high - low), 0, 1))


def _rotary(settings: Settings, head_size: int, neighbours: bool) -> Rotary:
    file, prefix = settings.file, settings.prefix
    size, base = settings.count("rope.dimension_count", head_size), settings.amount("rope.freq_base", 10000)
    if size % 2 or size > head_size or base <= 1:
        raise ModelError(f"RoPE with base {base} cannot rotate {size} of a head's {head_size} dimensions")
    frequencies = base ** -(np.arange(0, size, 2) / size)
    if (divisors := file.optional_vector("rope_freqs.weight", size // 2)) is not None:
        frequencies /= divisors
    kind = file.value(f"{prefix}.rope.scaling.type", str, "linear")
    factor = file.get(f"{prefix}.rope.scaling.factor", float) or file.get(f"{prefix}.rope.scale_linear", float) or 1
    magnitude = settings.amount("rope.scaling.attn_factor", 1)
    if kind not in ("none", "linear", "yarn") or factor < 0:
        raise ModelError(f"RoPE scaling of type {kind!r} and factor {factor} is not supported")
    if kind == "linear":
        frequencies /= factor
    elif kind == "yarn":
        kept = _yarn_kept(settings, base, size)
        frequencies *= kept + (1 - kept) / factor
        magnitude *= 1 + 0.1 * math.log(max(factor, 1))
    return Rotary(frequencies, magnitude, neighbours)


class Decoder:
    """A decoder-only transformer being described. Tensor names are GGUF's."""

    def __init__(self, settings: Settings, *, rotate_neighbours: bool = False) -> None:
        self.plan, self._file = Plan(), settings.file
        self.layers = settings.count("block_count")
        self.width = settings.count("embedding_length")
        self.hidden = settings.count("feed_forward_length")
        self.epsilon = settings.amount("attention.layer_norm_rms_epsilon")
        queries = settings.count("attention.head_count")
        size = settings.count("attention.key_length", self.width // queries)
        self.heads = heads = Heads(queries, settings.count("attention.head_count_kv", queries), size)
        if queries % heads.keys or heads.group > MAX_GROUP or size > MAX_HEAD_SIZE:
            raise ModelError(f"{queries} heads of size {size} over {heads.keys} KV heads are not supported")
        if settings.count("attention.value_length", size) != size:
            raise ModelError("values of another size than keys are not supported")
        self.rotary = _rotary(settings, size, rotate_neighbours)
        vocabulary = len(self._file.value("tokenizer.ggml.tokens", list))
        self.embeddings = self._file.matrix("token_embd.weight", vocabulary, self.width)

    def _weights(self, name: str, rows: int, columns: int) -> tuple[Matrix, Vector | None]:
        return self._file.matrix(f"{name}.weight", rows, columns), self._file.optional_vector(f"{name}.bias", rows)

    def embed(self) -> Activations:
        return self.plan.embed(self.embeddings)

    def norm(self, name: str, x: Activations) -> Activations:
        return self.plan.rms_norm(x, self._file.vector(f"{name}.weight", x.width), self.epsilon)

    def linear(self, name: str, x: Activations, rows: int, plus: Activations | None = None) -> Activations:
        matrix, bias = self._weights(name, rows, x.width)
        return self.plan.product(matrix, x, bias, plus)

    def _queries_keys_values(self, block: str, x: Activations) -> list[Activations]:
        sizes = [count * self.heads.size for count in (self.heads.queries, self.heads.keys, self.heads.keys)]
        if f"{block}.attn_qkv.weight" not in self._file.tensors:
            return [self.linear(f"{block}.attn_{name}", x, rows) for name, rows in zip("qkv", sizes, strict=True)]
        fused, bias = self._weights(f"{block}.attn_qkv", sum(sizes), x.width)
        return [
            self.plan.product(fused.part(first, rows), x, None if bias is None else bias[first : first + rows])
            for first, rows in zip((0, sizes[0], sizes[0] + sizes[1]), sizes, strict=True)
        ]

    def attention(self, block: str, x: Activations, *, plus: Activations, norm_heads: bool = False) -> Activations:
        q, k, v = self._queries_keys_values(block, x)
        norms = None
        if norm_heads:
            q_norm, k_norm = (self._file.vector(f"{block}.attn_{name}_norm.weight", self.heads.size) for name in "qk")
            norms = q_norm, k_norm
        mixed = self.plan.attend((q, k, v), self.heads, self.rotary, norms, self.epsilon)
        return self.linear(f"{block}.attn_output", mixed, self.width, plus)

    def feed_forward(self, block: str, x: Activations, *, plus: Activations) -> Activations:
        gate, up = self.linear(f"{block}.ffn_gate", x, self.hidden), self.linear(f"{block}.ffn_up", x, self.hidden)
        return self.linear(f"{block}.ffn_down", self.plan.swiglu(gate, up), self.width, plus)

    def logits(self, x: Activations) -> Plan:
        x = self.norm("output_norm", self.plan.last(x))
        if "output.weight" in self._file.tensors:
            self.linear("output", x, self.embeddings.rows)
        else:
            self.plan.product(self.embeddings, x)
        return self.plan
