"""What a turn needs from the process that runs it."""

from contextlib import AbstractContextManager
from typing import Protocol

from prism.replies import Event


class Interrupted(BaseException):
    """The call was cancelled. It is no Exception, so that nothing on the way takes it for a failure."""


class Control(Protocol):
    """Each method may wait, and may raise `Interrupted`."""

    @property
    def is_alone(self) -> bool:
        """Whether no other session wants a core."""

    def pace(self) -> int:
        """See `prism.kernels.plan.Pace`."""

    def reserve(self, blocks: int) -> bool:
        """Get leave to hold this many cache blocks. False means that the cache was dropped meanwhile: look again."""

    def emit(self, events: list[Event], prompt_tokens: int, tokens: int) -> None:
        """Pass on the pieces, if any, that the reply has gained now that it has `tokens` tokens."""

    def bounded(self) -> AbstractContextManager[None]:
        """Limit the time and memory of code from the model file."""
