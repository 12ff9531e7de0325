"""Typed functions to offer a model as tools."""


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
