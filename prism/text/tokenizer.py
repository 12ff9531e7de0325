"""The tokenizer that a GGUF file describes: byte-level BPE or SentencePiece."""

import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from gguf import TokenType

from prism.errors import ModelError, RejectedInput
from prism.text import bpe
from prism.text.markers import Markers
from prism.text.special_tokens import SpecialTokens, listed_tokens
from prism.weights.file import ModelFile
from prism.weights.vocabulary import NORMALIZER_KEY, PREPEND_SCHEME_KEY, SPACE, SPLIT_RULES, STRIP_KEYS

_KINDS = ("gpt2", "llama", "gemma4")
_CHAT_MARKUP = re.compile(r"</?(think|tool_call|tool_response)>|<\|.*>|<.*\|>")
# The reader of a reply needs these, even where a file calls them control tokens.
_READ_IN_REPLIES = re.compile(
    r'</?(think|tool_call)>|<\|(python_tag|")\|>|<\|(channel|tool_call)>|<(channel|tool_call)\|>'
)
_CONTROL = (TokenType.CONTROL, TokenType.UNKNOWN)
_ORDINARY = (TokenType.NORMAL, TokenType.BYTE)
_WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_MANY_ACCENTS = re.compile(r"[^\w\x00-\x7f]{64}")
# Text that is only somewhat too long is tokenized whole, so that an error can give its exact count.
_EXACT_COUNT_FACTOR = 3
_EXACT_COUNT_TOKENS = 1 << 16
_LONG_CHUNK = 4 * bpe.CHUNK_CHARACTERS


class TooManyTokens(RejectedInput):
    """A text has more tokens than the limit. It was not tokenized to its end, so only a lower bound is known."""

    def __init__(self, at_least: int) -> None:
        super().__init__(f"the text has at least {at_least} tokens")
        self.at_least = at_least


class _Output:
    """The tokens found so far. It raises `TooManyTokens` once they are far beyond the limit."""

    def __init__(self, limit: int | None) -> None:
        self.ids = array("i")  # a ninth of the size of a list
        self.limit = limit

    def add(self, ids: list[int]) -> None:
        self.ids.extend(ids)
        if self.limit is not None and len(self.ids) > max(_EXACT_COUNT_FACTOR * self.limit, _EXACT_COUNT_TOKENS):
            raise TooManyTokens(len(self.ids))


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
    if (form := file.value(NORMALIZER_KEY, str, "NFC")) != "NFC":
        raise ModelError(f"the normalizer {form[:80]!r} is not supported; Prism knows NFC")


def _listed_merges(file: ModelFile, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """The file's merges, without any that take or make a marker."""
    added = {text for text in file.value("tokenizer.ggml.tokens", list) if text not in vocabulary}
    merges = []
    for merge in file.get("tokenizer.ggml.merges", list) or []:
        left, _, right = merge.partition(" ")
        if left + right in vocabulary and left not in added and right not in added:
            merges.append((left, right))
    return merges


def _scored_merges(file: ModelFile, vocabulary: dict[str, int], size: int) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours whose union scores highest, which is BPE with merges in that order."""
    scores = _per_token(file, "tokenizer.ggml.scores", 0, size)
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocabulary, key=lambda piece: -scores[vocabulary[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]


def _encoder(file: ModelFile, vocabulary: dict[str, int], size: int) -> bpe.Encoder:
    kind = file.value("tokenizer.ggml.model", str)
    try:
        if kind == "gpt2":
            rule = SPLIT_RULES[file.value("tokenizer.ggml.pre", str)]
            return bpe.ByteLevel(vocabulary, _listed_merges(file, vocabulary), rule)
        if kind == "gemma4":
            return bpe.SentencePiece(vocabulary, _listed_merges(file, vocabulary))
        return bpe.SentencePiece(vocabulary, _scored_merges(file, vocabulary, size))
    except ModelError:
        raise
    except Exception as error:  # the library raises plain Exception
        raise ModelError(f"the tokenizer's metadata is not valid: {error}") from None


def _composed(text: str) -> str:
    """The text in NFC. Python sorts a run of accents in quadratic time, so a very long run is taken in parts."""
    cuts = [match.end() for match in _MANY_ACCENTS.finditer(text)]
    parts = (text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
    return "".join(unicodedata.normalize("NFC", part) for part in parts)


class Tokenizer:
    """Markers, such as `<|im_end|>`, become their tokens only where a caller asks. Call `check_tokenizer` first."""

    def __init__(self, file: ModelFile, own_template: str | None = None) -> None:
        """An added token that a chat template spells is markup. `own_template` is one from outside the file."""
        self.tokens: list[str] = file.value("tokenizer.ggml.tokens", list)
        stated_types = _per_token(file, "tokenizer.ggml.token_type", TokenType.NORMAL, len(self.tokens))
        special = SpecialTokens(file, self.tokens, stated_types)
        self.start = special.start
        self.end = special.end
        self.opening = special.opening
        self.end_tokens = special.ends
        self.suppressed = special.suppressed
        self._types = special.types
        self._type_array = np.array(self._types)

        kind = file.value("tokenizer.ggml.model", str)
        self._byte_level = kind == "gpt2"
        self.adds_space = file.value("tokenizer.ggml.add_space_prefix", bool, kind == "llama") and not self._byte_level
        self._composes = file.get(NORMALIZER_KEY, str) == "NFC"
        self._prepend_scheme = file.get(PREPEND_SCHEME_KEY, str)
        self._strip_left = frozenset(listed_tokens(file, STRIP_KEYS["lstrip"], len(self.tokens)))
        self._strip_right = frozenset(listed_tokens(file, STRIP_KEYS["rstrip"], len(self.tokens)))
        templates = [file.get(f"tokenizer.chat_template{variant}", str) for variant in ("", ".tool_use")]
        self._sort_tokens("\n".join(filter(None, [*templates, own_template])))
        vocabulary = {text: index for index, text in self._of_type(_ORDINARY)}
        self._encoder = _encoder(file, vocabulary, len(self.tokens))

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
        self.markers = Markers(self.marker_ids)
        self._words = Markers(self._word_ids)

    def encode(self, text: str, *, continuing: bool = False, limit: int | None = None) -> list[int]:
        """Plain text: it never gives a marker.

        Text that is `continuing` is part of a reply, so it is taken as it is: a grammar may demand exactly its bytes.
        It gets no space put before it, and is not normalised.

        Text with far more than `limit` tokens raises `TooManyTokens`, at a cost that depends on the limit. Text with
        only somewhat more is returned whole, so the caller must still check the length.
        """
        output = _Output(limit)
        self._add_plain(text, output, continuing)
        return output.ids.tolist()

    def encode_marked(self, text: str, *, continuing: bool = False, limit: int | None = None) -> list[int]:
        """Like `encode`, but each marker that `Markers.escape` has not touched stands for its token."""
        output = _Output(limit)
        for plain, marker in self._split(text, self.markers, self.marker_ids, continuing):
            self._add_plain(self.markers.unescape(plain), output, continuing)
            output.add(marker)
        return output.ids.tolist()

    def _split(
        self, text: str, spellings: Markers, ids: dict[str, int], continuing: bool
    ) -> Iterator[tuple[str, list[int]]]:
        """Each stretch of plain text with the added token that follows it. The last stretch has none."""
        previous: list[int] = []
        for plain, spelling in spellings.split(text):
            following = [ids[spelling]] if spelling else []
            if self._strip_right.intersection(previous) and not continuing:
                plain = plain.lstrip(_WHITE_SPACE)
            if self._strip_left.intersection(following) and not continuing:
                plain = plain.rstrip(_WHITE_SPACE)
            yield plain, following
            previous = following

    def _needs_space(self, text: str, *, is_first: bool) -> bool:
        """SentencePiece puts a space before every stretch of text. A Metaspace step is more sparing."""
        if self._prepend_scheme is None:
            return self.adds_space
        if text.startswith((" ", SPACE)):
            return False
        return is_first or self._prepend_scheme == "always"

    def _add_plain(self, text: str, output: _Output, continuing: bool) -> None:
        if self._composes and not continuing:  # the markers have been found by now, so this cannot make one
            text = _composed(text)
        for plain, word in self._split(text, self._words, self._word_ids, continuing):
            if plain and not continuing and self._needs_space(plain, is_first=not output.ids):
                plain = " " + plain
            for chunk in self._encoder.chunks(plain):
                self._add_chunk(chunk, output)
            output.add(word)

    def _add_chunk(self, chunk: str, output: _Output) -> None:
        # A chunk is this long only if it has no place to cut, and the library would have to take it all at once.
        if output.limit is not None and len(chunk) > _LONG_CHUNK:
            room = output.limit - len(output.ids)
            fewest = self._encoder.fewest_tokens(chunk, room)
            if fewest > room:
                raise TooManyTokens(len(output.ids) + fewest)
        output.add(self._encoder.encode(chunk))

    def decode(self, ids: Iterable[int]) -> str:
        """With every marker spelled out."""
        pieces = (
            self.tokens[token].encode() if self._types[token] not in _ORDINARY else self.piece(token) for token in ids
        )
        return b"".join(pieces).decode(errors="replace")

    def piece(self, token: int) -> bytes:
        """A token's share of a text. Control tokens have none, unless they are markup that a reader needs."""
        text = self.tokens[token]
        kind = self._types[token]
        if kind == TokenType.UNUSED or (kind in _CONTROL and not _READ_IN_REPLIES.fullmatch(text)):
            return b""
        if not self._byte_level:
            is_byte = kind == TokenType.BYTE and re.fullmatch("<0x[0-9A-Fa-f]{2}>", text)
            return bytes.fromhex(text[3:5]) if is_byte else text.replace(SPACE, " ").encode()
        if kind not in _ORDINARY or not bpe.BYTE_OF_CHARACTER.keys() >= set(map(ord, text)):
            return text.encode()
        return text.translate(bpe.BYTE_OF_CHARACTER).encode("latin-1")
