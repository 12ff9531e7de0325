"""The requests of the session worker, and the ways in which they fail."""

from typing import Annotated, Literal, cast

import msgspec
from msgspec import UNSET, Meta, UnsetType

from prism.messages import ChatMessage, MessageJson, Role
from prism.worker.lines import Unsigned, WorkerRequest

MAX_REQUEST_MESSAGES = 128


class RequestFailed(Exception):
    """A request gets an error record, with this `error` and this `reason`."""

    def __init__(self, error: Literal["invalid_request", "rejected_input", "generation_failed"], reason: str) -> None:
        super().__init__(error, reason)
        self.error = error
        self.reason = reason


class FrameMessage(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A message as a frame spells it, before it becomes a `ChatMessage`.

    `MessageJson` cannot read it. The protocol refuses nulls, parts and tools as malformed, yet takes an unknown role
    for a well-formed request that is then rejected.
    """

    role: str
    """Who wrote it."""
    content: str
    """Its text."""
    reasoning_content: str | UnsetType = UNSET
    """The reasoning before that text, which only the assistant may have."""

    def checked(self, index: int) -> ChatMessage:
        """Return the message, if it may stand at this index in a conversation. Raises `RequestFailed`."""
        allowed_roles = ("system", "user", "assistant") if index == 0 else ("user", "assistant")
        reasoning = None if self.reasoning_content is UNSET else self.reasoning_content
        if self.role not in allowed_roles or (reasoning is not None and self.role != "assistant"):
            raise RequestFailed("rejected_input", "roles")
        message = MessageJson(role=cast("Role", self.role), content=self.content, reasoning_content=reasoning)
        return message.checked(index)


class CountRequest(WorkerRequest, frozen=True, tag="count"):
    """Asks how many tokens a conversation's prompt has."""

    messages: Annotated[list[FrameMessage], Meta(min_length=1, max_length=MAX_REQUEST_MESSAGES)]
    """The whole conversation."""
    max_tokens: Unsigned
    """The most tokens in the reply, all of which must fit in the context."""

    def conversation(self) -> list[ChatMessage]:
        """Return the messages, if they follow the protocol's rules on roles. Raises `RequestFailed`."""
        if self.messages[-1].role != "user":
            raise RequestFailed("rejected_input", "roles")
        return [message.checked(index) for index, message in enumerate(self.messages)]


class CompleteRequest(CountRequest, frozen=True, tag="complete"):
    """Asks for the reply to a conversation."""

    timeout_seconds: Unsigned
    """The most time for the whole request, including the writing of its records."""


class ResetRequest(WorkerRequest, frozen=True, tag="reset"):
    """Clears the latch and the KV cache, and returns the random state to the seed."""
