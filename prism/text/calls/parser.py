"""What all styles share: telling calls from content, and reporting both as they arrive."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from prism.replies import Event, TextDelta, ToolCallDelta
from prism.schemas import Schema
from prism.text.grammars import GAP, Rules
from prism.text.scanner import BLANKS, Reading, Scanner
from prism.tools import Tool

_STRAY = BLANKS + "}])>,;.'\"`"  # models leave such marks between a call and its closer, where they say nothing


class CallParser(ABC):
    """Sent text is never taken back. A call is reported once its name is whole, and until then it may yet be text.

    A block is the text from an opener to its closer. It usually holds one call, but may hold several, or none.
    """

    name: ClassVar[str]
    opener: ClassVar[str] = "<tool_call>"
    closer: ClassVar[str] = "</tool_call>"
    other_openers: ClassVar[tuple[str, ...]] = ()

    def __init__(self, functions: Sequence[Tool], *, single: bool = False, leading: bool = False) -> None:
        """`single` ends the reply with its first call. With `leading`, no call can follow text."""
        self._functions = {function.name: function for function in functions}
        self._single = single
        self._leading = leading
        self.openers = (self.opener, *self.other_openers)
        self.calls = 0
        self.between_calls = False  # the last thing read is a whole call
        self._cut = False
        self._committed = False  # the text of the current attempt is not content
        self._has_content = False
        self._text: list[str] = []
        self._blanks: list[str] = []
        self._unreported_calls: list[tuple[int, str | None, list[str]]] = []
        self.scan = Scanner()
        self._reader = self._read_reply()

    @property
    def finished(self) -> bool:
        """Whether the one call that is allowed has been read."""
        return self._single and self.between_calls and self.calls > 0

    def feed(self, text: str, *, last: bool = False, cut: bool = False) -> list[Event]:
        """What the content and the calls gain. `cut` says that the token limit, and not the model, ended the output."""
        self._cut = cut
        self.scan.feed(text, last=last)
        next(self._reader, None)
        if last and not self.between_calls:
            self._text += self._blanks
        events: list[Event] = [TextDelta(content)] if (content := "".join(self._text)) else []
        for index, name, pieces in self._unreported_calls:
            if arguments := "".join(pieces):
                events.append(ToolCallDelta(index, arguments, name and f"call_{secrets.token_hex(12)}", name))
        self._text = []
        self._unreported_calls = [(index, None, []) for index, _, _ in self._unreported_calls[-1:]]
        return events

    def _add_content(self, text: str) -> None:
        """Content. Blanks next to a call are dropped, and one line feed stands for the calls between two texts."""
        if self.between_calls and (text := text.lstrip(BLANKS)):
            self.between_calls = False
            self._blanks = ["\n"] if self._has_content else []
        if body := text.rstrip(BLANKS):
            self._text += [*self._blanks, body]
            self._blanks = []
            self._has_content = True
        self._blanks.append(text[len(body) :])

    def _commit(self, name: str, arguments: str = "{") -> None:
        """Report a new call."""
        self._unreported_calls.append((self.calls, name, [arguments]))
        self.calls += 1
        self._blanks = []
        self._committed = True
        self.between_calls = False

    def _commit_no_call(self) -> None:
        """The block says that there is nothing to call, so it is neither a call nor content."""
        self._committed = True
        self.between_calls = True

    def _add(self, arguments: str) -> None:
        self._unreported_calls[-1][2].append(arguments)

    def _close(self, arguments: str, *, reached_end: bool) -> None:
        """End the call with these closers, unless it was cut off."""
        if not (reached_end and self._cut):
            self._add(arguments)
            self.between_calls = True

    def _attempt(self, call: Reading[None]) -> Reading[bool]:
        """Read a call. If there is none after all, what was read is content."""
        self._committed = False
        taken = yield from self.scan.recording(call)
        if not self._committed:
            self._add_content(taken)
        return self._committed

    def _read_closer(self) -> Reading[bool]:
        """Take the closer, if only stray marks come before it."""
        scan = self.scan
        stray = yield from scan.run(_STRAY.__contains__)
        if (yield from scan.takes(self.closer)):
            return True
        if scan.ends_within(self.closer):
            scan.take(len(self.closer))
        elif not (yield from scan.sees(self.opener)):
            self._add_content(stray)
        return False

    def read_block(self) -> Reading[bool]:
        """Read on from an opener, and say whether that was a whole block."""
        if not (yield from self._attempt(self._read_call())):
            return False
        if not (yield from self._read_further_calls()) or self.finished:
            return False
        return (yield from self._read_closer())

    def _read_reply(self) -> Reading[None]:
        while not self.finished and (yield from self.scan.until(self.openers, self._add_content)):
            if self._leading and self._has_content:
                yield from self.scan.until([], self._add_content)
            else:
                yield from self.read_block()

    @abstractmethod
    def _read_call(self) -> Reading[None]:
        """From the opener to the end of the first call. Return without `_commit` if this is no call."""

    def _read_further_calls(self) -> Reading[bool]:
        """The block's other calls, in a style that has any. False says that something else was found."""
        yield from ()
        return True

    @classmethod
    @abstractmethod
    def body(cls, rules: Rules, name: str, parameters: Schema) -> str:
        """The grammar of one call of this tool, for `grammar`."""

    @classmethod
    def grammar(cls, rules: Rules, bodies: str, *, prose: bool) -> str:
        """Calls, each with one of `bodies`. With `prose`, text may come first, or stand alone."""
        rest = f"{bodies} {rules.marker(cls.closer)}"
        calls = f"{rest} ({GAP} {rules.marker(cls.opener)} {rest})* {GAP}"
        if prose:
            return f"{rules.without(cls.opener)} | {rules.through(cls.opener)} {calls}"
        return f"{rules.marker(cls.opener)} {calls}"
