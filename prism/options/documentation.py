"""Put options into words, for help texts, the OpenAPI document and the reference page."""

import ast
import inspect
import sys
from functools import cache
from itertools import pairwise
from typing import Any

from msgspec import Meta

from prism.options.values import MAX_COUNT


@cache
def _docstrings_in(module: str) -> dict[str, dict[str, str]]:
    """By class and attribute. Python does not keep an attribute's docstring, so they come from the source."""
    found: dict[str, dict[str, str]] = {}
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.ClassDef):
            found[node.name] = {}
            for pair in pairwise(node.body):
                match pair:
                    case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[node.name][name] = " ".join(text.split())
    return found


def descriptions(*declaring: Any) -> dict[str, str]:
    """Each option's docstring as one line. A `TypedDict` does not know its bases, so give those too."""
    found: dict[str, str] = {}
    for options in declaring:
        found |= _docstrings_in(options.__module__)[options.__name__]
    return found


def range_text(limits: Meta) -> str:
    """Words such as "above 0 and at most 1". A bound that only keeps a number within its type is left out."""
    bounds = {"at least": limits.ge, "above": limits.gt, "below": limits.lt, "at most": limits.le}
    return " and ".join(
        f"{words} {bound}" for words, bound in bounds.items() if bound is not None and bound < MAX_COUNT
    )
