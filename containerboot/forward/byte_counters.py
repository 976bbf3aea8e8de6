"""The bytes of each forward, in sets of nftables, whichever backend forwards. A rule for each would be slow.

Every call but `elements_of` blocks, and its failure is an OSError.
"""

import socket
from collections import Counter
from collections.abc import Iterator, Mapping

from containerboot.base.addresses import family
from containerboot.forward import nft_wire
from containerboot.forward.nft_query import BYTES_TABLE
from containerboot.forward.nft_wire import IPV4_ADDRESS, IPV6_ADDRESS, PORT, Message, if_protocol_is, load_of_connection
from containerboot.forward.ruleset import Forward, Ruleset
from containerboot.forward.syntax import suffix

_CHAIN = "forward"
_PRIORITY = 200  # After the filters, so what they drop is not counted.
# What conntrack knows of a connection, by the numbers of nf_tables.h.
_DIRECTION, _STATUS, _TO_PORT, _FROM_IPV4, _TO_IPV4, _FROM_IPV6, _TO_IPV6 = 1, 2, 12, 19, 20, 21, 22
_ORIGINAL, _REPLY = 0, 1
_HAS_DNAT = 0x20
_WAYS = {"to_backend": _ORIGINAL, "from_backend": _REPLY}
# Each kind of key: its type, and how a rule gets it from a packet. The first kind that knows a packet counts it.
_KEYS = {
    "service4": (IPV4_ADDRESS, load_of_connection(_TO_IPV4, _ORIGINAL)),
    "service6": (IPV6_ADDRESS, load_of_connection(_TO_IPV6, _ORIGINAL)),
    "tcp": (PORT, if_protocol_is(socket.IPPROTO_TCP) + load_of_connection(_TO_PORT, _ORIGINAL)),
    "udp": (PORT, if_protocol_is(socket.IPPROTO_UDP) + load_of_connection(_TO_PORT, _ORIGINAL)),
    "sctp": (PORT, if_protocol_is(socket.IPPROTO_SCTP) + load_of_connection(_TO_PORT, _ORIGINAL)),
    "target4": (IPV4_ADDRESS, load_of_connection(_FROM_IPV4, _REPLY)),
    "target6": (IPV6_ADDRESS, load_of_connection(_FROM_IPV6, _REPLY)),
}

Element = tuple[str, bytes]  # Its kind of key, and that key.
Names = Mapping[Element, str]  # The forward that each element counts for.
Counts = Counter[tuple[str, str]]  # Bytes, by forward and way.


def elements_of(rules: Ruleset) -> Names:
    return {_element(rule): rule.name for rule in rules.forwards}


def _element(rule: Forward) -> Element:
    if rule.port:
        return rule.protocol, rule.port.to_bytes(2)
    kind, address = ("service", rule.destination) if rule.destination else ("target", rule.to)
    if family(address) == 4:
        return f"{kind}4", socket.inet_pton(socket.AF_INET, address)
    return f"{kind}6", socket.inet_pton(socket.AF_INET6, address)


class ByteCounters:
    def __init__(self, tunnel: str) -> None:
        self._table = nft_wire.Table(BYTES_TABLE + suffix(tunnel))

    def write(self, wanted: Names, before: Names | None) -> None:
        """An element that stays keeps its count, unless `before` is unknown."""
        afresh = [] if before is not None else [self._table.create(), self._table.delete(), *self._definition()]
        nft_wire.commit([*afresh, *self._changes(wanted, before or {})])
        if afresh and not self._table.has_counters("tcp_to_backend"):
            self.remove()  # Its rules would slow each packet, and count none.
            raise OSError("this kernel's sets have no counters")

    def read(self, names: Names) -> Counts:
        counts = Counts()
        for kind in {kind for kind, _ in names}:
            for way in _WAYS:
                for key, count in self._table.read_bytes(f"{kind}_{way}").items():
                    if name := names.get((kind, key)):
                        counts[name, way] += count
        return counts

    def remove(self) -> None:
        nft_wire.commit([self._table.delete()])

    def _changes(self, wanted: Names, before: Names) -> Iterator[Message]:
        gone, new = before.items() - wanted.items(), wanted.items() - before.items()
        for change, changed in ((self._table.delete_keys, gone), (self._table.add_keys, new)):
            for kind in _KEYS:
                keys = [key for (of_kind, key), _ in changed if of_kind == kind]
                for way in _WAYS:
                    yield from change(f"{kind}_{way}", keys)

    def _definition(self) -> Iterator[Message]:
        table, leave = self._table, nft_wire.leave_chain()
        yield table.create()
        yield table.create_forward_chain(_CHAIN, _PRIORITY)
        yield table.append_rule(_CHAIN, load_of_connection(_STATUS), nft_wire.if_flag_is_clear(_HAS_DNAT), leave)
        for kind, (key_type, load_key) in _KEYS.items():
            for way, direction in _WAYS.items():
                goes_this_way = load_of_connection(_DIRECTION) + nft_wire.if_equal(bytes([direction]))
                yield table.create_counting_set(f"{kind}_{way}", key_type)
                yield table.append_rule(_CHAIN, goes_this_way, load_key, nft_wire.if_in_set(f"{kind}_{way}"), leave)
