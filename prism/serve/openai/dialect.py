"""The OpenAI API's routes and errors."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from starlette.convertors import PathConvertor, register_url_convertor

from prism.serve.dialect import Dialect, Route
from prism.serve.openai import chat, completions, models
from prism.serve.openai.unsupported import check_supported
from prism.serve.refusals import Refusal
from prism.serve.sse import EVENT_STREAM, sse

_FIELD_OF_OPTION: dict[str | None, str] = {"schema": "response_format", "template_options": "chat_template_kwargs"}


class _ModelNameConvertor(PathConvertor):
    """A model's name may have slashes like a path, but cannot be empty."""

    regex = ".+"


register_url_convertor("prism_model", _ModelNameConvertor())


class ErrorDetail(msgspec.Struct):
    """What went wrong."""

    message: str
    """The error in words."""
    type: Literal["invalid_request_error", "server_error"]
    """Whether the request or the server is at fault."""
    param: str | None
    """The field at fault."""
    code: str | None
    """A word for the client's code to test."""


class OpenAIError(msgspec.Struct):
    """The body of an error on an OpenAI route."""

    error: ErrorDetail
    """What went wrong."""


class OpenAIDialect(Dialect):
    """OpenAI's API, with the extensions that the clients of vLLM and llama.cpp send."""

    routes = (
        Route("GET", "/v1/models", models.list_models),
        Route("GET", "/v1/models/{id:prism_model}", models.retrieve_model),
        Route("POST", "/v1/chat/completions", chat.chat, other_content_type=EVENT_STREAM, example=chat.EXAMPLE),
        Route(
            "POST",
            "/v1/completions",
            completions.complete,
            other_content_type=EVENT_STREAM,
            example=completions.EXAMPLE,
        ),
    )
    error_type = OpenAIError
    unknown_paths = "/v1/{rest:path}"

    def error_body(self, refusal: Refusal) -> OpenAIError:
        """Return OpenAI's nested error, in which `param` names a field of the request."""
        detail = ErrorDetail(
            message=refusal.message,
            type="invalid_request_error" if refusal.status < 500 else "server_error",
            param=_FIELD_OF_OPTION.get(refusal.param, refusal.param),
            code=refusal.code,
        )
        return OpenAIError(detail)

    def error_event(self, refusal: Refusal) -> bytes:
        """Return the same body as an unnamed event, on which OpenAI's clients raise."""
        return sse(self.error_body(refusal))

    def error_status(self, status: int) -> int:
        """Return 400 for a body of the wrong shape, since OpenAI does not use 422."""
        return 400 if status == 422 else status

    def check_fields(self, body: Mapping[str, Any], body_type: type) -> None:
        """Refuse the known fields that would change the reply, and that the route does not implement."""
        check_supported(body, body_type)
