"""The kinds of value that options take, and the check that names a bad one."""

import numbers
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from prism.errors import RejectedInput

T = TypeVar("T")

MAX_COUNT = 2**31 - 1
Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Positive = Annotated[int, Meta(ge=1, le=MAX_COUNT)]

_SIZE = re.compile(r"(\d{1,18}(?:\.\d*)?) *([kmgt]?)(i?)(b?)")
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def plain_number(value: object) -> object:
    """NumPy's numbers as Python's. Anything else stays as it is."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def path_text(path: object) -> object:
    """A path as text. Anything else stays as it is."""
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def checked(values: Mapping[str, Any], kind: type[T]) -> T:
    """`values` as a struct, in which None stands for the default. Raises a `RejectedInput` that names a bad one."""
    given = {name: plain_number(value) for name, value in values.items() if value is not None}
    try:
        return msgspec.convert(given, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        located = re.fullmatch(r"(.*) - at `\$\.(\w+).*`", str(error))
        if not located:
            raise RejectedInput(str(error)) from None
        problem, name = located.groups()
        raise RejectedInput(f"{name} cannot be {values[name]!r:.60}: {problem.lower()}", name) from None


def check_seed(seed: object) -> int:
    """The seed, if it is one. msgspec cannot state a bound that high."""
    seed = plain_number(seed)
    if type(seed) is not int or not 0 <= seed < 2**64:
        raise RejectedInput(f"seed cannot be {seed!r:.60}: expected an integer from 0 to 2**64 - 1", "seed")
    return seed


def parse_size(size: int | str, name: str = "memory") -> int:
    """Bytes, from a number or from text such as "6GiB" or "500 MB". `name` is the option that an error names."""
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().lower())):
        number, prefix, binary, suffix = match.groups()
        base = 1000 if suffix and not binary else 1024
        size = int(float(number) * base ** _POWERS[prefix])
    if type(size) is not int or not 0 < size < 2**63:
        raise RejectedInput(f"{name} cannot be {size!r:.60}: expected a number of bytes, or text such as '6GiB'", name)
    return size
