"""What this process may do, and what has started it.

tailscaled's launch waits for these, so they read /proc by hand: psutil takes 9 ms to import.
"""

import os
from contextlib import suppress

from containerboot.base.errors import Refused
from containerboot.base.host import is_in_pod

CHOWN = 0
NET_ADMIN = 12
NET_RAW = 13
MKNOD = 27
_SHELLS = (b"sh", b"ash", b"bash", b"dash", b"ksh", b"zsh")


def has_capability(bit: int) -> bool:
    return bool(_status_number("CapEff") >> bit & 1)


def has_seccomp_filter() -> bool:
    return bool(_status_number("Seccomp"))


def _status_number(name: str) -> int:
    with open("/proc/self/status") as status:
        return next((int(line.split()[1], 16) for line in status if line.startswith(f"{name}:")), 0)


def check_net_admin() -> None:
    if not has_capability(NET_ADMIN):
        where = "securityContext.capabilities" if is_in_pod() else "`cap_add:`"
        raise Refused(
            "TS_USERSPACE=false needs the NET_ADMIN capability, which this process lacks."
            f" Run as root and add it under {where}, or set TS_USERSPACE=true."
        )


def has_wrapper() -> bool:
    """Return whether a script runs beside us: a shell is our parent, or left a child behind when it became us."""

    def read(pid: int, name: str) -> bytes:
        with suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
        return b""

    own = os.getpid()
    parent = os.getppid()
    if os.path.basename(read(parent, "cmdline").partition(b"\0")[0]) in _SHELLS:
        return True
    started_as = 1 if parent == 1 and b"containerboot" in read(1, "cmdline") else own  # PID 1 forks at its start.
    return bool(set(map(int, read(started_as, f"task/{started_as}/children").split())) - {own})
