"""Looking at real processes."""

import ctypes
import os
import time

import anyio
import psutil
import pytest

_PIDFD_GETFD = 438


async def eventually(condition, seconds=10):
    with anyio.fail_after(seconds):
        while not condition():
            await anyio.sleep(0.005)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def cpu_seconds(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


def descriptors(pid):
    return {int(name): os.readlink(f"/proc/{pid}/fd/{name}") for name in os.listdir(f"/proc/{pid}/fd")}


def babble(pid, data):
    """Write to the host through an actor's own socket."""
    (number,) = (number for number, target in descriptors(pid).items() if target.startswith("socket:"))
    handle = os.pidfd_open(pid)
    copy = ctypes.CDLL(None).syscall(_PIDFD_GETFD, handle, number, 0)
    os.close(handle)
    if copy < 0:
        pytest.skip("this system does not let a test borrow a child's descriptor")
    os.write(copy, data)
    os.close(copy)
