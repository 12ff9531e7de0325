"""A forward pass as a flat list of operations, which any device can run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

from prism.kernels import operations as ops
from prism.kernels.matrix import Matrix
from prism.kernels.memory import Pages
from prism.kernels.operations import PADDING, Activations, Operation, Rotary, Vector, inputs, padded
from prism.options import MOST_GUESSES

T = TypeVar("T")
AnOperation = TypeVar("AnOperation", bound=Operation)

CACHE_BLOCK = 64  # the KV cache grows by this many positions at a time
MOST_CHECKED = MOST_GUESSES + 1  # tokens in a pass that gives the logits of each


def cache_blocks(positions: int) -> int:
    return -(-positions // CACHE_BLOCK)


class Constants:
    """A plan's small float32 tables, joined into one array. Each is padded with zeros to whole panels."""

    def __init__(self, tables: dict[int, Vector]) -> None:
        whole = [np.pad(table.ravel(), (0, -table.size % PADDING)) for table in tables.values()]
        self.data: Vector = np.concatenate(whole)
        self._offsets = dict(zip(tables, accumulate((table.nbytes for table in whole), initial=0), strict=False))

    def offset(self, table: Vector | Rotary | None) -> int:
        """In bytes. `None` gives a row of zeros as wide as any result."""
        return self._offsets[id(table)]


@dataclass
class Plan:
    """The operations that a model file is written in. The last one gives the logits."""

    operations: list[Operation] = field(default_factory=list)
    given: Activations | None = None  # a drafter's input
    hidden: Activations | None = None  # what is passed on as that input, for every token

    def add(self, operation: AnOperation) -> AnOperation:
        self.operations.append(operation)
        return operation

    @property
    def logits(self) -> Activations:
        return self.operations[-1].out

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(operation, ops.Delta) for operation in self.operations)

    def take(self, width: int) -> Activations:
        self.given = self.add(ops.Given(Activations(width))).out
        return self.given

    def join(self, x: Activations, y: Activations) -> Activations:
        return self.add(ops.Join(Activations(x.width + y.width), x, y)).out

    def embed(self, table: Matrix) -> Activations:
        return self.add(ops.Embed(Activations(table.columns), table)).out

    def rms_norm(self, x: Activations, weight: Vector, epsilon: float) -> Activations:
        return self.add(ops.Norm(Activations(x.width, x.last_only), x, weight, epsilon)).out

    def product(
        self, matrix: Matrix, x: Activations, bias: Vector | None = None, plus: Activations | None = None
    ) -> Activations:
        """matrix . x + bias + plus"""
        return self.add(ops.Product(Activations(matrix.rows, x.last_only), x, matrix, bias, plus)).out

    def pointwise(
        self, formula: ops.Formula, x: Activations, y: Activations | None = None, *, number: float = 1
    ) -> Activations:
        y = y or x
        return self.add(ops.Pointwise(Activations(y.width, y.last_only), formula, x, y, number)).out

    def select(self, x: Activations, numbers: Sequence[int], run: int) -> Activations:
        return self.add(ops.Select(Activations(len(numbers) * run), x, np.array(numbers, np.float32))).out

    def hadamard(self, x: Activations, signs: Vector, block: int, *, inverse: bool) -> Activations:
        return self.add(ops.Hadamard(Activations(x.width, x.last_only), x, signs, block, inverse)).out

    def expert_product(self, matrices: Sequence[Matrix], x: Activations, route: ops.Route) -> Activations:
        out = Activations(route.chosen * padded(matrices[0].rows))
        return self.add(ops.ExpertProduct(out, x, route, tuple(matrices))).out

    def combine(self, x: Activations, route: ops.Route, width: int) -> Activations:
        return self.add(ops.Combine(Activations(width), x, route)).out

    def last(self, x: Activations) -> Activations:
        """The last token's row. What follows runs only when logits are wanted."""
        return self.add(ops.Last(Activations(x.width, last_only=True), x)).out

    def _named(self, kind: type[T]) -> list[T]:
        """What the operations name of one kind, once each and in order."""
        fields = [value for operation in self.operations for value in vars(operation).values()]
        values = [item for value in fields for item in (value if isinstance(value, tuple) else [value])]
        return list({id(value): value for value in values if isinstance(value, kind)}.values())

    def matrices(self) -> list[Matrix]:
        return self._named(Matrix)

    def bytes_read(self, size_of: Callable[[Matrix], int]) -> int:
        """Of weights, for one token."""
        dense = [op.matrix for op in self.operations if isinstance(op, ops.Product)]
        sparse = [op.matrices[: op.route.chosen] for op in self.operations if isinstance(op, ops.ExpertProduct)]
        return sum(map(size_of, chain(dense, *sparse)))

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
            free += {slots[x]: None for x in reads(operation) if last_reader[x] is operation and x is not self.hidden}
        return slots


Pace: TypeAlias = Callable[[], int]
"""Called every few milliseconds of work. It may wait or raise, and gives the number of cores to use."""


class Program(Protocol):
    """A plan made ready for a device, with the KV cache of one sequence. A fork gets a cache of its own."""

    chunk: int  # the most tokens in one pass
    weight_bytes: int
    bytes_read: int  # of them, for one token
    block_bytes: int  # of cache, for each CACHE_BLOCK positions
    state_bytes: int
    state: Pages | None  # of recurrent layers, which starts as zeros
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
