"""Turn kernels into machine code in this process."""

import ctypes
import time
from collections.abc import Callable
from pathlib import Path

from llvmlite import binding as llvm
from typing_extensions import override

from prism.kernels.cache import cached, optimised
from prism.kernels.cpu.targets import CpuTarget, VectorCode
from prism.kernels.emit import I32, I64, Value
from prism.kernels.kernel import Kernel, KernelCode

_CLOCK = getattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_MONOTONIC)  # the first is what Python reads on macOS


class CpuCode(VectorCode, KernelCode):
    """The code of a CPU kernel, which does one item of a step.

    `item` is the item's number, and `tokens` how many the pass has of the step's unit, which is usually rows. The
    step's own arguments are taken in order, with `integer`, `array` and `rows`.
    """

    def __init__(self, name: str, target: CpuTarget) -> None:
        super().__init__(name, I64, [I64] * 3)
        self.target = target
        self.fuses = target.modern
        self.item, self.tokens = self.arguments[1:]
        self._words = self.pointer(self.arguments[0], I64)
        self._taken = 0

    @override
    def integer(self) -> Value:
        self._taken += 1
        return self._words[self._taken - 1]

    def clock(self) -> Value:
        """The time in nanoseconds, as `time.monotonic_ns` has it."""
        parts = self.stack(I64, 2)
        self.call("clock_gettime", I32, self.value(_CLOCK, I32), parts)
        return parts[0] * 1_000_000_000 + parts[1]

    def call_kernel(self, address: Value, *arguments: Value) -> Value:
        """Call another kernel."""
        function = self.builder.inttoptr(address.ir, self.function.ftype.as_pointer())
        return Value(self, self.builder.call(function, [argument.ir for argument in arguments]))


Native = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)
"""How Python calls a kernel. The call releases the GIL."""


class Compiler:
    """Owns the machine code, which lives as long as this object does."""

    def __init__(self, target: CpuTarget, cache: Path) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        self.target = target
        self._cache = cache
        self._machine = self._new_machine()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._new_machine())
        self._addresses: dict[Kernel, int] = {}

    def _new_machine(self) -> llvm.TargetMachine:
        features = ",".join(f"+{feature}" for feature in self.target.features)
        family = llvm.Target.from_triple(llvm.get_process_triple())
        return family.create_target_machine(self.target.cpu, features, opt=3, jit=True)

    def _module(self, kernel: Kernel) -> llvm.ModuleRef:
        code = CpuCode(kernel.symbol, self.target)
        kernel.write(code, *kernel.constants)
        code.finish(0)
        return optimised(code.module, self._machine)

    def assembly(self, kernel: Kernel) -> str:
        """The kernel's assembly listing, for inspection."""
        self._machine.set_asm_verbosity(True)  # so that comments mark the spills
        return str(self._machine.emit_assembly(self._module(kernel)))

    def address(self, kernel: Kernel) -> int:
        """The address of the kernel's machine code, which is compiled or read from the cache on first use."""
        if kernel not in self._addresses:
            identity = f"{self.target} {kernel.identity}"
            code = cached(self._cache, identity, lambda: self._machine.emit_object(self._module(kernel)))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self._addresses[kernel] = self._engine.get_function_address(kernel.symbol)
        return self._addresses[kernel]

    def function(self, write: Callable[..., None], *constants: object) -> Callable[[int, int, int], int]:
        """Compile a kernel, and wrap it so that Python can call it with three integers."""
        return Native(self.address(Kernel(write, constants)))
