"""Counting routing rules over netlink. It is written by hand: with pyroute2, each audit would start a second Python."""

import socket
import struct
from collections.abc import Iterable

from containerboot.base.errors import raise_if_shortage

_GET_RULE = 34
_NEW_RULE = 32
_DUMP = 0x301
_PRIORITY = 6


def count_routing_rules(priorities: Iterable[int]) -> int:
    """Return how many rules of both families have one of these priorities."""
    signs = [struct.pack("HHI", 8, _PRIORITY, each) for each in priorities]
    count = 0
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
            netlink.settimeout(1)
            netlink.send(struct.pack("IHHII12x", 28, _GET_RULE, _DUMP, 0, 0))
            while True:
                messages = netlink.recv(1 << 16)
                while messages:
                    length, kind = struct.unpack_from("IH", messages)
                    if kind != _NEW_RULE:  # The end, or an error.
                        return count
                    count += any(sign in messages[:length] for sign in signs)
                    messages = messages[length:]
    except OSError as error:
        raise_if_shortage(error)
        return 0
