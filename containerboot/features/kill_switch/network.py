"""What the kill switch must know of the container's network: links, sockets, and where the API server really is."""

import ipaddress
import os
import re
import socket
import sys
from collections.abc import Iterator, Set
from contextlib import ExitStack, suppress
from typing import NamedTuple

import psutil

from containerboot.base import sockets, sysctls
from containerboot.base.addresses import Address, Endpoint, family, maybe_address, parse_address
from containerboot.settings.model import sink_link

MOST_PORTS = 1000
API_SERVER_TRIES = 32  # Each finds one of a cluster's API servers at random.
_TCP_REPAIR = 19


class OwnAddress(NamedTuple):
    link: str
    address: Address
    subnet: str


class UdpSocket(NamedTuple):
    family: int
    port: int
    is_on_every_address: bool
    is_on_loopback: bool


def own_addresses(tunnel: str) -> Iterator[OwnAddress]:
    for link, addresses in psutil.net_if_addrs().items():
        if link in ("lo", tunnel, sink_link(tunnel)):
            continue
        for each in addresses:
            if each.family not in (socket.AF_INET, socket.AF_INET6) or not each.netmask:
                continue
            address = maybe_address(each.address)  # A link-local address has a zone, and needs no route.
            prefix_length = int(ipaddress.ip_address(each.netmask)).bit_count()
            if address and prefix_length:
                yield OwnAddress(link, address, str(ipaddress.ip_network((address, prefix_length), strict=False)))


def can_name_in_a_rule(link: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9_.-]+", link))


def udp_sockets() -> Iterator[UdpSocket]:
    for ip_version in (4, 6):
        for words in _socket_table("udp", ip_version):
            address, port = _endpoint(words[1])
            yield UdpSocket(ip_version, port, address in ("0.0.0.0", "::"), address.startswith(("127.", "::1")))


def open_client_ports() -> frozenset[int]:
    """Return the ports of the UDP sockets that may be a client's. Only their numbers tell them from a server's."""
    ephemeral = sysctls.local_ports()
    return frozenset(each.port for each in udp_sockets() if each.port in ephemeral and not each.is_on_loopback)


def as_port_ranges(ports: Set[int]) -> tuple[tuple[int, int], ...]:
    if len(ports) > MOST_PORTS:
        return ((min(ports), max(ports)),)
    return tuple((port, 0) for port in sorted(ports))


def real_addresses(server: Endpoint) -> frozenset[Address]:
    """Return where connections to a Service go. A cluster may choose that inside the Pod's sockets, as Cilium does."""
    first = _connect_in_silence(server, 1)
    return first | _connect_in_silence(server, API_SERVER_TRIES) if first - {server.host} else first


def _connect_in_silence(server: Endpoint, count: int) -> frozenset[Address]:
    with suppress(OSError), ExitStack() as stack:
        inodes = set()
        for _ in range(count):
            connection = stack.enter_context(socket.socket(sockets.socket_family(server.host)))
            connection.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, 1)  # Such a socket connects, and sends nothing.
            sockets.mark_as_daemons(connection)
            connection.connect(server)
            inodes.add(str(os.fstat(connection.fileno()).st_ino))
        # The cluster hides its choice from getpeername.
        table = _socket_table("tcp", family(server.host))
        return frozenset(parse_address(_endpoint(words[2]).host) for words in table if words[9] in inodes)
    return frozenset()


def _socket_table(protocol: str, ip_version: int) -> Iterator[list[str]]:
    return sockets.socket_table(f"{protocol}6" if ip_version == 6 else protocol)


def _endpoint(text: str) -> Endpoint:
    """Read an address of a table of sockets, which prints each four bytes as a number."""
    digits, _, port = text.partition(":")
    packed = b"".join(int(digits[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(digits), 8))
    return Endpoint(socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed), int(port, 16))
