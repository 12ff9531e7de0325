"""Split a reply into its reasoning and its content, as it arrives. Where the pieces break makes no difference."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from prism.text.calls.trailing import TrailingCalls
from prism.text.scanner import BLANKS
from prism.text.stops import StopStrings

Part: TypeAlias = Literal["reasoning", "content"]


@dataclass(frozen=True)
class ReasoningMarkers:
    """What a model writes around its reasoning."""

    opener: str
    closer: str
    gap: str  # what the model expects between the closer and its answer

    @property
    def ending(self) -> str:
        """What Prism writes to end the reasoning for the model."""
        return f"\n{self.closer}{self.gap}"


THINK = ReasoningMarkers("<think>", "</think>", "\n\n")
CHANNEL = ReasoningMarkers("<|channel>thought", "<channel|>", "")  # Gemma 4


class ReasoningSplitter:
    """Reasoning is what lies between an opener at the reply's start and the first closer."""

    def __init__(
        self,
        prompt: str | None,
        markers: ReasoningMarkers = THINK,
        *,
        reasons: bool = True,
        continues: Part | None = None,
        calls: TrailingCalls | None = None,
    ) -> None:
        """`prompt` is the rendered conversation, which may have opened the reasoning. Raw text has none to split.

        `continues` is the part of a message that the prompt ends within. With `calls`, whole calls at the end of
        reasoning that is never closed count as content.
        """
        self.markers = markers
        self._state: Literal["start", "gap"] | Part = "content" if prompt is None else continues or "start"
        tail = (prompt or "").rstrip()
        self._opened = tail.endswith(markers.opener)
        self.may_open = reasons and self._state == "start" and not tail.endswith((markers.opener, markers.closer))
        self._close = StopStrings([markers.closer])
        self._calls = calls
        self._blanks: list[str] = []  # held until it is known whether they are dropped
        self._start = ""
        self._unsent = ""  # reasoning that `take_calls` has released
        self._has_reasoned = continues == "reasoning"

    @property
    def is_reasoning(self) -> bool:
        """Whether the next text will be reasoning."""
        return self._state == "reasoning" or (self._state == "start" and self._opened)

    def begin_content(self) -> None:
        """All that follows is content."""
        self._state = "content"

    def take_calls(self) -> str:
        """Take away the text of the whole calls that the reasoning ends with, if any. No more are looked for."""
        if self._calls is None:
            return ""
        self._unsent = self._calls.feed(self._close.flush())
        reasoning, calls = self._calls.finish()
        self._unsent += reasoning
        self._calls = None
        return calls

    def feed(self, text: str, *, last: bool = False, cut: bool = False) -> tuple[str, str]:
        """What the reasoning and the content gain. `cut` says that the token limit ended the reply."""
        reasoning = self._take_unsent()
        if self._state == "start":
            text = self._decide(text, last)
        if self._state == "reasoning":
            gained, text = self._read_reasoning(text, last, cut)
            reasoning += gained
        if self._state == "gap" and (text := text.lstrip(BLANKS)):
            self._state = "content"
        content = text if self._state == "content" else ""
        return self._trimmed(reasoning) if reasoning else "", content

    def _take_unsent(self) -> str:
        unsent = self._unsent
        self._unsent = ""
        return unsent

    def _read_reasoning(self, text: str, last: bool, cut: bool) -> tuple[str, str]:
        """More reasoning, and the text that follows it if it has ended."""
        reasoning = self._close.feed(text)
        if self._calls:
            reasoning = self._calls.feed(reasoning)
        if not self._close.found and not last:
            return reasoning, ""
        self._state = "gap"
        calls = self.take_calls()
        reasoning += self._take_unsent() + self._close.flush()
        if self._close.found or cut:
            return reasoning + calls, self._close.rest
        return reasoning, calls

    def _decide(self, text: str, last: bool) -> str:
        """Reasoning opens only with the reply's first word."""
        start = self._start + text if self._start else text.lstrip(BLANKS)
        if not self._start:
            self._blanks.append(text[: len(text) - len(start)])
        self._start = start
        opener = self.markers.opener
        if start != opener and opener.startswith(start) and not last:
            return ""
        blanks = "".join(self._blanks)
        self._blanks = []
        self._state = "reasoning" if self._opened or start.startswith(opener) else "content"
        return start.removeprefix(opener) if self._state == "reasoning" else blanks + start

    def _trimmed(self, text: str) -> str:
        text = text if self._has_reasoned else text.lstrip(BLANKS)
        if not (body := text.rstrip(BLANKS)):
            self._blanks.append(text)
            return ""
        blanks = "".join(self._blanks)
        self._blanks = [text[len(body) :]]
        self._has_reasoned = True
        return blanks + body
