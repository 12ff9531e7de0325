"""Language-model inference that a Python service can embed and trust."""

from prism.actors.session import Session
from prism.actors.stream import Stream
from prism.actors.supervisor import Supervisor
from prism.engine.engine import Engine
from prism.engine.reports import EngineInfo, EngineStats
from prism.errors import (
    ContextOverflow,
    DeadlineExceeded,
    InvalidReply,
    ModelError,
    Overloaded,
    PrismError,
    RejectedInput,
    SessionBusy,
    SessionFault,
)
from prism.messages import Message
from prism.options import CallOptions, Sampling
from prism.replies import (
    Event,
    Info,
    Progress,
    ReasoningDelta,
    Reply,
    SessionStatus,
    Stats,
    Status,
    TextDelta,
    Token,
    ToolCallDelta,
)

__all__ = [
    "CallOptions",
    "ContextOverflow",
    "DeadlineExceeded",
    "Engine",
    "EngineInfo",
    "EngineStats",
    "Event",
    "Info",
    "InvalidReply",
    "Message",
    "ModelError",
    "Overloaded",
    "PrismError",
    "Progress",
    "ReasoningDelta",
    "RejectedInput",
    "Reply",
    "Sampling",
    "Session",
    "SessionBusy",
    "SessionFault",
    "SessionStatus",
    "Stats",
    "Status",
    "Stream",
    "Supervisor",
    "TextDelta",
    "Token",
    "ToolCallDelta",
]
