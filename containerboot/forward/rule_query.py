"""Reading routing rules over netlink. It is written by hand: with pyroute2, each audit would start a second Python."""

import struct
from collections.abc import Iterable, Iterator

from containerboot.base.errors import raise_if_shortage
from containerboot.forward.netlink import ALL, ROUTING, exchange, unpack

_GET_RULE = 34
_HEAD_BYTES = 12
_PRIORITY = 6


def list_routing_rules() -> Iterator[tuple[bytes, dict[int, bytes]]]:
    """Yield each rule of every family, in the kernel's own words and as its fields. An error is an OSError."""
    for body in exchange(ROUTING, _GET_RULE, ALL, bytes(_HEAD_BYTES)):
        yield body, unpack(body[_HEAD_BYTES:])


def count_routing_rules(priorities: Iterable[int]) -> int:
    """Return how many rules of both families have one of these priorities."""
    wanted = {struct.pack("I", each) for each in priorities}
    try:
        return sum(fields.get(_PRIORITY) in wanted for _, fields in list_routing_rules())
    except OSError as error:
        raise_if_shortage(error)
        return 0
