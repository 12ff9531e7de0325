"""From a request's bytes to a checked struct, with errors in the client's terms."""

import codecs
import re
from decimal import Decimal
from typing import Any, TypeVar

import anyio
import msgspec

from prism.serve.call import Call
from prism.serve.refusals import Refusal, server_full
from prism.serve.settings import MAX_CONTAINERS, MAX_DEPTH

T = TypeVar("T")

_decoder = msgspec.json.Decoder(float_hook=Decimal)  # so that a schema keeps every digit, and 1e999 reaches its field
_number_encoder = msgspec.json.Encoder(decimal_format="number")
_verbatim_decoder = msgspec.json.Decoder(float_hook=msgspec.Raw)

_VALUE_BYTES = 64  # about what Python needs for each item of a parsed list or object
_HIGH_HALF = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW_HALF = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH_HALF, _LOW_HALF, _LOW_HALF, _HIGH_HALF, _LOW_HALF))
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


def _hold(call: Call, size: int) -> None:
    if not call.service.capacity.hold(call.id, size):
        raise server_full()


async def _receive(call: Call) -> bytearray:
    headers, capacity = call.request.headers, call.service.capacity
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "the content type must be application/json")
    limit = int(call.service.settings.max_body)
    too_large = f"the body is over the limit of {limit} bytes"
    if int(headers.get("content-length", 0)) > limit:
        raise Refusal(413, too_large)
    data = bytearray()
    with capacity.waiting_for_client(call.id) as wait:
        async for piece in call.request.stream():
            data += piece
            if len(data) > limit:
                raise Refusal(413, too_large)
            _hold(call, len(data))
            wait.deadline = anyio.current_time() + capacity.client_timeout
    return data


def _without_lone_surrogates(data: bytearray) -> bytes:
    """JSON with U+FFFD for each escape of half an emoji, which the decoder would refuse."""
    unambiguous = data.replace(rb"\\", rb"\u005c")  # now every backslash starts an escape
    return _LONE_SURROGATE.sub(rb"\\ufffd", unambiguous)


def _too_deep() -> Refusal:
    return Refusal(400, f"the body is nested more than {MAX_DEPTH} deep")


def _parse(data: bytearray) -> dict[str, Any]:
    if _has_too_many_containers(data):
        raise Refusal(400, f"the body has more than {MAX_CONTAINERS} lists and objects")
    try:
        body = _decoder.decode(_without_lone_surrogates(data).removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise _too_deep() from None
    except ArithmeticError:
        raise Refusal(400, "the body has a number whose exponent is out of range") from None
    except ValueError:
        raise Refusal(400, "the body is not valid JSON in UTF-8") from None
    if not isinstance(body, dict):
        raise Refusal(422, "the body must be a JSON object")
    return body


def _count_values(body: dict[str, Any]) -> int:
    """The items of all its lists and objects. A body that is nested too deep is refused."""
    count = 0
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        count += sum(map(len, level))
        children = (parent.values() if type(parent) is dict else parent for parent in level)
        level = [child for group in children for child in group if type(child) in (dict, list)]
        if not level:
            return count
    raise _too_deep()


async def read_object(call: Call) -> dict[str, Any]:
    """The request's JSON object. Its memory counts against the server's until the request ends."""
    data = await _receive(call)
    body = _parse(data)
    _hold(call, len(data) + _VALUE_BYTES * _count_values(body))
    return body


def with_exact_numbers(value: object) -> Any:
    """A part of a body as plain data, whose fractions are written into JSON again with all of their digits."""
    return _verbatim_decoder.decode(_number_encoder.encode(value))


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
        sent = f", not {str(body[field]).lower():.40}" if type(body.get(field)) in (int, Decimal) else ""
        raise Refusal(422, f"{field} {_plain(problem)}{sent}", field) from None
