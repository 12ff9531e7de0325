"""Mean KL divergence from float32, for Prism and llama.cpp on the same file: python -m bench.accuracy

It needs the `reference` extra, and 16 GB of memory.
"""

import functools
import inspect
import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import cyclopts
import ml_dtypes
import numpy as np
from gguf import GGUFReader

from bench import llama_cpp
from bench.tables import heading, row
from prism.kernels.cpu.program import CHUNK
from prism.weights.locate import locate
from tests.support.reference import load, log_softmax
from tests.support.texts import CONVERSATION

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS")
TYPES += ("MXFP4", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S", "Q1_0", "Q2_0", "TQ2_0")
_NEED_IMPORTANCE = ("IQ3_XXS", "IQ2", "IQ1")

Rounding = Callable[[np.ndarray], np.ndarray]


def _scales(groups: np.ndarray) -> np.ndarray:
    """Mean magnitudes that both bfloat16 and half floats hold exactly."""
    return np.abs(groups).mean(-1, keepdims=True).clip(2**-14).astype(ml_dtypes.bfloat16).astype(np.float32)


def one_bit(weights: np.ndarray) -> np.ndarray:
    groups = weights.reshape(-1, 128)
    return np.copysign(_scales(groups), groups).reshape(weights.shape)


def ternary(weights: np.ndarray) -> np.ndarray:
    groups = weights.reshape(-1, 256)  # TQ2_0 has no smaller group
    scales = _scales(groups)
    return (np.rint(groups / scales).clip(-1, 1) * scales).reshape(weights.shape)


# These types lose so much that only float32 arithmetic on the same rounded weights shows the kernels' own error.
ROUNDINGS: dict[str, Rounding] = {"Q1_0": one_bit, "Q2_0": ternary, "TQ2_0": ternary}


def float32_logits(model: str, tokens: list[int], rounding: Rounding | None) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        for weights in loaded.parameters():
            if rounding and weights.ndim == 2:
                weights.copy_(torch.from_numpy(rounding(weights.numpy())))
        return loaded(torch.tensor([tokens])).logits[0].numpy()


def our_logits(path: Path, tokens: list[int], narrow_cache: bool) -> np.ndarray:
    sequence = load(path, context=len(tokens), int8_cache=narrow_cache)
    starts = range(0, len(tokens), CHUNK)
    return np.concatenate([sequence.check(tokens[at : at + CHUNK], at, lambda: 2).copy() for at in starts])


def peer_logits(path: Path, tokens: list[int]) -> np.ndarray:
    model = llama_cpp.bindings().Llama(str(path), n_ctx=len(tokens), logits_all=True, verbose=False)
    model.eval(tokens)
    return np.array(model.scores[: len(tokens)])


def divergence(reference: np.ndarray, logits: np.ndarray) -> float:
    expected = log_softmax(reference)
    return float((np.exp(expected) * (expected - log_softmax(logits))).sum(-1).mean())


def quantised(source: Path, kind: str, target: Path, *options: object) -> Path:
    command = [llama_cpp.tool("llama-quantize"), *options, source, target, kind]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return target


def _rounded(source: Path, rounding: Rounding, target: Path) -> Path:
    for tensor in GGUFReader(shutil.copyfile(source, target), "r+").tensors:
        if len(tensor.shape) == 2:
            weights = tensor.data.view(ml_dtypes.bfloat16)
            weights[:] = rounding(weights.astype(np.float32))
    return target


def _importance(model: Path, target: Path) -> Path:
    """The importance of each column, which the smallest types need, from other text than is scored."""
    if not target.exists():
        options = "-m", model, "-f", inspect.getfile(tempfile), "-o", target, "--chunks", "1"
        subprocess.run([llama_cpp.tool("llama-imatrix"), *options], check=True, capture_output=True)
    return target


def model_in(kind: str, model: str, scratch: Path) -> Path:
    """Q8_0 is Prism's own conversion. Other types are made from BF16 by llama.cpp's quantiser."""
    eight_bits = locate(model, None, lambda _: None)
    if kind == "Q8_0":
        return eight_bits
    source = locate(model, None, lambda _: None, "BF16")
    target = scratch / "model.gguf"
    if kind in ROUNDINGS:
        return quantised(_rounded(source, ROUNDINGS[kind], scratch / "rounded.gguf"), kind, target, "--pure")
    if kind == "MXFP4":
        return quantised(source, "MXFP4_MOE", target, "--pure")
    if kind.startswith(_NEED_IMPORTANCE):
        return quantised(source, kind, target, "--imatrix", _importance(eight_bits, scratch / "importance.gguf"))
    return quantised(source, kind, target)


def main(*types: str, model: str = MODEL, tokens: int = 1024, narrow_cache: bool = False) -> None:
    """Print a row for each type. The IQ types take many minutes each to make."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    chat = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(chat + inspect.getdoc(inspect) + inspect.getsource(json.decoder))["input_ids"][:tokens]
    reference = functools.cache(functools.partial(float32_logits, model, ids))
    heading("Type", "Prism", "llama.cpp", "Ratio")
    with tempfile.TemporaryDirectory() as scratch:
        for kind in types or TYPES:
            expected = reference(ROUNDINGS.get(kind))
            path = model_in(kind, model, Path(scratch))
            ours = divergence(expected, our_logits(path, ids, narrow_cache))
            theirs = divergence(expected, peer_logits(path, ids))
            row(kind, f"{ours:.3g}", f"{theirs:.3g}", f"{ours / theirs:.2f}")


if __name__ == "__main__":
    cyclopts.run(main)
