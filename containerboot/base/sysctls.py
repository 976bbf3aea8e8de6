"""The sysctls of the container's network, and what /proc shows of that network."""

import os
import re
from contextlib import suppress

from containerboot.base.errors import Refused
from containerboot.base.host import is_in_pod

FORWARDING = {4: "net.ipv4.ip_forward", 6: "net.ipv6.conf.all.forwarding"}
PORT_REUSE = "net.ipv4.tcp_tw_reuse"
_RTF_REJECT = 0x200
_RTF_ADDRCONF = 0x40000
_CONTAINER_LINKS = r"(docker|podman|cni)[0-9]+|br-[0-9a-f]{12}|cilium_host|cali[0-9a-f]{11}"


def _sysctl_path(name: str) -> str:
    return f"/proc/sys/{name.replace('.', '/')}"


def read(name: str) -> str | None:
    try:
        with open(_sysctl_path(name)) as file:
            return file.read().strip()
    except OSError:
        return None


def write(name: str, value: str) -> None:
    with open(_sysctl_path(name), "w") as file:
        file.write(value)


def local_ports() -> range:
    """Return the ports that the kernel gives to sockets that name none."""
    first, last = map(int, (read("net.ipv4.ip_local_port_range") or "32768 60999").split())
    return range(first, last + 1)


def has_link(name: str) -> bool:
    return os.path.isdir(f"/proc/sys/net/ipv4/conf/{name}")


def why_no_ipv6() -> str:
    """Return why IPv6 cannot be used here, or nothing if it can."""
    if not os.path.isdir("/proc/sys/net/ipv6"):
        return "the kernel has no IPv6"
    switches = ("net.ipv6.conf.all.disable_ipv6", "net.ipv6.conf.all.disable_policy")
    return next((f"IPv6 is off here ({name} is 1)" for name in switches if read(name) == "1"), "")


def ipv6_default_routes() -> list[bool]:
    """Return for each default route whether a router advertised it. A kernel that forwards ignores those."""
    try:
        with open("/proc/net/ipv6_route") as routes:
            flags = [int(words[8], 16) for words in map(str.split, routes) if words[1] == "00"]
    except OSError:
        return []
    return [bool(each & _RTF_ADDRCONF) for each in flags if not each & _RTF_REJECT]


def check_forwarding(family: int) -> bool:
    """Return whether the family's forwarding is on. Raises Refused if it is off and we cannot turn it on."""
    name = FORWARDING[family]
    if read(name) == "1":
        return True
    if not os.access(_sysctl_path(name), os.W_OK):
        raise Refused(_forwarding_refusal(name))
    return False


def _forwarding_refusal(name: str) -> str:
    compose = "" if is_in_pod() else "under `sysctls:` in Compose, or "
    return (
        f"{name} is not 1, and this container may not change it. Set it {compose}with a privileged init container"
        " in Kubernetes, or make this container privileged."
    )


def enable_forwarding(family: int) -> None:
    # Read first: /proc/sys is often read-only but already right.
    if check_forwarding(family):
        return
    try:
        write(FORWARDING[family], "1")
    except OSError:
        raise Refused(_forwarding_refusal(FORWARDING[family])) from None


def is_hosts_network() -> bool:
    """Return whether this network is plainly a host's own: the machine's first, or one with containers' bridges."""
    if read("net.core.netdev_max_backlog") is not None:  # Linux shows this only in the first.
        return True
    with suppress(OSError):
        return any(re.fullmatch(_CONTAINER_LINKS, link) for link in os.listdir("/proc/sys/net/ipv4/conf"))
    return False


def may_lack_ports() -> bool:
    """Return whether this network has nearly as many TCP sockets as it has local ports."""
    count = 0
    for name in ("sockstat", "sockstat6"):
        with suppress(OSError), open(f"/proc/net/{name}") as totals:
            count += sum(map(int, re.findall(r"(?m)(?:^TCP6?: inuse| tw) (\d+)", totals.read())))
    return count >= 0.9 * len(local_ports())
