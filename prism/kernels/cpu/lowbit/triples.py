"""Ternary codes for byte shuffles, whose tables have only sixteen entries."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from prism.kernels.cpu.lowbit.codes import Codes
from prism.kernels.cpu.targets import VectorCode
from prism.kernels.emit import Value

_ZEROS = 0b01010101  # four codes whose level is zero


@cache
def _pairs() -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """For each six two-bit codes: the byte with their two magnitudes, and their two signs."""
    levels = (np.arange(4**6)[:, None] >> np.arange(0, 12, 2) & 3) - 1
    first, second = (levels.reshape(-1, 2, 3) @ [1, 3, 9]).T
    return (abs(first) | abs(second) << 4).astype(np.uint8), (2 * (first < 0) + (second < 0)).astype(np.uint8)


@dataclass(frozen=True)
class TripleCodes(Codes):
    """Three levels a, b and c make the number a + 3b + 9c, which is kept as a magnitude of four bits and a sign.

    Negating the number negates the levels, so a table needs only the 14 magnitudes. A group's bytes hold two magnitudes
    each, the first in the low bits, and then eight signs each, the first in the highest bit. If the last magnitude
    leaves room for the last few signs, they share a byte.
    """

    @property
    def _triples(self) -> int:
        return -(-self.columns // 3)

    @property
    def _magnitude_bytes(self) -> int:
        return -(-self._triples // 2)

    @property
    def _shares_byte(self) -> bool:
        return self._triples % 8 in (1, 3)

    @property
    @override
    def words(self) -> int:
        sign_bytes = self._triples // 8 if self._shares_byte else -(-self._triples // 8)
        return self._magnitude_bytes + sign_bytes

    @override
    def most_columns(self, entries: int) -> int:
        return 3

    @override
    def first_index(self, count: int) -> int:
        return int(3**count // 2)

    @override
    def pack(self, codes: NDArray[np.uint8]) -> NDArray[Any]:
        # Six bytes hold the codes of eight triples. Eight are read at a time, so each group is padded.
        octets = -(-self._triples // 8)
        padded = np.full((*codes.shape[:2], 6 * octets + 2), _ZEROS, np.uint8)
        padded[..., : codes.shape[2]] = codes
        numbers = np.ndarray((*codes.shape[:2], octets), "<i8", padded, strides=(*padded.strides[:2], 6)).copy()
        magnitudes = np.empty((*numbers.shape, 4), np.uint8)
        signs = np.zeros(numbers.shape, np.uint8)
        for pair in range(4):
            six_codes = numbers >> 12 * pair & 4095
            magnitudes[..., pair] = _pairs()[0].take(six_codes)
            signs = signs * np.uint8(4) | _pairs()[1].take(six_codes)
        magnitudes = magnitudes.reshape(*codes.shape[:2], -1)[..., : self._magnitude_bytes]
        if self._shares_byte:
            magnitudes[..., -1] |= signs[..., -1]
        return np.concatenate([magnitudes, signs], -1)[..., : self.words]

    @override
    def write_signed_indices(
        self, code: VectorCode, load: Callable[[int], Value], lookups: Iterable[range]
    ) -> Iterator[tuple[Value, Value | None]]:
        load = cache(load)

        @cache
        def signs(triple: int) -> Value:
            """Bytes whose highest bit is the triple's sign. None is zero, which `with_signs` does not allow."""
            word = self._magnitude_bytes + triple // 8
            stored = load(word if word < self.words else self._magnitude_bytes - 1)
            if triple % 8 == 0:
                return stored | 1
            return code.pinned(stored + stored | 1 if triple % 8 == 1 else signs(triple - 1) + signs(triple - 1))

        for columns in lookups:
            triple = columns.start // 3
            yield load(triple // 2).shifted_down(triple % 2 * 4) & 15, signs(triple)

    @override
    def write_indices(
        self, code: VectorCode, load: Callable[[int], Value], lookups: Iterable[range]
    ) -> Iterator[Value]:
        lookups = list(lookups)
        for columns, (magnitudes, signs) in zip(lookups, self.write_signed_indices(code, load, lookups), strict=True):
            assert signs is not None
            yield code.with_signs(magnitudes, signs) + self.first_index(len(columns))
