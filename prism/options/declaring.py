"""How an option is declared, and what is made from the declarations."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, reduce
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import msgspec

from prism.errors import RejectedInput
from prism.options.values import checked

T = TypeVar("T")


@dataclass(frozen=True)
class Option:
    """Annotates a key of a `TypedDict`, as in `top_k: Annotated[int | None, Option(40, Meta(ge=0))]`.

    A caller's None always stands for the default.
    """

    default: Any = None
    limits: msgspec.Meta | None = None
    convert: Callable[[Any], Any] | None = None
    """Turns what the caller gave into what is kept. It may raise `RejectedInput`, or leave a bad value to the check."""
    kept_as: Any = None
    """The type that is checked and kept. `declared` makes it from the key's type and the limits, unless it is set."""
    given_as: Any = None
    """The key's type without None, which `declared` fills in."""


def _without_none(kind: Any) -> Any:
    if get_origin(kind) not in (Union, UnionType):
        return kind
    return reduce(operator.or_, [member for member in get_args(kind) if member is not NoneType])


@cache
def declared(options: type) -> dict[str, Option]:
    """The options of a `TypedDict` by name, in order, with their types filled in."""
    found = {}
    for name, annotation in options.__annotations__.items():
        kind, option = get_args(annotation)
        given_as = _without_none(kind)
        limited = Annotated[given_as, option.limits] if option.limits else given_as
        found[name] = replace(option, given_as=given_as, kept_as=option.kept_as or limited)
    return found


def config_base(options: type, base: type[msgspec.Struct] | None = None) -> Any:
    """A frozen struct with a field for each option, to derive a config from. `base` may hold some of them already."""
    inherited = base.__struct_fields__ if base else ()
    fields: list[Any] = []
    for name, option in declared(options).items():
        if name not in inherited:
            kind = option.kept_as | None if option.default is None else option.kept_as
            fields.append((name, kind, option.default))
    bases = (base,) if base else None
    return msgspec.defstruct(f"{options.__name__}Fields", fields, bases=bases, frozen=True, forbid_unknown_fields=True)


def refuse_unknown(given: Mapping[str, Any], options: type) -> None:
    """Raise `RejectedInput` for a name that is not among the options."""
    known = declared(options)
    if unknown := given.keys() - known.keys():
        raise RejectedInput(f"unknown option {min(unknown)!r}; the options are {', '.join(known)}", min(unknown))


def configured(given: Mapping[str, Any], options: type, config: type[T]) -> T:
    """The config of what a caller gave for these options. Raises `RejectedInput`."""
    refuse_unknown(given, options)
    known = declared(options)
    values = {}
    for name, value in given.items():
        convert = known[name].convert
        values[name] = convert(value) if convert and value is not None else value
    return checked(values, config)
