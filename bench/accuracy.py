"""Mean KL divergence from float32, for Prism and llama.cpp on the same file: python -m bench.accuracy

It needs PyTorch and transformers, and `diskcache` for llama.cpp's bindings.
"""

import inspect
import json
import os
import sys
from pathlib import Path

import cyclopts
import numpy as np

from bench import llama_cpp
from prism.weights.locate import locate
from tests.models.make_fixtures import logits as float32_logits
from tests.support.checkpoints import SMOLLM
from tests.support.reference import all_logits, load, log_softmax
from tests.support.texts import CONVERSATION


def peer_logits(path: Path, tokens: list[int]) -> np.ndarray:
    os.environ["LLAMA_CPP_LIB_PATH"] = str(llama_cpp.tool("llama-bench").parent)
    sys.path.insert(0, str(llama_cpp.source().parents[1]))
    from llama_cpp import Llama

    model = Llama(str(path), n_ctx=len(tokens), logits_all=True, verbose=False)
    model.eval(tokens)
    return np.array(model.scores[: len(tokens)])


def divergence(reference: np.ndarray, logits: np.ndarray) -> float:
    expected = log_softmax(reference)
    return float((np.exp(expected) * (expected - log_softmax(logits))).sum(-1).mean())


def main() -> None:
    from transformers import AutoTokenizer

    path, tokenizer = locate(SMOLLM, None, lambda _: None), AutoTokenizer.from_pretrained(SMOLLM)
    texts = {
        "chat": tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True, tokenize=False),
        "prose": (Path(__file__).parents[1] / "LICENSE").read_text() + inspect.getdoc(inspect),
        "code": inspect.getsource(json.decoder),
    }
    print("| Text | Tokens | Prism | llama.cpp | Ratio |\n|---|---|---|---|---|")
    for name, text in texts.items():
        tokens = tokenizer(text)["input_ids"][:1024]
        reference = float32_logits(SMOLLM, tokens)
        ours = divergence(reference, all_logits(load(path, context=1024), tokens))
        theirs = divergence(reference, peer_logits(path, tokens))
        print(f"| {name} | {len(tokens)} | {ours:.5f} | {theirs:.5f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
