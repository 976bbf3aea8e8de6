"""What an entrypoint uses: all of its processes and their children, but not tailscaled."""

import array
import mmap
import re
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.lab.traffic import Repeating

_PRESENT, _FRAME = 1 << 63, (1 << 55) - 1


def _counted(container):
    daemon = container.daemon
    excluded = {daemon, *daemon.children(recursive=True)}
    return [process for process in container.processes() if process not in excluded]


def lasting_descriptors(container, seconds=3):
    """What the supervisor has open throughout, without the copy of the config that the running tailscaled reads."""
    directory, daemon_argv = Path(f"/proc/{container.supervisor.pid}/fd"), container.daemon.cmdline()

    def snapshot():
        found = set()
        for link in directory.iterdir():
            with suppress(FileNotFoundError):
                if not any(word.endswith(f"/fd/{link.name}") for word in daemon_argv):
                    found.add((link.name, str(link.readlink())))
        return found

    first = snapshot()
    time.sleep(seconds)
    return sorted(target for _, target in first & snapshot())


def cpu_seconds(container):
    total = 0.0
    for process in _counted(container):
        with suppress(psutil.NoSuchProcess, OSError):
            times = process.cpu_times()
            cpu_clock = (~process.pid << 3) | 2  # What clock_getcpuclockid(3) returns.
            total += time.clock_gettime(cpu_clock) + times.children_user + times.children_system
    return total


def memory_mib(container):
    return _distinct_mib(_counted(container))


@contextmanager
def entrypoints_peak(cgroup):
    """Gives a list that ends up holding the peak of all in the cgroup but tailscaled, its children and its CLI.

    It is the largest of samples taken every few milliseconds, or the kernel's high-water mark for one process if that
    is larger.
    """

    def sample():
        processes, marks = [], []
        for process in cgroup.processes():
            with suppress(psutil.Error, OSError, AttributeError, TypeError):
                if not any(each.name().startswith("tailscale") for each in (process, process.parent())):
                    marks.append(int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]))
                    processes.append(process)
        return max(_distinct_mib(processes), max(marks, default=0) / 1024)

    peak = []
    with Repeating(sample, 0.005) as samples:
        yield peak
    peak.append(max(samples.results))


def _distinct_mib(processes):
    """Distinct physical pages, so a page that several processes share counts once."""
    frames = set()
    for process in processes:
        with suppress(OSError), open(f"/proc/{process.pid}/pagemap", "rb", buffering=0) as pagemap:
            for start, end in _resident_ranges(process.pid):
                pagemap.seek(start // mmap.PAGESIZE * 8)
                entries = array.array("Q", pagemap.read((end - start) // mmap.PAGESIZE * 8))
                frames.update(entry & _FRAME for entry in entries if entry & _PRESENT)
    return len(frames) * mmap.PAGESIZE / 2**20


def _resident_ranges(pid):
    span = None
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        first, second, *_ = line.split()
        if not first.endswith(":"):
            span = tuple(int(address, 16) for address in first.split("-"))
        elif first == "Rss:" and second != "0":
            yield span
