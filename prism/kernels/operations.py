"""The operations that a plan is made of."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from prism.kernels.matrix import Matrix
from prism.kernels.memory import round_up

Vector: TypeAlias = NDArray[np.float32]

ROTARY_STRIDE = 256
PADDING = 128  # rows in memory are a multiple of this long, so that products can write whole panels

Formula: TypeAlias = Literal["silu", "gelu", "sigmoid", "one sigmoid", "sum", "scale", "cap"]
"""f(x) * y for the first three, and with a single x for the fourth; (x + y) * n; x * n; n * tanh(x / n)."""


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
    scale: float  # of the scores
    window: int | None = None  # the positions that a query sees, its own included
    norm_values: bool = False

    @property
    def group(self) -> int:
        return self.queries // self.keys


@dataclass(frozen=True)
class DeltaShape:
    """V head h uses K head h % key_heads."""

    key_heads: int
    value_heads: int
    size: int

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.value_heads) * self.size


@dataclass(frozen=True, eq=False)
class Embed:
    out: Activations
    table: Matrix


@dataclass(frozen=True, eq=False)
class Given:
    """Rows that the caller writes before the pass."""

    out: Activations


@dataclass(frozen=True, eq=False)
class Join:
    """x, and then y."""

    out: Activations
    x: Activations
    y: Activations


@dataclass(frozen=True, eq=False)
class Norm:
    """Of each run that is as long as the weight."""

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
class Pointwise:
    out: Activations
    formula: Formula
    x: Activations
    y: Activations
    number: float


@dataclass(frozen=True, eq=False)
class Select:
    """The runs of x with these numbers, joined."""

    out: Activations
    x: Activations
    numbers: Vector


@dataclass(frozen=True, eq=False)
class Hadamard:
    """H(signs * x) on each block, or signs * H(x) if `inverse`."""

    out: Activations
    x: Activations
    signs: Vector
    block: int
    inverse: bool


@dataclass(frozen=True, eq=False)
class Attend:
    """Norm and rotate queries and keys, add keys and values to the cache, and attend causally.

    With `cache_of` it reads an earlier layer's keys and values, and has none of its own.
    """

    out: Activations
    q: Activations
    k: Activations | None
    v: Activations | None
    heads: Heads
    rotary: Rotary
    norms: tuple[Vector, Vector] | None
    epsilon: float
    cache_of: "Attend | None" = None
    ahead: int = 0  # the queries are rotated as if they stood this many positions later


@dataclass(frozen=True, eq=False)
class Delta:
    """Gated DeltaNet, from its convolution to its output, on a state that cannot be cut back."""

    out: Activations
    qkv: Activations
    alpha: Activations
    beta: Activations
    shape: DeltaShape
    taps: Vector  # (taps, padded channels), the oldest first
    rate: Vector
    bias: Vector
    epsilon: float


@dataclass(frozen=True, eq=False)
class Route:
    """Choose each token's experts. The device keeps the choice until the next one, and `out` is not used."""

    out: Activations
    logits: Activations
    chosen: int
    scales: Vector


@dataclass(frozen=True, eq=False)
class ExpertProduct:
    """A padded result for each chosen expert, side by side. `x` is one row for them all, or is such a result."""

    out: Activations
    x: Activations
    route: Route
    matrices: tuple[Matrix, ...]


@dataclass(frozen=True, eq=False)
class Combine:
    """The weighted sum of the chosen experts' results."""

    out: Activations
    x: Activations
    route: Route


@dataclass(frozen=True, eq=False)
class Last:
    out: Activations
    x: Activations


Operation: TypeAlias = (
    Embed
    | Given
    | Join
    | Norm
    | Product
    | Pointwise
    | Select
    | Hadamard
    | Attend
    | Delta
    | Route
    | ExpertProduct
    | Combine
    | Last
)


def padded(width: int) -> int:
    return round_up(width, PADDING)


def inputs(operation: Operation) -> list[Activations]:
    return [value for name, value in vars(operation).items() if name != "out" and isinstance(value, Activations)]
