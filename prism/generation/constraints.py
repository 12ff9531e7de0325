"""Hold a reply to a schema, a regular expression, a grammar or a set of tools."""

from typing import Any

from prism.errors import RejectedInput
from prism.generation.control import Confined, LimitExceeded
from prism.options.calls import CallConfig
from prism.replies import Reply
from prism.text.literals import is_json


class Constraint:
    """The actor's side of an `Enforcer`, which runs in another process. Construction raises `RejectedInput`."""

    def __init__(self, enforcer: Confined, options: CallConfig) -> None:
        self._enforcer = enforcer
        self._options = options
        self._mask: bytes = self._call("compile", options)
        self.is_complete = False

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            return self._enforcer.call(method, *arguments)
        except LimitExceeded as limit:
            option = self._options.constraint_name
            raise RejectedInput(f"{option} cannot be enforced: {limit}", option) from None

    def allowed(self) -> bytes:
        """A bit for each token that may come next."""
        return self._mask

    def advance(self, token: int) -> None:
        """Take one of the allowed tokens."""
        self._mask, self.is_complete = self._call("advance", token)

    def problem(self, reply: Reply) -> str | None:
        """Why a finished value in the reply breaks a rule of its schema that the grammar could not hold, or None."""
        is_finished_json = self._options.schema is not None and reply.finish_reason == "stop"
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in reply.tool_calls]
        if reply.finish_reason == "length" and calls and not is_json(calls[-1][1]):  # it was cut off
            calls.pop()
        if not is_finished_json and not calls:
            return None
        try:
            problem: str | None = self._enforcer.call("problem", reply.content if is_finished_json else None, calls)
        except LimitExceeded as limit:
            return f"the reply could not be checked against its schema: {limit}"
        return problem
