"""Talking to the kernel over netlink, by hand, where pyroute2 would cost too much memory or time."""

import os
import socket
import struct
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress

NESTED = 0x8000
ROUTING = 0
NETFILTER = 12
ONE = 0x001
ALL = 0x301
CHANGE = 0x005
CREATE = 0x405
REPLACE = 0x505
_ERROR = 2
_DONE = 3
_HEADER_BYTES = 16
_BATCH_BYTES = 32 * 1024
_SOL_NETLINK = 270
_NO_OVERFLOW_ERROR = 5
_EVENT_BYTES = 4096
_MOST_EVENTS = 200
EVENT_PAUSE_SECONDS = 0.05
_ATTRIBUTE = struct.Struct("HH")


def exchange(protocol: int, request: int, flags: int, body: bytes) -> Iterator[bytes]:
    """Yield the body of each of the kernel's answers. An error is an OSError."""
    return send(protocol, frame(request, flags, body), has_one_answer=flags == ONE)


def frame(request: int, flags: int, body: bytes) -> bytes:
    return struct.pack("IHH8x", _HEADER_BYTES + len(body), request, flags) + body


def send(protocol: int, frames: bytes, *, has_one_answer: bool = False) -> Iterator[bytes]:
    """Like `exchange`, for several requests at once. The first error or acknowledgement ends the answers."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as netlink:
        netlink.settimeout(10)
        netlink.send(frames)
        while True:
            batch = netlink.recv(_BATCH_BYTES)
            at = 0
            while at < len(batch):
                size, kind, code = struct.unpack_from("IH10xi", batch, at)
                if kind in (_ERROR, _DONE):
                    if code:
                        raise OSError(-code, os.strerror(-code))
                    return
                yield batch[at + _HEADER_BYTES : at + size]
                at += size + -size % 4
            if has_one_answer:
                return


def subscribe(protocol: int, groups: int) -> socket.socket:
    """Return a socket on which the kernel tells of events. `groups` has one bit for each kind."""
    listener = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
    try:
        listener.setblocking(False)
        listener.setsockopt(_SOL_NETLINK, _NO_OVERFLOW_ERROR, 1)
        listener.bind((0, groups))
    except OSError:
        listener.close()
        raise
    return listener


async def events(listener: socket.socket) -> AsyncIterator[list[bytes]]:
    """Yield the bodies of a subscription's events, in batches. In a flood the kernel drops what we have no time for."""
    import asyncio  # The kill switch loads this file before tailscaled's launch.

    while True:
        batch = [await asyncio.get_running_loop().sock_recv(listener, _EVENT_BYTES)]
        with suppress(BlockingIOError):
            while len(batch) < _MOST_EVENTS:
                batch.append(listener.recv(_EVENT_BYTES))
        yield [each[_HEADER_BYTES:] for each in batch]
        await asyncio.sleep(EVENT_PAUSE_SECONDS)


def ask(question: int, family: int, attributes: bytes = b"", *, for_all: bool = False) -> Iterator[bytes]:
    """Ask netfilter, and yield the attributes of each answer."""
    answers = exchange(NETFILTER, question, ALL if for_all else ONE, struct.pack("B3x", family) + attributes)
    return (answer[4:] for answer in answers)


def pack(attributes: dict[int, bytes]) -> bytes:
    return b"".join(
        _ATTRIBUTE.pack(4 + len(data), kind) + data + bytes(-len(data) % 4) for kind, data in attributes.items()
    )


def unpack(packed: bytes) -> dict[int, bytes]:
    attributes = {}
    at = 0
    while at < len(packed):
        size, kind = _ATTRIBUTE.unpack_from(packed, at)
        attributes[kind & ~NESTED] = packed[at + 4 : at + size]
        at += size + -size % 4
    return attributes


def unpack_list(packed: bytes) -> Iterator[bytes]:
    """Yield the data of each attribute, where all are of one kind."""
    at = 0
    while at < len(packed):
        size, _ = _ATTRIBUTE.unpack_from(packed, at)
        yield packed[at + 4 : at + size]
        at += size + -size % 4
