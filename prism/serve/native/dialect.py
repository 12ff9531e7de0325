"""The native API's routes and errors."""

import msgspec

from prism.serve.dialect import Dialect, Route
from prism.serve.native import discovery, generate, monitoring, tokenize
from prism.serve.refusals import Refusal, UnknownRoute
from prism.serve.sse import EVENT_STREAM, sse


class NativeError(msgspec.Struct, omit_defaults=True):
    """The body of an error on a native route."""

    error: str
    """What went wrong, or `not_found` for an unknown route."""
    message: str = ""
    """For an unknown route, what went wrong."""
    routes: list[str] = []
    """For an unknown route, the routes that do exist."""


class NativeDialect(Dialect):
    """The native API, in which an error is a flat object."""

    routes = (
        Route("GET", "/", discovery.index, needs="key"),
        Route("GET", "/health", monitoring.ready, needs="nothing"),
        Route("GET", "/health/live", monitoring.live, needs="nothing"),
        Route("GET", "/health/ready", monitoring.ready, needs="nothing"),
        Route("GET", "/ready", monitoring.ready, needs="nothing"),
        Route("GET", "/metrics", monitoring.metrics, needs="key", other_content_type="text/plain"),
        Route("GET", "/status", monitoring.overview),
        Route("GET", "/openapi.json", discovery.openapi, needs="key"),
        Route("GET", "/models", discovery.models),
        Route("POST", "/tokenize", tokenize.tokenize),
        Route("POST", "/batch/tokenize", tokenize.batch_tokenize),
        Route("POST", "/generate", generate.generate, example=generate.EXAMPLE),
        Route("POST", "/batch/generate", generate.batch_generate),
        Route("POST", "/stream/generate", generate.stream_generate, other_content_type=EVENT_STREAM),
    )
    error_type = NativeError

    def error_body(self, refusal: Refusal) -> NativeError:
        """Return the message alone, except that an unknown route also gets the list of routes."""
        if isinstance(refusal, UnknownRoute):
            return NativeError("not_found", refusal.message, refusal.routes)
        return NativeError(refusal.message)

    def error_event(self, refusal: Refusal) -> bytes:
        """Return an `error` event, which takes the place of `done`."""
        return sse(self.error_body(refusal), "error")
