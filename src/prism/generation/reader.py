"""Turn a reply's tokens into events: whole characters, with reasoning, content and calls apart, up to a stop string."""

import codecs
from collections.abc import Sequence

from prism.replies import Event, ReasoningDelta, TextDelta
from prism.text.calls.parser import CallParser
from prism.text.reasoning import ReasoningSplitter
from prism.text.stops import StopStrings
from prism.text.tokenizer import Tokenizer


class ReplyReader:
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
        self._tokenizer, self.splitter, self._calls, self._stops = tokenizer, splitter, calls, StopStrings(stops)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drops_space = tokenizer.adds_space and starts_text and not constrained
        self._awaits_answer = constrained  # until the constraint begins, nothing is content
        self.events: list[Event] = []
        self.reasoning_tokens = 0

    @property
    def stopped(self) -> bool:
        return self._stops.found or bool(self._calls and self._calls.finished)

    def ends_with_calls(self, *, cut: bool) -> bool:
        return bool(self._calls and self._calls.calls and (self._calls.between_calls or not cut))

    def begin_answer(self) -> None:
        """All that follows is content, exactly as it comes."""
        if self._awaits_answer:
            self._awaits_answer = False
            self._decoder.reset()
            self.splitter.begin_content()

    def feed(self, token: int | None, *, cut: bool = False) -> list[Event]:
        """`None` ends the reply, and releases what was held back. `cut` says that the token limit ended it."""
        last, was_reasoning = token is None, self.splitter.is_reasoning
        text = self._decoder.decode(b"" if token is None else self._tokenizer.piece(token), final=last)
        if self._drops_space and text:  # SentencePiece starts a text with a space that is not part of it
            text, self._drops_space = text.removeprefix(" "), False
        reasoning, content = self.splitter.feed(text, last=last)
        self.reasoning_tokens += not last and (was_reasoning or self.splitter.is_reasoning)
        events: list[Event] = [ReasoningDelta(reasoning)] if reasoning else []
        content = "" if self._awaits_answer else content
        for event in self._calls.feed(content, last=last, cut=cut) if self._calls else [TextDelta(content)]:
            if not isinstance(event, TextDelta):
                events += [TextDelta(held)] if (held := self._stops.flush()) else []
                events += [] if self._stops.found else [event]
            elif text := self._stops.feed(event.text):
                events.append(TextDelta(text))
        if (last or self.stopped) and (held := self._stops.flush()):
            events.append(TextDelta(held))
        self.events += events
        return events
