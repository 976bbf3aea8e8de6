"""Questions to the kernel that cost no process, and so spare most starts and audits a run of a firewall program."""

import os
import socket
import struct
from contextlib import suppress

from containerboot.base import host
from containerboot.settings.model import DEFAULT_TUNNEL, Settings

_NETLINK_NETFILTER, _INET, _TABLE_NAME = 12, 1, 1
_GET_TABLE, _TABLE, _GET_GENERATION, _GENERATION = 0xA01, 0xA00, 0xA10, 0xA0F


def guard_table(tunnel: str) -> str:
    return "containerboot_guard" if tunnel == DEFAULT_TUNNEL else f"containerboot_guard-{tunnel}"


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


def may_be_guarded(settings: Settings) -> bool:
    """Whether an earlier run's kill switch could be in this network, and ours to remove."""
    if not host.has_capability(host.NET_ADMIN):
        return False
    if settings.userspace and host.has_link(settings.tunnel):
        return False  # It would be another node's.
    with suppress(OSError), open("/proc/net/ip_tables_names") as tables:
        if "mangle" in tables.read().split():
            return True
    name = os.fsencode(guard_table(settings.tunnel))[:255] + b"\0"
    attribute = struct.pack("HH", 4 + len(name), _TABLE_NAME) + name + bytes(-len(name) % 4)
    return bool(_ask(_GET_TABLE, _INET, attribute, _TABLE))
