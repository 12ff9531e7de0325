"""What differs between CPUs: a table of targets, and the few operations that each spells its own way."""

import os
import platform
from dataclasses import dataclass
from functools import reduce

from llvmlite import binding as llvm

from prism.errors import ModelError
from prism.kernels.emit import F16, F32, I16, I32, VOID, Code, Pointer, Type, Value, vector

X86 = platform.machine() in ("x86_64", "AMD64")


@dataclass(frozen=True)
class Target:
    """An instruction set. Where an intrinsic is not named, plain LLVM instructions give the same result."""

    name: str
    cpu: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    shuffle: str  # sixteen-entry byte look-up
    modern: bool = True  # it has fused multiply-add and converts half floats
    byte_pairs: str = ""  # unsigned times signed bytes, added in pairs
    word_pairs: str = ""
    sign: str = ""
    byte_quads: str = ""  # unsigned times signed bytes, added in fours to a sum
    unsigned_weights: bool = False

    @property
    def lanes(self) -> int:
        """Of 32 bits."""
        return self.vector_bytes // 4


AVX512 = Target(
    "avx512",
    "cascadelake",
    ("avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512vnni"),
    vector_bytes=64,
    registers=32,
    shuffle="llvm.x86.avx512.pshuf.b.512",
    byte_pairs="llvm.x86.avx512.pmaddubs.w.512",
    byte_quads="llvm.x86.avx512.vpdpbusd.512",
    unsigned_weights=True,
)
AVX2 = Target(
    "avx2",
    "x86-64-v3",
    ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"),
    vector_bytes=32,
    registers=16,
    shuffle="llvm.x86.avx2.pshuf.b",
    byte_pairs="llvm.x86.avx2.pmadd.ub.sw",
    word_pairs="llvm.x86.avx2.pmadd.wd",
    sign="llvm.x86.avx2.psign.b",
)
PORTABLE = Target(
    "portable",  # what NumPy itself needs: SSE4.2, or any ARM64
    "x86-64-v2" if X86 else "generic",
    (),
    vector_bytes=16,
    registers=16 if X86 else 32,
    shuffle="llvm.x86.ssse3.pshuf.b.128" if X86 else "llvm.aarch64.neon.tbl1.v16i8",
    modern=not X86,
)
TARGETS = (AVX512, AVX2, PORTABLE)


def supported_targets() -> list[Target]:
    """Those that this CPU can run, the fastest first."""
    present = llvm.get_host_cpu_features() if X86 else {}
    return [target for target in TARGETS if all(present.get(feature) for feature in target.features)]


def choose_target() -> Target:
    """The fastest target, or the one that PRISM_KERNELS names."""
    usable = {target.name: target for target in supported_targets()}
    name = os.environ.get("PRISM_KERNELS", "").lower() or next(iter(usable))
    if name not in usable:
        raise ModelError(f"PRISM_KERNELS is {name!r}, but this CPU runs only: {', '.join(usable)}")
    return usable[name]


class VectorCode(Code):
    """Code for one target."""

    target: Target

    def pinned(self, value: Value) -> Value:
        """The same value, computed here and now. Left alone, LLVM reorders a tile's sums and spills them."""
        if self.target.vector_bytes == 64 and "avx512f" not in self.target.features:
            return value  # no one register holds it
        return self.assembly("", f"={'v' if X86 else 'w'},0,~{{memory}}", value.ir.type, value)

    def escaped(self, element: Type, count: int) -> Pointer:
        """Stack memory that LLVM will not try to keep in registers."""
        place = self.stack(element, count)
        self.assembly("", "r,~{memory}", VOID, place)
        return place

    def prefetch(self, address: Pointer, level: int = 1) -> None:
        self.call("llvm.prefetch.p0", VOID, address, *(self.value(flag, I32) for flag in (0, 4 - level, 1)))

    def pause(self) -> None:
        self.assembly("pause" if X86 else "yield", "", VOID)

    def from_half(self, bits: Value) -> Value:
        if self.target.modern:
            return bits.view(F16).to(F32)
        # LLVM would call a helper that is not there. Moving the fields and rescaling also covers subnormals.
        wide = bits.to(I32)
        magnitude = (((wide & 0x7FFF) << 13).view(F32) * 2.0**112).view(I32)
        magnitude = (magnitude | 0x7F800000).where((wide & 0x7FFF) >= 0x7C00, magnitude)
        return (magnitude | (wide & -0x80000000)).view(F32)

    def to_half(self, value: Value) -> Value:
        if self.target.modern:
            return value.to(F16).view(I16)
        bits = value.abs().view(I32)
        normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13  # ties go to even
        subnormal = (value.abs() + 0.5).view(I32) - 0x3F000000  # the addition does the rounding
        half = subnormal.where(bits < (113 << 23), normal.min(0x7C00))
        return (half.where(bits <= 0x7F800000, 0x7E00) | ((value.view(I32) >> 16) & 0x8000)).to(I16)

    def table(self, entries: Pointer) -> Value:
        """Sixteen bytes, made ready for `look_up`."""
        return entries.load(16).shuffle([lane % 16 for lane in range(self.target.vector_bytes)])

    def look_up(self, table: Value, indices: Value) -> Value:
        return self.call(self.target.shuffle, table.ir.type, table, indices)

    def byte_pairs(self, unsigned: Value, signed: Value) -> Value:
        """int16 sums of two neighbouring products. The caller keeps them in range."""
        if self.target.byte_pairs:
            return self.call(self.target.byte_pairs, vector(I16, signed.lanes // 2), unsigned, signed)
        left, right = unsigned.view(I16), signed.view(I16)
        return (left & 0xFF) * ((right << 8) >> 8) + left.shifted_down(8) * (right >> 8)

    def word_pairs(self, words: Value) -> Value:
        """int32 sums of two neighbouring int16s."""
        if self.target.word_pairs:
            return self.call(self.target.word_pairs, vector(I32, words.lanes // 2), words, words.like(1))
        return (words.view(I32) >> 16) + ((words.view(I32) << 16) >> 16)


class Dots:
    """For each int32 lane, a sum of (code - zero) * activation over bytes. No activation is -128.

    `largest` bounds unsigned codes, and is None for signed ones. `activation_sum` is of all that will be added.
    """

    def __init__(self, code: VectorCode, activation_sum: Value, zero: int, largest: int | None) -> None:
        self._code, self._largest = code, largest
        self._shifted = largest is None and code.target.unsigned_weights
        self._start = (activation_sum * -(128 if self._shifted else zero)).broadcast(code.target.lanes)
        self._total: Value | None = None
        self._pairs: Value | None = None  # int16 sums, which are widened as late as they can be
        self._count = 0

    def _widen(self, wide: Value) -> None:
        self._total = self._code.pinned(wide if self._total is None else self._total + wide)

    def _flush(self) -> None:
        if self._pairs is not None:
            self._widen(self._code.word_pairs(self._pairs))
        self._pairs, self._count = None, 0

    def add(self, codes: Value, activations: Value) -> None:
        code, target = self._code, self._code.target
        codes = codes ^ -128 if self._shifted else codes
        if target.byte_quads:
            total = self._start if self._total is None else self._total
            self._total = code.pinned(
                code.call(target.byte_quads, total.ir.type, total, codes.view(I32), activations.view(I32))
            )
        elif self._largest is not None:
            pairs = code.byte_pairs(codes, activations)
            self._pairs, self._count = (
                code.pinned(pairs if self._pairs is None else self._pairs + pairs),
                self._count + 1,
            )
            if (self._count + 1) * 2 * 127 * self._largest >= 2**15:
                self._flush()
        elif target.sign:
            signed = code.call(target.sign, codes.ir.type, activations, codes)
            self._widen(code.word_pairs(code.byte_pairs(codes.abs(), signed)))
        else:
            products = (codes.to(I16, signed=not self._shifted) * activations.to(I16)).to(I32)
            self._widen(
                reduce(Value.__add__, (products.shuffle(range(first, products.lanes, 4)) for first in range(4)))
            )

    def sum(self) -> Value:
        self._flush()
        assert self._total is not None
        return self._total if self._code.target.byte_quads else self._total + self._start
