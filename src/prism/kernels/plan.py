"""A forward pass as a flat list of operations, which any device can run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from prism.kernels.matrix import Matrix

Vector: TypeAlias = NDArray[np.float32]
T = TypeVar("T")

CACHE_BLOCK = 64  # the KV cache grows by this many positions at a time
ROTARY_STRIDE = 256


@dataclass(frozen=True, eq=False)
class Activations:
    """A row of float32 for each token of a chunk, or for its last token alone."""

    width: int
    last_only: bool = False


@dataclass(frozen=True, eq=False)
class Rotary:
    """Rotary position embedding of the first `2 * len(frequencies)` dimensions of each head."""

    frequencies: NDArray[np.float64]
    magnitude: float
    neighbours: bool  # pairs are (2i, 2i + 1), and otherwise (i, i + len(frequencies))

    def table(self, context: int) -> Vector:
        """(rows, 2, pairs) cosines and sines: of positions below the stride, then of the stride's multiples.

        Kernels add two angles, which keeps the table small at any context length.
        """
        positions = np.concatenate([np.arange(ROTARY_STRIDE), np.arange(0, context, ROTARY_STRIDE)])
        angles = np.outer(positions, self.frequencies)
        table = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        table[ROTARY_STRIDE:] *= self.magnitude
        return table.astype(np.float32)


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int

    @property
    def group(self) -> int:
        return self.queries // self.keys


@dataclass(frozen=True, eq=False)
class Embed:
    out: Activations
    table: Matrix


@dataclass(frozen=True, eq=False)
class Norm:
    out: Activations
    x: Activations
    weight: Vector
    epsilon: float


@dataclass(frozen=True, eq=False)
class Product:
    out: Activations
    x: Activations
    matrix: Matrix
    bias: Vector | None
    residual: Activations | None


@dataclass(frozen=True, eq=False)
class Gate:
    out: Activations
    gate: Activations
    up: Activations


@dataclass(frozen=True, eq=False)
class Attend:
    """Norm and rotate queries and keys, add keys and values to the cache, and attend causally."""

    out: Activations
    q: Activations
    k: Activations
    v: Activations
    heads: Heads
    rotary: Rotary
    norms: tuple[Vector, Vector] | None
    epsilon: float


@dataclass(frozen=True, eq=False)
class Last:
    out: Activations
    x: Activations


Operation: TypeAlias = Embed | Norm | Product | Gate | Attend | Last


def inputs(operation: Operation) -> list[Activations]:
    return [value for name, value in vars(operation).items() if name != "out" and isinstance(value, Activations)]


class Constants:
    """A plan's small float32 tables, joined into one array. Each is padded with zeros to whole panels."""

    def __init__(self, tables: dict[int, Vector]) -> None:
        padded = [np.pad(table.ravel(), (0, -table.size % 128)) for table in tables.values()]
        self.data: Vector = np.concatenate(padded)
        self._offsets = dict(zip(tables, accumulate((table.nbytes for table in padded), initial=0), strict=False))

    def offset(self, table: Vector | Rotary | None) -> int:
        """In bytes. `None` gives a row of zeros as wide as any result."""
        return self._offsets[id(table)]


@dataclass
class Plan:
    """The operations that a model file is written in. The last one gives the logits."""

    operations: list[Operation] = field(default_factory=list)

    def _add(self, operation: Operation) -> Activations:
        self.operations.append(operation)
        return operation.out

    @property
    def logits(self) -> Activations:
        return self.operations[-1].out

    def embed(self, table: Matrix) -> Activations:
        return self._add(Embed(Activations(table.columns), table))

    def rms_norm(self, x: Activations, weight: Vector, epsilon: float) -> Activations:
        return self._add(Norm(Activations(x.width, x.last_only), x, weight, epsilon))

    def product(
        self, matrix: Matrix, x: Activations, bias: Vector | None = None, plus: Activations | None = None
    ) -> Activations:
        """matrix . x + bias + plus"""
        return self._add(Product(Activations(matrix.rows, x.last_only), x, matrix, bias, plus))

    def swiglu(self, gate: Activations, up: Activations) -> Activations:
        return self._add(Gate(Activations(gate.width, gate.last_only), gate, up))

    def attend(
        self,
        qkv: tuple[Activations, Activations, Activations],
        heads: Heads,
        rotary: Rotary,
        norms: tuple[Vector, Vector] | None,
        epsilon: float,
    ) -> Activations:
        return self._add(Attend(Activations(qkv[0].width), *qkv, heads, rotary, norms, epsilon))

    def last(self, x: Activations) -> Activations:
        """The last token's row. What follows runs only when logits are wanted."""
        return self._add(Last(Activations(x.width, last_only=True), x))

    def _named(self, kind: type[T]) -> list[T]:
        """What the operations name of one kind, once each and in order."""
        fields = [value for operation in self.operations for value in vars(operation).values()]
        values = [item for value in fields for item in (value if isinstance(value, tuple) else [value])]
        return list({id(value): value for value in values if isinstance(value, kind)}.values())

    def matrices(self) -> list[Matrix]:
        return self._named(Matrix)

    def constants(self, context: int) -> Constants:
        zeros = np.zeros(max(operation.out.width for operation in self.operations), np.float32)
        vectors = {id(vector): vector for vector in self._named(np.ndarray)}
        rotaries = {id(rotary): rotary.table(context) for rotary in self._named(Rotary)}
        return Constants({id(None): zeros, **vectors, **rotaries})

    def slots(self, reads: Callable[[Operation], list[Activations]] = inputs) -> dict[Activations, Activations]:
        """For each result, the first result whose memory it can take over, since nothing reads that any more."""
        last_reader = {x: operation for operation in self.operations for x in reads(operation)}
        slots: dict[Activations, Activations] = {}
        free: list[Activations] = []
        for operation in self.operations:
            out = operation.out
            slots[out] = next((slot for slot in free if vars(slot) == vars(out)), out)
            free = [slot for slot in free if slot is not slots[out]]
            free += {slots[x]: None for x in reads(operation) if last_reader[x] is operation}
        return slots


Pace: TypeAlias = Callable[[], int]
"""Called every few milliseconds of work. It may wait or raise, and gives the number of cores to use."""


class Program(Protocol):
    """A plan made ready for a device, with the KV cache of one sequence. A fork gets a cache of its own."""

    chunk: int  # the most tokens in one pass
    weight_bytes: int
    block_bytes: int  # of cache, for each CACHE_BLOCK positions
    descriptors: list[int]  # that a fork must keep

    def spare_memory(self) -> int:
        """How much of the device's memory weights and caches may take by default."""

    def load(self, context: int) -> None:
        """Read the weights and compile the kernels. This leaves no thread behind."""

    def attach(self) -> None:
        """Make ready to run in this process, after the fork."""

    def forward(self, tokens: list[int], start: int, pace: Pace, *, logits: bool) -> None:
        """Run tokens at positions from `start` on, overwriting the cache there."""

    @property
    def logits(self) -> Vector:
        """Those of the last token of the last pass that asked for them."""

    def forget(self, keep: int) -> None:
        """Give back the cache's memory beyond `keep` positions."""

    def rest(self) -> None:
        """Give back working memory until the next pass."""

    def export_cache(self, positions: int) -> memoryview: ...

    def import_cache(self, data: memoryview) -> None: ...
