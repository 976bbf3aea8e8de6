"""What an entrypoint uses: all of its processes and their children, but not tailscaled."""

import array
import mmap
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.waiting import eventually

_PRESENT, _FRAME = 1 << 63, (1 << 55) - 1


def _counted(container):
    daemon = container.daemon
    excluded = {daemon, *daemon.children(recursive=True)}
    return [process for process in container.processes() if process not in excluded]


def has_helper(container):
    with suppress(psutil.NoSuchProcess):
        return any("-m" in process.cmdline() for process in _counted(container))
    return True


def await_rest(container):
    """Until our helper processes have ended."""
    eventually(lambda: not has_helper(container), 60, 0.25)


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
    """Distinct physical pages, so a page that several processes share counts once."""
    frames = set()
    for process in _counted(container):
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
