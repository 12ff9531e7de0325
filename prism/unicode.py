"""Make a caller's text valid Unicode."""

from collections.abc import Mapping
from typing import Any


def well_formed(text: str) -> str:
    """The text with U+FFFD for each lone surrogate, which is what is left when a client cuts an emoji in half."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def well_formed_texts(value: Any, depth: int = 1) -> Any:
    """Plain data with `well_formed` applied to its texts and keys, down to `depth` lists or mappings."""
    if isinstance(value, str):
        return well_formed(value)
    if depth and isinstance(value, Mapping):
        return {well_formed_texts(key, 0): well_formed_texts(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [well_formed_texts(item, depth - 1) for item in value]
    return value
