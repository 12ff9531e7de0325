"""Split a reply into its reasoning and its content, as it arrives. Where the pieces break makes no difference."""

from typing import Literal

from prism.replies import Event, ReasoningDelta, TextDelta
from prism.text.stops import StopStrings

_OPEN, _CLOSE = "<think>", "</think>"
_BLANKS = " \t\r\n"


class ReasoningSplitter:
    def __init__(self, prompt: str | None) -> None:
        """`prompt` is the rendered conversation, which may have opened the reasoning. Raw text has none to split."""
        self._state: Literal["start", "reasoning", "gap", "content"] = "content" if prompt is None else "start"
        self._opened = prompt is not None and prompt.rstrip().endswith(_OPEN)
        self._close = StopStrings([_CLOSE])
        self._blanks: list[str] = []  # held until it is known whether they are dropped
        self._start = ""
        self._has_reasoned = False

    def feed(self, text: str, *, last: bool = False) -> list[Event]:
        events: list[Event] = []
        if self._state == "start":
            text = self._decide(text, last)
        if self._state == "reasoning":
            if reasoning := self._trimmed(self._close.feed(text) + (self._close.flush() if last else "")):
                events.append(ReasoningDelta(reasoning))
            if self._close.found:
                self._state, text = "gap", self._close.rest
        if self._state == "gap" and (text := text.lstrip(_BLANKS)):
            self._state = "content"
        if self._state == "content" and text:
            events.append(TextDelta(text))
        return events

    def _decide(self, text: str, last: bool) -> str:
        """Reasoning opens only with the reply's first word."""
        start = self._start + text if self._start else text.lstrip(_BLANKS)
        if not self._start:
            self._blanks.append(text[: len(text) - len(start)])
        self._start = start
        if start != _OPEN and _OPEN.startswith(start) and not last:
            return ""
        blanks, self._blanks = "".join(self._blanks), []
        self._state = "reasoning" if self._opened or start.startswith(_OPEN) else "content"
        return start.removeprefix(_OPEN) if self._state == "reasoning" else blanks + start

    def _trimmed(self, text: str) -> str:
        text = text if self._has_reasoned else text.lstrip(_BLANKS)
        if not (body := text.rstrip(_BLANKS)):
            self._blanks.append(text)
            return ""
        blanks, self._blanks, self._has_reasoned = "".join(self._blanks), [text[len(body) :]], True
        return blanks + body
