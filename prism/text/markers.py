"""Keep the spellings of control tokens, such as `<|im_end|>`, from acting as such when they occur in a message.

A message's text is escaped before the template sees it, by putting a lone surrogate inside each spelling. No valid
text holds one, so nothing can forge the escape, and neither the template's string tests nor the tokenizer's search
will find the spelling.
"""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import groupby

_BREAK = "\ud800"
_SHIFTED = 0xD801  # a spelling of one character has no inside, so a surrogate from here on stands in for it
_FEW_CHOICES = 16
_MOST_NESTING = 8


def _longest_of(spellings: list[str], nesting: int = 0) -> str:
    """A pattern for the longest of the spellings that matches.

    Shared beginnings are written once. Otherwise each "<" of a text would be tried against all of Gemma 3's 6,000.
    """
    if len(spellings) <= _FEW_CHOICES or nesting == _MOST_NESTING:
        return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    choices = []
    for _, alike in groupby(sorted(spellings, reverse=True), key=lambda text: text[:1]):  # "" comes last
        group = list(alike)
        shared = os.path.commonprefix(group)  # noqa: RUF071  (these are not paths)
        endings = _longest_of([text[len(shared) :] for text in group], nesting + 1)
        choices.append(f"{re.escape(shared)}(?:{endings})")
    return "|".join(choices)


class Markers:
    """Finds a set of spellings in text, and hides them in text that must stay plain."""

    def __init__(self, spellings: Iterable[str]) -> None:
        ordered = sorted(spellings, key=len, reverse=True)
        choices = _longest_of(ordered) or "(?!)"
        self._whole = re.compile(choices)
        self._starts = re.compile(f"(?=(?:{choices}))(.)", re.DOTALL)
        self._prefixes = {text[:length] for text in ordered for length in range(1, len(text))}
        self._longest = len(ordered[0]) if ordered else 0
        singles = [text for text in ordered if len(text) == 1][: 0xDFFF - _SHIFTED]
        self._hide = {ord(text): _SHIFTED + index for index, text in enumerate(singles)}
        self._show = {stand_in: character for character, stand_in in self._hide.items()}

    def split(self, text: str) -> Iterator[tuple[str, str]]:
        """Each stretch of plain text with the marker that follows it. The last has "" for its marker."""
        start = 0
        for match in self._whole.finditer(text):
            yield text[start : match.start()], match[0]
            start = match.end()
        yield text[start:], ""

    def escape(self, text: str) -> str:
        """The text with every spelling broken, so that `split` finds none."""
        text = self._starts.sub(rf"\1{_BREAK}", text.translate(self._hide) if self._hide else text)
        end = len(text.rstrip())
        for start in range(end - 1, max(-1, end - self._longest), -1):
            if text[start:end] in self._prefixes:  # what the template puts next could complete it
                return text[:end] + _BREAK + text[end:]
        return text

    def unescape(self, text: str) -> str:
        """Undo `escape`."""
        return (text.translate(self._show) if self._show else text).replace(_BREAK, "")
