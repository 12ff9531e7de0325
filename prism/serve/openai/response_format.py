"""A request's `response_format`, in the forms of OpenAI and of llama.cpp."""

from typing import Any, Literal

import msgspec

from prism.options.calls import CallOptions
from prism.serve.bodies import with_exact_numbers
from prism.serve.refusals import Refusal


class NamedSchema(msgspec.Struct):
    """OpenAI's wrapper of a schema."""

    name: str | None = None
    """A name for the schema, which does not change the reply."""
    schema: dict[str, Any] | None = None
    """The JSON Schema."""
    strict: bool | None = None
    """False skips the final check of the reply against the schema."""
    properties: Any = None
    """It is read only to notice a schema that was put here, one level too high."""


class ResponseFormat(msgspec.Struct):
    """The form that the reply's content must have."""

    type: Literal["text", "json_object", "json_schema"]
    """Either JSON type takes a schema. Without one, the content is any JSON object."""
    json_schema: NamedSchema | None = None
    """The schema, where OpenAI's clients put it."""
    schema: dict[str, Any] | None = None
    """The schema, where llama.cpp's clients put it."""
    strict: bool | None = None
    """It is read if `json_schema` does not set it."""

    def call_options(self) -> CallOptions:
        """Return the call's `schema` and `strict`, or raise a `Refusal`."""
        named = self.json_schema or NamedSchema()
        schema = self.schema if named.schema is None else named.schema
        if self.type == "text":
            if schema is not None:
                raise Refusal(400, "response_format has a schema, so its type cannot be text", "response_format")
            return CallOptions()
        if self.type == "json_schema" and schema is None and (named.name is None or named.properties):
            raise Refusal(400, "response_format.json_schema.schema is required", "response_format")
        if self.schema is not None and self.schema != schema:
            raise Refusal(400, "response_format has two schemas that differ", "response_format")
        if schema is None or (self.type == "json_object" and not schema):
            schema = {"type": "object"}
        strict = self.strict if named.strict is None else named.strict
        return CallOptions(schema=with_exact_numbers(schema), strict=strict)
