"""Listening sockets, and the questions about addresses, links and routes that a socket can put to the kernel."""

import errno
import fcntl
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress

from containerboot.base.addresses import Address, Endpoint, family, is_in_tailnet_range
from containerboot.base.errors import Refused, raise_if_shortage

BACKLOG = 1024
DAEMON_MARK = 0x80000
_SIOCGIFFLAGS = 0x8913
_SIOCGIFADDR = 0x8915
_IFREQ_BYTES = 40
_UP = 0x1
_LOOPBACK = 0x8
_RUNNING = 0x40
_UP_AND_POINT_TO_POINT = 0x11
_SO_ATTACH_FILTER = 26
_LISTENING = "0A"
_IP_MTU = 14
_IPV6_MTU = 24
# They are reserved for examples, so only a default route leads to them.
BY_DEFAULT_ROUTE = {4: Address("192.0.2.1"), 6: Address("2001:db8::1")}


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


def socket_table(name: str) -> Iterator[list[str]]:
    """Yield the words of each row of one of the kernel's tables, such as "tcp" or "udp6"."""
    with suppress(FileNotFoundError), open(f"/proc/net/{name}") as table:
        next(table, None)
        yield from map(str.split, table)


def tcp_sockets() -> Iterator[tuple[str, str, str]]:
    """Yield the local end, the remote end and the state of each TCP socket here, in hex as the kernel prints them."""
    for name in ("tcp", "tcp6"):
        yield from ((local, remote, state) for _, local, remote, state, *_ in socket_table(name))


def is_listened_on(port: int) -> bool:
    """Return whether a program here listens on this TCP port of every address, or of 127.0.0.1."""
    ends = f":{port:04X}", f"100007F:{port:04X}"
    return any(state == _LISTENING and local.lstrip("0") in ends for local, _, state in tcp_sockets())


def is_local(address: Address) -> bool:
    try:
        with socket.socket(socket_family(address), socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
    except OSError as error:
        raise_if_shortage(error)
        return False
    return True


def lacks_ipv4(link: str) -> bool:
    """Return whether the link is known to exist and to have no IPv4 address."""
    try:
        _ask_link(link, _SIOCGIFADDR)
    except OSError as error:
        return error.errno == errno.EADDRNOTAVAIL
    return False


def other_tunnels(own: str) -> list[str]:
    """Name the links that look like another tailscaled's: point-to-point, with a tailnet address or none yet."""
    found = []
    with suppress(OSError):
        for _, link in socket.if_nameindex():
            (flags,) = struct.unpack_from("H", _ask_link(link, _SIOCGIFFLAGS))
            if link != own and not link.startswith("cb-") and flags & _UP_AND_POINT_TO_POINT == _UP_AND_POINT_TO_POINT:
                is_tailnets = lacks_ipv4(link) or is_in_tailnet_range(_ask_link(link, _SIOCGIFADDR)[4:8])
                if is_tailnets:
                    found.append(link)
    return found


def is_running(link: str) -> bool:
    """Return whether a link is up and has a carrier, which a tunnel has only while some program holds it."""
    return bool(_link_flags(link) & _RUNNING)


def uplinks(tunnel: str) -> set[str]:
    """Name the links that are up and may lead out of this network."""
    links = (link for _, link in socket.if_nameindex() if link != tunnel and not link.startswith("cb-"))
    return {link for link in links if _link_flags(link) & (_UP | _LOOPBACK) == _UP}


def _link_flags(link: str) -> int:
    try:
        return int(struct.unpack_from("H", _ask_link(link, _SIOCGIFFLAGS))[0])
    except OSError as error:
        raise_if_shortage(error)
        return 0


def _ask_link(link: str, question: int) -> bytes:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        return fcntl.ioctl(probe, question, os.fsencode(link)[:_IFREQ_BYTES].ljust(_IFREQ_BYTES, b"\0"))[16:]


def mark_as_daemons(connection: socket.socket) -> None:
    """Give a socket the mark of tailscaled's own, which routes it around the tunnel. That takes NET_ADMIN."""
    with suppress(PermissionError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, DAEMON_MARK)


def attach_filter(connection: socket.socket, instructions: Sequence[tuple[int, int, int, int]]) -> None:
    """Have the kernel drop what a program in classic BPF does not keep for this socket."""
    from array import array

    code = array("B", b"".join(struct.pack("HBBI", *each) for each in instructions))
    program = struct.pack("HP", len(instructions), code.buffer_info()[0])
    connection.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)


def source_towards(address: Address, *, as_daemon: bool = False) -> str:
    """Return the address that the kernel would send from, or nothing if it has no route. No packet is sent."""
    try:
        with socket.socket(socket_family(address), socket.SOCK_DGRAM) as probe:
            if as_daemon:
                mark_as_daemons(probe)
            probe.connect((address, 9))
            return str(probe.getsockname()[0])
    except OSError as error:
        raise_if_shortage(error)
        return ""


def path_mtu(address: Address) -> int | None:
    """Return the MTU of tailscaled's route to this address, or None if it has none. No packet is sent."""
    option = (socket.IPPROTO_IPV6, _IPV6_MTU) if family(address) == 6 else (socket.IPPROTO_IP, _IP_MTU)
    with suppress(OSError), socket.socket(socket_family(address), socket.SOCK_DGRAM) as probe:
        mark_as_daemons(probe)
        probe.connect((address, 9))
        return probe.getsockopt(*option)
    return None


def is_reachable(endpoint: Endpoint, timeout_seconds: float) -> bool:
    """Return whether a TCP connection opens in time. `endpoint` has an address, so no name is looked up."""
    try:
        with socket.socket(socket_family(endpoint.host)) as probe:
            probe.settimeout(timeout_seconds)
            return probe.connect_ex(endpoint) == 0
    except OSError:
        return False
