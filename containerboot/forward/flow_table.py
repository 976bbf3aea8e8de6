"""Reading the kernel's table of connections. Every call blocks.

The kernel does the choosing where it can, so other flows cost us nothing. Before Linux 5.15 it sends more.
"""

import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum

from containerboot.base.addresses import FAMILIES, Address, Endpoint, family
from containerboot.base.errors import Transient, shortage
from containerboot.base.sockets import socket_family
from containerboot.forward.flows_plan import Flow
from containerboot.forward.netlink import NESTED, ask, pack, unpack

PROTOCOLS = {"tcp": socket.IPPROTO_TCP, "udp": socket.IPPROTO_UDP}
_GET_FLOW = 0x101
_GET_COUNTERS = 0x104
_ORIGINAL, _REPLY, _STATUS, _PROTOCOL_INFO, _FILTER, _STATUS_MASK = 1, 2, 3, 4, 25, 26
_ADDRESSES, _PORTS = 1, 2
_NUMBER, _SOURCE_PORT, _PORT = 1, 2, 3
_TCP = _STATE = 1
_BY_SOURCE, _BY_DESTINATION, _BY_PROTOCOL, _BY_PORT = 1, 2, 8, 32
_FAILED_INSERTS = 9
_SEEN_REPLY = 2
_OPEN_STATES = (b"\3", b"\4", b"\5")  # Established, and closed by one end.
_KINDS: dict[int, socket.AddressFamily] = {4: socket.AF_INET, 6: socket.AF_INET6}
_ENDS = {socket.AF_INET: (1, 2), socket.AF_INET6: (3, 4)}  # The attributes of the source and the destination.


class Which(Enum):
    """A value of some bits of a flow's status, and those bits."""

    ALL = 0, 0
    UNANSWERED = 0, _SEEN_REPLY
    MASQUERADED = 0x10, 0x10
    REDIRECTED = 0x20, 0x20


def list_flows(
    protocol: str, which: Which = Which.ALL, *, source: str = "", destination: str = "", port: int = 0
) -> Iterator[Flow]:
    """Yield the flows of "tcp" or "udp" that began with these addresses and this port, where those are given."""
    try:
        for ip_version in (family(source or destination),) if source or destination else FAMILIES:
            kind = _KINDS[ip_version]
            wanted = _filter(kind, PROTOCOLS[protocol], which, (source, destination), port)
            for entry in ask(_GET_FLOW, kind, wanted, for_all=True):
                flow = _flow(kind, PROTOCOLS[protocol], which, unpack(entry))
                if (
                    flow
                    and source in ("", flow.source)
                    and destination in ("", flow.destination)
                    and port in (0, flow.port)
                ):
                    yield flow
    except OSError as error:
        why = shortage(error) or f"{error.strerror or error}. Load nf_conntrack_netlink on the host"
        raise Transient(f"the kernel's flows cannot be listed: {why}") from None


def _filter(kind: socket.AddressFamily, protocol: int, which: Which, ends: tuple[str, str], port: int) -> bytes:
    flags = _BY_PROTOCOL | (_BY_PORT if port else 0)
    addresses = {}
    for address, attribute, flag in zip(ends, _ENDS[kind], (_BY_SOURCE, _BY_DESTINATION), strict=True):
        if address and kind == socket.AF_INET:  # Many kernels compare IPv6 addresses the wrong way round.
            addresses[attribute] = socket.inet_pton(kind, address)
            flags |= flag
    ports = {_NUMBER: bytes([protocol]), _PORT: port.to_bytes(2)}
    attributes = {
        NESTED | _ORIGINAL: pack({NESTED | _ADDRESSES: pack(addresses), NESTED | _PORTS: pack(ports)}),
        NESTED | _FILTER: pack({_ORIGINAL: flags.to_bytes(4, sys.byteorder)}),
    }
    status, mask = which.value
    return pack(attributes | ({_STATUS: status.to_bytes(4), _STATUS_MASK: mask.to_bytes(4)} if mask else {}))


def _flow(kind: socket.AddressFamily, protocol: int, which: Which, entry: dict[int, bytes]) -> Flow | None:
    status = int.from_bytes(entry[_STATUS])
    original = unpack(entry[_ORIGINAL])
    if status & which.value[1] != which.value[0] or unpack(original[_PORTS])[_NUMBER][0] != protocol:
        return None
    state = unpack(unpack(entry[_PROTOCOL_INFO])[_TCP])[_STATE] if _PROTOCOL_INFO in entry else b""
    reply = _ends(kind, unpack(entry[_REPLY]))
    return Flow(*_ends(kind, original), *reply[:3], bool(status & _SEEN_REPLY), state in _OPEN_STATES, reply[3])


def _ends(kind: socket.AddressFamily, direction: dict[int, bytes]) -> tuple[Address, int, Address, int]:
    addresses = unpack(direction[_ADDRESSES])
    ports = unpack(direction[_PORTS])
    source, destination = (Address(socket.inet_ntop(kind, addresses[each])) for each in _ENDS[kind])
    return source, int.from_bytes(ports[_SOURCE_PORT]), destination, int.from_bytes(ports[_PORT])


def original_destination(protocol: str, server: Endpoint, client: Endpoint) -> Endpoint | None:
    """Return where a client has sent to, before a rule led its flow to `server`."""
    kind = socket_family(server.host)
    addresses = {
        each: socket.inet_pton(kind, end.host) for each, end in zip(_ENDS[kind], (server, client), strict=True)
    }
    ports = {
        _NUMBER: bytes([PROTOCOLS[protocol]]),
        _SOURCE_PORT: server.port.to_bytes(2),
        _PORT: client.port.to_bytes(2),
    }
    reply = pack({NESTED | _ADDRESSES: pack(addresses), NESTED | _PORTS: pack(ports)})
    with suppress(OSError):
        for entry in ask(_GET_FLOW, kind, pack({NESTED | _REPLY: reply})):
            return Endpoint(*_ends(kind, unpack(unpack(entry)[_ORIGINAL]))[2:])
    return None


def failed_inserts() -> int:
    """Count the flows that the kernel has dropped since another had their addresses and ports."""
    with suppress(OSError):
        return sum(int.from_bytes(unpack(each)[_FAILED_INSERTS]) for each in ask(_GET_COUNTERS, 0, for_all=True))
    return 0
