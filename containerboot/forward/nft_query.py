"""Questions to the kernel that cost no process, and so spare most starts and audits a run of a firewall program."""

import socket
import struct
from contextlib import suppress

_NETLINK_NETFILTER, _INET, _TABLE_NAME = 12, 1, 1
_GET_TABLE, _TABLE, _GET_GENERATION, _GENERATION = 0xA01, 0xA00, 0xA10, 0xA0F


def _ask(question: int, family: int, attributes: bytes, expected: int) -> bytes:
    """The body of nftables' answer; nothing for an error."""
    with suppress(OSError), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as netlink:
        netlink.settimeout(1)
        netlink.send(struct.pack("IHHIIB3x", 20 + len(attributes), question, 1, 0, 0, family) + attributes)
        answer = netlink.recv(1024)
        return answer[20:] if struct.unpack_from("4xH", answer) == (expected,) else b""
    return b""


def nft_generation() -> bytes:
    """A number that every change to any table raises, or nothing."""
    return _ask(_GET_GENERATION, 0, b"", _GENERATION)[4:8]
