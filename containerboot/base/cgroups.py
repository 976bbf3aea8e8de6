"""The container's limits on memory and CPU, under cgroup v1 and v2. A parent's count, as far as they can be seen."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

_NO_LIMIT = 1 << 60  # v1 prints "none" as a number above this.


class Limits(NamedTuple):
    memory_bytes: int | None = None
    cores: float | None = None


def read_limits(proc: str = "/proc/self") -> Limits:
    memory = []
    for directory in _directories("memory", proc):
        # v1 also tells of parents that are out of sight.
        memory += _numbers(directory, "memory.stat", r"(?m)^hierarchical_memory_limit (\d+)")
        for name in ("memory.max", "memory.high"):
            memory += _numbers(directory, name)
    cores = []
    for directory in _directories("cpu", proc):
        pair = _numbers(directory, "cpu.max") or _numbers(directory, "cpu.cfs_quota_us") + _numbers(
            directory, "cpu.cfs_period_us"
        )
        if len(pair) == 2 and min(pair) > 0:
            cores.append(pair[0] / pair[1])
    return Limits(min((each for each in memory if each < _NO_LIMIT), default=None), min(cores, default=None))


def count_memory_kills(proc: str = "/proc/self") -> int:
    """Count this container's processes that the kernel has killed for lack of memory."""
    own = next(_directories("memory", proc), None)
    return (
        sum(sum(_numbers(own, name, r"oom_kill (\d+)")) for name in ("memory.events", "memory.oom_control"))
        if own
        else 0
    )


def _directories(controller: str, proc: str) -> Iterator[str]:
    """Yield our cgroup's directory, and then each parent's."""
    paths = {
        name: path
        for _, names, path in (line.split(":", 2) for line in _read(proc, "cgroup").splitlines())
        for name in names.split(",")
    }
    is_v1 = controller in paths
    for line in _read(proc, "mountinfo").splitlines():
        *_, kind, _, options = words = line.split()
        if kind == "cgroup" and controller in options.split(",") if is_v1 else kind == "cgroup2":
            root, mount_point = words[3:5]
            own = os.path.relpath(paths.get(controller if is_v1 else "", root), root)
            steps = [] if own == "." or own.startswith("..") else own.split("/")
            yield from (os.path.join(mount_point, *steps[:depth]) for depth in range(len(steps), -1, -1))
            return


def _numbers(directory: str, name: str, pattern: str = r"-?\d+") -> list[int]:
    return [*map(int, re.findall(pattern, _read(directory, name)))]


def _read(directory: str, name: str) -> str:
    with suppress(OSError), open(os.path.join(directory, name), errors="replace") as file:
        return file.read()
    return ""
