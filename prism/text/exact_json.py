"""Read and write the JSON that a chat template sees, without rounding any number."""

import json
import re
from decimal import Decimal
from typing import Any

import msgspec

# `json.dumps` cannot write a number's own text. So it writes a string, marked with a lone surrogate that no valid
# text holds, and then the quotes are taken off. With `ensure_ascii` the mark comes out as an escape.
_MARK = "\udfff"
_MARKED_NUMBER = re.compile(rf'"(?:{_MARK}|\\udfff)([-+.0-9eE]+)"')


class _LongNumber(Decimal):
    """A number that a float cannot hold. A template prints it as it was written."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text

    __str__ = __repr__


def _number(text: str) -> float | _LongNumber:
    rounded = float(text)
    exact = _LongNumber(text)
    return rounded if Decimal(repr(rounded)) == exact else exact


_DECODER = msgspec.json.Decoder(float_hook=_number)


def decoded(text: str) -> Any:
    """The value of JSON text, or `msgspec.UNSET`."""
    try:
        return _DECODER.decode(text)
    except (ValueError, ArithmeticError, RecursionError):
        return msgspec.UNSET


def _marked(value: object) -> str:
    if not isinstance(value, _LongNumber):
        raise TypeError(f"a value of type {type(value).__name__} cannot be written as JSON")
    return f"{_MARK}{value!r}"


def encoded(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """JSON text, as the `tojson` filter of transformers writes it."""
    return _MARKED_NUMBER.sub(r"\1", json.dumps(value, ensure_ascii=ensure_ascii, default=_marked, **layout))
