"""A container's cgroups, below our own. They need cgroup v1."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.waiting import eventually


def _below_own(controller, name):
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    (own,) = (path for _, controllers, path in lines if controller in controllers.split(","))
    return Path(f"/sys/fs/cgroup/{controller}{own}/{name}")


class Cgroup:
    """Its limits are set on a parent, as those of a whole Pod are."""

    def __init__(self, lab, *, mib=None, cores=None):
        name = f"containerboot-lab-{os.getpid()}-{lab.world.number()}/container"
        self._paths = {each: _below_own(each, name) for each in ("memory", *(["cpu"] if cores else []))}
        for path in self._paths.values():
            path.mkdir(parents=True)
        self.path = self._paths["memory"]
        if mib:
            (self.path.parent / "memory.limit_in_bytes").write_text(str(mib * 2**20))
        if cores:
            (self._paths["cpu"].parent / "cpu.cfs_quota_us").write_text(str(round(cores * 100_000)))
        joining = "".join(f"echo 0 >{path}/cgroup.procs; " for path in self._paths.values())
        self.enter = ["sh", "-c", f'{joining}exec "$@"', "sh"]  # Begins a command line.

    @property
    def peak_mib(self):
        return int((self.path / "memory.max_usage_in_bytes").read_text()) / 2**20

    @property
    def kills(self):
        return int((self.path / "memory.oom_control").read_text().rpartition("oom_kill ")[2])

    def processes(self):
        for pid in (self.path / "cgroup.procs").read_text().split():
            with suppress(psutil.NoSuchProcess):
                yield psutil.Process(int(pid))

    def cpu_seconds(self):
        """Of the processes that still run, and their children."""
        total = 0
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
        return total

    def close(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for path in self._paths.values():
            eventually(lambda path=path: path.rmdir() is None)
            path.parent.rmdir()
