"""prism pull, convert and info."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFWriter
from safetensors.numpy import load_file, save_file

import prism
from prism.weights.file import ModelFile
from tests.cli.test_chat import PRISM
from tests.support.checkpoints import PROMPT, write_checkpoint
from tests.support.hub import hub
from tests.support.reference import last_logits, load, relative_error
from tests.support.tiny import Tiny, add_metadata


def run(*arguments):
    return subprocess.run([PRISM, *map(str, arguments)], capture_output=True, text=True, check=False)


def split_in_three(model, folder):
    writer = GGUFWriter(folder / "m-F32.gguf", model.architecture, split_max_tensors=9)
    add_metadata(writer, model.metadata)
    for name, tensor in model.tensors.items():
        writer.add_tensor(name, np.float32(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.glob("m-F32-*.gguf"))


def test_pull_resumes_gets_every_part_and_then_needs_no_hub(tiny, tmp_path, monkeypatch):
    parts = split_in_three(Tiny(), tmp_path)
    files = {part.name: part.read_bytes() for part in parts} | {"m-Q8_0.gguf": b"", "mmproj-F32.gguf": b""}
    monkeypatch.setenv("HF_TOKEN", "hf_sesame")
    monkeypatch.setenv("PRISM_CACHE_DIR", str(tmp_path / "cache"))
    with hub({"org/m": files}, monkeypatch, tmp_path / "hf") as server:
        assert "prism pull" in run("info", "org/m:f32").stderr
        server.breaks_after = 300_000
        path = Path(run("pull", "org/m:f32").stdout.strip())
        assert "bytes=300000-" in [headers.get("Range") for _, _, headers in server.requests]
        assert all("sesame" in str(headers) for _, where, headers in server.requests if "/resolve/" in where)
        server.requests.clear()
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        assert run("pull", "org/m:F32").stdout.strip() == str(path) and server.requests == []
    expected = last_logits(load(tiny), PROMPT)
    assert all(np.array_equal(last_logits(load(part), PROMPT), expected) for part in (path, parts[2]))
    parts[1].write_bytes(parts[1].read_bytes()[:-99])
    with pytest.raises(prism.ModelError, match=r"00002-of-00003.gguf: the file is cut short"):
        ModelFile(parts[0])


@pytest.mark.parametrize(("quant", "levels"), [("q1_0", [-1, 1]), ("Q2_0", [-1, 0, 1])])
async def test_low_bit_types_are_written_only_where_they_lose_nothing(quant, levels, tmp_path):
    folder = write_checkpoint(tmp_path / "source", "qwen3-q8", hidden_size=128, intermediate_size=256)
    random, out = np.random.default_rng(0), tmp_path / "out.gguf"
    tensors = {
        name: random.normal(0, 0.1, [{96: 128, 160: 256}.get(size, size) for size in tensor.shape]).astype(np.float16)
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    refused = run("convert", folder, out, "--type", quant)
    assert (refused.returncode, out.exists()) == (3, False) and "without loss" in refused.stderr
    for tensor in (tensor for tensor in tensors.values() if tensor.ndim == 2):
        tensor[:] = random.choice(levels, tensor.shape) * random.choice([0.0625, 0.09375], (len(tensor), 1))
    save_file(tensors, folder / "model.safetensors")
    assert run("convert", folder, out, "--type", quant).returncode == 0
    async with prism.Supervisor(folder, quant="bf16") as supervisor:
        assert supervisor.info.quant == "BF16"
        assert (
            relative_error(last_logits(load(out), PROMPT), last_logits(load(Path(supervisor.info.path)), PROMPT)) < 0.02
        )
    assert next(iter(json.loads(run("info", out, "--json").stdout)["types"].keys() - {"F32"})) == quant.upper()


def test_convert_loses_no_file(tiny, tmp_path):
    folder, out = write_checkpoint(tmp_path / "source", "llama-q8"), tmp_path / "out.gguf"
    out.write_text("precious")
    assert (run("convert", folder, out).returncode, run("convert", tiny, out, "--force").returncode) == (2, 3)
    assert (run("convert", folder, out, "--force", "--type", "Q9").returncode, out.read_text()) == (2, "precious")
    assert run("convert", folder, out, "--force", "--type", "Q4_0").returncode == 0
    with ModelFile(out) as file:
        assert [file.tensors[f"{name}.weight"].format.name for name in ("blk.0.ffn_up", "output")] == ["Q4_0", "Q8_0"]


async def test_info_agrees_with_a_supervisor_and_says_why_not(tiny, tmp_path):
    facts = json.loads(run("info", tiny, "--json", "--sessions", 3, "--context", 640).stdout)
    async with prism.Supervisor(tiny) as supervisor:
        info = supervisor.info
    assert facts["can_run"] and facts["memory_bytes"] == info.weight_bytes + 3 * 640 * info.cache_bytes_per_token
    refused = run("info", Tiny("mamba\x1b[2J").write(tmp_path / "model.gguf"))
    assert (
        refused.returncode == 3
        and "is not supported" in refused.stdout
        and "\x1b" not in refused.stdout + refused.stderr
    )
