"""Read an option's value from text, which is how the C library receives every load option and setting."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, get_args, get_origin

from prism.errors import RejectedInput
from prism.options.declaring import Option

ValueParser: TypeAlias = Callable[[str], Any]
"""Turns text into a value, or raises a `ValueError` that says what was expected."""

_TRUE_WORDS = ("1", "true", "yes", "on")
_FALSE_WORDS = ("0", "false", "no", "off")


def integer(text: str) -> int:
    """Read decimal digits with an optional sign. Unlike `int`, it takes no spaces, underscores or other scripts."""
    if not re.fullmatch(r"[+-]?[0-9]{1,20}", text):
        raise ValueError("expected an integer")
    return int(text)


def unsigned(bits: int) -> ValueParser:
    """Make a parser of the integers that fit in this many bits, and are not negative."""

    def parse(text: str) -> int:
        if not re.fullmatch(r"\+?[0-9]{1,20}", text) or int(text) >= 2**bits:
            raise ValueError(f"expected an integer from 0 to 2**{bits} - 1")
        return int(text)

    return parse


def number(text: str) -> float:
    """Read a finite decimal number."""
    if not re.fullmatch(r"[+-]?([0-9]+\.?|\.[0-9])[0-9]*([eE][+-]?[0-9]+)?", text) or not math.isfinite(float(text)):
        raise ValueError("expected a finite number")
    return float(text)


def choice(meanings: Mapping[str, object]) -> ValueParser:
    """Make a parser of these lower-case words, which it accepts in any letter case."""

    def parse(text: str) -> object:
        if text.lower() not in meanings:
            raise ValueError(f"expected one of {', '.join(meanings)}")
        return meanings[text.lower()]

    return parse


flag = choice(dict.fromkeys(_TRUE_WORDS, True) | dict.fromkeys(_FALSE_WORDS, False))
"""Reads a word for on or off."""


def parser_of(option: Option, aliases: Mapping[str, object] | None = None) -> ValueParser:
    """Choose a parser by the option's declared type. `aliases` are more words for its choices."""
    if get_origin(option.kept_as) is Literal:
        names = {name.lower(): name for name in get_args(option.kept_as)}
        return choice({**names, **(aliases or {})})
    parsers: dict[object, ValueParser] = {bool: flag, int: integer, float: number}
    return parsers.get(option.given_as, str)


def parsed(key: str, value: object, parser: ValueParser) -> Any:
    """Read a value as the text that C would have passed for it. Raises a `RejectedInput` that names the key."""
    if value is None:
        text = ""
    elif isinstance(value, bool):
        text = "1" if value else "0"
    else:
        text = str(value)
    try:
        return parser(text)
    except ValueError as error:
        raise RejectedInput(f"{key} cannot be {value!r:.60}: {error}") from None


def check_known(kind: str, key: str, known: Mapping[str, object]) -> None:
    """Raise a `RejectedInput` that lists the known keys, unless this is one of them."""
    if key not in known:
        raise RejectedInput(f"unknown {kind} {key!r:.60}; the {kind}s are {', '.join(known)}")
