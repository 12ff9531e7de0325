"""What differs between CPUs: a table of targets, and the few operations that each spells its own way."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from llvmlite import binding as llvm

from prism.errors import ModelError
from prism.kernels.emit import F16, F32, I8, I16, I32, VOID, Code, Pointer, Type, Value, size_of, vector

X86 = platform.machine() in ("x86_64", "AMD64")


@dataclass(frozen=True)
class CpuTarget:
    """An instruction set. Where an intrinsic is not named, plain LLVM instructions give the same result."""

    name: str
    """As `PRISM_KERNELS` and `prism devices` spell it."""
    cpu: str
    """LLVM's name for the processor to tune for."""
    features: tuple[str, ...]
    """The LLVM features that the CPU must have."""
    vector_bytes: int
    """The size of a vector register."""
    registers: int
    """How many vector registers there are."""
    shuffle: str
    """The intrinsic that looks bytes up in a table of sixteen."""
    streams: int = 2
    """How many panels a single token reads in turn. Memory gives a Zen 3 most for two, and a Zen 5 for one."""
    modern: bool = True
    """Whether it has fused multiply-add and converts half floats."""
    byte_pairs: str = ""
    """The intrinsic that multiplies unsigned by signed bytes, and adds them in pairs."""
    word_pairs: str = ""
    """The intrinsic that multiplies int16s, and adds them in pairs."""
    byte_quads: str = ""
    """The intrinsic that multiplies bytes, and adds them in fours to a sum."""
    unsigned_weights: bool = False
    """Whether `byte_quads` takes its weights as unsigned bytes."""
    by_lane: bool = False
    """Whether `byte_quads` can take its four activations from any lane of a register."""
    high_words: str = ""
    """The intrinsic that gives the high halves of products of uint16s."""
    permute: str = ""
    """The intrinsic that looks int16s up in a table of 32, which fills a register. Nothing stands in for it."""
    sign: str = ""
    """The intrinsic that negates bytes where others are negative."""

    @property
    def lanes(self) -> int:
        """The 32-bit lanes in a vector."""
        return self.vector_bytes // 4

    @property
    def prefetch_bytes(self) -> int:
        """How far ahead of each stream the weights are asked for."""
        return 6144 // self.streams


AVX512 = CpuTarget(
    "avx512",
    "cascadelake",
    ("avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512vnni"),
    vector_bytes=64,
    registers=32,
    shuffle="llvm.x86.avx512.pshuf.b.512",
    streams=1,
    high_words="llvm.x86.avx512.pmulhu.w.512",
    permute="llvm.x86.avx512.permvar.hi.512",
    byte_pairs="llvm.x86.avx512.pmaddubs.w.512",
    byte_quads="llvm.x86.avx512.vpdpbusd.512",
    unsigned_weights=True,
)
AVX2 = CpuTarget(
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
AVX_VNNI = replace(
    AVX2,
    name="avx-vnni",
    features=(*AVX2.features, "avxvnni"),
    byte_quads="llvm.x86.avx512.vpdpbusd.256",
    unsigned_weights=True,
)
NEON = CpuTarget(
    "neon",
    "generic",
    ("dotprod",),
    vector_bytes=16,
    registers=32,
    shuffle="llvm.aarch64.neon.tbl1.v16i8",
    byte_quads="llvm.aarch64.neon.sdot.v4i32.v16i8",
    by_lane=True,
)
PORTABLE = CpuTarget(
    "portable",  # what NumPy itself needs: SSE4.2, or any ARM64
    "x86-64-v2" if X86 else "generic",
    (),
    vector_bytes=16,
    registers=16 if X86 else 32,
    shuffle="llvm.x86.ssse3.pshuf.b.128" if X86 else NEON.shuffle,
    modern=not X86,
    sign="llvm.x86.ssse3.psign.b.128" if X86 else "",
)
TARGETS = (AVX512, AVX_VNNI, AVX2, PORTABLE) if X86 else (NEON, PORTABLE)
_AT_HWCAP = 16
_HWCAP_ASIMDDP = 1 << 20


def _arm_features() -> dict[str, bool]:
    """LLVM reads these from /proc, which a container or an emulator may not show. Every Apple chip has them."""
    return {"dotprod": sys.platform != "linux" or bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP)}


def supported_targets() -> list[CpuTarget]:
    """The targets that this CPU can run, the fastest first."""
    present = llvm.get_host_cpu_features() if X86 else _arm_features()
    return [target for target in TARGETS if all(present.get(feature) for feature in target.features)]


def choose_target() -> CpuTarget:
    """The fastest target, or the one that PRISM_KERNELS names."""
    usable = {target.name: target for target in supported_targets()}
    name = os.environ.get("PRISM_KERNELS", "").lower() or next(iter(usable))
    if name not in usable:
        raise ModelError(f"PRISM_KERNELS is {name!r}, but this CPU runs only: {', '.join(usable)}")
    return usable[name]


class VectorCode(Code):
    """Code for one target."""

    target: CpuTarget
    """The instruction set that the code is for."""

    def pinned(self, value: Value) -> Value:
        """The same value, computed here and now. Left alone, LLVM reorders a tile's sums and spills them."""
        if self.target.vector_bytes == 64 and "avx512f" not in self.target.features:
            return value  # no one register holds it
        if value.lanes == 1:
            return value
        return self.assembly("", f"={'v' if X86 else 'w'},0,~{{memory}}", value.ir.type, value)

    def escaped(self, element: Type, count: int) -> Pointer:
        """Stack memory that LLVM will not try to keep in registers."""
        address = self.stack(element, count)
        self.assembly("", "r,~{memory}", VOID, address)
        return address

    def prefetch(self, address: Pointer, level: int = 1) -> None:
        """Start loading the line at `address` into the cache of this level."""
        self.call("llvm.prefetch.p0", VOID, address, *(self.value(flag, I32) for flag in (0, 4 - level, 1)))

    def pause(self) -> None:
        """Tell the CPU that this is a spin loop."""
        self.assembly("pause" if X86 else "yield", "", VOID)

    def from_half(self, bits: Value) -> Value:
        """The float32s of half floats that are given as int16 bits."""
        if self.target.modern:
            return bits.view(F16).to(F32)
        # LLVM would call a helper that is not there. Moving the fields and rescaling also covers subnormals.
        wide = bits.to(I32)
        magnitude = (((wide & 0x7FFF) << 13).view(F32) * 2.0**112).view(I32)
        magnitude = (magnitude | 0x7F800000).where((wide & 0x7FFF) >= 0x7C00, magnitude)
        return (magnitude | (wide & -0x80000000)).view(F32)

    def to_half(self, value: Value) -> Value:
        """The nearest half floats, as int16 bits."""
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
        """For each byte of `indices`, its entry in a table from `table`."""
        return self.call(self.target.shuffle, table.ir.type, table, indices)

    def permute(self, table: Value, indices: Value) -> Value:
        """For each int16 of `indices`, its entry in a table of 32."""
        return self.call(self.target.permute, table.ir.type, table, indices)

    def high_words(self, words: Value, factor: int) -> Value:
        """The high half of each uint16 times `factor`."""
        if self.target.high_words and words.lanes > 1:
            return self.call(self.target.high_words, words.ir.type, words, words.like(factor))
        return (words.to(I32, signed=False) * factor).shifted_down(16).to(I16)

    def with_signs(self, values: Value, signs: Value) -> Value:
        """Negate the bytes of `values` where those of `signs`, none of which is zero, are negative."""
        if self.target.sign and values.lanes > 1:
            return self.call(self.target.sign, values.ir.type, values, signs)
        return values * (signs >> 7 | 1)

    def transposed(self, sources: Sequence[Pointer]) -> list[Value]:
        """Read sixteen bytes from each source, and give a vector for each element, with a source in each lane."""
        count = 16 // size_of(sources[0].element)
        vectors = []
        for first in range(count):
            pieces = [source.load(count) for source in sources[first::count]]
            while len(pieces) > 1:
                pieces = [
                    low.shuffle(range(2 * low.lanes), high) for low, high in zip(pieces[::2], pieces[1::2], strict=True)
                ]
            vectors += pieces
        # Each round interleaves the first half of the vectors with the second, within each sixteen bytes.
        lanes = len(sources)
        order = [at // count * count + at % count // 2 + at % 2 * lanes for at in range(lanes)]
        for _ in range(count.bit_length() - 1):
            pairs = zip(vectors[: count // 2], vectors[count // 2 :], strict=True)
            vectors = [
                low.shuffle([at + half for at in order], high) for low, high in pairs for half in (0, count // 2)
            ]
        return vectors

    def four_bytes(self, source: Pointer) -> Iterator[Value]:
        """Four bytes as int32s, from one load. A load for each would compete with the look-ups that they index."""
        word = source.view(I32).load()
        for half in range(2):
            word = word.shifted_down(16 * half)
            if X86:
                word = self.assembly("", "=Q,0", I32, word)  # a register whose second byte can be read by itself
            yield word & 255
            yield word.shifted_down(8) & 255

    def byte_pairs(self, unsigned: Value, signed: Value) -> Value:
        """int16 sums of two neighbouring products. The caller keeps them in range."""
        if self.target.byte_pairs:
            return self.call(self.target.byte_pairs, vector(I16, signed.lanes // 2), unsigned, signed)
        left, right = unsigned.view(I16), signed.view(I16)
        return (left & 0xFF) * ((right << 8) >> 8) + left.shifted_down(8) * (right >> 8)

    def word_pairs(self, words: Value, factors: Value) -> Value:
        """int32 sums of two neighbouring products of int16s."""
        if self.target.word_pairs:
            return self.call(self.target.word_pairs, vector(I32, words.lanes // 2), words, factors)
        products = words.to(I32) * factors.to(I32)
        return products.shuffle(range(0, words.lanes, 2)) + products.shuffle(range(1, words.lanes, 2))

    def digit_sums(self, fine: Value, coarse: Value, radix: int, half: int) -> Value:
        """fine + radix * coarse as int16s, for the first or the second half of each sixteen bytes."""
        picked = [at // 8 * 16 + 8 * half + at % 8 for at in range(fine.lanes // 2)]
        if not self.target.byte_pairs:
            return fine.shuffle(picked).to(I16) + coarse.shuffle(picked).to(I16) * radix
        interleaved = fine.shuffle([at + other for at in picked for other in (0, fine.lanes)], coarse)
        return self.byte_pairs(self.constant(I8, [1, radix] * len(picked)), interleaved)
