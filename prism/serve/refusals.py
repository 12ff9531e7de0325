"""Every way in which a request can fail, as a client sees it."""

import traceback
from dataclasses import dataclass, field, replace
from typing import Literal

import msgspec

from prism.actors.log import log
from prism.errors import ContextOverflow, InvalidReply, ModelError, Overloaded, PrismError, RejectedInput, SessionFault

RETRY_SOON = {"retry-after": "1"}
NO_RETRY = {"x-should-retry": "false"}  # OpenAI's clients would repeat a long generation twice

_FIELDS: dict[str | None, str] = {"schema": "response_format", "template_options": "chat_template_kwargs"}


class NativeError(msgspec.Struct, omit_defaults=True):
    error: str
    message: str = ""
    routes: list[str] = []


class ErrorDetail(msgspec.Struct):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: str | None
    code: str | None


class OpenAIError(msgspec.Struct):
    error: ErrorDetail


@dataclass(eq=False)
class Refusal(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def openai(self) -> OpenAIError:
        kind: Literal["invalid_request_error", "server_error"]
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return OpenAIError(ErrorDetail(self.message, kind, self.param, self.code))


def server_full() -> Refusal:
    """The answer when a queue, or the memory for bodies, has no room."""
    return Refusal(503, "the server is full; try again soon", code="overloaded", headers=RETRY_SOON)


def refusal_for(error: BaseException) -> Refusal:
    """Only messages that were written about the request are passed on. Others can hold paths or an actor's output."""
    match error:
        case BaseExceptionGroup():
            return refusal_for(error.exceptions[0])
        case Refusal():
            return replace(error)  # without its traceback, whose frames hold the request's body
        case ContextOverflow():
            return Refusal(400, str(error), code="context_length_exceeded")
        case RejectedInput():
            return Refusal(400, str(error), _FIELDS.get(error.option, error.option))
        case Overloaded():
            return server_full()
        case SessionFault():
            message = f"the session that ran this request failed ({error.kind}); it will be replaced"
            return Refusal(500, message, code="session_fault", headers=NO_RETRY)
        case InvalidReply():
            return Refusal(500, str(error), code="invalid_reply", headers=NO_RETRY)
        case ModelError():
            return Refusal(500, "the model could not run this request", code="model_error", headers=NO_RETRY)
        case PrismError():
            return Refusal(503, "the model is not available", code="unavailable", headers=RETRY_SOON)
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    log().error("internal_error", kind=type(error).__name__, module=frame.f_globals.get("__name__"), line=line)
    return Refusal(500, "the server failed on this request", headers=NO_RETRY)
