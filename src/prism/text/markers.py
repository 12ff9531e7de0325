"""Keep the spellings of control tokens, such as `<|im_end|>`, from acting as such when they occur in a message.

A message's text is escaped before the template sees it, by putting a lone surrogate inside each spelling. No valid
text holds one, so nothing can forge the escape, and neither the template's string tests nor the tokenizer's search
will find the spelling.
"""

import re
from collections.abc import Iterable, Iterator

_BREAK = "\ud800"
_SHIFTED = 0xD801  # a spelling of one character has no inside, so a surrogate from here on stands in for it


class Markers:
    def __init__(self, spellings: Iterable[str]) -> None:
        ordered = sorted(spellings, key=len, reverse=True)
        choices = "|".join(map(re.escape, ordered)) or "(?!)"
        self._whole, self._starts = re.compile(f"({choices})"), re.compile(f"(?=(?:{choices}))(.)", re.DOTALL)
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
        text = self._starts.sub(rf"\1{_BREAK}", text.translate(self._hide) if self._hide else text)
        end = len(text.rstrip())
        for start in range(end - 1, max(-1, end - self._longest), -1):
            if text[start:end] in self._prefixes:  # what the template puts next could complete it
                return text[:end] + _BREAK + text[end:]
        return text

    def unescape(self, text: str) -> str:
        return (text.translate(self._show) if self._show else text).replace(_BREAK, "")
