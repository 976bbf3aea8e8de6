"""Small questions to netfilter over netlink. Those to nftables spare most starts and audits a run of `nft`.

They are written by hand, since even one part of pyroute2 adds 2 MiB.
"""

import os
import socket
import struct
from contextlib import suppress

from containerboot.base.addresses import Endpoint
from containerboot.base.sockets import socket_family

_NETLINK_NETFILTER = 12
_INET = 1
_TABLE_NAME = 1
_REQUEST = 1
_DUMP = 0x301
_DONE = 3
_GET_TABLE = 0xA01
_TABLE = 0xA00
_GET_GENERATION = 0xA10
_GENERATION = 0xA0F
_GET_FLOW = 0x101
_FLOW = 0x100
_NESTED = 0x8000
_ORIGINAL, _REPLY = 1, 2
_ADDRESSES, _PROTOCOL = 1, 2
_NUMBER, _SOURCE_PORT, _PORT = 1, 2, 3


def nft_generation() -> bytes:
    """Return a number that rises with every change to any table, or nothing if nftables does not answer."""
    return _ask(_GET_GENERATION, 0, b"", _GENERATION)[8:12]


def has_no_table() -> bool:
    """Return whether nftables is known to hold no table. Running `nft` to see that would load 2 MiB of libraries."""
    return bool(_ask(_GET_TABLE, 0, b"", _DONE, _DUMP))


def has_inet_table(name: str) -> bool:
    return bool(_ask(_GET_TABLE, _INET, _pack({_TABLE_NAME: os.fsencode(name)[:255] + b"\0"}), _TABLE))


def original_destination(protocol: str, server: Endpoint, client: Endpoint) -> Endpoint | None:
    """Return where a client has sent to, before a rule led its flow to `server`."""
    kind = socket_family(server.host)
    source, destination = (1, 2) if kind == socket.AF_INET else (3, 4)
    addresses = {source: socket.inet_pton(kind, server.host), destination: socket.inet_pton(kind, client.host)}
    number = socket.IPPROTO_TCP if protocol == "tcp" else socket.IPPROTO_UDP
    ports = {_NUMBER: bytes([number]), _SOURCE_PORT: server.port.to_bytes(2), _PORT: client.port.to_bytes(2)}
    reply = _pack({_NESTED | _ADDRESSES: _pack(addresses), _NESTED | _PROTOCOL: _pack(ports)})
    if not (flow := _ask(_GET_FLOW, kind, _pack({_NESTED | _REPLY: reply}), _FLOW)):
        return None
    original = _unpack(_unpack(flow[4:])[_ORIGINAL])
    host = socket.inet_ntop(kind, _unpack(original[_ADDRESSES])[destination])
    return Endpoint(host, int.from_bytes(_unpack(original[_PROTOCOL])[_PORT]))


def _pack(attributes: dict[int, bytes]) -> bytes:
    return b"".join(
        struct.pack("HH", 4 + len(data), kind) + data + bytes(-len(data) % 4) for kind, data in attributes.items()
    )


def _unpack(packed: bytes) -> dict[int, bytes]:
    attributes = {}
    while len(packed) >= 4:
        size, kind = struct.unpack_from("HH", packed)
        attributes[kind & ~_NESTED] = packed[4:size]
        packed = packed[size + -size % 4 :]
    return attributes


def _ask(question: int, family: int, attributes: bytes, expected: int, flags: int = _REQUEST) -> bytes:
    """Return the body of the kernel's answer, or nothing for an error."""
    with suppress(OSError), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as netlink:
        netlink.settimeout(1)
        netlink.send(struct.pack("IHHIIB3x", 20 + len(attributes), question, flags, 0, 0, family) + attributes)
        answer = netlink.recv(1024)
        return answer[16:] if struct.unpack_from("4xH", answer) == (expected,) else b""
    return b""
