"""Which tokens the model's memory holds, so that a call computes only those that are new.

A KV cache can be cut back to any length. A recurrent state cannot, and an interrupted pass leaves it half changed, so
it goes back to the latest snapshot that still applies.
"""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from prism.generation.control import Control
from prism.generation.drafting import DraftRunner
from prism.kernels.memory import Pages
from prism.kernels.operations import Vector
from prism.kernels.plan import CACHE_BLOCK, Program, cache_blocks

_COPIED_AT_ONCE = 4 << 20


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest prefix that two sequences share."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def _copy(source: NDArray[np.uint8], target: NDArray[np.uint8], control: Control) -> None:
    for first in range(0, len(source), _COPIED_AT_ONCE):
        control.pace()
        target[first : first + _COPIED_AT_ONCE] = source[first : first + _COPIED_AT_ONCE]


class TokenCache:
    """One sequence's KV cache and recurrent state, and the tokens that they stand for."""

    def __init__(self, program: Program, most_snapshots: int, draft_runner: DraftRunner | None = None) -> None:
        self._program = program
        self._most_snapshots = most_snapshots
        self.draft_runner = draft_runner
        self._checked: list[int] = []  # tokens of a tentative pass, of which the first `_confirmed` are the reply's
        self._confirmed = 0
        self.tokens: list[int] = []
        self.inherited = 0  # leading tokens that the loader computed, in pages shared with every other actor
        self._snapshots: dict[int, NDArray[np.uint8]] = {}  # by the number of tokens, in rising order
        self._state_is_current = False

    def export(self) -> list[memoryview]:
        """What `inherit` takes, in pieces."""
        state = self._program.state
        pieces = [self._program.export_cache(len(self.tokens))]
        if state:
            pieces.append(state.bytes.data)
        return pieces

    def inherit(self, tokens: list[int], data: memoryview) -> None:
        """Start from a prefix that another process computed. `data` is what its `export` gave, joined."""
        state = self._program.state
        if state:
            self._snapshots[len(tokens)] = np.array(data[-state.size :])
            data = data[: -state.size]
        self._program.import_cache(data)
        self.tokens = tokens
        self.inherited = len(tokens)
        if self.draft_runner:
            self.draft_runner.length = len(tokens)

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
        state = self._program.state
        if self.draft_runner and not self.draft_runner.can_cut(len(self.tokens)):
            self._state_is_current = False  # the drafter's state is in the same pages
        if state and (length < len(self.tokens) or not self._state_is_current):
            self._snapshots = {kept: snapshot for kept, snapshot in self._snapshots.items() if kept <= length}
            length = max(self._snapshots, default=0)
            self._state_is_current = False
            state.release()
        del self.tokens[length:]
        self._checked = []
        if self.draft_runner:
            self.draft_runner.cut(len(self.tokens))
        if length < self.inherited:
            self.inherited = 0 if state else length
        self._program.truncate_cache(len(self.tokens))

    def drop(self) -> None:
        """Forget everything but the inherited prefix, and give its memory back."""
        self.cut(self.inherited)

    def catch_up(self, control: Control) -> None:
        """Have the drafter read every token, as it must before its memory is copied."""
        if self.draft_runner:
            self.draft_runner.catch_up(self.tokens, control.pace)

    def _add(self, tokens: list[int], control: Control) -> None:
        self._state_is_current = True
        self.tokens += tokens
        if self.draft_runner:
            self.draft_runner.record_pass(self.tokens, len(tokens), control.pace)

    def _take_snapshot(self, state: Pages, control: Control) -> None:
        self.catch_up(control)
        own = self._own_snapshots
        if len(own) == self._most_snapshots:
            # The first is usually the system prompt's, so it stays if there are three or more.
            oldest = own[1] if len(own) > 2 else own[0]
            del self._snapshots[oldest]
        snapshot = Pages(state.size, huge=True).bytes
        _copy(state.bytes, snapshot, control)
        self._snapshots[len(self.tokens)] = snapshot

    def extend(self, tokens: list[int], control: Control, snapshot_points: Collection[int] = ()) -> None:
        """Compute the rest of `tokens`, whose start the cache holds.

        A recurrent state is saved at each of the lengths in `snapshot_points`.
        """
        program = self._program
        state = self._program.state
        if state and self._most_snapshots:
            snapshot_points = [point for point in snapshot_points if len(self.tokens) <= point < len(tokens)]
        else:
            snapshot_points = []
        while not control.reserve(self.blocks(len(tokens), len(snapshot_points))):
            pass  # the cache was dropped meanwhile, so the need is worked out again
        if state and not self._state_is_current and self.tokens:
            _copy(self._snapshots[len(self.tokens)], state.bytes, control)
        while len(self.tokens) < len(tokens):
            start = len(self.tokens)
            if state and start and start in snapshot_points and start not in self._snapshots:
                self._take_snapshot(state, control)
            end = min(len(tokens), start + program.chunk, *(point for point in snapshot_points if point > start))
            self._state_is_current = False
            program.forward(tokens[start:end], start, control.pace, logits=end == len(tokens))
            self._add(tokens[start:end], control)

    def logits_after(self, tokens: list[int], control: Control, snapshot_points: Collection[int] = ()) -> Vector:
        """As `extend`, and give the logits after the last token."""
        self.extend(tokens, control, snapshot_points)
        return self._program.logits

    def is_ready_for(self, context: list[int], control: Control) -> bool:
        """Whether only the last token is left to compute, with room for it. The cache may have been dropped."""
        self.settle(control)
        is_current = len(self.tokens) == len(context) - 1 and self._state_is_current
        return is_current and control.reserve(self.blocks(len(context)))

    def check(self, tokens: list[int], control: Control) -> Vector:
        """The logits after the next token, and after each of the guesses that follow it."""
        assert self._program.speculative
        logits = self._program.speculative.check(tokens, len(self.tokens), control.pace)
        self._checked = tokens
        self._confirmed = 1
        return logits

    def confirm(self) -> None:
        """Note that one more guess of the last check was right."""
        self._confirmed += 1

    def settle(self, control: Control) -> None:
        """Keep what has been confirmed of the last check."""
        tokens = self._checked[: self._confirmed]
        self._checked = []
        if tokens:
            assert self._program.speculative
            control.pace()  # a cancellation here leaves the state whole
            self._state_is_current = False
            self._program.speculative.accept(len(tokens), control.pace)
            self._add(tokens, control)
