"""Which tokens open a text, end a reply or are markup. Many files get these wrong, so spellings count as well."""

import re

import numpy as np
from gguf import TokenType

from prism.errors import ModelError
from prism.weights.file import ModelFile
from prism.weights.vocabulary import END_TOKENS_KEY, SPLIT_RULES, SUPPRESSED_KEY

# Files often declare only one of the tokens that end a turn.
_END_SPELLINGS = {
    *("<|im_end|>", "<|endoftext|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<fim_pad>"),
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<eos>", "<turn|>", "<|tool_response>", "<EOT>", "\u2581<EOT>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
}
_INFILL_SPELLINGS = {
    *("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    *("<fim-prefix>", "<fim-suffix>", "<fim-middle>", "\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),
    *("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
}
_TURN_MARKUP = re.compile(r"<\|\w+\|?>|<\w+\|>|<start_of_turn>")
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_DECLARED_ENDS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SENTENCE_PIECE_DEFAULTS = {"bos": (1, "<s>"), "eos": (2, "</s>")}


def listed_tokens(file: ModelFile, key: str, count: int) -> list[int]:
    """The ids under a metadata key, without any beyond the vocabulary."""
    ids = file.value(key, np.ndarray, np.array([], int)).tolist()
    return [int(index) for index in ids if index in range(count)]


def _declared(file: ModelFile, name: str, tokens: list[str]) -> int | None:
    index = file.get(f"tokenizer.ggml.{name}_token_id", int)
    if index is None and name in _SENTENCE_PIECE_DEFAULTS:
        usual, spelling = _SENTENCE_PIECE_DEFAULTS[name]
        return usual if tokens[usual : usual + 1] == [spelling] else None
    if index is not None and index not in range(len(tokens)):
        raise ModelError(f"the {name} token {index} is not in the vocabulary")
    return index


def _adds_start(file: ModelFile) -> bool:
    kind = file.value("tokenizer.ggml.model", str)
    if kind == "gemma4":  # it needs the token, though many files say otherwise; llama.cpp overrules them too
        return True
    usually = kind == "llama" or SPLIT_RULES[file.value("tokenizer.ggml.pre", str)].whole_words
    return file.value("tokenizer.ggml.add_bos_token", bool, usually)


class SpecialTokens:
    """The special tokens of a file, and `types`: every token's type, with the file's mistakes corrected."""

    def __init__(self, file: ModelFile, tokens: list[str], types: list[int]) -> None:
        self.start = _declared(file, "bos", tokens)
        self.end = _declared(file, "eos", tokens)
        self.opening = [self.start] if self.start is not None and _adds_start(file) else []
        self.suppressed = listed_tokens(file, SUPPRESSED_KEY, len(tokens))

        declared = [self.end, *(_declared(file, name, tokens) for name in _DECLARED_ENDS)]
        ends = {index for index in declared if index is not None}
        ends.update(listed_tokens(file, END_TOKENS_KEY, len(tokens)))

        # A file may name an ordinary token, such as a newline, as its start or end. That one must stay text.
        named = [tokens[index] for index in {self.start, *ends} if index is not None and types[index] != TokenType.BYTE]
        control = _END_SPELLINGS | _INFILL_SPELLINGS | set(filter(_BRACKETED.fullmatch, named))
        in_template = set(_TURN_MARKUP.findall(file.get("tokenizer.chat_template", str) or ""))
        self.types = list(types)
        for index, text in enumerate(tokens):
            if text in control or (text in in_template and types[index] == TokenType.NORMAL):
                self.types[index] = TokenType.CONTROL
            # In Qwen and Gemma, "</s>" is an ordinary tag of HTML.
            if text in _END_SPELLINGS or (text == "</s>" and types[index] == TokenType.CONTROL):
                ends.add(index)
        self.ends = frozenset(ends)
