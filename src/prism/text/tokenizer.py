"""The tokenizer that a GGUF file describes: byte-level BPE or SentencePiece."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import tokenizers
from gguf import TokenType

from prism.errors import ModelError
from prism.text.markers import Markers
from prism.weights.checkpoint import END_TOKENS_KEY
from prism.weights.file import ModelFile
from prism.weights.vocabulary import SPLIT_RULES

_KINDS = ("gpt2", "llama", "gemma4")
_SPACE = "\u2581"
# Files often declare only one of the tokens that end a turn.
_END_SPELLINGS = (
    *("<|im_end|>", "<|endoftext|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "<end_of_turn>"),
    *("<eos>", "<turn|>", "<|tool_response>"),
)
_CHAT_MARKUP = re.compile(r"</?(think|tool_call|tool_response)>|<\|.*>|<.*\|>")
# The reader of a reply needs these, even where a file calls them control tokens.
_READ_IN_REPLIES = re.compile(
    r'</?(think|tool_call)>|<\|(python_tag|")\|>|<\|(channel|tool_call)>|<(channel|tool_call)\|>'
)
_CONTROL, _ORDINARY = (TokenType.CONTROL, TokenType.UNKNOWN), (TokenType.NORMAL, TokenType.BYTE)


def _byte_spellings() -> dict[int, int]:
    """Byte-level BPE spells a byte as itself if that is printable, and else as the next character from 256 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {byte: byte for byte in printable} | dict(enumerate(others, 256))


_BYTE_OF_CHARACTER = _byte_spellings()


def _per_token(file: ModelFile, key: str, default: float, count: int) -> list[Any]:
    values = file.get(key, np.ndarray)
    if values is not None and len(values) != count:
        raise ModelError(f"metadata key {key} has {len(values)} entries for {count} tokens")
    return [default] * count if values is None else list(values.tolist())


def check_tokenizer(file: ModelFile, size: int) -> None:
    """The checks that take no time."""
    if (kind := file.value("tokenizer.ggml.model", str)) not in _KINDS:
        raise ModelError(f"tokenizer model {kind[:80]!r} is not supported; Prism knows {', '.join(_KINDS)}")
    if kind == "gpt2" and (name := file.value("tokenizer.ggml.pre", str)) not in SPLIT_RULES:
        raise ModelError(f"pre-tokenizer {name[:80]!r} is not supported; Prism knows {', '.join(SPLIT_RULES)}")
    if (count := len(file.value("tokenizer.ggml.tokens", list))) != size:
        raise ModelError(f"the tokenizer has {count} tokens, but the model has {size}")


def _listed_merges(file: ModelFile, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    parts = (merge.partition(" ") for merge in file.get("tokenizer.ggml.merges", list) or [])
    return [(left, right) for left, _, right in parts if left + right in vocabulary]  # none may make a marker


def _byte_level(file: ModelFile, vocabulary: dict[str, int]) -> dict[str, Any]:
    rule = SPLIT_RULES[file.value("tokenizer.ggml.pre", str)]
    merges = _listed_merges(file, vocabulary)
    steps: list[dict[str, Any]] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in rule.patterns
    ]
    steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": rule.whole_words},
    }


def _scored_merges(file: ModelFile, vocabulary: dict[str, int], size: int) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours whose union scores highest, which is BPE with merges in that order."""
    scores = _per_token(file, "tokenizer.ggml.scores", 0, size)
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocabulary, key=lambda piece: -scores[vocabulary[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]


def _sentence_piece(vocabulary: dict[str, int], merges: list[tuple[str, str]]) -> dict[str, Any]:
    return {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True},
    }


def _encoder(description: dict[str, Any]) -> Any:
    """Both series of the library read this JSON. Hosts that also use transformers need the one before 1.0."""
    encoder = tokenizers.Tokenizer.from_str(msgspec.json.encode({"version": "1.0", **description}).decode())
    if hasattr(encoder, "compile"):
        tokenizers.set_max_threads(1)
        return encoder.compile()
    return encoder


class Tokenizer:
    """Markers, such as `<|im_end|>`, become their tokens only where a caller asks. Call `check_tokenizer` first."""

    def __init__(self, file: ModelFile) -> None:
        self.tokens: list[str] = file.value("tokenizer.ggml.tokens", list)
        self._types = _per_token(file, "tokenizer.ggml.token_type", TokenType.NORMAL, len(self.tokens))
        self._type_array, kind = np.array(self._types), file.value("tokenizer.ggml.model", str)
        self._byte_level = kind == "gpt2"
        self.adds_space = file.value("tokenizer.ggml.add_space_prefix", bool, kind == "llama") and not self._byte_level
        self._sort_tokens(file.get("tokenizer.chat_template", str) or "")
        try:
            vocabulary = {text: index for index, text in self._of_type(_ORDINARY)}
            if self._byte_level:
                self._encoder = _encoder(_byte_level(file, vocabulary))
            else:
                listed = kind == "gemma4"
                merges = (
                    _listed_merges(file, vocabulary) if listed else _scored_merges(file, vocabulary, len(self.tokens))
                )
                self._encoder = _encoder(_sentence_piece(vocabulary, merges))
        except ModelError:
            raise
        except Exception as error:  # the library raises plain Exception
            raise ModelError(f"the tokenizer's metadata is not valid: {error}") from None
        self.start, self.end = (self._declared(file, name) for name in ("bos", "eos"))
        usually_starts = not self._byte_level or SPLIT_RULES[file.value("tokenizer.ggml.pre", str)].whole_words
        starts = file.value("tokenizer.ggml.add_bos_token", bool, usually_starts)
        self.opening = [self.start] if starts and self.start is not None else []
        ends = [self.end, self._declared(file, "eot"), self._declared(file, "eom")]
        ends += [self.marker_ids.get(spelling) for spelling in _END_SPELLINGS]
        ends += file.value(END_TOKENS_KEY, np.ndarray, np.array([], int)).tolist()
        never = file.value("tokenizer.ggml.suppress_tokens", np.ndarray, np.array([], int)).tolist()
        self.suppressed = [int(index) for index in never if index in range(len(self.tokens))]
        self.end_tokens = frozenset(index for index in ends if index is not None and 0 <= index < len(self.tokens))

    def _of_type(self, types: Iterable[int]) -> list[tuple[int, str]]:
        indices = np.flatnonzero(np.isin(self._type_array, list(types))).tolist()
        return [(index, text) for index in indices if (text := self.tokens[index])]

    def _sort_tokens(self, template: str) -> None:
        """Some added tokens are markup. The others, such as runs of spaces, are words that match in any text."""
        self.marker_ids = {text: index for index, text in self._of_type(_CONTROL)}
        self._word_ids: dict[str, int] = {}
        for index, text in self._of_type([TokenType.USER_DEFINED]):
            is_markup = _CHAT_MARKUP.fullmatch(text) or (text.strip() and text in template)
            (self.marker_ids if is_markup else self._word_ids)[text] = index
        self.markers, self._words = Markers(self.marker_ids), Markers(self._word_ids)

    def _declared(self, file: ModelFile, name: str) -> int | None:
        index = file.get(f"tokenizer.ggml.{name}_token_id", int)
        if index is not None and index not in range(len(self.tokens)):
            raise ModelError(f"the {name} token {index} is not in the vocabulary")
        return index

    def encode(self, text: str, *, continuing: bool = False) -> list[int]:
        """Plain text: it never gives a marker. Text that is `continuing` gets no space put before it."""
        ids, space = [], " " * (self.adds_space and not continuing)
        for index, piece in enumerate(self._words.split(text)):
            if index % 2:
                ids.append(self._word_ids[piece])
            elif piece:
                ids += self._encoder.encode(space + piece, add_special_tokens=False).ids
        return ids

    def encode_marked(self, text: str, *, continuing: bool = False) -> list[int]:
        """Text in which each marker that `Markers.escape` has not touched stands for its token."""
        ids = []
        for index, piece in enumerate(self.markers.split(text)):
            if index % 2:
                ids.append(self.marker_ids[piece])
            else:
                ids += self.encode(self.markers.unescape(piece), continuing=continuing)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """With every marker spelled out."""
        pieces = (
            self.tokens[token].encode() if self._types[token] not in _ORDINARY else self.piece(token) for token in ids
        )
        return b"".join(pieces).decode(errors="replace")

    def piece(self, token: int) -> bytes:
        """A token's share of a text. Control tokens have none, unless they are markup that a reader needs."""
        text, kind = self.tokens[token], self._types[token]
        if kind == TokenType.UNUSED or (kind in _CONTROL and not _READ_IN_REPLIES.fullmatch(text)):
            return b""
        if not self._byte_level:
            is_byte = kind == TokenType.BYTE and re.fullmatch("<0x[0-9A-Fa-f]{2}>", text)
            return bytes.fromhex(text[3:5]) if is_byte else text.replace(_SPACE, " ").encode()
        if kind not in _ORDINARY or not _BYTE_OF_CHARACTER.keys() >= set(map(ord, text)):
            return text.encode()
        return text.translate(_BYTE_OF_CHARACTER).encode("latin-1")
