"""Listening sockets. They are bound before anything starts, so that a port in use changes nothing."""

import errno
import fcntl
import os
import socket

from containerboot.base.addresses import Address, Endpoint, family
from containerboot.base.errors import Refused

BACKLOG = 1024
_SIOCGIFADDR, _IFREQ_BYTES = 0x8915, 40


def socket_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if family(host) == 6 else socket.AF_INET


def listen_tcp(endpoint: Endpoint) -> socket.socket:
    # Go reads both wildcards as "every address of both families".
    everywhere = endpoint.host in ("::", "0.0.0.0")
    dual = everywhere and socket.has_dualstack_ipv6()
    host = ("::" if dual else "0.0.0.0") if everywhere else endpoint.host
    try:
        return socket.create_server(
            (host, endpoint.port), family=socket_family(host), backlog=BACKLOG, dualstack_ipv6=dual
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise Refused(f"{_holder(endpoint.port)} already listens on that port. Choose another port.") from None
        if error.errno == errno.EADDRNOTAVAIL:
            raise Refused(f"this container does not have that address. Write [::]:{endpoint.port}.") from None
        raise Refused(f"{os.strerror(error.errno or 0)}. Choose another address, or a port above 1023.") from None


def _holder(port: int) -> str:
    import psutil

    try:
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr[1:] == (port,) and connection.pid:
                return f"{psutil.Process(connection.pid).name()} (pid {connection.pid})"
    except (psutil.Error, OSError):
        pass
    return "a process outside this container"


def listen_private(path: str) -> socket.socket:
    """Listen on a Unix socket that only our own user can reach."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        if os.path.lexists(path):
            os.unlink(path)
        os.fchmod(listener.fileno(), 0o600)  # Not afterwards by path, which some shared folders refuse for a socket.
        listener.bind(path)
        listener.listen()
    except OSError as error:
        listener.close()
        raise Refused(f"{path} cannot be made: {error.strerror or error}") from None
    return listener


def accepts_connections(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            return probe.connect_ex(path) == 0
        except OSError:  # The path is too long.
            return False


def is_local(address: Address) -> bool:
    try:
        with socket.socket(socket_family(address), socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True


def lacks_ipv4(link: str) -> bool:
    """Return whether the link is known to exist and to have no IPv4 address."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            fcntl.ioctl(probe, _SIOCGIFADDR, os.fsencode(link)[:_IFREQ_BYTES].ljust(_IFREQ_BYTES, b"\0"))
    except OSError as error:
        return error.errno == errno.EADDRNOTAVAIL
    return False


def source_towards(address: Address) -> str:
    """Return the address that the kernel would send from, or nothing if it has no route. No packet is sent."""
    try:
        with socket.socket(socket_family(address), socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))
            return str(probe.getsockname()[0])
    except OSError:
        return ""


def is_reachable(endpoint: Endpoint, timeout_seconds: float) -> bool:
    """Return whether a TCP connection opens in time. `endpoint` has an address, so no name is looked up."""
    try:
        with socket.socket(socket_family(endpoint.host)) as probe:
            probe.settimeout(timeout_seconds)
            return probe.connect_ex(endpoint) == 0
    except OSError:
        return False
