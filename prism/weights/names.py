"""What the names of files say: which are models, which are parts of one, and which of a repository's to take.

Every start reads this, so it imports nothing heavy.
"""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath
from typing import get_args

from prism.errors import ModelError
from prism.options.supervisor import Quant

CONVERSION_VERSION = 2
"""It is in the name of each cached conversion. Raise it when the same checkpoint should convert to other bytes."""

PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.IGNORECASE)
INDEX_FILE = "model.safetensors.index.json"
SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    INDEX_FILE,
)

_SINGLE_FILE = "model.safetensors"
_SHARD = re.compile(r"(model[^/]*)-(\d+)-of-(\d+)\.safetensors")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_PREFERRED = ("Q1_0", "PQ2_0", "Q4_K_M", "Q8_0")  # a Bonsai repository's own packing, and then llama.cpp's order
_NEVER_A_MODEL = re.compile(r"mmproj|dspark|dflash|eagle-?3|^mtp-|^imatrix", re.IGNORECASE)
# These words are also in the names of whole models, so they count only in a repository that has another model.
_SELDOM_A_MODEL = re.compile(r"draft|imatrix|mtp[-/]|(^|[-._/])(lora|adapter|vocab)[-._/]", re.IGNORECASE)
_QUANT_TAG = re.compile(r"[-._](I?Q\d|B?F16|F32)", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    """Whether a name ends as a GGUF file's does."""
    return name.lower().endswith(".gguf")


def may_be_model(name: str) -> bool:
    """False for what comes with a model: a projector, a drafter or an importance matrix."""
    base = PurePosixPath(name).name
    if _NEVER_A_MODEL.search(base):
        return False
    return "imatrix" not in base.lower() or bool(_QUANT_TAG.search(base))


def parts_of(name: str) -> list[str]:
    """The names of all the parts of a split GGUF file, given any one. A whole file is its own only part."""
    part = PART.fullmatch(name)
    if not part:
        return [name]
    suffix = PurePosixPath(name).suffix
    return [f"{part[1]}-{number:05}-of-{part[3]}{suffix}" for number in range(1, int(part[3]) + 1)]


def _require(wanted: Iterable[str], present: Collection[str]) -> None:
    for name in wanted:
        if name not in present:
            raise ModelError(f"{name} is missing")


def refuse_adapter(present: Collection[str]) -> None:
    """Transformers applies an adapter that lies beside a checkpoint, so the base alone would be another model."""
    for name in _ADAPTER_FILES:
        if name in present:
            raise ModelError(
                f"it holds a PEFT adapter ({name}), which is not supported; merge the adapter into its base "
                "with merge_and_unload(), or move its files away to run the base alone"
            )


def _complete_shard_sets(present: Collection[str]) -> list[list[str]]:
    sets: dict[tuple[str, int], list[str]] = {}
    for name in sorted(present):
        shard = _SHARD.fullmatch(name)
        if shard:
            sets.setdefault((shard[1], int(shard[3])), []).append(name)
    return [names for (_, count), names in sets.items() if len(names) >= count]


def weight_files(present: Collection[str], indexed: Collection[str]) -> list[str]:
    """A checkpoint's safetensors files, given the files that are present and those that its index names.

    Saving a model again with other shards often leaves the old index behind.
    """
    if _SINGLE_FILE in present and _SINGLE_FILE not in indexed:  # transformers also looks for this file first
        return [_SINGLE_FILE]
    sets = _complete_shard_sets(present)
    if indexed and set(indexed) <= set(present):
        siblings = [name for names in sets if not set(names).isdisjoint(indexed) for name in names]
        return sorted({*indexed, *siblings})
    if len(sets) > 1:
        raise ModelError(f"it holds several sets of shards, and no {INDEX_FILE} that names one of them")
    if sets and set(sets[0]).isdisjoint(indexed):
        return sets[0]
    absent = set(indexed) - set(present)
    raise ModelError(f"{min(absent, default=_SINGLE_FILE)} is missing")


def _stem(name: str) -> str:
    part = PART.fullmatch(name)
    return part[1] if part else name[: -len(".gguf")]


def _gguf_models(names: list[str], quant: str | None, *, has_checkpoint: bool) -> list[str]:
    """One name for each model: its file, or else its first part."""
    by_stem: dict[str, str] = {}
    for name in filter(may_be_model, filter(is_gguf, names)):
        if _stem(name) not in by_stem or not PART.fullmatch(name):
            by_stem[_stem(name)] = name
    models = list(by_stem.values())
    if quant and _SELDOM_A_MODEL.search(quant):
        return models
    likely = [name for name in models if not _SELDOM_A_MODEL.search(name)]
    return likely if likely or has_checkpoint else models


def _of_quant(models: list[str], quant: str) -> list[str]:
    tag = re.escape(quant)
    # The closest fit first. Unsloth's "UD-Q4_K_M" is another mixture than Q4_K_M.
    for pattern in (rf"(^|[-./_])(?<!UD-){tag}$", rf"(^|[-./_]){tag}$", rf"(^|[-./]){tag}[-./_]"):
        fitting = [name for name in models if re.search(pattern, _stem(name), re.IGNORECASE)]
        if fitting:
            return fitting
    return []


def _preferred(models: list[str]) -> list[str]:
    for quant in _PREFERRED:
        fitting = _of_quant(models, quant)
        if fitting:
            return fitting
    return models


def choose_files(listing: Iterable[str], quant: str | None, *, checkpoint: bool = False) -> list[str]:
    """One GGUF file or all its parts, or else the files of a safetensors checkpoint, with its settings first."""
    names = sorted(listing)
    shards = [name for name in names if re.fullmatch(r"model[^/]*\.safetensors", name)]
    has_checkpoint = bool(shards) and "config.json" in names
    models = [] if checkpoint else _gguf_models(names, quant, has_checkpoint=has_checkpoint)
    chosen = _of_quant(models, quant) if quant else _preferred(models)
    if len(chosen) == 1:
        parts = parts_of(chosen[0])
        _require(parts, names)
        return parts
    if has_checkpoint and (quant or "Q8_0").upper() in get_args(Quant):
        refuse_adapter(names)
        return [name for name in SETTINGS_FILES if name in names] + shards
    if models:
        problem = "several files fit" if chosen else f"no file fits {quant}"
        raise ModelError(f"{problem}; add :QUANT to choose one of {', '.join(chosen or models)}")
    refuse_adapter(names)
    if has_checkpoint:
        raise ModelError(f"it has no GGUF file, and its checkpoint converts to {', '.join(get_args(Quant))} only")
    raise ModelError(f"it holds no {'' if checkpoint else 'GGUF or '}safetensors model")
