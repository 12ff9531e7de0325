"""The CUDA driver. A process that has used it cannot pass it on to a fork, so the loader only asks its forks."""

import ctypes
import multiprocessing
import socket
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

import msgspec

from prism.errors import ModelError, SessionFault
from prism.kernels.cuda.code import OLDEST

T = TypeVar("T")


class CudaDriver:
    """The driver's API. `driver.MemAlloc(size)` calls `cuMemAlloc`, raises on an error and gives the results."""

    def __init__(self) -> None:
        try:
            self.api: Any = import_module("cuda.bindings.driver")
        except ImportError:
            raise ModelError("no GPU was found: Prism was installed without its `cuda` extra") from None

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self.api, f"cu{name}")

        def call(*arguments: object) -> Any:
            status, *results = function(*arguments)
            if status:
                raise SessionFault(f"the GPU failed: cu{name} gave {status.name}", kind="gpu")
            return results[0] if len(results) == 1 else results

        setattr(self, name, call)
        return call

    def enter(self, index: int) -> None:
        """Make the primary context of GPU number `index` current in this thread."""
        self.Init(0)
        self.CtxSetCurrent(self.DevicePrimaryCtxRetain(self.DeviceGet(index)))

    def assemble(self, ptx: str) -> bytes:
        """Turn PTX into machine code for the current GPU."""
        linker = self.LinkCreate(0, [], [])
        text = ptx.encode() + b"\0"
        self.LinkAddData(linker, self.api.CUjitInputType.CU_JIT_INPUT_PTX, text, len(text), b"kernel", 0, [], [])
        code = ctypes.string_at(*self.LinkComplete(linker))
        self.LinkDestroy(linker)
        return code


def in_a_fork(work: Callable[[], tuple[T, list[int]]], kind: type[T]) -> tuple[T, list[int]]:
    """Run `work` in a fork, and give its result and the descriptors that it names."""
    near, far = socket.socketpair()

    def run() -> None:
        try:
            result, descriptors = work()
            problem = None
        except (ModelError, SessionFault, OSError) as error:
            result = None
            descriptors = []
            problem = str(error)
        socket.send_fds(far, [b"."], descriptors)
        far.sendall(msgspec.msgpack.encode((problem, result)))

    with near, near.makefile("rb") as file:
        with far:
            child = multiprocessing.get_context("fork").Process(target=run)
            child.start()
        descriptors = socket.recv_fds(near, 1, 4)[1]
        data = file.read()
    child.join()
    status = child.exitcode
    child.close()
    if status:
        raise ModelError(f"the GPU's driver ended with status {status}")
    problem, result = msgspec.msgpack.decode(data)
    if problem:
        raise ModelError(problem)
    return msgspec.convert(result, kind), descriptors


class Gpu(msgspec.Struct, frozen=True):
    """A GPU as the driver describes it."""

    index: int
    """Its number among those that CUDA_VISIBLE_DEVICES lets through."""
    name: str
    """Its product name."""
    capability: int
    """Its compute capability times ten: 90 for 9.0."""
    memory: int
    """Its total memory, in bytes."""
    driver: int
    """The driver's version."""

    @property
    def usable(self) -> bool:
        """Whether it has the instructions that Prism's kernels need."""
        return self.capability >= OLDEST


def find_gpus() -> list[Gpu]:
    """The GPUs that CUDA_VISIBLE_DEVICES lets through. Raises `ModelError` if there are none."""
    driver = CudaDriver()

    def describe(index: int) -> Gpu:
        device = driver.DeviceGet(index)
        attributes = driver.api.CUdevice_attribute
        major = driver.DeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = driver.DeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        name = driver.DeviceGetName(256, device).partition(b"\0")[0].decode()
        return Gpu(index, name, 10 * major + minor, driver.DeviceTotalMem(device), driver.DriverGetVersion())

    def probe() -> tuple[list[Gpu], list[int]]:
        try:
            driver.Init(0)
        except SessionFault as error:
            raise ModelError(f"no GPU was found: the driver says {error.cause.split()[-1]}") from None
        except Exception:  # the bindings have no one error for this
            raise ModelError("no GPU was found: NVIDIA's driver is not installed") from None
        return [describe(index) for index in range(driver.DeviceGetCount())], []

    return in_a_fork(probe, list[Gpu])[0]


def choose_gpu() -> Gpu:
    """The first usable GPU. Raises `ModelError` if there is none."""
    for gpu in find_gpus():
        if gpu.usable:
            return gpu
    raise ModelError(f"no GPU was found with compute capability {OLDEST / 10} or later")
