"""Byte-pair encoding of plain text, for byte-level and SentencePiece vocabularies.

The `tokenizers` library does the merging. It needs many times a text's size in working memory, so long text is given
to it in chunks, cut only where the cut changes no token.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import tokenizers

from prism.errors import RejectedInput
from prism.weights.vocabulary import SPACE, SplitRule

CHUNK_CHARACTERS = 1 << 14

_REPLACEMENT = "\ufffd"
_PREFIX_LENGTH = 4
# Under every split rule, a word ends at these places whatever comes before and after.
_WORD_END = re.compile(
    r"\S(?= )"
    r"|[0-9A-Za-z\u3041-\u3096\u4e00-\u9fa5](?=[\n\t\r!-/:-@\u3001\u3002\uff0c])"  # before punctuation
    r"|[A-Za-z](?=[0-9])"
)
_SENTENCE_PIECE_SEPARATORS = (SPACE, "\n", ",", "0", "\u3002", "\uff0c")


def _byte_spellings() -> dict[int, int]:
    """Byte-level BPE spells a byte as itself if that is printable, and else as the next character from 256 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {byte: byte for byte in printable} | dict(enumerate(others, 256))


BYTE_OF_CHARACTER = _byte_spellings()
_CHARACTER_OF_BYTE = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}


def _compiled(description: dict[str, Any]) -> Any:
    """Both series of the library read this JSON. Hosts that also use transformers need the one before 1.0."""
    encoder = tokenizers.Tokenizer.from_str(msgspec.json.encode({"version": "1.0", **description}).decode())
    if hasattr(encoder, "compile"):
        tokenizers.set_max_threads(1)
        return encoder.compile()
    return encoder


def _longest_by_prefix(tokens: Iterable[str]) -> dict[str, int]:
    """The length of the longest token that starts with each prefix."""
    return {token[:_PREFIX_LENGTH]: len(token) for token in sorted(tokens, key=len) if len(token) >= _PREFIX_LENGTH}


class Encoder:
    """Turns text into ordinary tokens. Its vocabulary holds no markers, so no text can give one."""

    def __init__(
        self, description: dict[str, Any], cut_after: re.Pattern[str], missing_bytes: Iterable[int], alphabet: set[str]
    ) -> None:
        self._library = _compiled(description)
        self._cut_after = cut_after
        self._missing_bytes = frozenset(missing_bytes)
        self._alphabet = alphabet  # characters that have a token of their own, and so need none for their bytes
        self._longest = _longest_by_prefix(description["model"]["vocab"])

    def _spelled(self, text: str) -> str:
        """The text as the vocabulary writes it."""
        raise NotImplementedError

    def _has_tokens_for(self, character: str) -> bool:
        return character in self._alphabet or self._missing_bytes.isdisjoint(character.encode())

    def _with_replacements(self, text: str) -> str:
        """The library drops what has no token, which joins its neighbours: "12", U+001D, "34" would read as 1234."""
        if not self._missing_bytes:
            return text
        missing = [ord(character) for character in set(text) if not self._has_tokens_for(character)]
        if not missing:
            return text
        if not self._has_tokens_for(_REPLACEMENT):
            raise RejectedInput(f"the model's vocabulary has no token for the character U+{min(missing):04X}")
        return text.translate(dict.fromkeys(missing, _REPLACEMENT))

    def chunks(self, text: str) -> Iterator[str]:
        """The parts to `encode` one by one, of about `CHUNK_CHARACTERS` where the text has places to cut.

        A character that the vocabulary cannot spell becomes U+FFFD.
        """
        text = self._with_replacements(text)
        start = 0
        while start < len(text):
            cut = self._cut_after.search(text, start + CHUNK_CHARACTERS)
            end = cut.end() if cut else len(text)
            yield text[start:end]
            start = end

    def encode(self, chunk: str) -> list[int]:
        """The tokens of one of `chunks`."""
        ids: list[int] = self._library.encode(chunk, add_special_tokens=False).ids
        return ids

    def fewest_tokens(self, chunk: str, enough: int) -> int:
        """A lower bound on a chunk's tokens, found without merging. Counting stops once it is above `enough`."""
        spelled = self._spelled(chunk)
        count = 0
        covered = 0  # `count` tokens cannot reach beyond this position
        reach = 0  # nor can one token more reach beyond this one
        for position in range(len(spelled)):
            longest = self._longest.get(spelled[position : position + _PREFIX_LENGTH], _PREFIX_LENGTH - 1)
            if position + longest > reach:
                reach = position + longest
            if position == covered:
                count += 1
                covered = reach
                if count > enough:
                    break
        return count


class ByteLevel(Encoder):
    """BPE over the bytes of each word, as in GPT-2, Llama 3 and Qwen."""

    def __init__(self, vocabulary: dict[str, int], merges: list[tuple[str, str]], rule: SplitRule) -> None:
        steps: list[dict[str, Any]] = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in rule.patterns
        ]
        steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})
        description = {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": rule.whole_words},
        }
        missing = [byte for character, byte in BYTE_OF_CHARACTER.items() if chr(character) not in vocabulary]
        super().__init__(description, _WORD_END, missing, alphabet=set())

    def _spelled(self, text: str) -> str:
        return text.encode().decode("latin-1").translate(_CHARACTER_OF_BYTE)


def _between_tokens(vocabulary: dict[str, int]) -> re.Pattern[str]:
    """Matches a character before a separator, unless some token holds the two together."""
    choices = []
    for separator in _SENTENCE_PIECE_SEPARATORS:
        joined = {separator}
        for token in vocabulary:
            if separator in token[1:]:
                joined.update(part[-1] for part in token.split(separator)[:-1] if part)
        before = re.escape("".join(joined).replace(SPACE, SPACE + " "))
        choices.append(f"[^{before}](?={separator.replace(SPACE, ' ')})")
    return re.compile("|".join(choices))


class SentencePiece(Encoder):
    """BPE over characters, with tokens for bytes to fall back on, as in Llama 2 and Gemma."""

    def __init__(self, vocabulary: dict[str, int], merges: list[tuple[str, str]]) -> None:
        description = {
            "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True},
        }
        missing = [byte for byte in range(256) if f"<0x{byte:02X}>" not in vocabulary]
        alphabet = {token for token in vocabulary if len(token) == 1} if missing else set()
        super().__init__(description, _between_tokens(vocabulary), missing, alphabet)

    def _spelled(self, text: str) -> str:
        return text.replace(" ", SPACE)

    def _has_tokens_for(self, character: str) -> bool:
        return super()._has_tokens_for(self._spelled(character))
