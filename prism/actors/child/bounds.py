"""Limit the time and memory of work that a model file or a caller's input drives."""

import resource
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

from prism.errors import ModelError

CPU_SECONDS = 5.0
MEMORY_BYTES = 512 << 20
TICK_SECONDS = 0.004


def limit_memory() -> None:
    """Let this process map `MEMORY_BYTES` more than it has, unless it is already held to less."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + MEMORY_BYTES
    if soft == resource.RLIM_INFINITY or limit < soft:
        with suppress(ValueError):  # the system has no such limit
            resource.setrlimit(resource.RLIMIT_AS, (limit, hard))


@contextmanager
def bounded(pace: Callable[[], object]) -> Iterator[None]:
    """Run a chat template under the limits, calling `pace` every few milliseconds so that it can be cancelled."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    ends = time.thread_time() + CPU_SECONDS

    def lift() -> None:
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)

    def tick(*_: object) -> None:
        try:
            if time.thread_time() > ends:
                raise ModelError(f"the model's chat template ran for more than {CPU_SECONDS:g} s")
            pace()
        except BaseException:
            lift()  # the error may land anywhere, even in the clean-up below
            raise
        signal.setitimer(signal.ITIMER_REAL, TICK_SECONDS)

    limit_memory()
    signal.signal(signal.SIGALRM, tick)
    signal.setitimer(signal.ITIMER_REAL, TICK_SECONDS)
    try:
        yield
    finally:
        lift()
