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

from tests.support.checkpoints import (
    ASSISTANT,
    CONFIGS,
    POSITIONS,
    PROMPT,
    SAVED,
    SMOLLM,
    write_assistant,
    write_checkpoint,
)
from tests.support.reference import log_softmax
from tests.support.texts import CONVERSATION

FIXTURES = Path(__file__).with_name("fixtures")


def logits(model, tokens):
    with torch.no_grad():
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
        return loaded(torch.tensor([tokens])).logits[0].numpy()


def drafted(model, assistant):
    """The logits of three guesses after the prompt's first 30 tokens, in the steps of transformers' own generation."""
    model, assistant = (
        AutoModelForCausalLM.from_pretrained(one, dtype=torch.float32, attn_implementation="eager")
        for one in (model, assistant)
    )
    with torch.no_grad():
        outputs = model(torch.tensor([PROMPT[:29]]), output_hidden_states=True, return_shared_kv_states=True)
        token, hidden, rows = torch.tensor([PROMPT[29:30]]), outputs.hidden_states[-1][:, -1:], []
        for _ in range(3):
            both = torch.cat([model.get_input_embeddings()(token), hidden], -1)
            step = assistant(
                inputs_embeds=both, position_ids=torch.tensor([[29]]), shared_kv_states=outputs.shared_kv_states
            )
            token, hidden = step.logits.argmax(-1), step.last_hidden_state
            rows.append(step.logits[0, 0].numpy())
    return np.stack(rows)


def as_saved(config, folder):
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(config))).save_pretrained(folder)
    older = config["model_type"] in ("llama", "qwen2", "qwen3")
    return {
        "config": None if older else json.loads((folder / "config.json").read_text()),
        "shapes": {name: tensor.shape for name, tensor in sorted(load_file(folder / "model.safetensors").items())},
    }


def main():
    with tempfile.TemporaryDirectory() as scratch:
        saved = {
            name: as_saved(config, Path(scratch, "saved", name))
            for name, config in (CONFIGS | {"assistant": ASSISTANT}).items()
        }
        SAVED.write_text("{\n" + ",\n".join(f'"{name}": {json.dumps(one)}' for name, one in saved.items()) + "\n}\n")
        small = {name: logits(write_checkpoint(Path(scratch, name), name), PROMPT)[POSITIONS] for name in CONFIGS}
        small["assistant"] = drafted(Path(scratch, "gemma4"), write_assistant(Path(scratch, "assistant")))
    np.savez_compressed(FIXTURES / "small.npz", **small)
    tokens = AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(CONVERSATION, add_generation_prompt=True)
    chances = log_softmax(logits(SMOLLM, tokens := tokens["input_ids"]))
    likeliest = np.argsort(-chances)[:, :32]
    top = np.take_along_axis(chances, likeliest, 1).astype(np.float32)
    np.savez_compressed(FIXTURES / "smollm.npz", tokens=tokens, likeliest=likeliest.astype(np.uint16), chances=top)


if __name__ == "__main__":
    main()
