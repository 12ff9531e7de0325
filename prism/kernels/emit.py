"""Machine code written as ordinary Python.

A kernel runs once, at compile time, and each operation on a `Value` emits one LLVM instruction. Python loops therefore
unroll, and a Python list of vectors becomes a tile of registers. `Code.loop` is a loop at run time. No operation
allows LLVM to reorder floating-point sums.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

Type: TypeAlias = Any  # an llvmlite type; llvmlite has no annotations
Operand: TypeAlias = "Value | float"

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16 = ir.HalfType()
F32 = ir.FloatType()
VOID = ir.VoidType()


def size_of(element: Type) -> int:
    """The bytes in one number of a scalar type."""
    if element == F16:
        return 2
    if element == F32:
        return 4
    return int(element.width) // 8


def vector(element: Type, lanes: int) -> Type:
    """The type with `lanes` numbers of `element`. One lane is the scalar type itself."""
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _operator(on_integers: str, on_floats: str = "") -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = self.matched(other)
        return self.new(getattr(self.code.builder, on_floats if self.is_float else on_integers)(left.ir, right.ir))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = self.matched(other)
        compare = self.code.builder.fcmp_ordered if self.is_float else self.code.builder.icmp_signed
        return self.new(compare(symbol, left.ir, right.ir))

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector. Scalars and Python numbers are broadcast to meet a vector."""

    code: Code
    """The function that operations on this value are written to."""
    ir: Any
    """The llvmlite value."""

    __add__ = __radd__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr")
    shifted_down = _operator("lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")
    differs = _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only at run time: use Code.when")

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    @property
    def lanes(self) -> int:
        """How many numbers it holds; 1 for a scalar."""
        return int(getattr(self.ir.type, "count", 1))

    @property
    def element(self) -> Type:
        """The type of each lane."""
        return getattr(self.ir.type, "element", self.ir.type)

    @property
    def is_float(self) -> bool:
        """Whether the lanes are floats rather than integers."""
        return self.element in (F16, F32)

    def new(self, instruction: Any) -> Value:
        """Wrap the result of an llvmlite instruction in the same function."""
        return Value(self.code, instruction)

    def like(self, number: float) -> Value:
        """A constant of the same type, with `number` in every lane."""
        return self.code.constant(self.element, [number] * self.lanes)

    def matched(self, other: Operand) -> tuple[Value, Value]:
        """This value and `other`, broadcast to the same number of lanes."""
        if not isinstance(other, Value):
            return self, self.like(other)
        lanes = max(self.lanes, other.lanes)
        return self.broadcast(lanes), other.broadcast(lanes)

    def broadcast(self, lanes: int) -> Value:
        """Repeat a scalar in every lane. A vector of that length is returned as it is."""
        return self if self.lanes == lanes else self.shuffle([0] * lanes)

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes by number. Those of `other` follow this vector's."""
        builder = self.code.builder
        source = self.ir
        if self.lanes == 1:
            source = builder.insert_element(ir.VectorType(self.element, 1)(ir.Undefined), source, I32(0))
        order = ir.VectorType(I32, len(indices))([I32(index) for index in indices])
        picked = builder.shuffle_vector(source, source if other is None else other.ir, order)
        return self.new(builder.extract_element(picked, I32(0)) if len(indices) == 1 else picked)

    def lane(self, index: Value | int) -> Value:
        """One lane of a vector, as a scalar."""
        position = index.ir if isinstance(index, Value) else I32(index)
        return self.new(self.code.builder.extract_element(self.ir, position))

    def to(self, element: Type, *, signed: bool = True) -> Value:
        """Convert each lane. Floats are cut towards zero."""
        if element == self.element:
            return self
        grows = element != I8 and (self.element == ir.IntType(1) or size_of(element) > size_of(self.element))
        to_float = element in (F16, F32)
        if to_float and self.is_float:
            name = "fpext" if grows else "fptrunc"
        elif to_float:
            name = "sitofp"
        elif self.is_float:
            name = "fptosi"
        elif grows:
            name = "sext" if signed else "zext"
        else:
            name = "trunc"
        return self.new(getattr(self.code.builder, name)(self.ir, vector(element, self.lanes)))

    def view(self, element: Type) -> Value:
        """The same bits as lanes of another type."""
        lanes = self.lanes * size_of(self.element) // size_of(element)
        return self.new(self.code.builder.bitcast(self.ir, vector(element, lanes)))

    def where(self, condition: Value, otherwise: Operand) -> Value:
        """This value in the lanes where `condition` holds, and `otherwise` in the rest."""
        chosen, other = self.matched(otherwise)
        return self.new(self.code.builder.select(condition.ir, chosen.ir, other.ir))

    def max(self, other: Operand) -> Value:
        """The larger in each lane, or `other` if either is NaN."""
        return self.where(self > other, other)

    def min(self, other: Operand) -> Value:
        """The smaller in each lane, or `other` if either is NaN."""
        return self.where(self < other, other)

    def abs(self) -> Value:
        """The magnitude of each lane."""
        return self.intrinsic("fabs") if self.is_float else self.max(0 - self)

    def sqrt(self) -> Value:
        """The square root of each float32 lane."""
        return self.intrinsic("sqrt")

    def fma(self, factor: Operand, term: Operand) -> Value:
        """self * factor + term, rounded once where the target can."""
        if not self.code.fuses:
            return self * factor + term
        left, right = self.matched(factor)
        left, last = left.matched(term)
        return left.intrinsic("fma", right.broadcast(left.lanes), last)

    def rounded(self) -> Value:
        """The nearest int32, for magnitudes under 2**22. Adding 1.5 * 2**23 leaves it in the low bits."""
        return (self + 1.5 * 2**23).view(I32) - 0x4B400000

    def exp(self) -> Value:
        """e**x to about one part in 10**7: zero below -87, capped at e**88, and NaN for NaN."""
        x = self.like(88).min(self.like(-87).max(self))
        power = (x * 1.4426950408889634).rounded()
        whole = power.to(F32)
        rest = whole.fma(2.12194440e-4, whole.fma(-0.693359375, x))  # ln 2 in two parts, the first exact
        series = rest.like(1 / 5040)
        for factorial in (720, 120, 24, 6, 2, 1, 1):
            series = series.fma(rest, 1 / factorial)
        return self.like(0).where(self < -87, series * ((power + 127) << 23).view(F32))

    def sigmoid(self) -> Value:
        """1 / (1 + e**-x) in each lane."""
        return 1 / ((0 - self).exp() + 1)

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all lanes into a scalar, by halves."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        folded = combine(self.shuffle(range(half)), self.shuffle(range(half, 2 * half))).fold(combine)
        return combine(folded, self.lane(2 * half)) if self.lanes % 2 else folded

    def sum(self) -> Value:
        """The sum of the lanes, always added in the same order."""
        return self.fold(Value.__add__)

    def intrinsic(self, name: str, *others: Value) -> Value:
        """Call the float32 intrinsic `llvm.<name>` on this value and `others`."""
        suffix = f"v{self.lanes}f32" if self.lanes > 1 else "f32"
        return self.code.call(f"llvm.{name}.{suffix}", self.ir.type, self, *others)


@dataclass(frozen=True, eq=False)
class Pointer:
    """An address. Offsets count elements."""

    code: Code
    """The function that loads and stores are written to."""
    ir: Any
    """The llvmlite pointer."""
    element: Type
    """The type that it points to."""

    def __add__(self, offset: Value | int) -> Pointer:
        index = offset.ir if isinstance(offset, Value) else I64(offset)
        return Pointer(self.code, self.code.builder.gep(self.ir, [index], source_etype=self.element), self.element)

    def view(self, element: Type) -> Pointer:
        """The same address, pointing to another type."""
        return Pointer(self.code, self.ir, element)

    def load(self, lanes: int = 1, *, aligned: bool = False) -> Value:
        """Load `lanes` elements. `aligned` promises that the address is a multiple of their total size."""
        align = size_of(self.element) * (lanes if aligned else 1)
        return Value(self.code, self.code.builder.load(self.ir, typ=vector(self.element, lanes), align=align))

    def store(self, value: Operand, *, aligned: bool = False) -> None:
        """Store a scalar or a vector. `aligned` promises that the address is a multiple of its size."""
        stored = self.code.value(value, self.element)
        self.code.builder.store(stored.ir, self.ir, align=size_of(self.element) * (stored.lanes if aligned else 1))

    def __getitem__(self, offset: Value | int) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Value | int, value: Operand) -> None:
        (self + offset).store(value)

    def read(self) -> Value:
        """Load a word that other threads write."""
        return Value(self.code, self.code.builder.load_atomic(self.ir, "acquire", 8, typ=I64))

    def update(self, operation: str, operand: Value | int) -> Value:
        """Apply an atomic `add`, `max` or `xchg`, and give the old value."""
        value = self.code.value(operand, self.element)
        return Value(self.code, self.code.builder.atomic_rmw(operation, self.ir, value.ir, "seq_cst"))

    def swap_if(self, expected: Value, replacement: Value) -> Value:
        """Compare and swap; true if the word was replaced."""
        outcome = self.code.builder.cmpxchg(self.ir, expected.ir, replacement.ir, "seq_cst")
        return Value(self.code, self.code.builder.extract_value(outcome, 1))


class Variable:
    """A value that changes inside a run-time loop. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._slot = first.code.stack(first.element, first.lanes)
        self._lanes = first.lanes
        self.value = first

    @property
    def value(self) -> Value:
        """The current value. Reading it emits a load, and assigning to it emits a store."""
        return self._slot.load(self._lanes)

    @value.setter
    def value(self, value: Value) -> None:
        self._slot.store(value)


class Code:
    """One function being written, and its control flow."""

    fuses = True
    """Whether the target has a fused multiply-add."""
    space = 0
    """The LLVM address space that integer addresses refer to."""

    def __init__(self, name: str, result: Type, parameters: Sequence[Type]) -> None:
        self.module = ir.Module()
        self.function = ir.Function(self.module, ir.FunctionType(result, parameters), name)
        self.function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        body = self.function.append_basic_block()
        self._allocations = ir.IRBuilder(self.builder.block)
        self._entry = self.builder.branch(body)
        self.builder.position_at_end(body)
        self.arguments = [Value(self, argument) for argument in self.function.args]

    def constant(self, element: Type, numbers: Sequence[float]) -> Value:
        """A constant with one lane for each number."""
        lanes = [element(float(number) if element in (F16, F32) else int(number)) for number in numbers]
        return Value(self, lanes[0] if len(lanes) == 1 else ir.VectorType(element, len(lanes))(lanes))

    def zeros(self, element: Type, lanes: int = 1) -> Value:
        """A constant with zero in every lane."""
        return self.constant(element, [0] * lanes)

    def value(self, operand: Operand, element: Type = I64) -> Value:
        """`operand` as a `Value`. A Python number becomes a constant of type `element`."""
        return operand if isinstance(operand, Value) else self.constant(element, [operand])

    def pointer(self, address: Value, element: Type) -> Pointer:
        """Treat an integer as the address of elements."""
        return Pointer(self, self.builder.inttoptr(address.ir, ir.PointerType(addrspace=self.space)), element)

    def stack(self, element: Type, count: int) -> Pointer:
        """Reserve `count` elements in the function's frame. A call inside a loop still reserves them only once."""
        self._allocations.position_before(self._entry)
        slot = self._allocations.alloca(ir.ArrayType(element, count))
        slot.align = min(64, 1 << (count * size_of(element) - 1).bit_length())
        slot.type = ir.PointerType()
        return Pointer(self, slot, element)

    def call(self, name: str, result: Type, *arguments: Value | Pointer) -> Value:
        """Call an LLVM intrinsic or a C function by name."""
        signature = ir.FunctionType(result, [argument.ir.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return Value(self, self.builder.call(function, [argument.ir for argument in arguments]))

    def assembly(self, text: str, constraints: str, result: Type, *arguments: Value | Pointer) -> Value:
        """Emit inline assembly, which LLVM will neither remove nor reorder."""
        signature = ir.FunctionType(result, [argument.ir.type for argument in arguments])
        operands = [argument.ir for argument in arguments]
        return Value(self, self.builder.asm(signature, text, constraints, operands, side_effect=True))

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """An `if` at run time."""
        with self.builder.if_then(condition.ir):
            yield

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A `while` loop."""
        test, body, after = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """A `for` loop at run time, which yields its index."""
        index = Variable(self.value(start, stop.element if isinstance(stop, Value) else I64))
        with self.repeat(lambda: index.value < stop):
            yield index.value
            index.value += step

    def tiles(self, start: Value | int, stop: Value | int, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
        """Cover a range with tiles of falling sizes, which must fill it. The body is written once for each size."""
        index = Variable(self.value(start))

        def fits(size: int) -> Callable[[], Value]:
            return lambda: index.value + size <= stop

        for size in sizes:
            with self.repeat(fits(size)):
                yield index.value, size
                index.value += size

    def sweep(self, count: int, width: int) -> Iterator[tuple[Value, int]]:
        """Cover a known count with pieces of `width`, then one shorter piece."""
        whole = count - count % width
        if whole:
            with self.loop(0, whole, width) as index:
                yield index, width
        if count > whole:
            yield self.value(whole), count - whole

    def finish(self, result: Value | int | None = None) -> None:
        """Return from the function."""
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(self.value(result).ir)
