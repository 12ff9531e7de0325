"""Keep a drafter in step with the model, and have it guess. Nothing here can change a reply, only its speed."""

import numpy as np

from prism.kernels.operations import Vector
from prism.kernels.plan import Pace, SpeculativePasses

_MOST_BEHIND = 64  # tokens. Catching up is far cheaper in one pass than a token at a time.


class DraftRunner:
    """Runs a drafter for one sequence.

    A drafter that takes the model's hidden state reads each token together with the state of the token before it.
    """

    def __init__(self, model: SpeculativePasses, drafter: SpeculativePasses, *, has_cache: bool) -> None:
        self._model = model
        self._drafter = drafter
        self._has_cache = has_cache
        self._vocabulary = min(model.plan.logits.width, drafter.plan.logits.width)
        self.length = 0  # tokens that it has read
        self._rows = 0  # in its last pass
        self._is_in_pass = False  # which stays true if the pass is interrupted
        self._hidden: dict[int, Vector] = {}  # the model's, by position

    def _known(self, tokens: list[int]) -> list[int]:
        return [token if token < self._vocabulary else 0 for token in tokens]

    def _given(self, first: int, end: int) -> Vector | None:
        """After the cache is cut, one row is unknown. Zeros stand in for it, as they do before the first token."""
        given = self._drafter.plan.given
        if not given:
            return None
        zeros = np.zeros(given.width, np.float32)
        return np.stack([self._hidden.get(position - 1, zeros) for position in range(first, end)])

    def can_cut(self, length: int) -> bool:
        """Whether `cut` is enough. A recurrent state that has read further must go back to a snapshot as well."""
        return not self._drafter.plan.is_recurrent or (self.length <= length and not self._is_in_pass)

    def cut(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        self._is_in_pass = False
        self.length = min(self.length, length)
        self._hidden = {position: row for position, row in self._hidden.items() if position < length}

    def record_pass(self, tokens: list[int], count: int, pace: Pace) -> None:
        """Note that the model's last pass has added the last `count` of these tokens."""
        if self._drafter.plan.given:
            self._hidden |= enumerate(self._model.hidden[:count].copy(), len(tokens) - count)
        if len(tokens) - self.length >= _MOST_BEHIND:
            self.catch_up(tokens, pace)

    def catch_up(self, tokens: list[int], pace: Pace, *, logits: bool = False) -> None:
        """Have the drafter read the tokens that it has not read yet."""
        while self._has_cache and self.length < len(tokens):
            first = self.length
            end = min(len(tokens), first + self._drafter.chunk)
            wanted = logits and end == len(tokens)
            given = self._given(first, end)
            self._is_in_pass = True
            self._drafter.forward(self._known(tokens[first:end]), first, pace, logits=wanted, given=given)
            self._is_in_pass = False
            self._rows = end - first
            self.length = end
        self.length = max(self.length, len(tokens))
        self._hidden = {position: row for position, row in self._hidden.items() if position >= len(tokens) - 2}

    def guess(self, context: list[int], count: int, pace: Pace) -> list[int]:
        """Guess the `count` tokens after `context`, of which the model has computed all but the last."""
        drafter = self._drafter
        last = len(context) - 1
        guesses: list[int] = []
        if not drafter.plan.is_recurrent:  # one that is cannot read the last token again, but still has its logits
            self.length = min(self.length, last)
        self.catch_up(context, pace, logits=True)
        if not self._has_cache:
            drafter.forward(context[-1:], last - 1, pace, logits=True, given=self._given(last, last + 1))
        logits = drafter.logits
        row = self._rows - 1 if self._has_cache else 0
        while True:
            guesses.append(int(logits[: self._vocabulary].argmax()))
            if len(guesses) == count:
                return guesses
            if drafter.plan.is_recurrent:  # its state must not move, so it reads all its guesses again
                logits = drafter.check(guesses, last + 1, pace)[-1]
                continue
            given = drafter.hidden[row : row + 1].copy() if drafter.plan.given else None
            position = last + len(guesses) if self._has_cache else last - 1
            drafter.forward(guesses[-1:], position, pace, logits=True, given=given)
            logits = drafter.logits
            row = 0
