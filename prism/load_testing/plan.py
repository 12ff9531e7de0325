"""The options of a load test, and the small notations that they are written in."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from random import Random
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, cast, get_args

from msgspec import Meta

from prism.errors import RejectedInput
from prism.options.supervisor import MAX_SESSIONS
from prism.options.values import checked

T = TypeVar("T", int, float)

FaultKind: TypeAlias = Literal["kill", "hang", "cancel", "deadline", "slow"]
Switch: TypeAlias = Literal["auto", "on", "off"]
Draw: TypeAlias = Callable[[Random], float]

MAX_SECONDS = 7 * 24 * 3600
MAX_RATE = 10_000
MAX_TOKENS = 1 << 20
MAX_TURNS = 2000
_Pause = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
_Period = Annotated[float, Meta(gt=0, le=MAX_SECONDS)]
_NUMBER = r"(\d{1,9}(?:\.\d*)?|\.\d+)"


@dataclass(frozen=True, kw_only=True)
class Plan:
    sessions: int | str | None = None
    """Concurrent sessions, or a list such as 1,4,16. By default 8; with --rate or --search it is the most, and 64."""

    rate: float | str | None = None
    """Requests a second, or a list, sent on schedule however slow the replies are."""

    arrivals: Literal["poisson", "constant"] = "poisson"
    """How --rate spaces its requests."""

    sweep: bool = False
    """Double the load, up to --sessions or --rate."""

    search: bool = False
    """Find the most sessions that meet --slo."""

    slo: str = ""
    """The objective, such as first_token:p99=2s,gap:p99=200ms."""

    duration: _Period = 30.0
    """Seconds to measure each load for."""

    warmup: _Pause | None = None
    """Seconds before that, which are left out. By default a tenth of --duration, and at most 5."""

    drain: _Pause = 10.0
    """Seconds after it, in which running requests may finish."""

    timeout: _Period = 120.0
    """Seconds after which a request counts as failed."""

    prompts: str | None = None
    """A file of your own prompts: text, or JSON Lines of chat messages or ShareGPT."""

    prompt_tokens: int | str = "32-96"
    """The length of a made-up message: 64, 32-96 (uniform), 64~16 (log-normal) or exp:64."""

    output_tokens: int | str = "32-96"
    """The length of a reply, written likewise."""

    turns: int | str = "1-4"
    """The turns in a made-up conversation, written likewise."""

    think_time: float | str = 0.0
    """Seconds between a reply and the next message, written likewise."""

    prefix_tokens: Annotated[int, Meta(ge=0, le=MAX_TOKENS)] = 0
    """The length of a system prompt that all conversations share."""

    ignore_eos: Switch = "auto"
    """Make every reply as long as --output-tokens. `auto` does so for made-up messages."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    """By default, the model's or the server's own."""

    faults: str = ""
    """Any of kill, hang, cancel, deadline and slow, with commas between."""

    fault_rate: Annotated[float, Meta(gt=0, le=100)] | None = None
    """Faults a second. By default one in 3 seconds, or enough for one of each kind."""

    check: Switch = "auto"
    """Run each conversation again alone, and compare the replies. `auto` does so with --faults."""

    seed: Annotated[int, Meta(ge=0)] = 0
    """The same seed gives the same messages, arrivals and schedule of faults."""

    model_name: str | None = None
    """The model to ask a URL for. By default, the first that it lists."""


def as_plan(options: Mapping[str, Any]) -> Plan:
    names = [field.name for field in fields(Plan)]
    if unknown := options.keys() - names:
        raise RejectedInput(f"unknown option {min(unknown)!r}; the options are {', '.join(names)}")
    lists = {name: ",".join(map(str, value)) for name, value in options.items() if isinstance(value, list | tuple)}
    paths = {"prompts": str(path)} if (path := options.get("prompts")) else {}
    return checked({**options, **lists, **paths}, Plan)


def _items(value: object) -> list[str]:
    return [item.strip() for item in str(value).lower().split(",") if item.strip()]


def _levels(name: str, value: object, kind: type[T], most: int) -> list[T]:
    try:
        levels = sorted({kind(item) for item in _items(value)})
    except ValueError:
        levels = []
    if not levels or not all(0 < level <= most for level in levels):
        raise RejectedInput(f"{name} cannot be {value!r:.60}: expected numbers above 0 and up to {most}, such as 1,2,4")
    return levels


def loads(plan: Plan) -> list[tuple[int, float | None]]:
    """The sessions and the rate of each level. For a search, its upper bound."""
    default = 64 if plan.search or plan.rate is not None else 8
    sessions = _levels("sessions", default if plan.sessions is None else plan.sessions, int, MAX_SESSIONS)
    if plan.search and (plan.rate is not None or plan.sweep or sessions[1:] or not plan.slo.strip(", ")):
        raise RejectedInput("a search needs an slo, and takes no rate, sweep or list of sessions")
    if plan.rate is None:
        doubling = [1 << power for power in range(sessions[-1].bit_length())] if plan.sweep else []
        return [(count, None) for count in sorted({*sessions, *doubling})]
    if sessions[1:]:
        raise RejectedInput("with a rate, sessions is one number: the most at once")
    rates = _levels("rate", plan.rate, float, MAX_RATE)
    halves = [rates[-1] / 2**power for power in range(4)] if plan.sweep else []
    return [(sessions[0], rate) for rate in sorted({*rates, *halves})]


def fault_kinds(plan: Plan) -> list[FaultKind]:
    kinds = [re.sub(r"[ _-]?reader$", "", kind) for kind in _items(plan.faults)]
    if unknown := set(kinds) - set(get_args(FaultKind)):
        raise RejectedInput(f"unknown fault {min(unknown)!r:.60}; the faults are {', '.join(get_args(FaultKind))}")
    if plan.fault_rate and not kinds:
        raise RejectedInput("fault_rate needs faults, such as kill,hang,cancel")
    return cast("list[FaultKind]", kinds)


def distribution(name: str, value: object, least: float, most: float) -> Draw:
    """Its draws lie between `least` and `most`."""
    text = str(value).lower().replace(" ", "")
    match = re.fullmatch(rf"exp:{_NUMBER}|{_NUMBER}(?:([-~]){_NUMBER})?", text)
    first, second = (float(match[1] or match[2]), float(match[4] or 0)) if match else (math.nan, 0)
    if not match or not least <= first <= most or (match[3] == "-" and not first <= second <= most):
        forms = "N, LOW-HIGH, MEAN~DEVIATION or exp:MEAN"
        raise RejectedInput(f"{name} cannot be {value!r:.60}: expected {forms}, from {least} to {most}")

    def draw(random: Random) -> float:
        if match[3] == "-":
            whole = isinstance(least, int)  # so that rounding leaves both ends their full share
            return random.uniform(first - whole / 2, second + whole / 2)
        if match[3] == "~" and first:
            variance = math.log1p((second / first) ** 2)
            return random.lognormvariate(math.log(first) - variance / 2, math.sqrt(variance))
        return first * random.expovariate(1) if match[1] else first

    return lambda random: min(max(draw(random), least), most)
