"""Check a parsed body against its struct, and say what is wrong in the client's terms."""

import re
from decimal import Decimal
from typing import Any, TypeVar

import msgspec

from prism.serve.refusals import Refusal

T = TypeVar("T")

_TYPES = {
    "int": "a whole number",
    "float": "a number",
    "str": "a string",
    "bool": "true or false",
    "array": "a list",
    "object": "an object",
    "null": "null",
}
_WORDS = {"of length": "whose length is", ">=": "at least", "<=": "at most", ">": "above", "regex ": ""}


def _in_plain_words(problem: str) -> str:
    """One of msgspec's messages, without the names of its types."""
    if expected := re.match(r"Expected `(.+?)`([^,]*)", problem):
        type_names, rule = expected.groups()
        for words, plain in _WORDS.items():
            rule = rule.replace(words, plain)
        types = " or ".join(_TYPES.get(name, name) for name in type_names.split(" | "))
        return f"must be {types}{rule}"
    if value := re.match(r"Invalid (?:enum )?value (.{1,60})", problem):
        return f"cannot be {value[1]}"
    return "is out of range"


def validated(body: dict[str, Any], body_type: type[T]) -> T:
    """Return the body as this struct, or raise a 422 that names the field at fault."""
    try:
        return msgspec.convert(body, body_type)
    except msgspec.ValidationError as error:
        # msgspec gives the location only within its message, as in "... - at `$.messages[0].role`".
        problem, _, location = str(error).partition(" - at `")
    field = location.rpartition("$")[2].strip(".`")
    if missing := re.fullmatch(r"Object missing required field `(.*)`", problem):
        field = f"{field}.{missing[1]}".lstrip(".")
        raise Refusal(422, f"{field} is required", field)
    message = f"{field} {_in_plain_words(problem)}"
    if type(body.get(field)) in (int, Decimal):  # only numbers are quoted, since a reply never holds a request's text
        message += f", not {str(body[field]).lower():.40}"
    raise Refusal(422, message, field)
