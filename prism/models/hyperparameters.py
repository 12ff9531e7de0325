"""An architecture's own metadata, and the rotary embedding that it describes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from prism.errors import ModelError
from prism.kernels.operations import Rotary, Vector
from prism.weights.file import ModelFile


@dataclass(frozen=True)
class Hyperparameters:
    """The metadata keys under an architecture's name. A bad or missing value raises `ModelError`."""

    file: ModelFile
    """The model's file."""
    prefix: str
    """The architecture's name, which starts each key."""

    def _positive(self, key: str, value: Any) -> Any:
        if value <= 0:
            raise ModelError(f"metadata key {self.prefix}.{key} is {value}, but must be positive")
        return value

    def each_layer(self, key: str) -> list[int] | None:
        """The key's values, if it has one for each layer."""
        if not isinstance(self.file.metadata.get(f"{self.prefix}.{key}"), np.ndarray):
            return None
        values = self.file.value(f"{self.prefix}.{key}", np.ndarray)
        if len(values) != self.count("block_count") or values.dtype.kind == "f":
            raise ModelError(f"metadata key {self.prefix}.{key} should have a whole number for each layer")
        return list(values.tolist())

    def count(self, key: str, default: int | None = None, *, layer: int | None = None) -> int:
        """A positive whole number. With `layer`, the key may instead list a value for each layer."""
        if layer is not None:
            values = self.each_layer(key)
            if values:
                return int(self._positive(key, values[layer]))
        value = self.file.value(f"{self.prefix}.{key}", int, default)
        return int(self._positive(key, value))

    def optional_count(self, key: str) -> int:
        """A positive whole number, or zero if the key is absent."""
        return self.count(key) if self.file.get(f"{self.prefix}.{key}", int) else 0

    def amount(self, key: str, default: float | None = None) -> float:
        """A positive real number."""
        return float(self._positive(key, self.file.value(f"{self.prefix}.{key}", float, default)))

    def _yarn_kept(self, base: float, size: int) -> Vector:
        """For each pair, the share of its frequency that YaRN leaves unscaled."""
        original = self.count("rope.scaling.original_context_length", self.count("context_length"))

        def pair_turning(turns: float) -> float:
            return size * math.log(original / (2 * math.pi * turns)) / (2 * math.log(base))

        low = max(0, math.floor(pair_turning(self.amount("rope.scaling.yarn_beta_fast", 32))))
        high = min(size - 1, math.ceil(pair_turning(self.amount("rope.scaling.yarn_beta_slow", 1))))
        return np.asarray(1 - np.clip((np.arange(size // 2) - low) / max(0.001, high - low), 0, 1))

    def rotary(self, head_size: int, *, neighbours: bool = False, sliding: bool = False) -> Rotary:
        """The rotary embedding, with any scaling.

        Layers with a sliding window have keys of their own, and no scaling.
        """
        file = self.file
        prefix = self.prefix
        suffix = "_swa" if sliding else ""
        size = self.count(f"rope.dimension_count{suffix}", head_size)
        base = self.amount(f"rope.freq_base{suffix}", 10000)
        if size % 2 or size > head_size or base <= 1:
            raise ModelError(f"RoPE with base {base} cannot rotate {size} of a head's {head_size} dimensions")
        frequencies = base ** -(np.arange(0, size, 2) / size)
        if sliding:
            return Rotary(frequencies, 1, neighbours)
        divisors = file.optional_vector("rope_freqs.weight", size // 2)
        if divisors is not None:
            frequencies /= divisors
        kind = file.value(f"{prefix}.rope.scaling.type", str, "linear")
        factor = file.get(f"{prefix}.rope.scaling.factor", float) or file.get(f"{prefix}.rope.scale_linear", float) or 1
        magnitude = self.amount("rope.scaling.attn_factor", 1)
        if kind not in ("none", "linear", "yarn") or factor < 0:
            raise ModelError(f"RoPE scaling of type {kind!r} and factor {factor} is not supported")
        if kind == "linear":
            frequencies /= factor
        elif kind == "yarn":
            kept = self._yarn_kept(base, size)
            frequencies *= kept + (1 - kept) / factor
            magnitude *= 1 + 0.1 * math.log(max(factor, 1))
        return Rotary(frequencies, magnitude, neighbours)
