"""Turn a reply's tokens into events: whole characters, with reasoning, content and calls apart, up to a stop string."""

import codecs
from collections.abc import Sequence

from prism.replies import Event, ReasoningDelta, TextDelta
from prism.text.calls.parser import CallParser
from prism.text.reasoning import ReasoningSplitter
from prism.text.stops import StopStrings
from prism.text.tokenizer import Tokenizer


class ReplyReader:
    """Takes a token at a time. `events` has all that it has given."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        splitter: ReasoningSplitter,
        calls: CallParser | None,
        stops: Sequence[str],
        *,
        constrained: bool,
        starts_text: bool,
    ) -> None:
        """`starts_text` is false if the reply goes on with a text of the prompt's."""
        self._tokenizer = tokenizer
        self.splitter = splitter
        self._calls = calls
        self._stops = StopStrings(stops)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drops_space = tokenizer.adds_space and starts_text and not constrained
        self._awaits_answer = constrained  # until the constraint begins, nothing is content
        self._answer_start = ""
        self.events: list[Event] = []
        self.reasoning_tokens = 0

    @property
    def stopped(self) -> bool:
        """Whether a stop string, or the one call that is allowed, has ended the reply."""
        return self._stops.found or bool(self._calls and self._calls.finished)

    def ends_with_calls(self, *, cut: bool) -> bool:
        """Whether the finish reason is `tool_calls`."""
        return bool(self._calls and self._calls.calls and (self._calls.between_calls or not cut))

    def begin_answer(self, start: str = "") -> None:
        """`start` and all that follows are content, exactly as they come."""
        if self._awaits_answer:
            self._awaits_answer = False
            self._answer_start = start
            self._decoder.reset()
            self.splitter.begin_content()

    def feed(self, token: int | None, *, cut: bool = False) -> list[Event]:
        """`None` ends the reply, and releases what was held back. `cut` says that the token limit ended it."""
        last = token is None
        was_reasoning = self.splitter.is_reasoning
        reasoning, content = self.splitter.feed(self._text_of(token), last=last, cut=cut)
        if not last and (was_reasoning or self.splitter.is_reasoning):
            self.reasoning_tokens += 1
        if self._awaits_answer:
            content = ""
        events: list[Event] = [ReasoningDelta(reasoning)] if reasoning else []
        parsed = self._calls.feed(content, last=last, cut=cut) if self._calls else [TextDelta(content)]
        for event in parsed:
            events += self._before_stop(event)
        if last or self.stopped:
            events += self._held_text()
        self.events += events
        return events

    def _text_of(self, token: int | None) -> str:
        piece = b"" if token is None else self._tokenizer.piece(token)
        text = self._answer_start + self._decoder.decode(piece, final=token is None)
        self._answer_start = ""
        if self._drops_space and text:  # SentencePiece starts a text with a space that is not part of it
            self._drops_space = False
            return text.removeprefix(" ")
        return text

    def _before_stop(self, event: Event) -> list[Event]:
        """What an event adds to the reply. A stop string cannot lie across a call."""
        if self._stops.found:
            return []
        if not isinstance(event, TextDelta):
            return [*self._held_text(), event]
        text = self._stops.feed(event.text)
        return [TextDelta(text)] if text else []

    def _held_text(self) -> list[Event]:
        held = self._stops.flush()
        return [TextDelta(held)] if held else []
