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
    """Called at compile time as `write(code, *constants)`."""
    constants: tuple[Any, ...] = ()
    """What the code is specialised for. Their `repr` is part of the key in the kernel cache."""

    @property
    def identity(self) -> str:
        """A string that differs for any two kernels whose code differs."""
        return f"{self.write.__module__}.{self.write.__qualname__}{self.constants}"

    @property
    def symbol(self) -> str:
        """The compiled function's name."""
        return f"{self.write.__name__}_{hashlib.sha256(self.identity.encode()).hexdigest()[:16]}"


@dataclass(frozen=True, eq=False)
class Rows:
    """A row of memory for each token."""

    first: Pointer
    """The first token's row."""
    stride: Value
    """The elements from one row to the next."""

    def __getitem__(self, token: Value | int) -> Pointer:
        return self.first + self.stride * token


class KernelCode(Code, ABC):
    """Code that takes its arguments, which are 64-bit words, in order."""

    @abstractmethod
    def integer(self) -> Value:
        """Take the next argument as an integer."""

    def array(self, element: Type = F32) -> Pointer:
        """Take the next argument as an address."""
        return self.pointer(self.integer(), element)

    def rows(self, element: Type = F32) -> Rows:
        """Take the next two arguments as an address and a stride."""
        return Rows(self.array(element), self.integer())


@dataclass(frozen=True)
class Rotation:
    """What is done to each query and key head."""

    pairs: int
    """How many pairs of dimensions are rotated."""
    neighbours: bool
    """See `Rotary.neighbours`."""
    norm_epsilon: float | None
    """The epsilon of the RMS norm before the rotation, or None if heads are not normed."""

    @classmethod
    def of(cls, operation: Attend) -> "Rotation":
        """The rotation that an attention operation calls for."""
        epsilon = operation.epsilon if operation.norms else None
        return cls(len(operation.rotary.frequencies), operation.rotary.neighbours, epsilon)


def norm_factor(squares: Value, width: int, epsilon: float) -> Value:
    """What RMS norm multiplies a row by, given the sum of its squares."""
    factor = 1 / (squares * (1 / width) + epsilon).sqrt()
    return factor.where(factor > 0, float("nan"))  # an overflow must show in the logits, not become zeros


def rotary_cos_sin(table: Pointer, position: Value, pairs: int, lanes: int) -> tuple[Value, Value]:
    """The cosines and sines at a position, from the pair that `table` points at in `Rotary.table`."""

    def cos_sin(row_number: Value) -> tuple[Value, Value]:
        row = table + row_number * (2 * pairs)
        return row.load(lanes), (row + pairs).load(lanes)

    fine_row = position % ROTARY_STRIDE
    coarse_row = position // ROTARY_STRIDE + ROTARY_STRIDE
    cos_a, sin_a = cos_sin(fine_row)
    cos_b, sin_b = cos_sin(coarse_row)
    return cos_a * cos_b - sin_a * sin_b, sin_a * cos_b + cos_a * sin_b
