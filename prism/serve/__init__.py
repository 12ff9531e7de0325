"""The native and OpenAI HTTP APIs, as an ASGI application over a supervisor.

`router` matches a request to a route of a `Dialect`. `App` then checks the caller, reads the body and runs the route's
handler. Whatever goes wrong becomes a `Refusal`, which that dialect writes in its own form.
"""

from prism.serve.app import App
from prism.serve.options import ServerOptions

__all__ = ["App", "ServerOptions"]
