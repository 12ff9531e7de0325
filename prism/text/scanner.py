"""Read text that arrives in pieces as if it were all there.

A reader is a generator. It takes text through a `Scanner` with `yield from`, and is suspended whenever the answer
depends on text still to come. So it never sees where the pieces break, and never reads anything twice.
"""

from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

from prism.text.stops import StopStrings

T = TypeVar("T")

Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

BLANKS = " \t\r\n"


class Scanner:
    """The text that has arrived and is not yet read. Methods that give a `Reading` wait for more as needed."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self.ended = False
        self._recordings: list[list[str]] = []

    def feed(self, text: str, *, last: bool) -> None:
        """Add a piece. `last` says that no more will come."""
        self._text = self._text[self._at :] + text
        self._at = 0
        self.ended = last

    def take(self, count: int = 1) -> str:
        """Up to `count` characters that have arrived already."""
        piece = self._text[self._at : self._at + count]
        self._at += len(piece)
        for recording in self._recordings:
            recording.append(piece)
        return piece

    def recording(self, reader: Reading[None]) -> Reading[str]:
        """Run a reader, and give all the text that it took."""
        self._recordings.append([])
        yield from reader
        return "".join(self._recordings.pop())

    def ends_within(self, word: str) -> bool:
        """Whether the text has ended, and all that is left is the start of `word`."""
        return self.ended and word.startswith(self._text[self._at : self._at + len(word) + 1])

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, word: str) -> Reading[bool]:
        """Whether `word` comes next."""
        while (ahead := self._text[self._at : self._at + len(word)]) != word:
            if self.ended or not word.startswith(ahead):
                return False
            yield
        return True

    def takes(self, word: str) -> Reading[bool]:
        """Take `word` if it comes next."""
        if found := (yield from self.sees(word)):
            self.take(len(word))
        return found

    def run(self, belongs: Callable[[str], bool]) -> Reading[str]:
        """Take characters for as long as they belong."""
        characters = []
        while (character := (yield from self.peek())) and belongs(character):
            characters.append(self.take())
        return "".join(characters)

    def skip(self, characters: str = BLANKS) -> Reading[str]:
        """Pass over any of these, and peek at what follows."""
        yield from self.run(characters.__contains__)
        return (yield from self.peek())

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[str]:
        """Pass text on up to the first marker, which is given and not taken. The end gives ""."""
        while True:
            end = len(self._text)
            found = ""
            for marker in markers:
                if (start := self._text.find(marker, self._at, end + len(marker) - 1)) >= 0:
                    found = marker
                    end = start
            if not found and not self.ended:
                end = max(self._at, StopStrings.safe_length(self._text, markers))
            if end > self._at:
                sink(self.take(end - self._at))
            if found or self.ended:
                return found
            yield
