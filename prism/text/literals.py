"""Write Python's literals as JSON's, in one pass that never fails and works on unfinished text."""

import string

import msgspec

from prism.text.scanner import BLANKS

_WORDS = {
    python[:length]: json[:length]
    for python, json in (("True", "true"), ("False", "false"), ("None", "null"))
    for length in range(1, len(python) + 1)
}
_LETTERS = frozenset(string.ascii_letters + string.digits + "_")


class Normaliser:
    """Takes a character at a time. It holds back an unfinished word or escape, and blanks that may be the last."""

    def __init__(self) -> None:
        self.quote = ""  # of the string that is open
        self.closers: list[str] = []  # of the brackets that are open
        self._word: list[str] = []
        self._blanks: list[str] = []
        self._escaping = False

    def feed(self, character: str) -> str:
        """The JSON text that this character releases."""
        if self.quote:
            return self._in_string(character)
        if character in BLANKS:
            self._blanks.append(character)
            return self._end_word()
        before = ("" if character in _LETTERS else self._end_word()) + "".join(self._blanks)
        self._blanks.clear()
        if character in _LETTERS:
            self._word.append(character)
            return before
        if character in "'\"":
            self.quote = character
            return before + '"'
        if character in "{[":
            self.closers.append("}" if character == "{" else "]")
        elif character in "}]":
            while self.closers and self.closers.pop() != character:
                pass
        return before + character

    def _in_string(self, character: str) -> str:
        if self._escaping:
            self._escaping = False
            return "'" if character == self.quote == "'" else "\\" + character
        if character == "\\":
            self._escaping = True
            return ""
        if character == self.quote:
            self.quote = ""
            return '"'
        return '\\"' if character == '"' else character

    def _end_word(self) -> str:
        word = "".join(self._word)
        self._word.clear()
        return _WORDS.get(word, word)

    def finish(self, *, close: bool = False) -> str:
        """What was held back, less the blanks. `close` also ends the open string and brackets."""
        rest = self._end_word()
        if self._escaping:
            rest += "\\\\" if close else "\\"  # a lone backslash would escape the closing quote
        if not close:
            return rest
        if self.quote:
            rest += '"'
        return rest + "".join(reversed(self.closers))


def normalised(text: str, *, close: bool = False) -> str:
    """The whole text with JSON's literals. `close` also ends an open string and open brackets."""
    normaliser = Normaliser()
    return "".join(map(normaliser.feed, text)) + normaliser.finish(close=close)


def is_json(text: str) -> bool:
    """Whether the text is one whole JSON value."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)  # this converts no number, so none is too large
    except (ValueError, RecursionError):
        return False
    return True


def quoted(text: str) -> str:
    """The text as a JSON string."""
    return msgspec.json.encode(text).decode()


def as_json(text: str, *, cut: bool) -> str:
    """A bare value. One that is not JSON even when normalised becomes a string, unless it was cut off."""
    value = normalised(text := text.strip(BLANKS))
    return value if cut or is_json(value) else quoted(text)
