"""Counting routing rules over netlink. It is written by hand: with pyroute2, each audit would start a second Python."""

import struct
from collections.abc import Iterable

from containerboot.base.errors import raise_if_shortage
from containerboot.forward.netlink import ALL, ROUTING, exchange, unpack

_GET_RULE = 34
_HEAD_BYTES = 12
_PRIORITY = 6


def count_routing_rules(priorities: Iterable[int]) -> int:
    """Return how many rules of both families have one of these priorities."""
    wanted = {struct.pack("I", each) for each in priorities}
    try:
        rules = exchange(ROUTING, _GET_RULE, ALL, bytes(_HEAD_BYTES))
        return sum(unpack(rule[_HEAD_BYTES:]).get(_PRIORITY) in wanted for rule in rules)
    except OSError as error:
        raise_if_shortage(error)
        return 0
