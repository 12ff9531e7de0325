"""Record what transformers computes in float32, so that the tests need no PyTorch.

Run it as `python -m tests.models.make_fixtures`.
"""

import copy
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import CONFIGS, POSITIONS, PROMPT, SAVED, SMOLLM, write_checkpoint
from tests.support.reference import log_softmax
from tests.support.texts import CONVERSATION

FIXTURES = Path(__file__).with_name("fixtures")


def logits(model, tokens):
    with torch.no_grad():
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
        return loaded(torch.tensor([tokens])).logits[0].numpy()


def as_saved(config, folder):
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(config))).save_pretrained(folder)
    older = config["model_type"] in ("llama", "qwen2", "qwen3")
    return {
        "config": None if older else json.loads((folder / "config.json").read_text()),
        "shapes": {name: tensor.shape for name, tensor in sorted(load_file(folder / "model.safetensors").items())},
    }


def main():
    with tempfile.TemporaryDirectory() as scratch:
        saved = {name: as_saved(config, Path(scratch, "saved", name)) for name, config in CONFIGS.items()}
        SAVED.write_text("{\n" + ",\n".join(f'"{name}": {json.dumps(one)}' for name, one in saved.items()) + "\n}\n")
        small = {name: logits(write_checkpoint(Path(scratch, name), name), PROMPT)[POSITIONS] for name in CONFIGS}
    np.savez_compressed(FIXTURES / "small.npz", **small)
    tokens = AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(CONVERSATION, add_generation_prompt=True)
    chances = log_softmax(logits(SMOLLM, tokens := tokens["input_ids"]))
    likeliest = np.argsort(-chances)[:, :32]
    top = np.take_along_axis(chances, likeliest, 1).astype(np.float32)
    np.savez_compressed(FIXTURES / "smollm.npz", tokens=tokens, likeliest=likeliest.astype(np.uint16), chances=top)


if __name__ == "__main__":
    main()
