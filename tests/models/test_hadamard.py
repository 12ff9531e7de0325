import numpy as np
import pytest
from gguf import GGUFWriter

from prism import ModelError
from prism.weights.convert import converted
from prism.weights.file import ModelFile
from tests.support.checkpoints import PROMPT, write_checkpoint
from tests.support.reference import last_logits, load, relative_error
from tests.support.tiny import add_metadata

LEFT_PLAIN = ("ssm_alpha", "ssm_beta", "ssm_conv1d", "ffn_gate_inp")


def contents(name, tmp_path):
    path = converted(write_checkpoint(tmp_path / name, name), tmp_path, lambda _: None, "BF16")
    with ModelFile(path) as file:
        tensors = {key: file.vector(key, *tensor.shape) for key, tensor in file.tensors.items()}
        return {
            key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in file.metadata.items()
        }, tensors


def written(path, metadata, tensors):
    writer = GGUFWriter(path, metadata["general.architecture"])
    add_metadata(writer, metadata | {"general.architecture": None})
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rotate(tensors, block, explicit):
    """By the definition: every row w becomes H(s * w)."""
    matrix = np.array([[(-1) ** (row & column).bit_count() for column in range(block)] for row in range(block)])
    names = [
        name for name, tensor in tensors.items() if tensor.ndim > 1 and not any(part in name for part in LEFT_PLAIN)
    ]
    widths, random = sorted({tensors[name].shape[-1] for name in names}), np.random.default_rng(0)
    signs, rotated = {width: random.choice([-1, 1] if explicit else [1], width) for width in widths}, dict(tensors)
    for name in names:
        rows = tensors[name]
        if "ssm_out" in name:  # from three rounds of two K heads to two groups of three
            rows = rows.reshape(len(rows), 3, 2, -1).swapaxes(1, 2).reshape(rows.shape)
        rotated[name] = ((rows * signs[rows.shape[-1]]).reshape(-1, block) @ matrix / block**0.5).reshape(rows.shape)
    tied = "output.weight" not in tensors
    keys = {
        "version": 1 + tied,
        "block_size": block,
        "transform": "normalized-sylvester-walsh-hadamard",
        "tied_output": tied,
    }
    keys |= {"axis": "input-last-dimension", "sign_mode": "explicit" if explicit else "identity", "gdn_v_grouped": True}
    keys |= {
        "weight_names": [name for name in names if name != "token_embd.weight"],
        "inverse_weight_names": ["token_embd.weight"],
    }
    keys |= {"sign_widths": widths, "sign_values": np.concatenate(list(signs.values())).tolist()} if explicit else {}
    return {f"prism.hadamard.{key}": value for key, value in keys.items()}, rotated


@pytest.mark.parametrize(
    ("name", "block", "explicit"),
    [("qwen35", 32, True), ("qwen35-moe", 32, True), ("qwen3-q8", 4, True), ("qwen3-q8", 16, False)],
)
def test_rotating_a_model_leaves_its_logits(name, block, explicit, tmp_path):
    metadata, tensors = contents(name, tmp_path)
    expected = last_logits(load(written(tmp_path / "plain.gguf", metadata, tensors)), PROMPT)
    keys, rotated = rotate(tensors, block, explicit)
    program = load(written(tmp_path / "rotated.gguf", metadata | keys, rotated))
    assert relative_error(found := last_logits(program, PROMPT), expected) < 5e-4
    assert np.array_equal(last_logits(program, PROMPT, 1), found)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("version", 3),
        ("version", 1),
        ("version", None),
        ("block_size", 24),
        ("block_size", 64),
        ("transform", "paley"),
        ("sign_values", [1, -1]),
        ("weight_names", ["blk.0.attn_q.weight"] * 2),
        ("weight_names", ["blk.0.attn_norm.weight"]),
        ("inverse_weight_names", ["output.weight"]),
        ("novelty", 1),
    ],
)
def test_unknown_settings_are_refused(key, value, tmp_path):
    metadata, tensors = contents("qwen3-q8", tmp_path)
    keys, rotated = rotate(tensors, 32, True)
    with pytest.raises(ModelError, match=r"prism\.hadamard"):
        load(written(tmp_path / "model.gguf", metadata | keys | {f"prism.hadamard.{key}": value}, rotated))


def test_a_block_that_predicts_further_tokens_is_skipped(tmp_path):
    metadata, tensors = contents("qwen35", tmp_path)
    expected = last_logits(load(written(tmp_path / "plain.gguf", metadata, tensors)), PROMPT)
    metadata |= {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1, "qwen35.attention.recurrent_layers": None}
    tensors["blk.4.nextn.eh_proj.weight"] = np.ones((96, 192))
    assert np.array_equal(last_logits(load(written(tmp_path / "more.gguf", metadata, tensors)), PROMPT), expected)
