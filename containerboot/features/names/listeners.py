"""The resolver's sockets. They are on loopback, which no peer reaches in kernel mode."""

import errno
import socket
from contextlib import ExitStack

from containerboot.base.errors import Transient
from containerboot.base.sockets import is_local, socket_family
from containerboot.features.names.marks import LOOPBACK
from containerboot.features.names.rules import Ports

# They are above the kernel's choice for clients. A flow that outlives a restart finds the same one again.
_PORTS = range(65153, 65253)
_BUFFER_BYTES = 1024 * 1024  # The kernel gives at most its own limit.


class Listeners:
    def __init__(self, *, with_own: bool) -> None:
        self._families = tuple(each for each, address in LOOPBACK.items() if each == 4 or is_local(address))
        self.for_apps = self._listen()
        self.for_own = self._listen() if with_own else []
        own_port = self.for_own[0].getsockname()[1] if with_own else 0
        self.ports = Ports(self.for_apps[0].getsockname()[1], own_port, self._families)

    def close(self) -> None:
        for each in (*self.for_apps, *self.for_own):
            each.close()

    def _listen(self) -> list[socket.socket]:
        for port in _PORTS:
            try:
                return self._listen_on(port)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise Transient(f"the resolver cannot listen on loopback: {error.strerror}") from None
        raise Transient(f"other programs have every port from {_PORTS[0]} to {_PORTS[-1]}, and the resolver needs two")

    def _listen_on(self, port: int) -> list[socket.socket]:
        opened = []
        with ExitStack() as on_failure:
            for address in (LOOPBACK[each] for each in self._families):
                datagrams = on_failure.enter_context(socket.socket(socket_family(address), socket.SOCK_DGRAM))
                datagrams.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
                datagrams.bind((address, port))
                streams = socket.create_server((address, port), family=socket_family(address))
                opened += [datagrams, on_failure.enter_context(streams)]
            on_failure.pop_all()
        return opened
