"""What a load test needs of its target, which is a supervisor or a server."""

from typing import Any, Protocol

from prism.errors import PrismError
from prism.load_testing.live_request import LiveRequest
from prism.load_testing.workload import UserTurn


class ServerError(PrismError):
    """A request to a server failed."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        """The outcome that the report counts it as, such as `http_429`."""
        self.message = message
        """What went wrong, for people to read."""

    def __str__(self) -> str:
        return self.message


class TargetClient(Protocol):
    """Holds one conversation with a target. It connects in its first turn, so that turn's latency includes the wait."""

    async def send(self, turn: UserTurn, request: LiveRequest) -> None:
        """Send a turn, and note its reply in `request`. A turn that raises is not added to the history."""

    def signal_actor(self, number: int) -> None:
        """Send a signal to the conversation's actor."""

    async def replace_actor(self) -> None:
        """Give the conversation a new actor, and keep its history."""

    async def wait_until_stopped(self) -> bool:
        """Wait until work on a cancelled turn has stopped. Return False at once if the target does not show that."""

    async def aclose(self) -> None:
        """End the conversation."""


class Target(Protocol):
    """The thing that is tested."""

    facts: dict[str, Any]
    """What the report says about it."""

    def client(self, seed: int) -> TargetClient:
        """A client for a new conversation, whose replies are sampled with this seed."""

    async def sample_memory(self) -> dict[str, int]:
        """The bytes that one session takes, by kind. It is empty if the target does not show them."""
