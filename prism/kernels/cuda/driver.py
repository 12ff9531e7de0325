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


class Driver:
    """`driver.MemAlloc(size)` calls `cuMemAlloc`, raises on an error and gives the results."""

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
                raise SessionFault(f"the GPU failed: cu{name} gave {status.name}")
            return results[0] if len(results) == 1 else results

        setattr(self, name, call)
        return call

    def enter(self, index: int) -> None:
        self.Init(0)
        self.CtxSetCurrent(self.DevicePrimaryCtxRetain(self.DeviceGet(index)))

    def assemble(self, ptx: str) -> bytes:
        linker, text = self.LinkCreate(0, [], []), ptx.encode() + b"\0"
        self.LinkAddData(linker, self.api.CUjitInputType.CU_JIT_INPUT_PTX, text, len(text), b"kernel", 0, [], [])
        code = ctypes.string_at(*self.LinkComplete(linker))
        self.LinkDestroy(linker)
        return code


def in_a_fork(work: Callable[[], tuple[T, list[int]]], kind: type[T]) -> tuple[T, list[int]]:
    """Run `work` in a fork, and give its result and the descriptors that it names."""
    near, far = socket.socketpair()

    def run() -> None:
        try:
            (result, descriptors), problem = work(), None
        except (ModelError, SessionFault, OSError) as error:
            result, descriptors, problem = None, [], str(error)
        socket.send_fds(far, [b"."], descriptors)
        far.sendall(msgspec.msgpack.encode((problem, result)))

    with near, near.makefile("rb") as file:
        with far:
            (child := multiprocessing.get_context("fork").Process(target=run)).start()
        descriptors, data = socket.recv_fds(near, 1, 4)[1], file.read()
    child.join()
    status = child.exitcode
    child.close()
    problem, result = (
        msgspec.msgpack.decode(data) if not status else (f"the GPU's driver ended with status {status}", None)
    )
    if problem:
        raise ModelError(problem)
    return msgspec.convert(result, kind), descriptors


class Gpu(msgspec.Struct, frozen=True):
    index: int
    name: str
    capability: int  # 90 for 9.0
    memory: int
    driver: int

    @property
    def usable(self) -> bool:
        return self.capability >= OLDEST


def find_gpus() -> list[Gpu]:
    """The GPUs that CUDA_VISIBLE_DEVICES lets through. Raises `ModelError` if there are none."""
    driver = Driver()

    def describe(index: int) -> Gpu:
        device, attributes = driver.DeviceGet(index), driver.api.CUdevice_attribute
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
    if gpu := next((gpu for gpu in find_gpus() if gpu.usable), None):
        return gpu
    raise ModelError(f"no GPU was found with compute capability {OLDEST / 10} or later")
