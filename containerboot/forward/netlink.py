"""Asking netfilter over netlink. It is written by hand: pyroute2 adds 2 MiB, and decodes flows slowly."""

import os
import socket
import struct
from collections.abc import Iterator

NESTED = 0x8000
_NETLINK_NETFILTER = 12
_REQUEST = 1
_DUMP = 0x301
_ERROR = 2
_DONE = 3
_HEADER_BYTES = 20  # Netlink's, and netfilter's own.
_BATCH_BYTES = 32 * 1024
_ATTRIBUTE = struct.Struct("HH")


def ask(question: int, family: int, attributes: bytes = b"", *, for_all: bool = False) -> Iterator[bytes]:
    """Yield the attributes of the kernel's answer, or of each with `for_all`. An error is an OSError."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as netlink:
        netlink.settimeout(10)
        head = struct.pack(
            "IHHIIB3x", _HEADER_BYTES + len(attributes), question, _DUMP if for_all else _REQUEST, 0, 0, family
        )
        netlink.send(head + attributes)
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
            if not for_all:
                return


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
