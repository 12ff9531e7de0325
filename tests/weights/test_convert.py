import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import prism
from prism import ModelError
from prism.weights.convert import converted
from prism.weights.file import ModelFile
from tests.support.checkpoints import CONFIGS, PROMPT, edit_json, edit_tensors, write_checkpoint, write_smallest
from tests.support.reference import last_logits, load
from tests.support.tiny import END, START
from tests.support.vocabularies import tokenizer_of

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def quietly(_):
    pass


def logits_of(folder):
    return last_logits(load(converted(folder, folder.parent, quietly)), PROMPT[:40])


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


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
        ({"quantization": {"bits": 4}}, "quantization"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "only models that generate text"),
        ({"is_causal": False}, "not causal"),
        ({"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "rms_norm_eps in per_layer_config"),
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


def test_a_head_of_its_own_is_kept_though_the_config_says_tied(folder):
    expected = logits_of(folder)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert np.array_equal(logits_of(folder), expected)


@pytest.mark.parametrize("absent", [None, EMBEDDING, HEAD])
def test_either_tied_tensor_stands_for_both(absent, folder, tmp_path):
    edit_tensors(folder, {HEAD: tensors_of(folder)[EMBEDDING].astype(np.float32)})
    expected = logits_of(folder)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, {absent: None})
    assert np.array_equal(logits_of(folder), expected)
    with ModelFile(converted(folder, tmp_path, quietly)) as file:
        assert "output.weight" not in file.tensors


def test_an_untied_head_is_not_guessed(folder):
    edit_tensors(folder, {HEAD: None})
    with pytest.raises(ModelError, match=r"lm_head.weight is missing"):
        logits_of(folder)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_is_refused_with_or_without_its_base(name, folder, tmp_path):
    converted(folder, tmp_path, quietly)
    (folder / name).write_text("{}")
    with pytest.raises(ModelError, match=f"PEFT adapter .{name}"):
        converted(folder, tmp_path, quietly)
    (folder / "config.json").unlink()
    with pytest.raises(ModelError, match="PEFT adapter"):
        converted(folder, tmp_path, quietly)


def test_two_tensors_for_one_place_are_refused(folder):
    edit_tensors(folder, {"model.language_model.norm.weight": np.ones(96, np.float32)})
    with pytest.raises(ModelError, match=r"would both become output_norm.weight"):
        logits_of(folder)


def write_index(folder, places):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def write_shards(folder, tensors, count):
    places = {name: f"model-{index % count + 1:05}-of-{count:05}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == shard}, folder / shard)
    write_index(folder, places)
    return places


def test_a_stale_index_does_not_hide_the_weights(folder):
    expected = logits_of(folder)
    tensors = tensors_of(folder)
    stale = write_shards(folder, {name: -tensor for name, tensor in tensors.items()}, 3)
    assert np.array_equal(logits_of(folder), expected)
    for shard in set(stale.values()):
        (folder / shard).unlink()
    assert np.array_equal(logits_of(folder), expected)

    (folder / "model.safetensors").unlink()
    places = write_shards(folder, tensors, 2)
    for index in (stale, {HEAD: places[HEAD]}, {}):
        write_index(folder, index)
        assert np.array_equal(logits_of(folder), expected)
    write_index(folder, places)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ModelError, match=r"00002-of-00002.safetensors is missing"):
        logits_of(folder)


def test_the_index_chooses_between_two_copies_of_a_tensor(folder):
    expected = logits_of(folder)
    tensors = tensors_of(folder)
    save_file({HEAD: -tensors[HEAD], EMBEDDING: tensors[EMBEDDING]}, folder / "other.safetensors")
    places = dict.fromkeys(tensors, "model.safetensors") | {EMBEDDING: "other.safetensors"}
    write_index(folder, places)
    assert np.array_equal(logits_of(folder), expected)
    del places[HEAD]
    write_index(folder, places)
    with pytest.raises(ModelError, match="the index does not say which"):
        logits_of(folder)


def test_gemma_4_settings_that_transformers_reads_the_same(tmp_path):
    folder = write_checkpoint(tmp_path / "checkpoint", "gemma4")
    expected = logits_of(folder)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]  # they are the default
    config["per_layer_config"] = {layer.zfill(2): own for layer, own in config["per_layer_config"].items()}
    config["layer_types"][-1] = "sliding_attention"
    (folder / "config.json").write_text(json.dumps(config))
    assert np.array_equal(logits_of(folder), expected)


def test_settings_in_their_less_usual_places_are_carried_over(folder, tmp_path):
    edit_json(folder / "config.json", original_max_position_embeddings=64, rope_scaling={"type": "yarn", "factor": 4})
    edit_json(folder / "generation_config.json", do_sample=False, temperature=0.6, suppress_tokens=[7])
    (folder / "tokenizer_config.json").unlink()
    edit_json(folder / "special_tokens_map.json", eos_token={"content": "<|im_start|>"})
    edit_json(folder / "chat_template.json", chat_template="for chat")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("for tools")
    with ModelFile(converted(folder, tmp_path, quietly)) as file:
        assert file.metadata["llama.rope.scaling.original_context_length"] == 64
        assert file.metadata["general.sampling.temp"] == 0
        assert file.metadata["tokenizer.ggml.suppress_tokens"].tolist() == [7]
        assert file.metadata["tokenizer.ggml.eos_token_id"] == 256
        assert file.metadata["tokenizer.chat_template"] == "for chat"
        assert file.metadata["tokenizer.chat_template.tool_use"] == "for tools"


async def test_a_file_that_version_0_2_0_converted_opens_whole(tmp_path):
    """The sample is what 0.2.0 made of `write_smallest`. Never make it again."""
    sample = Path(__file__).with_name("fixtures") / "converted-by-0.2.0.gguf"
    folder = write_smallest(tmp_path / "checkpoint")
    assert np.array_equal(last_logits(load(sample), PROMPT[:40]), logits_of(folder))
    assert tokenizer_of(sample).end_tokens == {5, END}
    async with prism.Supervisor(sample) as supervisor:
        assert supervisor.info.sampling.temperature == 0.25
        tokens = await supervisor.tokenize([{"role": "user", "content": "Hi"}])
    assert tokens == [START, *b"user\nHi", END, *b"\n", START, *b"assistant\n"]
