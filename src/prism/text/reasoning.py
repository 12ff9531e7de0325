"""Split a reply into its reasoning and its content, as it arrives. Where the pieces break makes no difference."""

from dataclasses import dataclass
from typing import Literal

from prism.text.scanner import BLANKS
from prism.text.stops import StopStrings


@dataclass(frozen=True)
class ReasoningMarkers:
    opener: str
    closer: str
    gap: str  # what the model expects between the closer and its answer

    @property
    def ending(self) -> str:
        return f"\n{self.closer}{self.gap}"


THINK = ReasoningMarkers("<think>", "</think>", "\n\n")
CHANNEL = ReasoningMarkers("<|channel>thought", "<channel|>", "")  # Gemma 4


class ReasoningSplitter:
    def __init__(self, prompt: str | None, markers: ReasoningMarkers = THINK, *, reasons: bool = True) -> None:
        """`prompt` is the rendered conversation, which may have opened the reasoning. Raw text has none to split."""
        self.markers = markers
        self._state: Literal["start", "reasoning", "gap", "content"] = "content" if prompt is None else "start"
        tail = (prompt or "").rstrip()
        self._opened = tail.endswith(markers.opener)
        self.may_open = prompt is not None and reasons and not self._opened and not tail.endswith(markers.closer)
        self._close = StopStrings([markers.closer])
        self._blanks: list[str] = []  # held until it is known whether they are dropped
        self._start = ""
        self._has_reasoned = False

    @property
    def is_reasoning(self) -> bool:
        return self._state == "reasoning" or (self._state == "start" and self._opened)

    def begin_content(self) -> None:
        self._state = "content"

    def feed(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """What the reasoning and the content gain."""
        reasoning = ""
        if self._state == "start":
            text = self._decide(text, last)
        if self._state == "reasoning":
            reasoning = self._trimmed(self._close.feed(text) + (self._close.flush() if last else ""))
            if self._close.found:
                self._state, text = "gap", self._close.rest
        if self._state == "gap" and (text := text.lstrip(BLANKS)):
            self._state = "content"
        return reasoning, text if self._state == "content" else ""

    def _decide(self, text: str, last: bool) -> str:
        """Reasoning opens only with the reply's first word."""
        start = self._start + text if self._start else text.lstrip(BLANKS)
        if not self._start:
            self._blanks.append(text[: len(text) - len(start)])
        self._start, opener = start, self.markers.opener
        if start != opener and opener.startswith(start) and not last:
            return ""
        blanks, self._blanks = "".join(self._blanks), []
        self._state = "reasoning" if self._opened or start.startswith(opener) else "content"
        return start.removeprefix(opener) if self._state == "reasoning" else blanks + start

    def _trimmed(self, text: str) -> str:
        text = text if self._has_reasoned else text.lstrip(BLANKS)
        if not (body := text.rstrip(BLANKS)):
            self._blanks.append(text)
            return ""
        blanks, self._blanks, self._has_reasoned = "".join(self._blanks), [text[len(body) :]], True
        return blanks + body
