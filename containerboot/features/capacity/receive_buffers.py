"""Shrinking the receive buffers of tailscaled's UDP sockets, for which tailscaled has no setting.

It asks for 7 MiB. Each packet that it takes from there holds 64 KiB of its heap until its TCP stack is done with it, so
a full buffer keeps the collector running under a small GOMEMLIMIT. With less, the sender slows down sooner.
"""

import ctypes
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil

# Python 3.13 has no os.pidfd_getfd, and some builds lack os.pidfd_open. Each has one number on every architecture.
_PIDFD_OPEN = 434
_PIDFD_GETFD = 438
_SO_RCVBUFFORCE = 33


def shrink(pid: int, most_bytes: int) -> dict[str, str]:
    """Lower each larger buffer, if the kernel lets us. Return the sockets that have this size, by path in /proc."""
    try:
        descriptors = [each.fd for each in psutil.Process(pid).net_connections("udp") if not each.raddr]
    except (psutil.Error, OSError):
        return {}
    shrunk = {}
    for descriptor in descriptors:
        with suppress(OSError), _borrowed(pid, descriptor) as borrowed:
            if borrowed.type != socket.SOCK_DGRAM:  # tailscaled has used the number again.
                continue
            if _buffer_bytes(borrowed) > most_bytes:
                _set_buffer_bytes(borrowed, most_bytes)
            if _buffer_bytes(borrowed) == most_bytes:
                shrunk[f"/proc/{pid}/fd/{descriptor}"] = os.readlink(f"/proc/self/fd/{borrowed.fileno()}")
    return shrunk


def are_still_open(shrunk: Mapping[str, str]) -> bool:
    """Tell without reading all of tailscaled's descriptors, of which a busy proxy has thousands."""
    try:
        return all(os.readlink(path) == name for path, name in shrunk.items())
    except OSError:
        return False


@contextmanager
def _borrowed(pid: int, descriptor: int) -> Iterator[socket.socket]:
    """Hold another process's socket. Keep it short: until then, its owner cannot close the port and bind it again."""
    process = _syscall(_PIDFD_OPEN, pid, 0)
    try:
        copy = _syscall(_PIDFD_GETFD, process, descriptor, 0)
    finally:
        os.close(process)
    try:
        borrowed = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
    with borrowed:
        yield borrowed


def _syscall(*arguments: int) -> int:
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _buffer_bytes(udp: socket.socket) -> int:
    return udp.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) // 2  # The kernel doubles what it is given.


def _set_buffer_bytes(udp: socket.socket, size: int) -> None:
    """The plain option cuts `size` to net.core.rmem_max. Without NET_ADMIN, tailscaled's own is within that too."""
    try:
        udp.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, size)
    except PermissionError:
        udp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, size)
