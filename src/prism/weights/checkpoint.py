"""A Hugging Face checkpoint folder, and its tokenizer and sampling settings in GGUF's terms."""

import json
from pathlib import Path
from typing import Any

from gguf import GGUFWriter

from prism.errors import ModelError
from prism.weights.recipes import RECIPES
from prism.weights.vocabulary import END_TOKENS_KEY, write_vocabulary

SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        outer = self._json("config.json", required=True)
        kind = str(outer.get("model_type")).removesuffix("_text")
        if kind not in RECIPES:
            raise ModelError(f"model type {kind!r} is not supported; Prism converts {', '.join(RECIPES)}")
        architecture, recipe = RECIPES[kind]
        self.recipe = recipe(architecture, outer | (outer.get("text_config") or {}))
        self.config = self.recipe.config

    def _json(self, name: str, *, required: bool = False) -> dict[str, Any]:
        path = self.folder / name
        if not path.exists():
            if required:
                raise ModelError(f"{name} is missing")
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ModelError(f"{name} is not a JSON object: {error}") from None

    def weight_files(self) -> list[Path]:
        shards = set(self._json("model.safetensors.index.json").get("weight_map", {}).values()) or {"model.safetensors"}
        for name in shards:
            if not (self.folder / name).is_file():
                raise ModelError(f"{name} is missing")
        return sorted(self.folder / name for name in shards)

    def write_text(self, writer: GGUFWriter) -> None:
        ids = write_vocabulary(writer, self._json("tokenizer.json", required=True), self.config["vocab_size"])
        settings, generation = self._json("tokenizer_config.json"), self._json("generation_config.json")

        def declared(kind: str) -> list[int]:
            token = settings.get(f"{kind}_token")
            found = [ids.get(token["content"] if isinstance(token, dict) else token or "")]
            for source in (generation, self.config):
                value = source.get(f"{kind}_token_id")
                found += value if isinstance(value, list) else [value]
            return [index for index in dict.fromkeys(found) if index is not None and 0 <= index < len(ids)]

        if starts := declared("bos"):
            writer.add_bos_token_id(starts[0])
        if ends := declared("eos"):
            writer.add_eos_token_id(ends[0])
            writer.add_array(END_TOKENS_KEY, ends)
        separate = self.folder / "chat_template.jinja"
        if template := separate.read_text("utf-8-sig") if separate.exists() else settings.get("chat_template"):
            writer.add_chat_template(template)
        for name, add in {
            "temperature": writer.add_sampling_temp,
            "top_k": writer.add_sampling_top_k,
            "top_p": writer.add_sampling_top_p,
            "min_p": writer.add_sampling_min_p,
            "repetition_penalty": writer.add_sampling_penalty_repeat,
        }.items():
            if generation.get(name) is not None:
                add(generation[name])
