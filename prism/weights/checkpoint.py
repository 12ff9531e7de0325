"""A Hugging Face checkpoint folder, and its settings in GGUF's terms."""

import json
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gguf import GGUFWriter

from prism.errors import ModelError
from prism.kernels.operations import Vector
from prism.options.sampling import SAMPLING_OPTIONS
from prism.weights import names
from prism.weights.recipes import RECIPES
from prism.weights.tokenizer_json import TokenizerJson
from prism.weights.vocabulary import END_TOKENS_KEY, SUPPRESSED_KEY


@contextmanager
def settings_checked() -> Iterator[None]:
    """Turn the errors that ill-formed settings cause into a `ModelError`."""
    try:
        yield
    except KeyError as error:
        raise ModelError(f"the checkpoint's settings lack {error}") from None
    except (TypeError, ValueError, ArithmeticError, AttributeError, IndexError, struct.error) as error:
        raise ModelError(f"the checkpoint's settings are not valid: {error}") from None


def _write_sampling(writer: GGUFWriter, generation: dict[str, Any]) -> None:
    if generation.get("do_sample") is False:
        generation = generation | {"temperature": 0.0}
    for option in SAMPLING_OPTIONS.values():
        if option.checkpoint and generation.get(option.checkpoint) is not None:
            add = writer.add_int32 if option.given_as is int else writer.add_float32
            add(f"general.sampling.{option.gguf}", generation[option.checkpoint])
    if generation.get("suppress_tokens"):
        writer.add_array(SUPPRESSED_KEY, [int(index) for index in generation["suppress_tokens"]])


class Checkpoint:
    """A folder as transformers saves it. Construction needs only `config.json`, and refuses an unsupported one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        names.refuse_adapter(self.files())
        outer = self._json("config.json", required=True)
        kind = str(outer.get("model_type")).removesuffix("_text")
        if kind not in RECIPES:
            raise ModelError(f"model type {kind!r} is not supported; Prism converts {', '.join(RECIPES)}")
        architecture, recipe = RECIPES[kind]
        with settings_checked():
            inner = outer.get("text_config") or {}
            self.recipe = recipe(architecture, outer | inner)
            stated = [config["tie_word_embeddings"] for config in (outer, inner) if "tie_word_embeddings" in config]
        self.config = self.recipe.config
        # Transformers 4 left the key out of the file when it was true.
        self.may_tie_embeddings = any(stated) or not stated

    def files(self) -> list[str]:
        """The names of the files in the folder, and in those directly below it."""
        paths = [*self.folder.glob("*"), *self.folder.glob("*/*")]
        return [str(path.relative_to(self.folder)) for path in paths if path.is_file()]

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

    def _text(self, name: str) -> str | None:
        path = self.folder / name
        return path.read_text("utf-8-sig") if path.exists() else None

    def index(self) -> dict[str, str]:
        """The file that the shard index gives for each tensor. It may be out of date."""
        with settings_checked():
            return {key: str(file) for key, file in self._json(names.INDEX_FILE).get("weight_map", {}).items()}

    def weight_files(self, present: Collection[str]) -> list[str]:
        """Which of the files that are `present` hold the tensors."""
        return names.weight_files(present, set(self.index().values()))

    def check_settings(self) -> None:
        """Refuse all that conversion would refuse without looking at the tensors."""
        with settings_checked():
            self.write_metadata(GGUFWriter(None, self.recipe.architecture), predicts=False)

    def write_metadata(self, writer: GGUFWriter, *, predicts: bool) -> Vector | None:
        """Describe the architecture, the tokenizer and the sampling. Give the `rope_freqs` tensor if one is needed."""
        divisors = self.recipe.write(writer, predicts=predicts)
        settings = self._json("special_tokens_map.json") | self._json("tokenizer_config.json")
        generation = self._json("generation_config.json")
        tokenizer = TokenizerJson(self._json("tokenizer.json", required=True), settings, self.config["vocab_size"])
        tokenizer.write(writer)
        starts = [*tokenizer.opening(), *self._declared("bos", tokenizer, generation)]
        if starts:
            writer.add_bos_token_id(starts[0])
        ends = self._declared("eos", tokenizer, generation)
        if ends:
            writer.add_eos_token_id(ends[0])
            writer.add_array(END_TOKENS_KEY, ends)
        self._write_templates(writer, settings)
        _write_sampling(writer, generation)
        return divisors

    def _declared(self, kind: str, tokenizer: TokenizerJson, generation: dict[str, Any]) -> list[int]:
        found = [tokenizer.named(kind)]
        for source in (generation, self.config):
            value = source.get(f"{kind}_token_id")
            found += value if isinstance(value, list) else [value]
        size = self.config["vocab_size"]
        return [index for index in dict.fromkeys(found) if index is not None and 0 <= index < size]

    def _write_templates(self, writer: GGUFWriter, settings: dict[str, Any]) -> None:
        stated = settings.get("chat_template") or self._json("chat_template.json").get("chat_template")
        if isinstance(stated, list):
            templates = {entry["name"]: entry["template"] for entry in stated}
        else:
            templates = {"default": stated}
        default = self._text("chat_template.jinja")
        if default:  # files take the place of all that the settings hold
            templates = {"default": default}
        for_tools = self._text("additional_chat_templates/tool_use.jinja")
        if for_tools:
            templates["tool_use"] = for_tools
        writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items() if text])
