"""Which tokens the KV cache holds, so that a call computes only those that are new."""

from collections.abc import Sequence

from prism.generation.control import Control
from prism.kernels.plan import CACHE_BLOCK, Program, Vector


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


class TokenCache:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.tokens: list[int] = []
        self.inherited = 0  # leading tokens that the loader computed, in pages shared with every other actor

    def inherit(self, tokens: list[int], data: memoryview) -> None:
        self._program.import_cache(data)
        self.tokens, self.inherited = tokens, len(tokens)

    def blocks(self, length: int) -> int:
        """How many blocks of its own the cache needs for `length` tokens."""
        return 0 if length <= self.inherited else -(-length // CACHE_BLOCK) - self.inherited // CACHE_BLOCK

    def cut(self, length: int) -> None:
        del self.tokens[length:]
        self.inherited = min(self.inherited, length)
        self._program.forget(len(self.tokens))

    def drop(self) -> None:
        self.cut(self.inherited)

    def extend(self, tokens: list[int], control: Control) -> None:
        """Compute the rest of `tokens`, whose start the cache holds. An interruption keeps the finished chunks."""
        while not control.reserve(self.blocks(len(tokens))):
            pass
        while (start := len(self.tokens)) < len(tokens):
            chunk = tokens[start : start + self._program.chunk]
            self._program.forward(chunk, start, control.pace, logits=start + len(chunk) == len(tokens))
            self.tokens += chunk

    def logits_after(self, tokens: list[int], control: Control) -> Vector:
        self.extend(tokens, control)
        return self._program.logits
