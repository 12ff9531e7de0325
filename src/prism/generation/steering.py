"""Which tokens may come next: any during reasoning, until its budget ends, and then those of the constraint."""

from collections import deque

from prism.generation.constraints import Constraint
from prism.generation.reader import ReplyReader
from prism.kernels.operations import Vector
from prism.text.tokenizer import Tokenizer


class Steering:
    def __init__(
        self, tokenizer: Tokenizer, reader: ReplyReader, constraint: Constraint | None, budget: int | None
    ) -> None:
        self._tokenizer, self._reader, self._constraint, self._budget = tokenizer, reader, constraint, budget
        self._splitter, self._markers = reader.splitter, reader.splitter.markers
        self._forced: deque[int] = deque()
        self._owes_gap = False  # the model is in its reasoning, which it may close itself
        self._opener: list[int] = []  # while the reply may yet choose between reasoning and the constraint
        if constraint and self._splitter.may_open:
            opener = tokenizer.encode_marked(self._markers.opener, continuing=True)
            self._opener = [] if constraint.allowed()[opener[0] // 8] >> opener[0] % 8 & 1 else opener

    @property
    def is_complete(self) -> bool:
        """Whether the constraint allows nothing but the end, which is then not worth a pass."""
        return bool(self._constraint and self._constraint.is_complete)

    def _force(self, text: str) -> None:
        self._forced += self._tokenizer.encode_marked(text, continuing=True)
        self._owes_gap = False

    def forced(self, logits: Vector) -> int | None:
        """The next token, if it is not the sampler's to choose."""
        opener, self._opener = self._opener, []
        if opener and logits.argmax() == opener[0]:  # not merely because the constraint rules out what it would say
            self._forced += opener
        is_spent = self._budget is not None and self._reader.reasoning_tokens >= self._budget
        if not self._forced and self._splitter.is_reasoning and is_spent:
            self._force(self._markers.ending)
        elif self._owes_gap and not self._splitter.is_reasoning:
            self._force(self._markers.gap)
        return self._forced.popleft() if self._forced else None

    def allowed(self) -> bytes | None:
        """A bit for each token, or None for all."""
        return self._constraint.allowed() if self._constraint and not self._splitter.is_reasoning else None

    def chose(self, token: int) -> int:
        """Take the model's choice, and give the token to use."""
        if not self._constraint:
            return token
        if self._splitter.is_reasoning:
            self._owes_gap = True
            if token in self._tokenizer.end_tokens:  # the answer is still owed
                self._force(self._markers.ending)
                return self._forced.popleft()
        else:
            self._reader.begin_answer()
            self._constraint.advance(token)
        return token
