import json

import pytest
from safetensors.numpy import load_file, save_file

from prism import ModelError
from prism.weights.convert import converted
from prism.weights.file import ModelFile
from tests.support.checkpoints import CONFIGS, PROMPT, write_checkpoint
from tests.support.reference import last_logits, load


def quietly(_):
    pass


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "checkpoint", "llama-q8")


def test_it_converts_once_and_again_after_a_change(folder, tmp_path):
    steps = []
    first = converted(folder, tmp_path, steps.append)
    assert steps[-1].done == steps[-1].total > 0
    assert converted(folder, tmp_path, pytest.fail) == first
    (folder / "generation_config.json").write_text('{"temperature": 0.25, "eos_token_id": [5, 6]}')
    with ModelFile(converted(folder, tmp_path, quietly)) as file:
        assert file.metadata["general.sampling.temp"] == 0.25
        assert file.metadata["prism.end_token_ids"].tolist() == [257, 5, 6]
        assert file.tensors["output.weight"].format.name == "Q8_0"


def test_an_interrupted_conversion_leaves_no_model(folder, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        converted(folder, tmp_path, interrupt)
    assert {path.name for path in (tmp_path / "models").iterdir()} <= {"convert.lock"}


def test_shards_and_files_saved_on_windows_give_the_same_model(folder, tmp_path):
    expected = last_logits(load(converted(folder, tmp_path, quietly)), PROMPT)
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    assert (last_logits(load(converted(folder, tmp_path, quietly)), PROMPT) == expected).all()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "mscale": 0.7}}, "mscale"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"vocab_size": 100}, "only 100"),
        ({"hidden_size": "wide"}, "not valid"),
    ],
)
def test_unsupported_settings(change, words, folder, tmp_path):
    (folder / "config.json").write_text(json.dumps(CONFIGS["llama-q8"] | change))
    with pytest.raises(ModelError, match=words):
        converted(folder, tmp_path, quietly)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_named(name, folder, tmp_path):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(ModelError, match=name):
        converted(folder, tmp_path, quietly)
    (folder / name).unlink()
    with pytest.raises(ModelError, match=f"{name} is missing"):
        converted(folder, tmp_path, quietly)
