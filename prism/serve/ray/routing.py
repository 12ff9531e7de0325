"""Which replica gets a request: the one that holds its prefix, unless that one is overloaded."""

import hashlib
import math
import time
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Any

import msgspec
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from prism.messages import Message

_REMEMBERED = 200_000  # prompts
_RAW_PREFIX = 256  # characters or tokens
_OVER_MEAN = 1.25  # how far above the mean load a replica still takes new conversations
_CACHE_WORTH = 4  # and how many more requests a cached prefix is worth sharing its cores with
_SENDING_SECONDS = 5.0


def _digest(*parts: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(parts), digest_size=12).hexdigest()


def chat_keys(messages: list[Message], salt: str | None) -> str:
    """Digests of the conversation's opening, of this prompt, and of the prompt that the last reply answered."""
    roles = [message["role"] for message in messages]
    replies = [index for index, role in enumerate(roles) if role == "assistant"] or [len(roles)]
    return " ".join(_digest(salt, messages[:end]) for end in (replies[0], len(roles), replies[-1]))


def raw_keys(prompt: str | Sequence[int], salt: str | None) -> str:
    return " ".join([_digest(salt, prompt[:_RAW_PREFIX])] * 3)


class PrefixRouter(RequestRouter):  # type: ignore[misc]
    """Ray's own consistent hashing leaves a replica only once it is full, and then forgets where a conversation went.

    This is rendezvous hashing with bounded loads, so that routers mostly agree, and a memory of where prompts ran.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._holders: OrderedDict[str, ReplicaID] = OrderedDict()
        # A request counts from the moment of choice, or a burst would go to one replica. If it is never sent it lapses.
        self._placed: dict[str, tuple[ReplicaID, float]] = {}

    def initialize_state(self, *, max_sessions: int) -> None:
        self._max_sessions = max_sessions

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest
    ) -> list[list[RunningReplica]]:
        pending_request.routing_context.should_backoff = True
        request, now = pending_request.metadata.internal_request_id, time.monotonic()
        opening, *prompts = (pending_request.metadata.session_id or request).split()
        self._placed = {key: place for key, place in self._placed.items() if place[1] > now and key != request}
        loads = Counter(replica for replica, _ in self._placed.values())
        bound = _OVER_MEAN * len(self._placed) / len(candidate_replicas)
        holder = next((self._holders[prompt] for prompt in prompts if prompt in self._holders), None)

        def rank(replica: RunningReplica) -> tuple[int, int, str]:
            load, holds = loads[replica.replica_id], replica.replica_id == holder
            if load >= self._max_sessions or load > bound + _CACHE_WORTH * holds:
                return 2, load, ""
            return 1 - holds, 0, _digest(opening, replica.replica_id.unique_id)

        ranked = sorted(candidate_replicas, key=rank)
        self._placed[request] = ranked[0].replica_id, now + _SENDING_SECONDS
        return [[replica] for replica in ranked]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: object) -> None:
        metadata = pending_request.metadata
        if metadata.internal_request_id in self._placed:  # or it has ended already
            self._placed[metadata.internal_request_id] = replica_id, math.inf
        if metadata.session_id:
            self._holders[prompt := metadata.session_id.split()[1]] = replica_id
            self._holders.move_to_end(prompt)
            if len(self._holders) > _REMEMBERED:
                self._holders.popitem(last=False)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._placed.pop(internal_request_id, None)
