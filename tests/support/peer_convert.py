"""Run llama.cpp's converter on a small checkpoint, whose tokenizer it would not know: CHECKPOINT OUT.gguf"""

import json
import runpy
import sys
from pathlib import Path

from bench import llama_cpp
from tests.support.tiny import MARKERS, TOKENS, TYPES

if __name__ == "__main__":
    root = llama_cpp.source()
    sys.path[:0] = [str(root), str(root / "gguf-py")]
    for name in [name for name in sys.modules if name.split(".")[0] == "gguf"]:
        del sys.modules[name]  # it comes with a newer copy
    from conversion import base, gemma, llama, qwen

    # For Gemma it drops the rows of the embedding that the tokenizer does not count, and it counts markers twice.
    tokenizer = json.loads((path := Path(sys.argv[1], "tokenizer.json")).read_text())
    size = json.loads(path.with_name("config.json").read_text())["vocab_size"]
    tokenizer["model"]["vocab"] |= {f"pad{number}": number for number in range(len(TOKENS), size - len(MARKERS))}
    path.write_text(json.dumps(tokenizer))

    def set_vocab(model):
        writer, padding = model.gguf_writer, range(len(TOKENS), model.hparams["vocab_size"])
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_list(TOKENS + [f"pad{number}" for number in padding])
        writer.add_token_types([*map(int, TYPES), *[1] * len(padding)])
        writer.add_token_merges(["Ġ Ġ"])

    for module in (gemma, llama, qwen):
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, base.TextModel):
                value.set_vocab = set_vocab
    sys.argv = ["convert", sys.argv[1], "--outfile", sys.argv[2], "--outtype", "f32", *sys.argv[3:]]
    runpy.run_path(str(root / "convert_hf_to_gguf.py"), run_name="__main__")
