"""The options of a call, and the checks on them."""

import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict, TypeVar, cast, get_args

import msgspec
from msgspec import Meta

from prism.errors import RejectedInput

T = TypeVar("T")

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

Device = Literal["cpu", "cuda", "auto"]
Quant = Literal["BF16", "Q8_0", "Q4_0", "Q1_0", "Q2_0"]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Seconds = Annotated[float, Meta(ge=0)]
_Penalty = Annotated[float, Meta(ge=-100, le=100)]
_StopString = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]


class CallOptions(TypedDict, total=False):
    """The keywords of every generating call. `None` means the default. `docs/api.md` explains each."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    timeout: float | None


class Sampling(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How each token is chosen. These defaults apply where the model's metadata has none."""

    temperature: Annotated[float, Meta(ge=0, le=3e38)] = 0.7
    top_k: Count = 40
    top_p: Annotated[float, Meta(gt=0, le=1)] = 0.95
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repeat_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    repeat_last_n: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = 64
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0


class Options(Sampling, frozen=True):
    """A call's options with every default filled in."""

    max_tokens: Count | None = None
    seed: int | None = None
    stop: Annotated[list[_StopString], Meta(max_length=MAX_STOP_STRINGS)] = []
    ignore_eos: bool = False
    timeout: Seconds | None = None


def _plain(value: object) -> object:
    """NumPy's numbers as Python's."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def checked(values: Mapping[str, Any], kind: type[T]) -> T:
    """`values` as a struct, or an error that names the bad one."""
    try:
        return msgspec.convert({name: _plain(value) for name, value in values.items() if value is not None}, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        if place := re.fullmatch(r"(.*) - at `\$\.(\w+).*`", str(error)):
            raise RejectedInput(f"{place[2]} cannot be {values[place[2]]!r:.60}: {place[1].lower()}") from None
        raise RejectedInput(str(error)) from None


def check_seed(seed: object) -> int:
    if type(seed := _plain(seed)) is not int or not 0 <= seed < 2**64:
        raise RejectedInput(f"seed cannot be {seed!r:.60}: expected an integer from 0 to 2**64 - 1")
    return seed


def as_quant(name: str) -> Quant:
    if str(name).upper() not in get_args(Quant):
        raise RejectedInput(f"a checkpoint converts to {', '.join(get_args(Quant))}, not to {name!r:.60}")
    return cast("Quant", name.upper())


def resolve(given: Mapping[str, Any], defaults: Sampling) -> Options:
    if unknown := given.keys() - Options.__struct_fields__:
        raise RejectedInput(f"unknown option {min(unknown)!r}; the options are {', '.join(Options.__struct_fields__)}")
    values = msgspec.structs.asdict(defaults) | {name: value for name, value in given.items() if value is not None}
    if isinstance(values.get("stop"), str):
        values["stop"] = [values["stop"]]
    if "seed" in values:
        check_seed(values["seed"])
    return checked(values, Options)


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "6GiB" or "500 MB"."""
    if isinstance(size, str) and (
        match := re.fullmatch(r"(\d{1,18}(?:\.\d*)?) *([kmgt]?)(i?)(b?)", size.strip().lower())
    ):
        number, prefix, binary, suffix = match.groups()
        size = int(float(number) * (1000 if suffix and not binary else 1024) ** " kmgt".index(prefix or " "))
    if type(size) is not int or not 0 < size < 2**63:
        raise RejectedInput(f"memory cannot be {size!r:.60}: expected a number of bytes, or text such as '6GiB'")
    return size
