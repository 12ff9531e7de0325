"""Turn a reply's tokens into events: whole characters, reasoning apart from content, and nothing past a stop string."""

import codecs
from collections.abc import Sequence

from prism.replies import Event, TextDelta
from prism.text.reasoning import ReasoningSplitter
from prism.text.stops import StopStrings
from prism.text.tokenizer import Tokenizer


class ReplyReader:
    def __init__(self, tokenizer: Tokenizer, rendered: str | None, stops: Sequence[str]) -> None:
        """`rendered` is the chat prompt, or None if raw text is being continued."""
        self._tokenizer, self._splitter, self._stops = tokenizer, ReasoningSplitter(rendered), StopStrings(stops)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drops_space = tokenizer.adds_space and rendered is not None
        self.events: list[Event] = []

    @property
    def stopped(self) -> bool:
        return self._stops.found

    def feed(self, token: int | None) -> list[Event]:
        """`None` ends the reply, and releases what was held back."""
        last = token is None
        text = self._decoder.decode(b"" if token is None else self._tokenizer.piece(token), final=last)
        if self._drops_space and text:  # SentencePiece starts a text with a space that is not part of it
            text, self._drops_space = text.removeprefix(" "), False
        events = [
            TextDelta(self._stops.feed(event.text)) if isinstance(event, TextDelta) else event
            for event in self._splitter.feed(text, last=last)
        ]
        if last:
            events.append(TextDelta(self._stops.flush()))
        self.events += (events := [event for event in events if event.text])
        return events
