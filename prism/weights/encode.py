"""The types that conversion writes."""

from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, quants
from numpy.typing import NDArray

from prism.errors import ModelError
from prism.options.supervisor import Quant
from prism.weights.formats import FORMATS

TYPE_IDS = {"F32": 0, "Q4_0": 2, "Q8_0": 8, "BF16": 30, "Q1_0": 41, "Q2_0": 42}
FILE_TYPES = {"Q4_0": 2, "Q8_0": 7, "BF16": 32, "Q1_0": 40, "Q2_0": 41}
_ROWS_AT_ONCE = 1024
_ALWAYS_FLOAT = ("ffn_gate_inp", "ssm_conv1d")


def stored_type(name: str, shape: tuple[int, ...], quant: Quant) -> str:
    """The type that a tensor gets in a file of type `quant`. `name` is GGUF's, without its block."""
    if len(shape) == 1 or name.startswith(_ALWAYS_FLOAT):
        return "F32"
    if quant in ("Q1_0", "Q2_0") and name.startswith(("ssm_alpha", "ssm_beta")):  # small, and not always low-bit
        return "F32"
    chosen = "Q8_0" if quant == "Q4_0" and name.startswith(("token_embd", "output.")) else quant
    return "F32" if shape[-1] % FORMATS[TYPE_IDS[chosen]].block_weights else chosen


def _exact_levels(rows: NDArray[np.float32], kind: str) -> NDArray[np.uint8] | None:
    """Q1_0 or Q2_0 blocks, if they hold the weights exactly."""
    groups = rows.reshape(-1, FORMATS[TYPE_IDS[kind]].block_weights)
    bits = int(kind[1])
    with np.errstate(over="ignore", invalid="ignore"):
        scales = np.abs(groups).max(1, keepdims=True).astype("<f2")
        levels = np.where(groups >= 0, 1, -1).astype(np.int8) if bits == 1 else np.sign(groups).astype(np.int8)
        if not np.array_equal(levels * scales.astype(np.float32), groups):
            return None
    codes = (levels + 1).astype(np.uint8) >> (2 - bits)
    packed = (codes.reshape(len(groups), -1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8)).sum(2, np.uint8)
    return np.concatenate([scales.view(np.uint8), packed], 1)


def encode(name: str, tensor: NDArray[Any], kind: str) -> NDArray[np.uint8]:
    """A tensor's bytes in the type `kind`. Raises `ModelError` if a low-bit type cannot hold it exactly."""
    pieces = []
    matrix = tensor.reshape(-1, tensor.shape[-1])
    for first in range(0, len(matrix), _ROWS_AT_ONCE):
        rows = matrix[first : first + _ROWS_AT_ONCE].astype(np.float32, order="C")
        if not np.isfinite(rows).all():
            raise ModelError(f"tensor {name} holds values that are not finite")
        if kind in ("Q1_0", "Q2_0"):
            data = _exact_levels(rows, kind)
        else:
            data = quants.quantize(rows, GGMLQuantizationType[kind])
        if data is None:
            raise ModelError(f"{kind} cannot hold tensor {name} without loss; choose BF16, Q8_0 or Q4_0")
        pieces.append(data.view(np.uint8).ravel())
    return np.concatenate(pieces)
