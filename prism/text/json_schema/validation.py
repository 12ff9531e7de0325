"""Check values against schemas, with jsonschema-rs. Numbers are compared exactly, and nothing is ever fetched."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import jsonschema_rs
import msgspec

from prism.schemas import Schema, exact_encoder

_MOST_QUOTED = 300  # characters of a value, or of a list of choices

_decoder = msgspec.json.Decoder(float_hook=Decimal)


class BadSchema(ValueError):
    """A schema is not valid, or allows no value. The message says where, and why."""

    def __init__(self, place: str, cause: str) -> None:
        super().__init__(f"at {place}, {cause}")


def exactly_decoded(text: str) -> Any:
    """The value of JSON text, with a `Decimal` for each number that is not an integer."""
    return _decoder.decode(text)


def exactly_encoded(value: object) -> str:
    """The reverse of `exactly_decoded`."""
    return exact_encoder.encode(value).decode()


def place_of(schema: Any) -> str:
    """Where a part of a normalised schema stood in the caller's."""
    return str(schema.get("$comment", "#")) if isinstance(schema, dict) else "#"


def shortened(message: str) -> str:
    """A library's message, less the middle of a long value that it quotes. The cause is at one end or the other."""
    if len(message) <= 2 * _MOST_QUOTED:
        return message
    return f"{message[:_MOST_QUOTED]} ... {message[-_MOST_QUOTED:]}"


def _innermost(schema: Schema, path: Sequence[str | int]) -> Schema:
    """The last schema on a path into another."""
    value: Any = schema
    for step in path:
        value = value[int(step) if isinstance(value, list) else str(step)]
        if isinstance(value, dict) and isinstance(value.get("$comment"), str):
            schema = value
    return schema


def validator_for(schema: Schema) -> jsonschema_rs.Draft202012Validator:
    """The validator of a normalised schema. Raises `BadSchema`."""
    try:
        return jsonschema_rs.Draft202012Validator(schema, validate_formats=True, offline=True)
    except jsonschema_rs.ValidationError as error:
        keyword = next((step for step in reversed(error.instance_path) if isinstance(step, str)), "the schema")
        place = place_of(_innermost(schema, error.instance_path))
        raise BadSchema(place, f"{keyword} is not valid: {shortened(error.message)}") from None


def first_problem(validator: jsonschema_rs.Draft202012Validator, text: str) -> str | None:
    """Why JSON text does not fit a schema, or None if it does."""
    try:
        validator.validate(exactly_decoded(text))
    except jsonschema_rs.ValidationError as error:
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error.instance_path)
        if error.kind.name == "pattern":  # the validator has another spelling of it than the caller gave
            return f"at ${path}, {shortened(exactly_encoded(error.instance))} does not match the pattern"
        return f"at ${path}, {shortened(error.message)}"
    except (ValueError, RecursionError) as error:
        return f"it cannot be read as JSON: {error}"
    return None
