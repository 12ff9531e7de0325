"""What all styles share: telling calls from content, and reporting both as they arrive."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from prism.replies import Event, TextDelta, ToolCallDelta
from prism.schemas import Function, Schema
from prism.text.grammars import GAP, Rules
from prism.text.scanner import BLANKS, Reading, Scanner


class CallParser(ABC):
    """Sent text is never taken back. A call is reported once its name is whole, and until then it may yet be text."""

    name: ClassVar[str]
    opener: ClassVar[str] = "<tool_call>"
    closer: ClassVar[str] = "</tool_call>"

    def __init__(
        self, functions: Sequence[Function], *, single: bool = False, leading: bool = False, guided: bool = False
    ) -> None:
        """`single` ends the reply with its first call. With `leading`, no call can follow text.

        `guided` says that calls follow this style's grammar.
        """
        self._functions = {function.name: function for function in functions}
        self._single, self._leading, self._guided = single, leading, guided
        self.calls = 0
        self.between_calls = False  # the last thing read is a whole call
        self._cut = self._committed = self._said = False
        self._text: list[str] = []
        self._blanks: list[str] = []
        self._news: list[tuple[int, str | None, list[str]]] = []
        self._scan = Scanner()
        self._reader = self._read_reply()

    @property
    def finished(self) -> bool:
        return self._single and self.between_calls

    def feed(self, text: str, *, last: bool = False, cut: bool = False) -> list[Event]:
        """`cut` says that the token limit, and not the model, ended the output."""
        self._cut = cut
        self._scan.feed(text, last=last)
        next(self._reader, None)
        if last and not self.between_calls:
            self._text += self._blanks
        events: list[Event] = [TextDelta(content)] if (content := "".join(self._text)) else []
        for index, name, pieces in self._news:
            if arguments := "".join(pieces):
                events.append(ToolCallDelta(index, arguments, name and f"call_{secrets.token_hex(12)}", name))
        self._text, self._news = [], [(index, None, []) for index, _, _ in self._news[-1:]]
        return events

    def _say(self, text: str) -> None:
        """Content. Blanks next to a call are dropped, and one line feed stands for the calls between two texts."""
        if self.between_calls and (text := text.lstrip(BLANKS)):
            self.between_calls, self._blanks = False, ["\n"] * self._said
        if body := text.rstrip(BLANKS):
            self._text += [*self._blanks, body]
            self._blanks, self._said = [], True
        self._blanks.append(text[len(body) :])

    def _commit(self, name: str, arguments: str = "{") -> None:
        self._news.append((self.calls, name, [arguments]))
        self._scan.taken, self._blanks = None, []
        self.calls, self._committed, self.between_calls = self.calls + 1, True, False

    def _add(self, arguments: str) -> None:
        self._news[-1][2].append(arguments)

    def _close(self, arguments: str, *, reached_end: bool) -> None:
        """End the call with these closers, unless it was cut off."""
        if not (reached_end and self._cut):
            self._add(arguments)
            self.between_calls = True

    def _attempt(self) -> Reading[bool]:
        """Read a call. If there is none after all, what was read is content."""
        taken: list[str] = []
        self._scan.taken = taken
        self._committed = False
        yield from self._read_call()
        self._scan.taken = None
        if not self._committed:
            self._say("".join(taken))
        return self._committed

    def _read_reply(self) -> Reading[None]:
        scan = self._scan
        while not self.finished and (yield from scan.until([self.opener], self._say)):
            if self._leading and self._said:
                yield from scan.until([], self._say)
            elif (yield from self._attempt()) and not self.finished:
                rest: list[str] = []
                if (yield from scan.until([self.closer, self.opener], rest.append)) == self.closer:
                    scan.take(len(self.closer))
                elif not self.closer.startswith("".join(rest).strip(BLANKS)):
                    self._say("".join(rest))

    @abstractmethod
    def _read_call(self) -> Reading[None]:
        """From the opener up to the closer. Return without `_commit` if this is no call."""

    @classmethod
    @abstractmethod
    def body(cls, rules: Rules, name: str, parameters: Schema) -> str:
        """The grammar of one call, between its opener and its closer."""

    @classmethod
    def grammar(cls, rules: Rules, bodies: str, *, prose: bool) -> str:
        """Calls, each with one of `bodies`. With `prose`, text may come first, or stand alone."""
        rest = f"{bodies} {rules.marker(cls.closer)}"
        calls = f"{rest} ({GAP} {rules.marker(cls.opener)} {rest})* {GAP}"
        if prose:
            return f"{rules.without(cls.opener)} | {rules.through(cls.opener)} {calls}"
        return f"{rules.marker(cls.opener)} {calls}"
