"""Which tokens the model's memory holds, so that a call computes only those that are new.

A KV cache can be cut back to any length. A recurrent state cannot, and an interrupted pass leaves it half changed, so
it goes back to the latest snapshot that still applies.
"""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from prism.generation.control import Control
from prism.generation.drafting import Follower
from prism.kernels.cpu.program import Passes
from prism.kernels.memory import Pages
from prism.kernels.operations import Vector
from prism.kernels.plan import CACHE_BLOCK, Program, cache_blocks

_COPIED_AT_ONCE = 4 << 20


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


def _copy(source: NDArray[np.uint8], target: NDArray[np.uint8], control: Control) -> None:
    for first in range(0, len(source), _COPIED_AT_ONCE):
        control.pace()
        target[first : first + _COPIED_AT_ONCE] = source[first : first + _COPIED_AT_ONCE]


class TokenCache:
    def __init__(self, program: Program, most_snapshots: int, follower: Follower | None = None) -> None:
        self._program, self._most_snapshots, self._follower = program, most_snapshots, follower
        self._checked: list[int] = []  # tokens of a tentative pass, of which the first `_confirmed` are the reply's
        self._confirmed = 0
        self.tokens: list[int] = []
        self.inherited = 0  # leading tokens that the loader computed, in pages shared with every other actor
        self._snapshots: dict[int, NDArray[np.uint8]] = {}  # by the number of tokens, in rising order
        self._state_is_current = False

    def export(self) -> list[memoryview]:
        """What `inherit` takes, in pieces."""
        state = self._program.state
        return [self._program.export_cache(len(self.tokens)), *([state.bytes.data] if state else [])]

    def inherit(self, tokens: list[int], data: memoryview) -> None:
        if state := self._program.state:
            self._snapshots[len(tokens)], data = np.array(data[-state.size :]), data[: -state.size]
        self._program.import_cache(data)
        self.tokens, self.inherited = tokens, len(tokens)
        if self._follower:
            self._follower.length = len(tokens)

    @property
    def _own_snapshots(self) -> list[int]:
        return [length for length in self._snapshots if length != self.inherited]

    def blocks(self, length: int, more_snapshots: int = 0) -> int:
        """How many blocks of memory of its own the cache needs for `length` tokens."""
        if length <= self.inherited:
            return 0
        states = 1 + min(self._most_snapshots, len(self._own_snapshots) + more_snapshots)
        for_states = -(-states * self._program.state_bytes // self._program.block_bytes)
        return cache_blocks(length) - self.inherited // CACHE_BLOCK + for_states

    def cut(self, length: int) -> None:
        """Keep at most `length` tokens."""
        if (state := self._program.state) and (length < len(self.tokens) or not self._state_is_current):
            self._snapshots = {kept: snapshot for kept, snapshot in self._snapshots.items() if kept <= length}
            length, self._state_is_current = max(self._snapshots, default=0), False
            state.release()
        del self.tokens[length:]
        self._checked = []
        if self._follower:
            self._follower.cut(len(self.tokens))
        self.inherited = self.inherited if length >= self.inherited else 0 if state else length
        self._program.truncate_cache(len(self.tokens))

    def drop(self) -> None:
        self.cut(self.inherited)

    def catch_up(self, control: Control) -> None:
        """Bring the drafter level, as it must be before its memory is copied."""
        if self._follower:
            self._follower.catch_up(self.tokens, control.pace)

    def _add(self, tokens: list[int], control: Control) -> None:
        self._state_is_current = True
        self.tokens += tokens
        if self._follower:
            self._follower.follow(self.tokens, len(tokens), control.pace)

    def _take_snapshot(self, state: Pages, control: Control) -> None:
        self.catch_up(control)
        if len(own := self._own_snapshots) == self._most_snapshots:
            del self._snapshots[own[len(own) > 2]]  # the first is the system prompt's, so it stays if there is room
        _copy(state.bytes, snapshot := Pages(state.size, huge=True).bytes, control)
        self._snapshots[len(self.tokens)] = snapshot

    def extend(self, tokens: list[int], control: Control, marks: Collection[int] = ()) -> None:
        """Compute the rest of `tokens`, whose start the cache holds. `marks` are lengths to take snapshots at."""
        program, state = self._program, self._program.state
        marks = (
            [mark for mark in marks if len(self.tokens) <= mark < len(tokens)] if state and self._most_snapshots else []
        )
        while not control.reserve(self.blocks(len(tokens), len(marks))):
            pass
        if state and not self._state_is_current and self.tokens:
            _copy(self._snapshots[len(self.tokens)], state.bytes, control)
        while (start := len(self.tokens)) < len(tokens):
            if state and start and start in marks and start not in self._snapshots:
                self._take_snapshot(state, control)
            end = min(len(tokens), start + program.chunk, *(mark for mark in marks if mark > start))
            self._state_is_current = False
            program.forward(tokens[start:end], start, control.pace, logits=end == len(tokens))
            self._add(tokens[start:end], control)

    def logits_after(self, tokens: list[int], control: Control, marks: Collection[int] = ()) -> Vector:
        self.extend(tokens, control, marks)
        return self._program.logits

    def is_ready_for(self, context: list[int], control: Control) -> bool:
        """Whether only the last token is left to compute, with room for it. The cache may have been dropped."""
        self.settle(control)
        is_level = len(self.tokens) == len(context) - 1 and self._state_is_current
        return is_level and control.reserve(self.blocks(len(context)))

    def check(self, tokens: list[int], control: Control) -> Vector:
        """The logits after the next token, and after each of the guesses that follow it."""
        assert isinstance(self._program, Passes)
        logits = self._program.check(tokens, len(self.tokens), control.pace)
        self._checked, self._confirmed = tokens, 1
        return logits

    def confirm(self) -> None:
        """One more of the guesses was right."""
        self._confirmed += 1

    def settle(self, control: Control) -> None:
        """Keep what has been confirmed of the last check."""
        tokens, self._checked = self._checked[: self._confirmed], []
        if tokens:
            assert isinstance(self._program, Passes)
            control.pace()  # a cancellation here leaves the state whole
            self._state_is_current = False
            self._program.accept(len(tokens), control.pace)
            self._add(tokens, control)
