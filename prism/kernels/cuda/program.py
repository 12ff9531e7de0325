"""A plan on the GPU. The weights are there once. Each actor makes its own context, cache and working memory.

A pass has the rows of one sequence, whose cache is a copy on the device of its blocks in the arena.
"""

import ctypes
import mmap
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from prism.cache_shape import CacheShape, Kind, cache_blocks
from prism.errors import SessionFault
from prism.kernels.arena import Arena
from prism.kernels.cache import cached
from prism.kernels.cuda.code import OVERLAPS, PARAMETERS, ptx
from prism.kernels.cuda.driver import CudaDriver, Gpu, in_a_fork
from prism.kernels.cuda.layouts import SLAB, TILE
from prism.kernels.cuda.lowering import (
    ROW_MULTIPLE,
    CudaLowering,
    GpuAddresses,
    KernelLaunch,
    block_bytes,
    block_parts,
    layout_for,
    stored,
)
from prism.kernels.cuda.memory import Region
from prism.kernels.cuda.products import FRAME_IDS
from prism.kernels.matrix import Matrix
from prism.kernels.memory import round_up
from prism.kernels.operations import Rotary, Vector
from prism.kernels.plan import Plan
from prism.kernels.program import Member, Pace
from prism.machine import spare_memory

CHUNK = 128
_BATCH = 16  # launches of a prompt. Two batches are queued at most, which bounds the time to cancel.
_SPIN_SECONDS = 0.002
_WAIT_SECONDS = 60.0  # waiting for the GPU counts as progress, so its hangs are caught here
_LONGEST_POLL_SECONDS = 1.0  # a longer gap between two polls is time in which this process was suspended


def _tile_bytes(matrix: Matrix) -> int:
    return -(-matrix.columns // SLAB) * layout_for(matrix).piece_bytes


class CudaProgram:
    """A `Program` on an NVIDIA GPU, and its `Passes`."""

    drafter = None
    state_bytes = 0
    saved_bytes = 0

    def __init__(self, plan: Plan, gpu: Gpu, threads: int, cache: Path) -> None:
        self.plan = plan
        self._gpu = gpu
        self._threads = threads
        self._kernel_cache = cache
        self.driver = CudaDriver()
        matrices = plan.matrices()
        sizes = [round_up(round_up(m.rows, ROW_MULTIPLE) // TILE * _tile_bytes(m), 256) for m in matrices]
        self._offsets = dict(zip(matrices, accumulate(sizes, initial=0), strict=False))
        self.weight_bytes = sum(sizes)
        self._block_bytes = block_bytes(plan)
        self.bytes_read = plan.bytes_read(dict(zip(matrices, sizes, strict=True)).__getitem__)
        self.shape = CacheShape(
            block_bytes=round_up(self._block_bytes or 1, mmap.PAGESIZE), chunk=CHUNK, is_copied=True
        )
        self.parts = {Kind.BLOCK: block_parts(plan)}
        self.descriptors: list[int] = []

    @property
    def passes(self) -> "CudaProgram":
        """The model's passes."""
        return self

    def spare_memory(self) -> int:
        """The weights, and half of what is free beyond them. The rest is for the actors' contexts.

        The arena lies in the host's memory, so caches get no more than that has to spare.
        """

        def free() -> tuple[int, list[int]]:
            self.driver.enter(self._gpu.index)
            return self.driver.MemGetInfo()[0], []

        found = in_a_fork(free, int)[0]
        return min(found, (found + self.weight_bytes) // 2, self.weight_bytes + spare_memory())

    def _weights_region(self) -> Region:
        size = self.weight_bytes + self._constants.data.nbytes
        return Region(self.driver, self._gpu.index, size, size, shareable=True)

    def _upload(self) -> tuple[dict[str, bytes], list[int]]:
        driver = self.driver
        gpu = self._gpu
        driver.enter(gpu.index)
        region = self._weights_region()
        region.grow(1)

        def packed(matrix: Matrix) -> Any:
            layout = layout_for(matrix)
            slabs = -(-matrix.columns // SLAB)
            return np.concatenate([layout.pack(blocks, slabs) for _, blocks in stored(matrix).pieces(ROW_MULTIPLE)])

        def copy(offset: int, data: Any) -> None:
            driver.enter(gpu.index)
            driver.MemcpyHtoD(region.address + offset, data.ctypes.data, data.nbytes)

        copy(self.weight_bytes, self._constants.data)
        with ThreadPoolExecutor(min(4, self._threads)) as pool:
            list(pool.map(lambda matrix: copy(self._offsets[matrix], packed(matrix)), self._offsets))
        driver.CtxSynchronize()

        def machine_code(launch: KernelLaunch) -> bytes:
            identity = f"cuda {gpu.capability} {gpu.driver} {launch.kernel.identity}"
            return cached(
                self._kernel_cache,
                identity,
                lambda: driver.assemble(ptx(launch.kernel, gpu.capability, launch.threads)),
            )

        launches = {launch.kernel.symbol: launch for lowered in self._lower(0, 0, 0, 0) for launch in lowered.launches}
        return {symbol: machine_code(launch) for symbol, launch in launches.items()}, [region.share()]

    def _lower(self, weights: int, frame: int, scratch: int, cache: int) -> list[CudaLowering]:
        def address(table: Matrix | Vector | Rotary | None) -> int:
            if isinstance(table, Matrix):
                return weights + self._offsets[table]
            return weights + self.weight_bytes + self._constants.offset(table)

        return [CudaLowering(self.plan, tokens, GpuAddresses(address, frame, scratch, cache)) for tokens in (1, CHUNK)]

    def load(self, context: int, arena: Arena) -> None:
        """Upload the weights and compile the kernels. A fork does it, so this process gets no CUDA context."""
        self._context = context
        self._arena = arena
        self._constants = self.plan.constants(context)
        self._scratch_bytes = max(lowered.scratch_bytes for lowered in self._lower(0, 0, 0, 0))
        self._machine_code, self.descriptors = in_a_fork(self._upload, dict[str, bytes])

    def _pinned(self, count: int, element: Any) -> Any:
        return np.ctypeslib.as_array((element * count).from_address(int(self.driver.MemAllocHost(4 * count))))

    def attach(self) -> None:
        """Make this process's context, cache and working memory, and record the graph for one token."""
        driver = self.driver
        driver.enter(self._gpu.index)
        weights = self._weights_region()
        weights.borrow(self.descriptors[0])
        self._cache = Region(driver, self._gpu.index, self._cache_bytes(self._context), self._block_bytes)
        self._frame = self._pinned(FRAME_IDS + CHUNK, ctypes.c_int32)
        self.logits = self._pinned(self.plan.logits.width, ctypes.c_float)[None]
        self._device_frame = int(driver.MemAlloc(self._frame.nbytes))
        scratch = int(driver.MemAlloc(self._scratch_bytes))
        self.token, self._prompt = self._lower(weights.address, self._device_frame, scratch, self._cache.address)
        code = self._machine_code
        self._functions = {
            name: driver.ModuleGetFunction(driver.ModuleLoadData(code[name]), name.encode()) for name in code
        }
        self.stream = driver.StreamCreate(0)
        self._calls: dict[KernelLaunch, tuple[Any, ...]] = {}
        self._events = [driver.EventCreate(driver.api.CUevent_flags.CU_EVENT_DISABLE_TIMING) for _ in range(2)]
        self._graph = self.record(lambda: self._enqueue(self.token, 1, lambda: None, logits=True))

    def record(self, enqueue: Callable[[], None]) -> Any:
        """What `enqueue` puts on the stream as a graph, which one call launches."""
        self.driver.StreamBeginCapture(self.stream, self.driver.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        enqueue()
        return self.driver.GraphInstantiate(self.driver.StreamEndCapture(self.stream), 0)

    def _prepare_call(self, launch: KernelLaunch) -> tuple[Any, ...]:
        api = self.driver.api
        words = np.zeros(PARAMETERS, np.int64)
        words[: len(launch.arguments)] = launch.arguments
        config = api.CUlaunchConfig()
        config.gridDimX = launch.blocks
        config.gridDimZ = 1
        config.hStream = self.stream
        config.blockDimX = launch.threads
        config.blockDimY = 1
        config.blockDimZ = 1
        if self._gpu.capability >= OVERLAPS:
            overlap = api.CUlaunchAttribute()
            overlap.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs = [overlap]
            config.numAttrs = 1
        pointers = words.ctypes.data + 8 * np.arange(PARAMETERS)
        return config, self._functions[launch.kernel.symbol], pointers.ctypes.data, (words, pointers)

    def launch(self, launches: Sequence[KernelLaunch], tokens: int) -> None:
        """Queue launches for a pass of `tokens` tokens, without waiting for them."""
        for launch in launches:
            if launch not in self._calls:
                self._calls[launch] = self._prepare_call(launch)
            config, function, parameters, _ = self._calls[launch]
            config.gridDimY = -(-tokens // launch.span) if launch.span else 1
            self.driver.LaunchKernelEx(config, function, parameters, 0)

    def _enqueue(self, lowered: CudaLowering, tokens: int, after_batch: Callable[[], None], *, logits: bool) -> None:
        self.driver.MemcpyHtoDAsync(self._device_frame, self._frame.ctypes.data, 4 * (FRAME_IDS + tokens), self.stream)
        launches = lowered.launches[: None if logits else lowered.body_launches]
        for first in range(0, len(launches), _BATCH):
            self.launch(launches[first : first + _BATCH], tokens)
            after_batch()
        if logits:
            self.driver.MemcpyDtoHAsync(self.logits.ctypes.data, lowered.logits, self.logits.nbytes, self.stream)

    def _await(self, kind: str, handle: object, pace: Pace) -> None:
        """Wait for a Stream or an Event."""
        api = self.driver.api
        waited = 0.0
        polled_at = time.monotonic()
        query = getattr(api, f"cu{kind}Query")
        while query(handle)[0] == api.CUresult.CUDA_ERROR_NOT_READY:
            now = time.monotonic()
            waited += min(now - polled_at, _LONGEST_POLL_SECONDS)
            polled_at = now
            if waited > _WAIT_SECONDS:
                raise SessionFault(f"the GPU hung: it finished nothing for {_WAIT_SECONDS:g} s", kind="gpu")
            if waited > _SPIN_SECONDS:
                pace()
                time.sleep(0.0001)
        getattr(self.driver, f"{kind}Query")(handle)  # this raises if the work failed

    def _await_earlier_batch(self, pace: Pace) -> None:
        self.driver.EventRecord(self._events[0], self.stream)
        self._events.reverse()
        self._await("Event", self._events[0], pace)
        pace()

    def _cache_bytes(self, positions: int) -> int:
        return cache_blocks(positions) * self._block_bytes

    def _grow_cache(self, size: int) -> None:
        """New memory may hold an earlier caller's cache, which `download` would put in a block's unused positions."""
        cache = self._cache
        before = cache.size
        cache.grow(size)
        if cache.size > before:
            self.driver.MemsetD8Async(cache.address + before, 0, cache.size - before, self.stream)

    def run(self, members: Sequence[Member], pace: Pace, given: Vector | None = None) -> None:
        """Run one sequence's rows, and wait for the GPU to finish."""
        ((tokens, start, _, outputs, _),) = members
        pace()
        self._await("Stream", self.stream, pace)  # an abandoned pass may not have read its frame yet
        self._grow_cache(self._cache_bytes(start + len(tokens)))
        self._frame[: FRAME_IDS + len(tokens)] = len(tokens), start, *tokens
        if len(tokens) == 1:
            self.driver.GraphLaunch(self._graph, self.stream)
        else:
            self._enqueue(self._prompt, len(tokens), lambda: self._await_earlier_batch(pace), logits=outputs > 0)
        self._await("Stream", self.stream, pace)

    @property
    def hidden(self) -> Vector:
        """Only a drafter reads them, and the GPU runs none."""
        raise NotImplementedError

    def replay(self, member: Member, pace: Pace) -> None:
        """No model that the GPU runs has a recurrent state."""

    def upload(self, blocks: Sequence[int]) -> None:
        """Make the cache a copy of just these blocks of the arena."""
        self._cache.shrink(0)
        self._grow_cache(len(blocks) * self._block_bytes)
        self.driver.CtxSynchronize()  # that, or an abandoned pass, may still be writing to it
        for index, block in enumerate(blocks):
            source = self._arena.address(Kind.BLOCK, block)
            self.driver.MemcpyHtoD(self._cache.address + index * self._block_bytes, source, self._block_bytes)
        self.driver.CtxSynchronize()  # a copy from pageable memory returns before it has reached the device

    def download(self, index: int, block: int) -> None:
        """Copy the cache's block at `index` to a block of the arena."""
        target = self._arena.address(Kind.BLOCK, block)
        self.driver.MemcpyDtoH(target, self._cache.address + index * self._block_bytes, self._block_bytes)

    def release_scratch(self) -> None:
        """Working memory is kept, since graphs hold its address."""
