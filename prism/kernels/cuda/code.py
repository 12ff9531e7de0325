"""The vocabulary of GPU kernels. Each describes one thread's work."""

import math
from collections.abc import Sequence
from functools import cache

from llvmlite import binding as llvm
from llvmlite import ir
from typing_extensions import override

from prism.kernels.cache import optimised
from prism.kernels.emit import F16, F32, I8, I32, I64, VOID, Pointer, Type, Value
from prism.kernels.kernel import Kernel, KernelCode

OLDEST = 80  # the first compute capability with the tensor-core and warp instructions used here
OVERLAPS = 90  # from here on, a launch can start while the one before it still runs
PARAMETERS = 28
WARP = 32
_GLOBAL = 1
_SHARED = 3


class GpuCode(KernelCode):
    """The code of a GPU kernel. `block` numbers the work within a token, and `token_block` the tokens."""

    space = _GLOBAL

    def __init__(self, name: str, capability: int) -> None:
        super().__init__(name, VOID, [I64] * PARAMETERS)
        self.function.calling_convention = "ptx_kernel"
        self._overlaps = capability >= OVERLAPS
        self._unread = iter(self.arguments)
        self.thread = self._special_register("tid.x")
        self.lane = self.thread % WARP
        self.warp = self.thread // WARP
        self.block = self._special_register("ctaid.x")
        self.token_block = self._special_register("ctaid.y")
        if self._overlaps:
            self.assembly("griddepcontrol.launch_dependents;", "", VOID)

    def _special_register(self, register: str) -> Value:
        return self.call(f"llvm.nvvm.read.ptx.sreg.{register}", I32)

    @override
    def integer(self) -> Value:
        return next(self._unread)

    def await_inputs(self) -> None:
        """Wait for earlier launches. Before this a kernel may touch only weights, as they may still be running."""
        if self._overlaps:
            self.assembly("griddepcontrol.wait;", "~{memory}", VOID)

    def shared(self, element: Type, count: int) -> Pointer:
        """Reserve `count` elements of the block's shared memory."""
        array = ir.ArrayType(element, count)
        variable = ir.GlobalVariable(self.module, array, self.module.get_unique_name("shared"), _SHARED)
        variable.linkage = "internal"
        variable.initializer = array(ir.Undefined)
        variable.align = 16
        variable.type = ir.PointerType(addrspace=_SHARED)
        return Pointer(self, variable, element)

    def sync_block(self) -> None:
        """Wait until every thread of the block gets here."""
        self.assembly("bar.sync 0;", "~{memory}", VOID)

    def prefetch(self, address: Pointer, size: int) -> None:
        """Pull bytes into the L2 cache, on cards that can do so in one instruction."""
        if self._overlaps:
            self.assembly(f"cp.async.bulk.prefetch.L2.global [$0], {size};", "l", VOID, address)

    def half(self, value: Value) -> Value:
        """The float32s of half floats that are given as bits."""
        return value.view(F16).to(F32)

    def exp(self, value: Value) -> Value:
        """e**x, by the GPU's approximate instruction."""
        return self.assembly("ex2.approx.ftz.f32 $0, $1;", "=f,f", F32, value * math.log2(math.e))

    def silu(self, value: Value) -> Value:
        """x * sigmoid(x), by the GPU's approximate instructions."""
        return value * self.assembly("rcp.approx.ftz.f32 $0, $1;", "=f,f", F32, self.exp(0 - value) + 1)

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        """For each of four bytes, its entry in a table of sixteen."""

        def picked(low: Value, high: Value, nibbles: Value) -> Value:
            return self.assembly("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", I32, low, high, nibbles)

        entries = [self.constant(I8, table[first : first + 4]).view(I32) for first in range(0, 16, 4)]
        nibbles = picked(indices | indices.shifted_down(4), indices, indices.like(0x20))
        halves = (picked(entries[first], entries[first + 1], nibbles & 0x7777) for first in (0, 2))
        return picked(next(halves), next(halves), (nibbles.shifted_down(1) & 0x4444) | 0x3210)

    def warp_sum(self, value: Value) -> Value:
        """The sum of a float over the warp. Every lane gets the same bits."""
        for distance in (16, 8, 4, 2, 1):
            value += self.assembly(f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;", "=f,f", F32, value)
        return value

    def warp_fold(self, operation: str, integer: Value) -> Value:
        """The `add` or `max` of an int32 over the warp."""
        return self.assembly(f"redux.sync.{operation}.s32 $0, $1, -1;", "=r,r", I32, integer)

    def tile_product(self, sums: Sequence[Value], a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        """Across the warp, add to 16 x 8 int32 sums the product of 16 x 32 and 32 x 8 signed bytes."""
        operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
        text = f"mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {operands};"
        result = self.assembly(text, ",".join(["=r"] * 4 + ["r"] * 10), ir.LiteralStructType([I32] * 4), *a, *b, *sums)
        return [Value(self, self.builder.extract_value(result.ir, index)) for index in range(4)]


@cache
def _machine(capability: int) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    processor = f"sm_{OVERLAPS if capability >= OVERLAPS else OLDEST}"  # the driver compiles PTX for later ones
    return llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(processor, "+ptx80", opt=3)


def ptx(kernel: Kernel, capability: int, threads: int) -> str:
    """Compile a kernel to PTX, for blocks of `threads` threads."""
    code = GpuCode(kernel.symbol, capability)
    kernel.write(code, *kernel.constants)
    code.finish()
    text = str(_machine(capability).emit_assembly(optimised(code.module, _machine(capability))))
    # Unless it knows the size of a block, the assembler may take more registers than a block can have.
    return text.replace("\n)\n{", f"\n)\n.maxntid {threads}\n{{", 1)
