"""What kernels have in common on every device."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from prism.kernels.emit import F32, Code, Pointer, Type, Value
from prism.kernels.operations import ROTARY_STRIDE, Attend


@dataclass(frozen=True)
class Kernel:
    """A function that writes code, with the constants that it is specialised for."""

    write: Callable[..., None]
    constants: tuple[Any, ...] = ()

    @property
    def identity(self) -> str:
        return f"{self.write.__module__}.{self.write.__qualname__}{self.constants}"

    @property
    def symbol(self) -> str:
        return f"{self.write.__name__}_{hashlib.sha256(self.identity.encode()).hexdigest()[:16]}"


@dataclass(frozen=True, eq=False)
class Rows:
    """A row of memory for each token."""

    first: Pointer
    stride: Value

    def __getitem__(self, token: Value | int) -> Pointer:
        return self.first + self.stride * token


class KernelCode(Code, ABC):
    """Code that takes its arguments, which are 64-bit words, in order."""

    @abstractmethod
    def integer(self) -> Value: ...

    def array(self, element: Type = F32) -> Pointer:
        return self.pointer(self.integer(), element)

    def rows(self, element: Type = F32) -> Rows:
        return Rows(self.array(element), self.integer())


@dataclass(frozen=True)
class Rotation:
    """What is done to each query and key head."""

    pairs: int
    neighbours: bool
    norm_epsilon: float | None  # None if heads are not normed

    @classmethod
    def of(cls, operation: Attend) -> "Rotation":
        return cls(
            len(operation.rotary.frequencies), operation.rotary.neighbours, operation.norms and operation.epsilon
        )


def norm_factor(squares: Value, width: int, epsilon: float) -> Value:
    factor = 1 / (squares * (1 / width) + epsilon).sqrt()
    return factor.where(factor > 0, float("nan"))  # an overflow must show in the logits, not become zeros


def rotary_turn(table: Pointer, position: Value, pairs: int, lanes: int) -> tuple[Value, Value]:
    """The cosines and sines at a position, from the pair that `table` points at in `Rotary.table`."""
    rows = (table + row * (2 * pairs) for row in (position % ROTARY_STRIDE, position // ROTARY_STRIDE + ROTARY_STRIDE))
    (cos_a, sin_a), (cos_b, sin_b) = ((row.load(lanes), (row + pairs).load(lanes)) for row in rows)
    return cos_a * cos_b - sin_a * sin_b, sin_a * cos_b + cos_a * sin_b
