"""Fork the loader, so that the copy shares its weights and holds nothing else of it."""

import ctypes
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36


def fork(name: str, work: Callable[[], None], keep: Iterable[int]) -> int:
    """Run `work` in a child that has only the standard descriptors and those in `keep`."""
    pid = os.fork()
    if pid:
        return pid
    status = 1
    try:
        first = 3
        for descriptor in [*sorted(keep), max(map(int, os.listdir("/dev/fd"))) + 1]:
            os.closerange(first, descriptor)
            first = descriptor + 1
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)
            with suppress(OSError):
                Path("/proc/self/oom_score_adj").write_text("1000")
        work()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def adopt_orphans() -> None:
    """Become the parent of any process whose own parent dies first. In a container, nobody else may ever reap it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children() -> set[int]:
    """This thread's children, on systems that list them."""
    with suppress(OSError):
        return set(map(int, Path("/proc/thread-self/children").read_text().split()))
    return set()
