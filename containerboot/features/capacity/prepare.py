"""What each launch of tailscaled needs so that traffic fits: the settings of its runtime, its buffers, and ports."""

import os
from contextlib import suppress

from containerboot.base import cgroups, log, sysctls
from containerboot.base.limits import MIB
from containerboot.base.own_process import has_seccomp_filter
from containerboot.features.capacity.plan import plan_receive_buffer, plan_runtime
from containerboot.settings.model import Settings

_HEAD_BYTES = 4096
_MOST_WAITING = "net.ipv4.tcp_max_tw_buckets"


def prepare_for_traffic(settings: Settings) -> dict[str, str]:
    """Return the variables for tailscaled. Limits may change, so each launch reads them."""
    if settings.serves:
        _reuse_ports()
    kernel_carries_all = not (settings.userspace or settings.serves) or _only_forwards(settings)
    if kernel_carries_all and not cgroups.count_memory_kills():  # After a kill, memory is worth more than CPU.
        return {}
    memory_bytes, cores = cgroups.read_limits()
    chosen = plan_runtime(memory_bytes, cores, os.environ, serves=settings.serves)
    if chosen:
        limits = [f"{memory_bytes // MIB} MiB"] if memory_bytes else []
        limits += [f"{cores:.2g} CPUs"] if cores else []
        within = f"limits of {' and '.join(limits)}" if limits else "no limits"
        log.info(f"With {within}, tailscaled gets {describe(chosen)}")
    return chosen


def choose_receive_buffer(settings: Settings) -> int | None:
    if not settings.serves or _only_forwards(settings):
        return None
    if has_seccomp_filter():  # A filter may kill the process that borrows a socket, and we cannot ask it first.
        return None
    return plan_receive_buffer(*cgroups.read_limits(), os.environ)


def describe(variables: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in variables.items())


def _reuse_ports() -> None:
    """tailscaled keeps only two idle connections to a backend, and each other one holds its port for a minute."""
    if sysctls.is_hosts_network():
        return
    half = len(sysctls.local_ports()) // 2
    with suppress(OSError):  # Mostly /proc/sys is read-only. A notice then says what to set, if it comes to that.
        if sysctls.read(sysctls.PORT_REUSE) != "1":
            sysctls.write(sysctls.PORT_REUSE, "1")
        if int(sysctls.read(_MOST_WAITING) or 0) > half:  # A port is used again only after a second.
            sysctls.write(_MOST_WAITING, str(half))


def _only_forwards(settings: Settings) -> bool:
    """Return whether this is a ProxyGroup's replica that has LoadBalancer Services and no Ingress, as of now."""
    if settings.userspace or not settings.ingress_path or settings.serve_rules or settings.serve_config_is_inline:
        return False
    return b"svc:" in _head(settings.ingress_path) and b"svc:" not in _head(settings.serve_config)


def _head(path: str) -> bytes:
    with suppress(OSError), open(path, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as file:
        return file.read(_HEAD_BYTES) or b""
    return b""
