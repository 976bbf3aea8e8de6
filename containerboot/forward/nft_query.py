"""Questions to nftables over netlink, which spare most starts and audits a run of `nft`.

They are written by hand, since even one part of pyroute2 adds 2 MiB.
"""

import os
import socket
import struct
from contextlib import suppress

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


def nft_generation() -> bytes:
    """Return a number that rises with every change to any table, or nothing if nftables does not answer."""
    return _ask(_GET_GENERATION, 0, b"", _GENERATION)[8:12]


def has_no_table() -> bool:
    """Return whether nftables is known to hold no table. Running `nft` to see that would load 2 MiB of libraries."""
    return bool(_ask(_GET_TABLE, 0, b"", _DONE, _DUMP))


def has_inet_table(name: str) -> bool:
    encoded = os.fsencode(name)[:255] + b"\0"
    attribute = struct.pack("HH", 4 + len(encoded), _TABLE_NAME) + encoded + bytes(-len(encoded) % 4)
    return bool(_ask(_GET_TABLE, _INET, attribute, _TABLE))


def _ask(question: int, family: int, attributes: bytes, expected: int, flags: int = _REQUEST) -> bytes:
    """Return the body of nftables' answer, or nothing for an error."""
    with suppress(OSError), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as netlink:
        netlink.settimeout(1)
        netlink.send(struct.pack("IHHIIB3x", 20 + len(attributes), question, flags, 0, 0, family) + attributes)
        answer = netlink.recv(1024)
        return answer[16:] if struct.unpack_from("4xH", answer) == (expected,) else b""
    return b""
