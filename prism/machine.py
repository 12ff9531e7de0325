"""How many cores and how much memory this process can really have."""

import ctypes
import math
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_SPARED = 0.8  # of what is free; the rest is for the processes themselves and for the host


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """The cgroup folders, of either version, whose limits bind this process."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))


def _numbers(*files: Path) -> list[int]:
    """The numbers in the files, or none if one is missing or says `max`."""
    try:
        return [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []


def _fast_enough(root: Path, cpus: Iterable[int]) -> int | None:
    """How many of these CPUs are worth using, if Linux knows their speeds.

    At worst each thread has an equal share of a step, and the team goes at the pace of its slowest core.
    """
    speeds = _numbers(*(root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity" for cpu in cpus))
    teams = enumerate(sorted(speeds, reverse=True), 1)
    return max(teams, key=math.prod)[0] if speeds else None


def _apple_performance_cores() -> int | None:
    """Apple's efficiency cores are several times slower than these, so by that rule they are never worth using."""
    name = b"hw.perflevel0.physicalcpu"
    count = ctypes.c_int32()
    size = ctypes.c_size_t(ctypes.sizeof(count))
    failed = ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0))
    return None if failed else count.value


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores, but for any that would slow the rest, and within this process's affinity and quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        allowed = os.sched_getaffinity(0)
        limits.append(_fast_enough(root, allowed) or len(allowed))
    elif sys.platform == "darwin":
        limits.append(_apple_performance_cores() or limits[0])
    for group in _groups("cpu", root):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if quota and quota[0] > 0:
            limits.append(max(1, quota[0] // quota[1]))
    return min(limits)


def _reclaimable(group: Path) -> int:
    with suppress(OSError):
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in ("active_file", "inactive_file"))
    return 0


def spare_memory(root: Path = Path("/")) -> int:
    """The bytes that weights and caches may take by default: most of what the machine and its cgroups have free."""
    free = [psutil.virtual_memory().available]
    for group in _groups("memory", root):
        for names in (("max", "current"), ("high", "current"), ("limit_in_bytes", "usage_in_bytes")):
            numbers = _numbers(*(group / f"memory.{name}" for name in names))
            if numbers:
                limit, used = numbers
                free.append(limit - used + _reclaimable(group))
    return max(0, int(min(free) * _SPARED))
