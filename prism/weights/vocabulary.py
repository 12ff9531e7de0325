"""How a GGUF file describes its tokenizer: what the converter and the tokenizer must agree on."""

from dataclasses import dataclass

SPACE = "\u2581"  # how SentencePiece writes a space
SUPPRESSED_KEY = "tokenizer.ggml.suppress_tokens"
# GGUF has no keys of its own for these.
END_TOKENS_KEY = "prism.end_token_ids"
NORMALIZER_KEY = "prism.normalizer"
PREPEND_SCHEME_KEY = "prism.prepend_scheme"  # that of a Metaspace step: "first" or "always"
STRIP_KEYS = {"lstrip": "prism.lstrip_token_ids", "rstrip": "prism.rstrip_token_ids"}
"""The added tokens that take in the white space on their left, and on their right."""


@dataclass(frozen=True)
class SplitRule:
    """How byte-level BPE cuts text into words: each pattern in turn."""

    patterns: tuple[str, ...]
    """Regular expressions, each of which splits the pieces that the one before it left."""
    whole_words: bool = False
    """Whether a word that is in the vocabulary is taken whole, rather than merged up from bytes."""


def _modern(letters: str, digits: str) -> str:
    word = letters if letters == r"\p{L}" else f"[{letters}]"
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{word}+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_RULES = {
    ("gpt-2",): SplitRule((GPT2_PATTERN,)),
    ("smollm", "starcoder", "refact"): SplitRule((r"\p{N}", GPT2_PATTERN)),
    ("qwen2", "deepseek-r1-qwen"): SplitRule((_modern(r"\p{L}", r"\p{N}"),)),
    ("qwen35",): SplitRule((_modern(r"\p{L}\p{M}", r"\p{N}"),)),
    ("llama-bpe", "llama3", "llama-v3"): SplitRule((_modern(r"\p{L}", r"\p{N}{1,3}"),), whole_words=True),
    ("smaug-bpe", "dbrx"): SplitRule((_modern(r"\p{L}", r"\p{N}{1,3}"),)),
}
SPLIT_RULES = {name: rule for names, rule in _RULES.items() for name in names}
"""By the value of `tokenizer.ggml.pre`."""
