"""How one row's codes for a group are packed into words, and how the indices of look-ups are read from those."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from prism.kernels.cpu.targets import VectorCode
from prism.kernels.emit import I8, I16, Type, Value, size_of

_TRITS = 10  # in a word, since 3**10 is just under 2**16


@dataclass(frozen=True)
class Codes(ABC):
    """A way to pack a group's codes. The index of a look-up is a number with a digit for each of its columns."""

    columns: int
    """The columns in a group."""
    base: int
    """How many different codes there are."""
    word_bytes: int
    """The size of a word."""

    @property
    def word(self) -> Type:
        """The type of a word."""
        return I8 if self.word_bytes == 1 else I16

    @property
    @abstractmethod
    def words(self) -> int:
        """The words in a group."""

    def most_columns(self, entries: int) -> int:
        """How many columns a table with this many entries can cover."""
        return max(count for count in range(1, entries) if self.base**count <= entries)

    def lookups(self, entries: int) -> list[range]:
        """The columns of each look-up in a group, for tables of at most this many entries."""
        step = self.most_columns(entries)
        return [range(first, min(first + step, self.columns)) for first in range(0, self.columns, step)]

    def place_values(self, count: int) -> list[int]:
        """What each column's code is multiplied by in an index that covers `count` columns."""
        return [self.base**column for column in range(count)]

    @abstractmethod
    def pack(self, codes: NDArray[np.uint8]) -> NDArray[Any]:
        """From codes as `Levels` has them, of shape (rows, groups, bytes), to words: (rows, groups, words)."""

    @abstractmethod
    def write_indices(
        self, code: VectorCode, load: Callable[[int], Value], lookups: Iterable[range]
    ) -> Iterator[Value]:
        """The index of each of some consecutive look-ups. `load` gives a word by number, with a row in each lane."""

    def first_index(self, count: int) -> int:
        """The index at which the table of `write_signed_indices` starts, for a look-up of `count` columns."""
        return 0

    def write_signed_indices(
        self, code: VectorCode, load: Callable[[int], Value], lookups: Iterable[range]
    ) -> Iterator[tuple[Value, Value | None]]:
        """Each look-up's place in its table, and bytes that are negative where what it finds must be negated."""
        return ((index, None) for index in self.write_indices(code, load, lookups))


@dataclass(frozen=True)
class DigitCodes(Codes):
    """Each word has a digit for each of some columns, so a look-up can cover any of them."""

    @property
    @abstractmethod
    def per_word(self) -> int:
        """The codes in a word."""

    @property
    @override
    def words(self) -> int:
        return -(-self.columns // self.per_word)

    def _pieces(self, columns: range) -> Iterator[tuple[int, int, int]]:
        """For each word that holds some of these columns: its number, the codes before them, and their count."""
        for word in range(columns[0] // self.per_word, columns[-1] // self.per_word + 1):
            first = max(columns.start, word * self.per_word)
            end = min(columns.stop, (word + 1) * self.per_word)
            yield word, first % self.per_word, end - first


@dataclass(frozen=True)
class BitCodes(DigitCodes):
    """Codes of one or two bits, the first in the lowest bits."""

    @property
    def _bits(self) -> int:
        return self.base.bit_length() - 1

    @property
    @override
    def per_word(self) -> int:
        return 8 * size_of(self.word) // self._bits

    @override
    def pack(self, codes: NDArray[np.uint8]) -> NDArray[Any]:
        return codes.view(f"<u{self.word_bytes}")

    @override
    def write_indices(
        self, code: VectorCode, load: Callable[[int], Value], lookups: Iterable[range]
    ) -> Iterator[Value]:
        load = cache(load)
        for columns in lookups:
            index = None
            below = 0
            for word, before, count in self._pieces(columns):
                piece = (load(word).shifted_down(before * self._bits) & (self.base**count - 1)) << below
                index = piece if index is None else index | piece
                below += count * self._bits
            assert index is not None
            yield index


@cache
def _fractions() -> NDArray[np.uint16]:
    """The word for each ten two-bit codes."""
    numbers = np.zeros(1, np.uint32)
    for column in range(_TRITS):
        digits = np.array([0, 1, 2, 0], np.uint32) * 3 ** (_TRITS - 1 - column)
        numbers = (digits[:, None] + numbers).ravel()
    return np.asarray(((numbers << 16) + (3**_TRITS - 1)) // 3**_TRITS, np.uint16)


@dataclass(frozen=True)
class FractionCodes(DigitCodes):
    """A word is a 16-bit fraction, whose base-3 digits are ten codes.

    Multiplying it by three to the power of n brings the next n digits out at the top, and leaves the rest.
    """

    @property
    @override
    def per_word(self) -> int:
        return _TRITS

    @override
    def pack(self, codes: NDArray[np.uint8]) -> NDArray[Any]:
        # Five bytes hold the codes of two words. Eight are read at a time, so each group is padded.
        pairs = -(-self.words // 2)
        padded = np.zeros((*codes.shape[:2], 5 * pairs + 3), np.uint8)
        padded[..., : codes.shape[2]] = codes
        twenties = np.ndarray((*codes.shape[:2], pairs), "<i8", padded, strides=(*padded.strides[:2], 5)).copy()
        words = np.empty((*codes.shape[:2], pairs, 2), np.uint16)
        for half in range(2):
            words[..., half] = _fractions().take(twenties >> 2 * _TRITS * half & (4**_TRITS - 1))
        return words.reshape(*codes.shape[:2], -1)[..., : self.words]

    @override
    def place_values(self, count: int) -> list[int]:
        return [3**column for column in reversed(range(count))]

    @override
    def write_indices(
        self, code: VectorCode, load: Callable[[int], Value], lookups: Iterable[range]
    ) -> Iterator[Value]:
        fractions: dict[int, Value] = {}
        for columns in lookups:
            index = None
            for word, before, count in self._pieces(columns):
                fraction = fractions[word] if word in fractions else load(word) * 3**before
                digits = code.high_words(fraction, 3**count)
                fractions[word] = fraction * 3**count
                index = digits if index is None else index * 3**count + digits
            assert index is not None
            yield index
