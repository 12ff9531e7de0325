"""Lark expressions for the inside of a JSON string: its escapes, its length and its patterns."""

import json
import re
from enum import Enum, auto
from functools import lru_cache

from prism.text.json_schema.patterns import Assertion, Character, Group, Node, Repeat, UnknownSyntax, parse
from prism.text.json_schema.validation import validator_for

_ESCAPED = '"\\' + "".join(map(chr, range(32)))
_AS_IT_IS = r'[^"\\\x00-\x1f]'
_HEX = "[0-9a-fA-F]"
_ANY_ESCAPE = (
    rf'\\["\\bfnrt]|\\u(?:[0-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}'
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)

ANY_CHARACTER = f"/{_AS_IT_IS}|{_ANY_ESCAPE}/"
"""A character of a string with no pattern, which may be spelled in any way that JSON allows."""

# Under a pattern each character has one spelling, or an escape would be a way round a negation.
_ANY_TEXT = rf'/(?:{_AS_IT_IS}|\\["\\bfnrt]|\\u00(?:0[0-7bef]|1[0-9a-f]))*/'


class _Edge(Enum):
    """What lies beyond one end of a part of a pattern."""

    ANY_TEXT = auto()  # the pattern ends here, but it may match anywhere in the string
    STRING_END = auto()
    MORE_PATTERN = auto()


@lru_cache(1024)
def _character(source: str) -> str:
    """A character of this set, as it is written inside a JSON string."""
    members = validator_for({"pattern": source})
    escapes = [json.dumps(character)[1:-1] for character in _ESCAPED if members.is_valid(character)]
    if not escapes:
        return f"/{source}/"
    flags, bracket, rest = source.partition("[")
    inside, _, flags_end = rest.rpartition("]")
    unescaped = f"{flags}[{bracket}{inside}]&&{_AS_IT_IS}]{flags_end}"
    return "/" + "|".join([unescaped, *(escape.replace("\\", "\\\\") for escape in escapes)]) + "/"


class _Translation:
    """Where a grammar cannot follow a pattern, as with a back-reference, the result matches more than the pattern."""

    def __init__(self) -> None:
        self.is_exact = True

    def group(self, group: Group, before: _Edge, after: _Edge) -> str:
        return "(" + " | ".join(self._sequence(nodes, before, after) for nodes in group.alternatives) + ")"

    def _sequence(self, nodes: list[Node], before: _Edge, after: _Edge) -> str:
        if before is not _Edge.MORE_PATTERN and nodes[:1] == [Assertion("^")]:
            return self._sequence(nodes[1:], _Edge.STRING_END, after)
        if after is not _Edge.MORE_PATTERN and nodes[-1:] == [Assertion("$")]:
            return self._sequence(nodes[:-1], before, _Edge.STRING_END)
        parts = ['""']
        for index, node in enumerate(nodes):
            if isinstance(node, Group) and node.is_plain:  # it may hold anchors, so it is told about the edges
                is_last = index == len(nodes) - 1
                parts.append(self.group(node, before, after if is_last else _Edge.MORE_PATTERN))
                if is_last:
                    return " ".join(parts)
            else:
                if before is _Edge.ANY_TEXT:
                    parts.append(_ANY_TEXT)
                    before = _Edge.MORE_PATTERN
                if isinstance(node, Group) and node.looks_ahead and after is not _Edge.MORE_PATTERN:
                    rest = self._sequence(nodes[index + 1 :], before, after)
                    return " ".join([*parts, self._looking_ahead(node, before, rest)])
                parts.append(self._node(node))
            before = _Edge.MORE_PATTERN
        if _Edge.ANY_TEXT in (before, after):
            parts.append(_ANY_TEXT)
        return " ".join(parts)

    def _looking_ahead(self, group: Group, before: _Edge, rest: str) -> str:
        """`rest` matches all the text up to the string's end, so the look-ahead is a second test of the same text."""
        inner = _Translation()
        ahead = inner.group(group, before, _Edge.ANY_TEXT)
        self.is_exact &= inner.is_exact
        if group.opener == "(?=":
            return f"(({rest}) & {ahead})"
        return f"(({rest}) & ~{ahead})" if inner.is_exact else f"({rest})"

    def _node(self, node: Node) -> str:
        if isinstance(node, Character):
            return _character(node.source)
        if isinstance(node, Repeat):
            is_never = re.fullmatch(r"\{0+(,0+)?\}", node.quantifier)  # which Lark refuses
            return '""' if is_never else f"({self._node(node.node)}){node.quantifier}"
        if isinstance(node, Group) and node.is_plain:
            return self.group(node, _Edge.MORE_PATTERN, _Edge.MORE_PATTERN)
        self.is_exact = False
        return '""' if isinstance(node, Assertion | Group) else _ANY_TEXT


def matching(pattern: str, *, exactly: bool = False) -> str | None:
    """Every text in which the pattern is found, and unless `exactly`, perhaps others. None if that cannot be said."""
    translation = _Translation()
    try:
        expression = translation.group(parse(pattern), _Edge.ANY_TEXT, _Edge.ANY_TEXT)
    except UnknownSyntax:
        return None
    return expression if translation.is_exact or not exactly else None
