"""The resolver's sockets. They are on loopback, which no peer reaches in kernel mode."""

import errno
import socket
import struct
from array import array
from contextlib import ExitStack

from containerboot.base.addresses import Endpoint
from containerboot.base.errors import Transient
from containerboot.base.sockets import is_local, socket_family
from containerboot.features.names.marks import LOOPBACK, OWN_QUERY_MARK, PORTS
from containerboot.features.names.rules import Listening

_BUFFER_BYTES = 1024 * 1024  # The kernel gives at most its own limit.
_SO_ATTACH_REUSEPORT_CBPF = 51
# A filter that gives a packet to the second socket of a port if it has the mark. Two ports would not do: NAT is decided
# once for a flow, and an app may come to have a port from which tailscaled has just asked.
_INSTRUCTIONS = (
    (0x20, 0, 0, 0xFFFFF014),  # Load the mark.
    (0x45, 0, 1, OWN_QUERY_MARK),  # Skip one unless this bit is set.
    (0x06, 0, 0, 1),
    (0x06, 0, 0, 0),
)
_BY_MARK = array("B", b"".join(struct.pack("HBBI", *each) for each in _INSTRUCTIONS))


class Listeners:
    def __init__(self, *, with_own: bool) -> None:
        """`with_own` gives the queries of our own programs sockets of their own, if the kernel can tell them apart."""
        families = tuple(each for each, address in LOOPBACK.items() if each == 4 or is_local(address))
        self.for_apps: list[socket.socket] = []
        self.for_own: list[socket.socket] = []
        with_own = with_own and _can_choose_by_mark()
        for port in PORTS:  # A flow that outlives a restart finds the same one again.
            self.where = Listening(port, families)
            try:
                self._listen(with_own=with_own)
            except OSError as error:
                self.close()
                if error.errno != errno.EADDRINUSE:
                    raise Transient(f"the resolver cannot listen on loopback: {error.strerror}") from None
            else:
                return
        raise Transient(f"other programs have every port from {PORTS[0]} to {PORTS[-1]}, and the resolver needs one")

    def close(self) -> None:
        for listeners in (self.for_apps, self.for_own):
            while listeners:
                listeners.pop().close()

    def _listen(self, *, with_own: bool) -> None:
        for place in (Endpoint(LOOPBACK[each], self.where.port) for each in self.where.families):
            for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM):
                if with_own:
                    _open(place, kind, is_shared=False).close()  # A shared socket would join another node's.
                self.for_apps.append(_open(place, kind, is_shared=with_own))
                if with_own:
                    self.for_own.append(_open(place, kind, is_shared=True))
                    _choose_by_mark(self.for_own[-1])


def _open(place: Endpoint, kind: socket.SocketKind, *, is_shared: bool) -> socket.socket:
    if kind == socket.SOCK_STREAM:
        return socket.create_server(place, family=socket_family(place.host), reuse_port=is_shared)
    with ExitStack() as on_failure:
        listener = on_failure.enter_context(socket.socket(socket_family(place.host), kind))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, is_shared)
        listener.bind(place)
        on_failure.pop_all()
    return listener


def _choose_by_mark(listener: socket.socket) -> None:
    program = struct.pack("HP", len(_INSTRUCTIONS), _BY_MARK.buffer_info()[0])
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, program)


def _can_choose_by_mark() -> bool:
    """Linux can from 4.6."""
    try:
        with _open(Endpoint(LOOPBACK[4], 0), socket.SOCK_STREAM, is_shared=True) as listener:
            _choose_by_mark(listener)
    except OSError:
        return False
    return True
