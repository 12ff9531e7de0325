"""From a request's bytes to a checked struct, with errors in the client's terms."""

import codecs
import re
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from prism.serve.refusals import Refusal
from prism.serve.settings import MAX_CONTAINERS, MAX_DEPTH

T = TypeVar("T")

_decoder = msgspec.json.Decoder(float_hook=float)  # so that 1e999 reaches the rule of its field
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


def _has_too_many_containers(data: bytearray) -> bool:
    def count(text: bytes | bytearray) -> int:
        return text.count(b"[") + text.count(b"{")

    if count(data) <= MAX_CONTAINERS:
        return False
    outside_strings = bytes(data).replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2]
    return count(b"".join(outside_strings)) > MAX_CONTAINERS


async def read_object(request: Request, limit: int) -> dict[str, Any]:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "the content type must be application/json")
    too_large = f"the body is over the limit of {limit} bytes"
    if int(request.headers.get("content-length", 0)) > limit:
        raise Refusal(413, too_large)
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > limit:
            raise Refusal(413, too_large)
    if _has_too_many_containers(data):
        raise Refusal(400, f"the body has more than {MAX_CONTAINERS} lists and objects")
    too_deep = f"the body is nested more than {MAX_DEPTH} deep"
    try:
        body = _decoder.decode(data.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise Refusal(400, too_deep) from None
    except ValueError:
        raise Refusal(400, "the body is not valid JSON in UTF-8") from None
    if not isinstance(body, dict):
        raise Refusal(422, "the body must be a JSON object")
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        children = (parent.values() if type(parent) is dict else parent for parent in level)
        if not (level := [child for group in children for child in group if type(child) in (dict, list)]):
            return body
    raise Refusal(400, too_deep)


def _plain(problem: str) -> str:
    """One of msgspec's complaints, without the names of its types."""
    if expected := re.match(r"Expected `(.+?)`([^,]*)", problem):
        rule = expected[2]
        for words, plain in _WORDS.items():
            rule = rule.replace(words, plain)
        return "must be " + " or ".join(_TYPES.get(kind, kind) for kind in expected[1].split(" | ")) + rule
    if value := re.match(r"Invalid (?:enum )?value (.{1,60})", problem):
        return f"cannot be {value[1]}"
    return "is out of range"


def shaped(body: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `")
        field = place.rpartition("$")[2].strip(".`")
        if missing := re.fullmatch(r"Object missing required field `(.*)`", problem):
            field = f"{field}.{missing[1]}".lstrip(".")
            raise Refusal(422, f"{field} is required", field) from None
        sent = f", not {body[field]!r:.40}" if type(body.get(field)) in (int, float) else ""
        raise Refusal(422, f"{field} {_plain(problem)}{sent}", field) from None
