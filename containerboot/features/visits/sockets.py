"""What this network's TCP connections have carried, as the kernel tells any user."""

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from containerboot.base.addresses import Endpoint
from containerboot.forward.netlink import ALL, exchange, subscribe, unpack

_SOCK_DIAG = 4
_BY_FAMILY = 20
_CLOSED_IPV4_AND_IPV6 = 0b101
_INFO = 2
_ESTABLISHED = 1 << 1
_HEAD_BYTES = 72
_COUNTERS = struct.Struct("120xQQ16xII")  # Of tcp_info.


class Connection(NamedTuple):
    cookie: bytes  # No other socket ever has it.
    remote: Endpoint
    was_accepted: bool
    has_asked: bool
    was_answered: bool
    turns: int  # About how often both ends have sent something.


def listen_for_closed() -> socket.socket:
    return subscribe(_SOCK_DIAG, _CLOSED_IPV4_AND_IPV6)


def open_connections() -> list[Connection]:
    """This blocks. A kernel that cannot tell raises OSError."""

    def of_family(kind: socket.AddressFamily) -> Iterator[bytes]:
        question = struct.pack("BBBxI48x", kind, socket.IPPROTO_TCP, _INFO, _ESTABLISHED)
        return exchange(_SOCK_DIAG, _BY_FAMILY, ALL, question)

    return [found for kind in (socket.AF_INET, socket.AF_INET6) for each in of_family(kind) if (found := parse(each))]


def parse(message: bytes) -> Connection | None:
    info = unpack(message[_HEAD_BYTES:]).get(_INFO, b"")
    if len(info) < _COUNTERS.size:
        return None
    bytes_acknowledged, bytes_received, segments_in, segments_out = _COUNTERS.unpack_from(info)
    address = socket.inet_ntop(message[0], message[24 : 28 if message[0] == socket.AF_INET else 40])
    remote = Endpoint(address, int.from_bytes(message[6:8]))
    # A SYN and a FIN each count as a byte.
    was_answered = bytes_received > 1
    turns = min(segments_in, segments_out)
    return Connection(message[44:52], remote, bytes_acknowledged > 0, segments_out > 0, was_answered, turns)
