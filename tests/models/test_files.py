import numpy as np
import pytest

from prism import ModelError
from tests.support.reference import last_logits, load, numpy_logits, relative_error
from tests.support.tiny import Tiny


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"qwen3.rope.scaling.type": "longrope"}, "longrope"),
        ({"qwen3.final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"prism.hadamard.version": 7}, "prism.hadamard"),
        ({"qwen3.block_count": 3}, "blk.2.* is missing"),
        ({"qwen3.block_count": 1}, "blk.1.* has no place"),
        ({"qwen3.block_count": "two"}, "block_count should be"),
        ({"qwen3.attention.head_count": 0}, "must be positive"),
        ({"qwen3.attention.head_count_kv": 3}, "KV heads"),
        ({"qwen3.feed_forward_length": 128}, "ffn_gate.weight has the shape"),
        ({"qwen3.embedding_length": None}, "embedding_length is missing"),
        ({"qwen3.attention.causal": False}, "causal"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(metadata, words, tmp_path):
    model = Tiny()
    model.metadata |= metadata
    with pytest.raises(ModelError, match=words):
        load(model.write(tmp_path / "model.gguf"))


def test_an_unknown_architecture(tmp_path):
    with pytest.raises(ModelError, match="'mamba' is not supported"):
        load(Tiny("mamba").write(tmp_path / "model.gguf"))


def test_fused_projections_with_biases_and_tied_embeddings(tmp_path):
    model, tokens = Tiny("qwen2", layers=1), list(range(40))
    del model.tensors["output.weight"]
    for name in "qkv":
        model.tensors[f"blk.0.attn_{name}.bias"] = np.sin(np.arange(len(model.tensors[f"blk.0.attn_{name}.weight"])))
    apart = last_logits(load(model.write(tmp_path / "apart.gguf")), tokens)
    assert relative_error(apart, numpy_logits(model, tokens)[-1]) < 0.002
    for part in ("weight", "bias"):
        pieces = [model.tensors.pop(f"blk.0.attn_{name}.{part}") for name in "qkv"]
        model.tensors[f"blk.0.attn_qkv.{part}"] = np.concatenate(pieces)
    assert np.array_equal(last_logits(load(model.write(tmp_path / "fused.gguf")), tokens), apart)


def test_an_adapter_is_not_taken_for_a_model(tmp_path):
    model = Tiny()
    model.metadata["general.type"] = "adapter"
    with pytest.raises(ModelError, match="LoRA adapter"):
        load(model.write(tmp_path / "model.gguf"))
