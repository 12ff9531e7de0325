"""A tokenizer as GGUF describes it, and how to get that description from a Hugging Face `tokenizer.json`."""

import re
from dataclasses import dataclass
from typing import Any

from gguf import GGUFWriter, TokenType

from prism.errors import ModelError

SPACE = "\u2581"  # how SentencePiece writes a space
# GGUF has no keys of its own for these.
END_TOKENS_KEY = "prism.end_token_ids"
NORMALIZER_KEY = "prism.normalizer"


@dataclass(frozen=True)
class SplitRule:
    """How byte-level BPE cuts text into words: each pattern in turn."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary is not merged up from bytes


def _modern(letters: str, digits: str) -> str:
    word = letters if letters == r"\p{L}" else f"[{letters}]"
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{word}+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_RULES = {
    ("gpt-2",): SplitRule((_GPT2,)),
    ("smollm", "starcoder", "refact"): SplitRule((r"\p{N}", _GPT2)),
    ("qwen2", "deepseek-r1-qwen"): SplitRule((_modern(r"\p{L}", r"\p{N}"),)),
    ("qwen35",): SplitRule((_modern(r"\p{L}\p{M}", r"\p{N}"),)),
    ("llama-bpe", "llama3", "llama-v3"): SplitRule((_modern(r"\p{L}", r"\p{N}{1,3}"),), whole_words=True),
    ("smaug-bpe", "dbrx"): SplitRule((_modern(r"\p{L}", r"\p{N}{1,3}"),)),
}
SPLIT_RULES = {name: rule for names, rule in _RULES.items() for name in names}
"""By the value of `tokenizer.ggml.pre`."""


def _steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    parts = next(value for value in component.values() if isinstance(value, list))
    return [step for part in parts for step in _steps(part)]


def _split_rule_name(source: dict[str, Any]) -> str:
    patterns = []
    for step in _steps(source.get("pre_tokenizer")):
        match step:
            case {"type": "Split", "pattern": {"Regex": str(pattern) | {"pattern": str(pattern)}}} if step.get(
                "behavior", "Isolated"
            ).lower() == "isolated" and not step.get("invert"):
                patterns.append(pattern)
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(r"\p{N}")
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [_GPT2] * step.get("use_regex", True)
            case _:
                raise ModelError(f"the tokenizer's {step['type']} pre-tokenizer is not supported with these settings")
    rule = SplitRule(tuple(patterns), source["model"].get("ignore_merges", False))
    for name, known in SPLIT_RULES.items():
        if known == rule:
            return name
    raise ModelError("the tokenizer splits text by a rule that Prism does not know")


def _token_table(source: dict[str, Any], size: int) -> tuple[list[str], list[int]]:
    tokens, types = [f"[PAD{index}]" for index in range(size)], [int(TokenType.UNUSED)] * size
    entries = [(index, text, TokenType.NORMAL) for text, index in source["model"]["vocab"].items()]
    for added in source.get("added_tokens", []):
        control = added["special"] or re.fullmatch(r"<\|.*\|>", added["content"])
        text = added["content"] if control else added["content"].replace("\u2581", " ")  # it is matched in raw text
        if added["id"] < size or not control:  # a text model may lack the tokens for images
            entries.append((added["id"], text, TokenType.CONTROL if control else TokenType.USER_DEFINED))
    for index, text, kind in entries:
        if index >= size:
            raise ModelError(f"the tokenizer has token {index}, but the model has only {size}")
        is_byte = source["model"].get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
        tokens[index], types[index] = text, int(TokenType.BYTE if is_byte else kind)
    return tokens, types


def write_vocabulary(writer: GGUFWriter, source: dict[str, Any], size: int) -> dict[str, int]:
    """Describe the tokenizer in `source`, padded to `size` tokens, and give each token's id."""
    model, prepares = source["model"], _steps(source.get("normalizer")) + _steps(source.get("pre_tokenizer"))
    prepares += _steps(source.get("piece_normalizer"))
    if model["type"] != "BPE":
        raise ModelError(f"a {model['type']} tokenizer is not supported, only BPE")
    for step in _steps(source.get("normalizer")):
        if step["type"] not in (("Prepend", "Replace") if model.get("byte_fallback") else ("NFC",)):
            raise ModelError(f"the tokenizer's {step['type']} normalizer is not supported")
    tokens, types = _token_table(source, size)
    ids = {text: index for index, text in enumerate(tokens)}
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if writer.arch == "gemma4" and model.get("byte_fallback"):
        writer.add_tokenizer_model("gemma4")
        writer.add_token_merges([" ".join(merge) for merge in merges])
        writer.add_add_space_prefix(False)
    elif model.get("byte_fallback"):
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in tokens])
        writer.add_add_space_prefix(
            any(s.get("prepend_scheme", s.get("prepend", "never")) != "never" for s in prepares)
        )
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_split_rule_name(source))
        writer.add_token_merges([" ".join(merge) for merge in merges])
    templates = [step["single"] for step in _steps(source.get("post_processor")) if "single" in step]
    writer.add_add_bos_token(any("SpecialToken" in template[0] for template in templates))
    return ids
