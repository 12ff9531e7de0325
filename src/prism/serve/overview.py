"""What a server says about itself."""

from typing import Literal

import msgspec

from prism.replies import SessionStatus


class Health(msgspec.Struct):
    status: Literal["ok", "loading", "degraded"]
    version: str
    compute_mode: Literal["cpu", "gpu"]
    model_loaded: bool
    uptime_sec: float


class SessionRow(SessionStatus, frozen=True, kw_only=True):
    replica: str | None = None


class Overview(msgspec.Struct, kw_only=True):
    health: Health
    model: str
    threads: int
    context: int
    max_sessions: int
    memory: int
    memory_used: int
    queued: int
    requests: int
    failed: int
    generated_tokens: int
    faults: dict[str, int]
    sessions: list[SessionRow]
