"""Sources of guesses at the next tokens. Each learns, in the course of a reply, how often it is right."""

import time
from bisect import bisect
from typing import Protocol

from prism.generation.cache import common_length
from prism.generation.drafting import Follower
from prism.kernels.plan import Pace

_MATCH_LENGTHS = (3, 4, 6, 10, 20)
_PRIORS = (0.25, 0.4, 0.55, 0.72, 0.86, 0.95)  # that a repeat goes on, by the length that it has reached
_SEARCHED = (2, 4, 10)
_LONGEST_REST = 64


class Source(Protocol):
    most: int
    seconds: float  # for each guess

    def chances(self, context: list[int]) -> list[float]:
        """For each guess that it could make after `context`, the chance that it is right if those before it are."""

    def guess(self, context: list[int], count: int) -> list[int]: ...


def _learned(chance: float, hit: bool) -> float:
    return chance + (hit - chance) / 10


class Lookup:
    """Guesses that a repeat goes on. It is scored on every token, at no cost to the model."""

    seconds = 0.0

    def __init__(self, prompt: list[int], most: int) -> None:
        self.most, self._chances = most, list(_PRIORS)
        self._text = "".join(map(chr, prompt))  # as text, for its fast search
        self._next = self._matched = 0  # where the earlier occurrence goes on, and for how long it has agreed

    def _search(self) -> None:
        text, self._matched = self._text, 0
        for length in _SEARCHED:
            if length > self._matched:
                if len(text) <= length or (start := text.rfind(text[-length:], 0, -1)) < 0:
                    return
                self._next, reach = start + length, min(start + length, _MATCH_LENGTHS[-1])
                self._matched = common_length(text[: -reach - 1 : -1], text[self._next - reach : self._next][::-1])

    def chances(self, context: list[int]) -> list[float]:
        for token in context[len(self._text) :]:
            self._text += chr(token)
            if self._matched:
                hit, rank = context[self._next] == token, bisect(_MATCH_LENGTHS, self._matched)
                self._chances[rank] = _learned(self._chances[rank], hit)
                self._next, self._matched = self._next + 1, (self._matched + 1) * hit
            if self._matched < _SEARCHED[-1]:
                self._search()
        ahead = range(self.most if self._matched else 0)
        return [self._chances[bisect(_MATCH_LENGTHS, self._matched + index)] for index in ahead]

    def guess(self, context: list[int], count: int) -> list[int]:
        return (context[self._next : self._next + count] * count)[:count]  # a short period goes round again


class Drafts:
    """A drafter's guesses. While they are not worth checking it still makes one, ever more rarely, to be scored."""

    def __init__(self, follower: Follower, pace: Pace, most: int) -> None:
        self._follower, self._pace, self.most = follower, pace, most
        self.seconds, self._chance = 0.0, 0.7
        self._made: tuple[int, list[int]] = 0, []  # the length of the context, and the guesses after it
        self._rest = 4

    def chances(self, context: list[int]) -> list[float]:
        length, guesses = self._made
        for guess, token in zip(guesses, context[length:], strict=False):
            self._chance = _learned(self._chance, guess == token)
            if guess != token:
                break
        self._made = length, []
        if length and len(context) - length > self._rest:
            rest = min(_LONGEST_REST, 2 * self._rest)
            self.guess(context, 1)
            self._rest = rest
        return [self._chance] * self.most

    def guess(self, context: list[int], count: int) -> list[int]:
        began, self._rest = time.perf_counter(), 4
        self._made = len(context), self._follower.guess(context, count, self._pace)
        seconds = (time.perf_counter() - began) / count
        self.seconds = min(seconds, 1.3 * self.seconds or seconds)
        return self._made[1]
