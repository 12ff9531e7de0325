"""The native and OpenAI HTTP APIs, as an ASGI application over a supervisor."""

from prism.serve.app import App

__all__ = ["App"]
