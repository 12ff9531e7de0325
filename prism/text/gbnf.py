"""Take a caller's grammar, in Lark or in llama.cpp's GBNF, as Lark."""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

_STARTS_AS_GBNF = re.compile(r"(?:\s|#[^\n]*+)*+[\w-]+\s*::=")
_PART = re.compile(r'(?P<quoted>"(?:\\.|[^"\\])*+"|\[(?:\\.|[^\]\\])*+\])|#[^\n]*|\{[^}]*\}|(?P<name>[\w-]+)|\.', re.S)
_ESCAPE = re.compile(r"\\(?:x(?P<x>[0-9a-fA-F]{2})|u(?P<u>[0-9a-fA-F]{4})|U(?P<U>[0-9a-fA-F]{8})|.)|[\n\r\t]", re.S)
_ANY_CHARACTER = "[\\x00-\U0010ffff]"


def _respelled(escape: re.Match[str]) -> str:
    """The converter garbles the longer escapes, and Lark takes no raw line break in quotes."""
    if escape.lastgroup:
        code = int(escape[escape.lastgroup], 16)
    elif len(escape[0]) == 1:
        code = ord(escape[0])
    else:
        return escape[0]
    return f"\\x{code:02x}" if code < 128 else chr(code)


def as_lark(grammar: str) -> str:
    """Raises `ValueError` for GBNF that is not valid."""
    grammar = grammar.removeprefix("\ufeff")
    if not _STARTS_AS_GBNF.match(grammar):
        return grammar
    # The converter changes the case of names, so some would collide, and others are not names in Lark.
    numbers = {"root": 0}

    def rewritten(part: re.Match[str]) -> str:
        if part["name"]:
            return f"rule{numbers.setdefault(part['name'], len(numbers))}"
        if part["quoted"]:
            return _ESCAPE.sub(_respelled, part["quoted"])
        return _ANY_CHARACTER if part[0] == "." else part[0]  # a dot in Lark would leave out line breaks

    try:
        # Under a root of its own, a grammar with no recursion becomes one regular expression, which is faster.
        return gbnf_to_lark(_PART.sub(rewritten, grammar) + "\nroot ::= rule0\n")
    except Exception as error:  # the converter raises plain Exception
        names = {f"rule{number}": name for name, number in numbers.items()}
        raise ValueError(re.sub(r"rule[0-9]+", lambda name: names.get(name[0], name[0]), str(error))) from None
