"""Prism's errors, split by what the caller can do next.

PrismError
├── RejectedInput         change the request
│   └── ContextOverflow   shorten it
├── ModelError            fix or replace the model
│   └── InvalidReply      ask again, or ask differently
├── DeadlineExceeded      try again; the session is as it was
├── SessionBusy           wait for the session's running call
├── Overloaded            try again later
└── SessionFault          reset the session
"""

from typing import Literal, TypeAlias

FaultKind: TypeAlias = Literal["killed", "crashed", "hung", "protocol", "non_finite", "gpu", "replica_lost"]


class PrismError(Exception):
    """The base of every error that Prism raises."""


class RejectedInput(PrismError):
    """A request or an option is invalid. Nothing has changed."""

    def __init__(self, reason: str, option: str | None = None) -> None:
        super().__init__(reason)
        self.option = option
        """The name of the option at fault, if there is one."""


class ContextOverflow(RejectedInput):
    """The prompt is longer than the context, or than the memory budget has room for."""

    def __init__(self, prompt_tokens: int, limit: int, is_exact: bool = True, limited_by: str = "context") -> None:
        super().__init__("")
        self.args = prompt_tokens, limit, is_exact, limited_by
        self.prompt_tokens = prompt_tokens
        """The length of the prompt."""
        self.limit = limit
        """The most tokens that it could have had."""
        self.is_exact = is_exact
        """False if the prompt was far too long to be tokenized whole. Then `prompt_tokens` is a lower bound."""
        self.limited_by = limited_by
        """`context` or `memory budget`."""

    def __str__(self) -> str:
        count = self.prompt_tokens if self.is_exact else f"at least {self.prompt_tokens}"
        return f"the prompt has {count} tokens, but the {self.limited_by} holds {self.limit}"


class ModelError(PrismError):
    """The model cannot be found, read or run."""


class InvalidReply(ModelError):
    """A finished reply, or one of its tool calls, does not fit its schema. The turn was rolled back.

    The message says which rule was broken, and where. It may quote the reply.
    """


class DeadlineExceeded(PrismError):
    """The call ran out of time and was rolled back."""


class SessionBusy(PrismError):
    """Another call on this session is still running."""


class Overloaded(PrismError):
    """There is no room for the call, and none in the queue."""


class SessionFault(PrismError):
    """The session's state is unknown. Every call fails until `reset()` succeeds."""

    def __init__(self, cause: str, stderr: str = "", kind: FaultKind = "crashed") -> None:
        super().__init__(cause, stderr, kind)
        self.cause = cause
        """One line for people to read, which is safe to log."""
        self.stderr = stderr
        """The actor's last output, which could quote a conversation."""
        self.kind = kind
        """What happened, as one word for code to test."""

    def __str__(self) -> str:
        return f"{self.cause}; its last output was:\n{self.stderr}" if self.stderr else self.cause
