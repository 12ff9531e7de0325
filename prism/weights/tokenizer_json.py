"""A Hugging Face `tokenizer.json` in GGUF's terms. Each of its settings is carried over, or refused by name.

Version 1.0 of the `tokenizers` library saves another layout than the earlier ones, and both are read.
"""

import re
from typing import Any

from gguf import GGUFWriter, TokenType

from prism.errors import ModelError
from prism.weights.vocabulary import (
    GPT2_PATTERN,
    NORMALIZER_KEY,
    PREPEND_SCHEME_KEY,
    SPACE,
    SPLIT_RULES,
    STRIP_KEYS,
    SplitRule,
)

Component = dict[str, Any]


def _steps(component: Component | None) -> list[Component]:
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    parts = next(value for value in component.values() if isinstance(value, list))
    return [step for part in parts for step in _steps(part)]


def _unsupported(step: Component, role: str) -> ModelError:
    return ModelError(f"the tokenizer's {step['type']} {role} is not supported with these settings")


def _split_rule_name(steps: list[Component], whole_words: bool) -> str:
    patterns = []
    for step in steps:
        isolates = step.get("behavior", "Isolated").lower() == "isolated" and not step.get("invert")
        match step:
            case {"type": "Split", "pattern": {"Regex": str(pattern) | {"pattern": str(pattern)}}} if isolates:
                patterns.append(pattern)
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(r"\p{N}")
            case {"type": "ByteLevel", "add_prefix_space": False} if step is steps[-1]:
                if step.get("use_regex", True):
                    patterns.append(GPT2_PATTERN)
            case _:
                raise _unsupported(step, "pre-tokenizer")
    rule = SplitRule(tuple(patterns), whole_words)
    for name, known in SPLIT_RULES.items():
        if known == rule:
            return name
    raise ModelError("the tokenizer splits text by a rule that Prism does not know")


class TokenizerJson:
    """A checkpoint's tokenizer.

    `source` is `tokenizer.json`, `settings` is `tokenizer_config.json`, and the model has `size` tokens.
    """

    def __init__(self, source: dict[str, Any], settings: dict[str, Any], size: int) -> None:
        self._settings = settings
        self._size = size
        self._model = source["model"]
        self._normalizers = _steps(source.get("normalizer"))
        self._pre_tokenizers = _steps(source.get("piece_normalizer")) + _steps(source.get("pre_tokenizer"))
        self._post_processors = _steps(source.get("post_processor"))
        has_byte_step = any(step["type"] == "ByteLevel" for step in self._pre_tokenizers)
        self._byte_level = has_byte_step or self._model.get("byte_level", False)
        self._check_model()
        # Transformers adds the tokens that only the settings list.
        self._added = {added["id"]: added for added in source.get("added_tokens", [])}
        for index, added in (settings.get("added_tokens_decoder") or {}).items():
            self._added.setdefault(int(index), added)
        self._tokens, self._types = self._token_table()

    def _check_model(self) -> None:
        if self._model["type"] != "BPE":
            raise ModelError(f"a {self._model['type']} tokenizer is not supported, only BPE")
        if not self._byte_level and not self._model.get("byte_fallback"):
            raise ModelError("a tokenizer with neither ByteLevel nor byte_fallback is not supported")
        refused = ["dropout", "continuing_subword_prefix", "end_of_word_suffix"]
        if not self._byte_level:
            refused.append("ignore_merges")
        for key in refused:
            if self._model.get(key):
                raise ModelError(f"the tokenizer's setting {key} is not supported")

    def _added_entry(self, added: dict[str, Any]) -> tuple[str, TokenType]:
        text = added["content"]
        if added.get("special") or re.fullmatch(r"<\|.*\|>", text):
            return text, TokenType.CONTROL
        if added.get("single_word"):
            raise ModelError(f"the added token {text[:80]!r} has single_word, which is not supported")
        if not self._byte_level:
            text = text.replace(SPACE, " ")  # it is matched in raw text
        return text, TokenType.USER_DEFINED

    def _token_table(self) -> tuple[list[str], list[int]]:
        entries = {index: (text, TokenType.NORMAL) for text, index in self._model["vocab"].items()}
        for index, added in self._added.items():
            text, kind = self._added_entry(added)
            if index < self._size or kind != TokenType.CONTROL:  # a text model may lack the tokens for images
                entries[index] = text, kind
        tokens = [f"[PAD{index}]" for index in range(self._size)]
        types = [int(TokenType.UNUSED)] * self._size
        for index, (text, kind) in entries.items():
            if not 0 <= index < self._size:
                raise ModelError(f"the tokenizer has token {index}, but the model has only {self._size}")
            is_byte = not self._byte_level and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
            tokens[index] = text
            types[index] = int(TokenType.BYTE if is_byte else kind)
        return tokens, types

    def named(self, kind: str) -> int | None:
        """The token that the settings name as "bos" or "eos"."""
        token = self._settings.get(f"{kind}_token")
        text = token["content"] if isinstance(token, dict) else token
        return self._tokens.index(text) if text in self._tokens else None

    def _surrounding(self) -> tuple[list[int], list[int]]:
        """The tokens that the post-processor puts before a text, and after it."""
        before: list[int] = []
        after: list[int] = []
        for step in self._post_processors:
            if step["type"] == "ByteLevel":  # it changes only offsets
                continue
            if step["type"] != "TemplateProcessing":
                raise _unsupported(step, "post-processor")
            side = before
            for item in step["single"]:
                match item:
                    case {"SpecialToken": {"id": name}}:
                        listed = step.get("special_tokens", {}).get(name)
                        side += listed["ids"] if listed else [self._tokens.index(name)]
                    case {"ids": ids}:
                        side += ids
                    case _:  # the text itself
                        side = after
        return before, after

    def opening(self) -> list[int]:
        """The token that opens every text, if there is one."""
        before, _ = self._surrounding()
        if len(before) > 1 or (before and self.named("bos") not in (None, before[0])):
            raise ModelError("a post-processor that opens a text with anything but the bos_token is not supported")
        return before

    def write(self, writer: GGUFWriter) -> None:
        """Write the vocabulary, and the rules for using it."""
        writer.add_token_list(self._tokens)
        writer.add_token_types(self._types)
        merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in self._model["merges"]]
        normalizers = [step for step in self._normalizers if step["type"] != "NFC"]
        if len(normalizers) < len(self._normalizers):
            writer.add_string(NORMALIZER_KEY, "NFC")
        if self._byte_level:
            self._write_byte_level(writer, normalizers, merges)
        else:
            self._write_sentence_piece(writer, normalizers, merges)
        before, after = self._surrounding()
        writer.add_add_bos_token(bool(before))
        if after:
            writer.add_add_eos_token(True)
        for setting, key in STRIP_KEYS.items():
            ids = [index for index, added in self._added.items() if added.get(setting) and index < self._size]
            if ids:
                writer.add_array(key, ids)

    def _write_byte_level(self, writer: GGUFWriter, normalizers: list[Component], merges: list[list[str]]) -> None:
        if normalizers:
            raise _unsupported(normalizers[0], "normalizer")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_split_rule_name(self._pre_tokenizers, self._model.get("ignore_merges", False)))
        writer.add_token_merges([" ".join(merge) for merge in merges])

    def _write_sentence_piece(self, writer: GGUFWriter, normalizers: list[Component], merges: list[list[str]]) -> None:
        if writer.arch == "gemma4":
            writer.add_tokenizer_model("gemma4")
            writer.add_token_merges([" ".join(merge) for merge in merges])
        else:
            ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in self._tokens])
        prepends, replaces_spaces = _space_normalizers(normalizers)
        scheme = self._metaspace_scheme(replaces_spaces)
        writer.add_add_space_prefix(prepends or scheme != "never")
        if scheme != "never" and not prepends:
            writer.add_string(PREPEND_SCHEME_KEY, scheme)

    def _metaspace_scheme(self, replaces_spaces: bool) -> str:
        """When the pre-tokenizer puts a space before text: "always", "first" or "never"."""
        scheme = "never"
        for step in self._pre_tokenizers:
            match step:
                case {"type": "Metaspace", "replacement": "\u2581"} if self._is_plain_metaspace(step):
                    replaces_spaces = True
                    oldest_form = "always" if step.get("add_prefix_space", True) else "never"
                    scheme = step.get("prepend_scheme") or step.get("prepend") or oldest_form
                case {"type": "Split", "pattern": {"String": " "}} if replaces_spaces:
                    pass  # Gemma's, which finds no space left to split at
                case {"type": "Split", "pattern": {"String": "\u2581"}, "behavior": "MergedWithNext"} if (
                    not self._joins_words()
                ):
                    pass
                case _:
                    raise _unsupported(step, "pre-tokenizer")
        if not replaces_spaces:
            raise ModelError("a tokenizer with byte_fallback that does not write spaces as U+2581 is not supported")
        return scheme

    def _is_plain_metaspace(self, step: Component) -> bool:
        if "whitespace_match" in step:  # the newer layout, in which splitting is a step of its own
            return bool(step["whitespace_match"] == "only_space")
        return not step.get("split", True) or not self._joins_words()

    def _joins_words(self) -> bool:
        """Whether splitting before each space would change any text's tokens."""
        return any(SPACE in text[1:] for text in self._model["vocab"])


def _space_normalizers(steps: list[Component]) -> tuple[bool, bool]:
    """Whether they put a space before text, and whether they write spaces as SentencePiece does."""
    prepends = False
    replaces = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "\u2581"} if not prepends:
                prepends = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                replaces = True
            case _:
                raise _unsupported(step, "normalizer")
    return prepends, replaces
