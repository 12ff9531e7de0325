import shutil

import pytest

import prism
from prism.weights.names import choose_files
from tests.support.checkpoints import write_checkpoint
from tests.support.hub import hub

TERNARY = [f"T-{name}.gguf" for name in ("F16", "PQ2_0", "Q2_0", "Q2_0_g64", "mmproj-Q8_0", "dspark-Q2_0")]


@pytest.mark.parametrize(
    ("listing", "quant", "expected"),
    [
        (["Bonsai.gguf", "Bonsai-Q1_0.gguf", "README.md"], None, "Bonsai-Q1_0.gguf"),
        (["Bonsai.gguf", "mmproj.gguf"], None, "Bonsai.gguf"),
        (TERNARY, None, "T-PQ2_0.gguf"),
        (TERNARY, "q2_0", "T-Q2_0.gguf"),
        (TERNARY, "Q2_0_G64", "T-Q2_0_g64.gguf"),
        (["m.BF16.gguf", "m.F16.gguf"], "f16", "m.F16.gguf"),
        (["m-F16.gguf", "m-Q4_K_S.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf"], None, "m-Q4_K_M.gguf"),
        (["m-F16.gguf", "m-Q8_0.gguf"], None, "m-Q8_0.gguf"),
        (["m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf"], None, "m-Q4_K_M.gguf"),
        (["m-UD-Q4_K_M.gguf", "m-Q8_0.gguf"], None, "m-UD-Q4_K_M.gguf"),
        (["m-q4_k_m.gguf", "m-q4_k_m-00001-of-00002.gguf", "m-q4_k_m-00002-of-00002.gguf"], None, "m-q4_k_m.gguf"),
        (["B-PQ2_0.gguf", "B-PQ2_0-mtp.gguf"], None, "B-PQ2_0.gguf"),
        (["B-PQ2_0.gguf", "B-PQ2_0-mtp.gguf"], "PQ2_0-mtp", "B-PQ2_0-mtp.gguf"),
        (["m-MTP-Q8_0.gguf", "m-MTP-F16.gguf"], "Q8_0", "m-MTP-Q8_0.gguf"),
        (["m-MTP-Q8_0.gguf", "m-Q8_0.gguf"], "MTP-Q8_0", "m-MTP-Q8_0.gguf"),
        (["m-imatrix-Q4_0.gguf", "m-imatrix.gguf"], None, "m-imatrix-Q4_0.gguf"),
        (["m-Q8_0.gguf", "adapter_config.json"], None, "m-Q8_0.gguf"),
    ],
)
def test_the_right_file_is_picked(listing, quant, expected):
    assert choose_files(listing, quant) == [expected]


@pytest.mark.parametrize(
    "pattern",
    [
        *("dflash-m-{}", "eagle3-m-{}", "mtp-m-{}", "dspark-m-{}", "mmproj-m-{}", "imatrix-{}", "m-DFlash-{}"),
        *("m.mmproj-{}", "extra/eagle3-m-{}", "MTP/m-{}", "m-mtp-{}", "m-draft-{}", "m-LoRA-{}"),
    ],
)
def test_what_comes_with_a_model_is_passed_over(pattern):
    others = [pattern.format(quant) + ".gguf" for quant in ("Q8_0", "Q4_K_M")]
    assert choose_files([*others, "m-Q8_0.gguf"], "Q8_0") == ["m-Q8_0.gguf"]
    assert choose_files([*others, "m-F16.gguf"], None) == ["m-F16.gguf"]
    assert choose_files([*others, "config.json", "model.safetensors"], None) == ["config.json", "model.safetensors"]
    with pytest.raises(prism.ModelError, match="no file fits Q8_0"):
        choose_files([*others, "m-F16.gguf"], "Q8_0")


def test_a_split_model_comes_whole():
    parts = [f"{quant}/m-{quant}-0000{number}-of-00002.gguf" for quant in ("Q4_K_M", "Q8_0") for number in (1, 2)]
    assert choose_files(parts, "q8_0") == parts[2:]
    with pytest.raises(prism.ModelError, match=r"Q8_0-00002-of-00002.gguf is missing"):
        choose_files(parts[:3], "q8_0")


def test_doubt_lists_the_choices():
    with pytest.raises(prism.ModelError, match=r"several.*a-F16.gguf, a-Q6_K.gguf"):
        choose_files(["a-Q6_K.gguf", "a-F16.gguf"], None)
    with pytest.raises(prism.ModelError, match=r"several.*1B-Q4_K_M.gguf, 7B-Q4_K_M.gguf"):
        choose_files(["1B-Q4_K_M.gguf", "7B-Q4_K_M.gguf", "7B-Q8_0.gguf"], None)
    with pytest.raises(prism.ModelError, match=r"no file fits Q8_0.*T-F16"):
        choose_files(TERNARY, "Q8_0")


async def test_download_convert_and_then_start_without_the_hub(tiny, tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path / "source", "qwen3-q8")
    repositories = {
        "org/packed": {"m-F32.gguf": tiny.read_bytes()},
        "org/plain": {p.name: p.read_bytes() for p in folder.iterdir()},
    }
    steps, paths = [], {}
    with hub(repositories, monkeypatch, tmp_path / "hf") as server:
        for name in ("org/packed@main:f32", "org/plain"):
            async with prism.Supervisor(name, progress=steps.append, cache_dir=tmp_path / "cache") as supervisor:
                paths[name] = supervisor.info.path
        assert {(step.stage, step.name) for step in steps} >= {("download", "m-F32.gguf"), ("convert", "Q8_0")}
        with pytest.raises(prism.ModelError, match="org/absent: the hub has no such repository"):
            await prism.Supervisor("org/absent").__aenter__()
        server.requests.clear()
        for name in ("org/local.gguf", "./org/local", "/org/local", "~/org-local", "~nobody-here/m.gguf", "not a name"):
            with pytest.raises(prism.ModelError, match=r"(?i)no such file"):
                await prism.Supervisor(name).__aenter__()
        async with prism.Supervisor("org/plain", cache_dir=tmp_path / "cache") as supervisor:
            assert (await supervisor.chat("Hi", max_tokens=2, ignore_eos=True)).stats.generated_tokens == 2
        assert server.requests == []
    shutil.rmtree(tmp_path / "cache/names")  # as if another program had filled the hub's cache
    for name, path in paths.items():
        async with prism.Supervisor(name, cache_dir=tmp_path / "cache") as supervisor:
            assert supervisor.info.path == path
