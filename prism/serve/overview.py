"""What a server says about itself."""

from typing import Literal

import msgspec

from prism.status import SessionStatus


class Health(msgspec.Struct):
    status: Literal["ok", "loading", "degraded"]
    version: str
    compute_mode: Literal["cpu", "gpu"]
    model_loaded: bool
    uptime_sec: float


class ReplicaSession(SessionStatus, frozen=True, kw_only=True):
    """A session on Ray."""

    replica: str


class SessionRow(msgspec.Struct, frozen=True, kw_only=True):
    """What a client may know of a session. Its salt is left out, and `fault` is only the kind of fault."""

    id: int
    state: str
    pooled: bool
    pid: int
    tokens: int
    generated_tokens: int
    memory: int
    fault: str | None
    replica: str | None = None


class Overview(msgspec.Struct, kw_only=True):
    health: Health
    model: str
    threads: int
    context: int
    max_sessions: int
    memory: int
    memory_used: int
    busy: int
    queued: int
    requests: int
    failed: int
    generated_tokens: int
    faults: dict[str, int]
    sessions: list[SessionRow]
