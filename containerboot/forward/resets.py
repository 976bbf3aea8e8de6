"""Resetting the TCP connections that a replica forwards, so that neither end waits for a Pod that is gone.

A reset needs the connection's sequence numbers, which only its ends know. But an end answers a stray SYN with an ACK
that has them (RFC 5961), and a firewall rule answers that ACK with the right reset.
"""

import asyncio
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress

from containerboot.base import log, own_process, sockets
from containerboot.base.addresses import Address, family
from containerboot.base.errors import Refused
from containerboot.forward.flows import list_flows
from containerboot.forward.flows_plan import Flow
from containerboot.forward.reset_rules import resets
from containerboot.forward.ruleset import Ruleset
from containerboot.forward.tables import Tables

ANSWER_SECONDS = 0.5  # For the far end's ACK, and our reset on its way back.
_SYN = 0x02
_SYN_ACK = 0x12

Packet = tuple[bytes, Address]  # With the address that it is routed by.


async def reset_connections(tables: Tables, rules: Ruleset) -> None:
    if not (flows := await asyncio.to_thread(_open_connections, rules)):
        return
    if not own_process.has_capability(own_process.NET_RAW):
        raise Refused("that needs the NET_RAW capability")
    to_backends = ((_segment(*_sent(flow), _SYN), flow.reply_source) for flow in flows)
    to_clients = ((_segment(*_answered(flow), _SYN_ACK), flow.source) for flow in flows)
    try:
        # Backends go first: a reset closes the conntrack entry, which a SYN needs to find its backend.
        for packets, only_backends in ((to_backends, True), (to_clients, False)):
            await tables.write(resets(rules.tunnel, only_backends=only_backends))
            await asyncio.to_thread(_send, packets)
        await asyncio.sleep(ANSWER_SECONDS)
    finally:
        await tables.remove(resets(rules.tunnel, only_backends=False))
    log.info(f"Reset {len(flows)} forwarded connections")


def _open_connections(rules: Ruleset) -> list[Flow]:
    backends = {rule.to for rule in rules.forwards}
    return [
        flow
        for flow in list_flows("tcp")
        if flow.is_open and flow.reply_source in backends and _sent(flow)[2:] != (flow.reply_source, flow.reply_port)
    ]


def _sent(flow: Flow) -> tuple[Address, int, Address, int]:
    return flow.source, flow.source_port, flow.destination, flow.port


def _answered(flow: Flow) -> tuple[Address, int, Address, int]:
    return flow.destination, flow.port, flow.source, flow.source_port


def _segment(source: Address, source_port: int, destination: Address, port: int, flags: int) -> bytes:
    """Return an IP packet with an empty TCP segment. The kernel fills in IPv4's checksum."""
    ends = b"".join(socket.inet_pton(sockets.socket_family(each), each) for each in (source, destination))
    header = struct.pack("!HHIIBBH", source_port, port, 0, 0, 5 << 4, flags, 0)
    summed = ends + struct.pack("!HH", socket.IPPROTO_TCP, 20) + header
    segment = header + struct.pack("!H2x", -int.from_bytes(summed) % 0xFFFF)
    if family(source) == 6:
        return struct.pack("!IHBB", 6 << 28, len(segment), socket.IPPROTO_TCP, 64) + ends + segment
    return struct.pack("!BxH4xBB2x", 0x45, 20 + len(segment), 64, socket.IPPROTO_TCP) + ends + segment


def _send(packets: Iterable[Packet]) -> None:
    for packet, towards in packets:
        # One end that has no route must not keep the others waiting.
        with (
            suppress(OSError),
            socket.socket(sockets.socket_family(towards), socket.SOCK_RAW, socket.IPPROTO_RAW) as raw,
        ):
            raw.sendto(packet, (towards, 0))
