"""What can run out under load. Each function returns a notice, or nothing. They only read, and block."""

import os
import re
from collections import Counter
from contextlib import suppress

from containerboot.base import sockets, sysctls
from containerboot.base.host import is_in_pod

NEARLY = 0.9
FULL_TABLE = 0.98  # The kernel makes room by dropping flows, so the count hovers below its limit.
_TIME_WAIT = "06"
FEWEST_FLOWS_FOR_NAT = 10_000  # With fewer, a failed insert is a race between two packets.


def why_no_ports() -> str:
    """A connection to one address and port needs a local port of its own, also for a minute after its end."""
    ports = sysctls.local_ports()
    are_reused = sysctls.read(sysctls.PORT_REUSE) == "1"
    used = Counter(
        remote
        for local, remote, state in sockets.tcp_sockets()
        if int(local[-4:], 16) in ports and not (are_reused and state == _TIME_WAIT)
    )
    if max(used.values(), default=0) < NEARLY * len(ports):
        return ""
    where = "the Pod's securityContext.sysctls" if is_in_pod() else "`sysctls:` in Compose"
    reuse = "" if are_reused else f", or set {sysctls.PORT_REUSE}=1,"
    return (
        f"Requests fail for lack of local ports: connections to one backend hold nearly all {len(ports):,}. Widen"
        f" net.ipv4.ip_local_port_range{reuse} under {where}; or add replicas."
    )


def why_no_descriptors(pid: int) -> str:
    limit = re.search(r"Max open files +(\d+)", _read(f"/proc/{pid}/limits"))
    with suppress(OSError):
        directory = f"/proc/{pid}/fd"
        count = os.stat(directory).st_size or len(os.listdir(directory))  # Linux gives the size from 6.2.
        if limit and count >= NEARLY * int(limit[1]):
            return (
                f"tailscaled has nearly all of the {int(limit[1]):,} files open that it may, and refuses connections at"
                " that limit. Raise the container's limit on open files (nofile)."
            )
    return ""


def why_flows_fail(*, has_failed_inserts: bool) -> str:
    count, most = (int(sysctls.read(f"net.netfilter.nf_conntrack_{each}") or 0) for each in ("count", "max"))
    if most and count >= FULL_TABLE * most:
        return (
            f"The kernel's table of connections is full, at {most:,}, so new ones are dropped. Raise"
            " net.netfilter.nf_conntrack_max on the host."
        )
    if has_failed_inserts:
        return (
            "New connections are dropped, since this node's address has no port left to translate them to: it has"
            " about 64,000 for each address and port of a backend. Add replicas, or give the backend more addresses."
        )
    return ""


def _read(path: str) -> str:
    with suppress(OSError), open(path) as file:
        return file.read()
    return ""
