"""Every way in which a request can fail, before a dialect writes it for the client."""

import traceback
from dataclasses import dataclass, field, replace

from prism.actors.log import log
from prism.errors import ContextOverflow, InvalidReply, ModelError, Overloaded, PrismError, RejectedInput, SessionFault

RETRY_SOON = {"retry-after": "1"}
NO_RETRY = {"x-should-retry": "false"}  # OpenAI's clients would repeat a long generation twice


@dataclass(eq=False)
class Refusal(Exception):
    """Raise it to answer a request with an error."""

    status: int
    """The HTTP status. 422 is for valid JSON of the wrong shape."""
    message: str
    """What went wrong, in words that are safe to show the client."""
    param: str | None = None
    """The field or option at fault."""
    code: str | None = None
    """A word for the client's code to test."""
    headers: dict[str, str] = field(default_factory=dict)
    """More headers for the response."""


@dataclass(eq=False)
class UnknownRoute(Refusal):
    """No route has the request's path."""

    status: int = 404
    message: str = "there is no such route"
    code: str | None = "not_found"
    routes: list[str] = field(default_factory=list)
    """The routes that do exist."""


def server_full() -> Refusal:
    """Return the answer for when a queue, or the memory for bodies, has no room."""
    return Refusal(503, "the server is full; try again soon", code="overloaded", headers=RETRY_SOON)


def shutting_down() -> Refusal:
    """Return the answer for a request that a draining server will not finish."""
    return Refusal(503, "the server is shutting down", code="shutting_down", headers=RETRY_SOON)


def model_unavailable() -> Refusal:
    """Return the answer for when no session can be started."""
    return Refusal(503, "the model is not available", code="unavailable", headers=RETRY_SOON)


def refusal_for(error: BaseException) -> Refusal:
    """Translate any error.

    Only messages that were written about the request are passed on. Others can hold paths or an actor's output.
    """
    match error:
        case BaseExceptionGroup():
            return refusal_for(error.exceptions[0])
        case Refusal():
            return replace(error)  # a copy has no traceback, whose frames hold the request's body
        case ContextOverflow():
            return Refusal(400, str(error), code="context_length_exceeded")
        case RejectedInput():
            return Refusal(400, str(error), error.option)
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
            return model_unavailable()
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    log().error("internal_error", kind=type(error).__name__, module=frame.f_globals.get("__name__"), line=line)
    return Refusal(500, "the server failed on this request", headers=NO_RETRY)
