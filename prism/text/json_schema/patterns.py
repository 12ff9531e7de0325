"""Parse a schema's regular expressions.

They should be JavaScript's, but many were written for Python or Rust. The grammar and the validator must agree on what
one means, so both get it from here, in a spelling that every engine reads alike.
"""

import re
import sys
from dataclasses import dataclass
from typing import TypeAlias

_Ranges: TypeAlias = list[tuple[int, int]]


def _ranges(ends: str) -> _Ranges:
    """From the first and last character of each range, in rising order."""
    return [(ord(first), ord(last)) for first, last in zip(ends[::2], ends[1::2], strict=True)]


def _complement(ranges: _Ranges) -> _Ranges:
    firsts = [0] + [last + 1 for _, last in ranges]
    lasts = [first - 1 for first, _ in ranges] + [sys.maxunicode]
    return list(zip(firsts, lasts, strict=True))


_SPACES = "\t\r  \xa0\xa0\u1680\u1680\u2000\u200a\u2028\u2029\u202f\u202f\u205f\u205f\u3000\u3000\ufeff\ufeff"
_SHORTHANDS = {"d": _ranges("09"), "w": _ranges("09AZ__az"), "s": _ranges(_SPACES)}
_SHORTHANDS |= {name.upper(): _complement(ranges) for name, ranges in _SHORTHANDS.items()}
_POSIX_CLASSES = {
    "alnum": "09AZaz",
    "alpha": "AZaz",
    "ascii": "\x00\x7f",
    "blank": "\t\t  ",
    "digit": "09",
    "graph": "!~",
    "lower": "az",
    "print": " ~",
    "punct": "!/:@[`{~",
    "space": "\t\r  ",
    "upper": "AZ",
    "word": "09AZ__az",
    "xdigit": "09AFaf",
}
_CONTROLS = {"0": 0, "a": 7, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}
_ASSERTIONS = {"^": "^", r"\A": "^", "$": "$", r"\Z": "$", r"\z": "$", r"\b": r"\b", r"\B": r"\B"}
_EVERYTHING = r"\x00-\u{10ffff}"
_NOT_A_LINE_BREAK = r"[^\n\r\u{2028}\u{2029}]"
_FIRST_SURROGATE = 0xD800
_LAST_SURROGATE = 0xDFFF


class UnknownSyntax(ValueError):
    """The pattern is not valid, or uses something that this parser does not know."""


@dataclass(frozen=True)
class Character:
    """One character out of a set. `source` is a regular expression for that set."""

    source: str


@dataclass(frozen=True)
class Assertion:
    """A test that takes no text: an anchor or a word boundary."""

    source: str


@dataclass(frozen=True)
class Backreference:
    """The text that an earlier group matched."""

    source: str


@dataclass(frozen=True)
class Group:
    """Alternatives in parentheses. The opener tells a plain group from a look-ahead or a look-behind."""

    opener: str
    alternatives: list[list["Node"]]

    @property
    def looks_ahead(self) -> bool:
        """Whether it tests the text that follows, without taking it."""
        return self.opener in ("(?=", "(?!")

    @property
    def is_plain(self) -> bool:
        """Whether it takes the text that it matches."""
        return not self.looks_ahead and self.opener not in ("(?<=", "(?<!")

    @property
    def source(self) -> str:
        """The group as a regular expression."""
        alternatives = ("".join(node.source for node in nodes) for nodes in self.alternatives)
        return f"{self.opener}{'|'.join(alternatives)})"


@dataclass(frozen=True)
class Repeat:
    """A node with a quantifier. Whether that is lazy makes no difference to which texts match."""

    node: "Node"
    quantifier: str

    @property
    def source(self) -> str:
        """The repeat as a regular expression."""
        return self.node.source + self.quantifier


Node: TypeAlias = Character | Assertion | Backreference | Group | Repeat


def _spelled(code: int) -> str:
    character = chr(code)
    return character if character.isascii() and character.isalnum() else rf"\u{{{code:x}}}"


def _spelled_ranges(ranges: _Ranges) -> str:
    """The inside of a character class. Surrogates are left out, since no text holds one."""
    spelled = ""
    for first, last in ranges:
        for low, high in ((first, min(last, _FIRST_SURROGATE - 1)), (max(first, _LAST_SURROGATE + 1), last)):
            if low == high:
                spelled += _spelled(low)
            elif low < high:
                spelled += f"{_spelled(low)}-{_spelled(high)}"
    return spelled


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._position = 0
        self._flags = ""

    def _take(self, expression: str) -> re.Match[str] | None:
        match = re.compile(expression, re.DOTALL).match(self._pattern, self._position)
        if match:
            self._position = match.end()
        return match

    def group(self, opener: str, closer: str) -> Group:
        alternatives: list[list[Node]] = [[]]
        while not self._take(closer):
            if self._take(r"\|"):
                alternatives.append([])
            elif flags := self._take(r"\(\?([isu]+)\)"):
                self._flags += flags[1]
            else:
                alternatives[-1].append(self._quantified(self._node()))
        return Group(opener, alternatives)

    def _quantified(self, node: Node) -> Node:
        match = self._take(r"([*+?]|\{[0-9]+(?:,[0-9]*)?\}|\{,[0-9]+\})\??")
        return Repeat(node, match[1].replace("{,", "{0,")) if match else node

    def _node(self) -> Node:
        if match := self._take(r"[$^]|\\[AZzbB]"):
            return Assertion(_ASSERTIONS[match[0]])
        if match := self._take(r"\\[1-9][0-9]*|\\k<\w+>"):
            return Backreference(match[0])
        if match := self._take(r"\(\?P=(\w+)\)"):
            return Backreference(rf"\k<{match[1]}>")
        if match := self._take(r"\(\?([isu]*):|\(\?<?[=!]|\(\?P?<\w+>|\((?!\?)"):
            outer_flags = self._flags
            self._flags += match[1] or ""
            group = self.group("(?:" if match[1] else match[0].replace("?P<", "?<"), r"\)")
            self._flags = outer_flags
            return group
        if self._take(r"[()*+?]"):
            raise UnknownSyntax(self._pattern)
        characters = self._character_set()
        return Character(f"(?i:{characters})" if "i" in self._flags else characters)

    def _character_set(self) -> str:
        if self._take(r"\."):
            return f"[{_EVERYTHING}]" if "s" in self._flags else _NOT_A_LINE_BREAK
        is_negated = False
        if opener := self._take(r"\[(\^?)"):
            is_negated = bool(opener[1])
            members = self._class_members()
        else:
            members = self._spelled_member(self._member())
        if not members:  # JavaScript's [] and [^], which other engines refuse
            return f"[{_EVERYTHING}]" if is_negated else f"[^{_EVERYTHING}]"
        return f"[^{members}]" if is_negated else f"[{members}]"

    def _class_members(self) -> str:
        members = ""
        while not self._take(r"\]"):
            if (posix := self._take(r"\[:(\w+):\]")) and posix[1] in _POSIX_CLASSES:
                members += _spelled_ranges(_ranges(_POSIX_CLASSES[posix[1]]))
                continue
            first = self._member()
            # Next to a shorthand, as in [\w-.], a hyphen is only a hyphen.
            if isinstance(first, int) and self._take(r"-(?!\]|\\[dDwWsSpP])"):
                last = self._member()
                if not isinstance(last, int) or last < first:
                    raise UnknownSyntax(self._pattern)
                members += _spelled_ranges([(first, last)])
            else:
                members += self._spelled_member(first)
        return members

    @staticmethod
    def _spelled_member(member: int | str) -> str:
        return member if isinstance(member, str) else _spelled_ranges([(member, member)])

    def _member(self) -> int | str:
        """One code point, or the spelling of a set of them."""
        if match := self._take(r"\\([dDwWsS])"):
            return _spelled_ranges(_SHORTHANDS[match[1]])
        if match := self._take(r"\\([pP])(?:\{([\w=]+)\}|([A-Z]))"):
            return rf"\{match[1]}{{{match[2] or match[3]}}}"
        if match := self._take(r"\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})"):
            return ord(bytes.fromhex(match[1] + match[2]).decode("utf-16-be"))
        if match := self._take(r"\\(?:[ux]\{(?i:[0-9a-f]{1,6})\}|(?:x|u..|U00....)[0-9a-fA-F]{2})"):
            digits = match[0][2:].strip("{}")
            if re.fullmatch("[0-9a-fA-F]+", digits) and int(digits, 16) <= sys.maxunicode:
                return int(digits, 16)
        elif match := self._take(r"\\c([A-Za-z])"):
            return ord(match[1]) % 32
        elif match := self._take(r"\\([0abtnvfr])"):
            return _CONTROLS[match[1]]
        elif match := self._take(r"\\([^0-9A-Za-z])|([^\\])"):
            return ord(match[1] or match[2])
        raise UnknownSyntax(self._pattern)


def parse(pattern: str) -> Group:
    """The pattern as a tree. Raises `UnknownSyntax`."""
    return _Parser(pattern).group("(?:", r"\Z")
