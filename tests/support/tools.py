"""Typed functions to offer a model as tools, and a way to read the calls that it makes."""

import json


def weather(city: str, days: int = 1) -> str:
    """Give the forecast.

    Args:
        city: Where.
    """
    return f"Rain in {city} for {days} days."


def save(text: str, force: bool, tags: list, meta: dict) -> None:
    """Keep a note."""


def ping() -> None:
    """Check the line."""


TOOLS = [weather, save, ping]


def called(reply):
    """The name and the decoded arguments of each of a reply's calls."""
    functions = [call["function"] for call in reply.tool_calls]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]
