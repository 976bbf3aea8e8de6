"""Resetting the TCP connections that a proxy forwards, so that neither end waits for a container that is gone.

A reset needs the connection's sequence numbers, which only its ends know. But an end answers a stray SYN-ACK with an
ACK that has them (RFC 5961). Once it is reset it answers with a reset of its own, which is our proof. Each packet that
we forge has the addresses that its end expects, and so matches no flow and meets no NAT.
"""

import select
import socket
import struct
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

from containerboot.base import log, own_process, sockets
from containerboot.base.addresses import Address, is_tailnet_address
from containerboot.base.errors import Refused
from containerboot.forward.flow_table import Which, list_flows
from containerboot.forward.flows_plan import Flow
from containerboot.forward.ruleset import Ruleset

BATCH = 100  # The tunnel's queue holds 500 packets, and each end gets three.
BATCH_SECONDS = 0.02  # The next batch waits this long at most for answers to the last.
RETRY_SECONDS = 0.55  # Linux answers a stray packet only twice a second.
SILENCE_SECONDS = 1.2  # Then the ends that are left count as gone.
_RST = 0x04
_ACK = 0x10
_SYN_ACK = 0x12
_ETHER_TYPES = (0x0800, 0x86DD)
_HEAD_BYTES = 80


class End(NamedTuple):
    """One end of a connection, by the addresses and ports of what it sends."""

    source: bytes
    destination: bytes
    ports: bytes

    @classmethod
    def of(cls, source: Address, source_port: int, destination: Address, port: int) -> "End":
        kind = sockets.socket_family(source)
        return cls(
            socket.inet_pton(kind, source), socket.inet_pton(kind, destination), struct.pack("!HH", source_port, port)
        )


def reset_connections(rules: Ruleset, *, is_router: bool, deadline: float) -> None:
    """This blocks, until the monotonic `deadline` at most."""
    clients: dict[End, None] = {}
    backends: dict[End, None] = {}
    for flow in _forwarded(rules, is_router=is_router):
        clients[End.of(flow.source, flow.source_port, flow.destination, flow.port)] = None
        backends[End.of(flow.reply_source, flow.reply_port, flow.reply_destination, flow.reply_destination_port)] = None
    if not clients:
        return
    if not own_process.has_capability(own_process.NET_RAW):
        raise Refused("that needs the NET_RAW capability")
    try:
        with ExitStack() as stack:
            reached = _Resetter(stack, [*clients, *backends]).run(deadline)
    except OSError as error:
        raise Refused(error.strerror) from None
    count = len(reached & clients.keys())
    silent = f". The clients of {len(clients) - count} more did not answer" if count < len(clients) else ""
    log.info(f"Reset {count} forwarded connections{silent}")


def _forwarded(rules: Ruleset, *, is_router: bool) -> Iterator[Flow]:
    """A router's connection that keeps its source may go on by another router, so it is left alone."""
    if backends := {rule.to for rule in rules.forwards}:
        yield from (
            flow for flow in list_flows("tcp", Which.REDIRECTED) if flow.is_open and flow.reply_source in backends
        )
    if is_router:
        yield from (
            flow for flow in list_flows("tcp", Which.MASQUERADED) if flow.is_open and is_tailnet_address(flow.source)
        )


class _Resetter:
    def __init__(self, stack: ExitStack, ends: Iterable[End]) -> None:
        self._senders: dict[socket.AddressFamily, socket.socket] = {}
        self._stack = stack
        self._listeners = [
            stack.enter_context(
                socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, socket.htons(each))
            )
            for each in _ETHER_TYPES
        ]
        for listener in self._listeners:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * 1024 * 1024)
        self._turns = deque((0.0, end) for end in ends)  # Each with the time from which it may be asked.
        self._open = {end for _, end in self._turns}
        self._reached: set[End] = set()
        self._news_at = time.monotonic()

    def run(self, deadline: float) -> set[End]:
        """Return the ends that have answered, and so were reset."""
        while self._open and (now := time.monotonic()) < min(deadline, self._news_at + SILENCE_SECONDS):
            asked: set[End] = set()
            while self._turns and self._turns[0][0] <= now and len(asked) < BATCH:
                due, end = self._turns.popleft()
                if end in self._open:
                    self._send(end, _SYN_ACK, bytes(4))
                    self._turns.append((now + RETRY_SECONDS, end))
                    asked.add(end)
                    if not due:
                        self._news_at = now
            self._listen(asked, now + BATCH_SECONDS)
        return self._reached

    def _listen(self, asked: set[End], until: float) -> None:
        """Answer what arrives, until `asked` have all been reset."""
        while (left := until - time.monotonic()) > 0 and not (asked and asked.isdisjoint(self._open)):
            for listener in select.select(self._listeners, [], [], left)[0]:
                with suppress(BlockingIOError):
                    for _ in range(10 * BATCH):
                        self._answer(listener.recv(_HEAD_BYTES))

    def _answer(self, packet: bytes) -> None:
        if len(packet) < 40:
            return
        if packet[0] >> 4 == 6:
            protocol, source, destination, segment = packet[6:7], packet[8:24], packet[24:40], packet[40:]
        else:
            protocol, source, destination, segment = (
                packet[9:10],
                packet[12:16],
                packet[16:20],
                packet[4 * (packet[0] & 15) :],
            )
        end = End(source, destination, segment[:4])
        if protocol != b"\6" or len(segment) < 14 or end not in self._open:
            return
        if end not in self._reached or segment[13] & _RST:
            self._reached.add(end)
            self._news_at = time.monotonic()
        if segment[13] & _RST:
            self._open.remove(end)
        elif segment[13] & _ACK:
            self._send(end, _RST, segment[8:12])
            self._send(end, _SYN_ACK, bytes(4))

    def _send(self, end: End, flags: int, sequence: bytes) -> None:
        kind = socket.AF_INET if len(end.source) == 4 else socket.AF_INET6
        if kind not in self._senders:
            raw = socket.socket(kind, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.IPPROTO_RAW)
            self._senders[kind] = self._stack.enter_context(raw)
        with suppress(OSError):  # One end that has no route must not keep the others waiting.
            self._senders[kind].sendto(_packet(end, flags, sequence), (socket.inet_ntop(kind, end.source), 0))


def _packet(to: End, flags: int, sequence: bytes) -> bytes:
    """Return an IP packet with an empty TCP segment. The kernel fills in IPv4's checksum."""
    addresses = to.destination + to.source
    header = to.ports[2:] + to.ports[:2] + sequence + struct.pack("!4xBB2x", 5 << 4, flags)
    summed = addresses + struct.pack("!HH", socket.IPPROTO_TCP, 20) + header
    segment = header + struct.pack("!H2x", -int.from_bytes(summed) % 0xFFFF)
    if len(to.source) == 16:
        return struct.pack("!IHBB", 6 << 28, len(segment), socket.IPPROTO_TCP, 64) + addresses + segment
    return struct.pack("!BxH4xBB2x", 0x45, 20 + len(segment), 64, socket.IPPROTO_TCP) + addresses + segment
