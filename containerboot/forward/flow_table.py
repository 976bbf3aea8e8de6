"""Reading the kernel's table of connections. Every call blocks.

The kernel does the choosing where it can, so other flows cost us nothing. Before Linux 5.15 it sends more.
"""

import socket
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum

from containerboot.base import sysctls
from containerboot.base.addresses import FAMILIES, Address, Endpoint, family, parse_address
from containerboot.base.errors import Transient, shortage
from containerboot.base.sockets import attach_filter, socket_family
from containerboot.forward.flows_plan import Flow
from containerboot.forward.netlink import NESTED, NETFILTER, ask, pack, subscribe, unpack

# So few are read whole, and from procfs if the kernel has that: each netlink listing costs about 10 ms.
FEW_FLOWS = 500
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
_MASQUERADED = 0x10
_REDIRECTED = 0x20
_OPEN_STATES = {"ESTABLISHED": b"\3", "FIN_WAIT": b"\4", "CLOSE_WAIT": b"\5"}  # As procfs and netlink name them.
_KINDS: dict[int, socket.AddressFamily] = {4: socket.AF_INET, 6: socket.AF_INET6}
_ENDS = {socket.AF_INET: (1, 2), socket.AF_INET6: (3, 4)}  # The attributes of the source and the destination.
_ENDED_FLOWS = 0b100
_ONLY_UNANSWERED = (
    (0x00, 0, 0, 20),  # From the first attribute on,
    (0x01, 0, 0, _STATUS),
    (0x20, 0, 0, 0xFFFFF00C),  # find the status,
    (0x15, 5, 0, 0),
    (0x07, 0, 0, 0),
    (0x40, 0, 0, 4),  # load it,
    (0x54, 0, 0, _REDIRECTED | _SEEN_REPLY),
    (0x15, 0, 1, _REDIRECTED),  # and if the flow was redirected and had no answer,
    (0x06, 0, 0, 0xFFFF),  # keep the event.
    (0x06, 0, 0, 0),
)


class Which(Enum):
    """A value of some bits of a flow's status, and those bits."""

    ALL = 0, 0
    UNANSWERED = 0, _SEEN_REPLY
    REDIRECTED_AND_UNANSWERED = _REDIRECTED, _REDIRECTED | _SEEN_REPLY
    MASQUERADED = _MASQUERADED, _MASQUERADED
    REDIRECTED = _REDIRECTED, _REDIRECTED


def list_flows(
    protocol: str, which: Which = Which.ALL, *, source: str = "", destination: str = "", port: int = 0
) -> Iterator[Flow]:
    """Yield the flows of "tcp" or "udp" that began with these addresses and this port, where those are given."""
    try:
        if int(sysctls.read("net.netfilter.nf_conntrack_count") or 0) < FEW_FLOWS:
            flows = _all_flows(protocol)
        else:
            flows = _chosen_flows(PROTOCOLS[protocol], which, (source, destination), port)
        for flow in flows:
            has_ends = source in ("", flow.source) and destination in ("", flow.destination) and port in (0, flow.port)
            if has_ends and _status(flow) & which.value[1] == which.value[0]:
                yield flow
    except OSError as error:
        why = shortage(error) or f"{error.strerror or error}. Load nf_conntrack_netlink on the host"
        raise Transient(f"the kernel's flows cannot be listed: {why}") from None


def _status(flow: Flow) -> int:
    is_masqueraded = (flow.source, flow.source_port) != (flow.reply_destination, flow.reply_destination_port)
    is_redirected = (flow.destination, flow.port) != (flow.reply_source, flow.reply_port)
    return flow.answered * _SEEN_REPLY | is_masqueraded * _MASQUERADED | is_redirected * _REDIRECTED


def _all_flows(protocol: str) -> Iterator[Flow]:
    with suppress(FileNotFoundError, PermissionError), open("/proc/net/nf_conntrack") as table:
        return iter([_parse_line(words) for words in map(str.split, table) if words[2] == protocol])
    return _flows(ask(_GET_FLOW, socket.AF_UNSPEC, for_all=True), PROTOCOLS[protocol])


def _parse_line(words: list[str]) -> Flow:
    addresses = [parse_address(word[4:]) for word in words if word.startswith(("src=", "dst="))]
    ports = [int(word[6:]) for word in words if word.startswith(("sport=", "dport="))]
    sent = addresses[0], ports[0], addresses[1], ports[1]
    is_open = not _OPEN_STATES.keys().isdisjoint(words)
    return Flow(*sent, addresses[2], ports[2], addresses[3], "[UNREPLIED]" not in words, is_open, ports[3])


def _chosen_flows(protocol: int, which: Which, ends: tuple[str, str], port: int) -> Iterator[Flow]:
    for ip_version in (family(max(ends)),) if any(ends) else FAMILIES:
        kind = _KINDS[ip_version]
        yield from _flows(ask(_GET_FLOW, kind, _filter(kind, protocol, which, ends, port), for_all=True), protocol)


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


def _flows(entries: Iterable[bytes], protocol: int) -> Iterator[Flow]:
    for entry in map(unpack, entries):
        original = unpack(entry[_ORIGINAL])
        if unpack(original[_PORTS])[_NUMBER][0] == protocol:
            state = unpack(unpack(entry.get(_PROTOCOL_INFO, b"")).get(_TCP, b"")).get(_STATE)
            is_answered = bool(int.from_bytes(entry[_STATUS]) & _SEEN_REPLY)
            reply = _ends(unpack(entry[_REPLY]))
            yield Flow(*_ends(original), *reply[:3], is_answered, state in _OPEN_STATES.values(), reply[3])


def _ends(direction: dict[int, bytes]) -> tuple[Address, int, Address, int]:
    addresses = unpack(direction[_ADDRESSES])
    ports = unpack(direction[_PORTS])
    kind = socket.AF_INET if _ENDS[socket.AF_INET][0] in addresses else socket.AF_INET6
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
            return Endpoint(*_ends(unpack(unpack(entry)[_ORIGINAL]))[2:])
    return None


def listen_for_unanswered() -> socket.socket:
    """Return a socket on which the kernel tells of each redirected flow that has ended with no answer.

    No listing shows a flow that was refused, since the reset removes it.
    """
    listener = subscribe(NETFILTER, _ENDED_FLOWS)
    try:
        attach_filter(listener, _ONLY_UNANSWERED)
    except OSError:
        listener.close()
        raise
    return listener


def ended_tcp_flows(events: Iterable[bytes]) -> Iterator[Flow]:
    return _flows((each[4:] for each in events), socket.IPPROTO_TCP)


def failed_inserts() -> int:
    """Count the flows that the kernel has dropped since another had their addresses and ports."""
    with suppress(OSError):
        return sum(int.from_bytes(unpack(each)[_FAILED_INSERTS]) for each in ask(_GET_COUNTERS, 0, for_all=True))
    return 0
