"""Asking one server: over UDP or TCP, or over HTTP as an exit node answers. A failure is an OSError."""

import asyncio
import os
import socket
from contextlib import suppress
from functools import cache

import h11

from containerboot.base import sockets, sysctls
from containerboot.base.addresses import Endpoint
from containerboot.features.names.marks import PORTS, RESOLVER_MARK
from containerboot.features.names.wire import Query, is_answer_to

LONGEST_ANSWER_BYTES = 65535
IDLE_SECONDS = 20
_READ_BYTES = 4096
_BIND_TRIES = 8
_FEWEST_PORTS = 400
_LOWEST_PORT = 600


async def _connect(server: Endpoint, kind: socket.SocketKind, *, around_tunnel: bool) -> socket.socket:
    """With only the resolver's mark, the kill switch treats a packet as an app's."""
    connection = socket.socket(sockets.socket_family(server.host), kind | socket.SOCK_NONBLOCK)
    try:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, RESOLVER_MARK | around_tunnel * sockets.DAEMON_MARK)
        if kind == socket.SOCK_DGRAM:
            _bind_apart(connection)
            connection.connect(server)
        else:
            await asyncio.get_running_loop().sock_connect(connection, server)
    except BaseException:
        connection.close()
        raise
    return connection


def _bind_apart(connection: socket.socket) -> None:
    """Take a port that no app gets. The kernel remembers our flow, and would treat an app's like it."""
    ports = _ports_apart()
    for _ in range(_BIND_TRIES if ports else 0):
        with suppress(OSError):
            return connection.bind(("", ports[int.from_bytes(os.urandom(4)) % len(ports)]))
    return None


@cache
def _ports_apart() -> range:
    usual = sysctls.local_ports()
    above = range(usual.stop, PORTS.start)
    return above if len(above) >= _FEWEST_PORTS else range(_LOWEST_PORT, usual.start)


async def read_message(connection: socket.socket, longest_bytes: int) -> bytes:
    """Read one DNS message from a TCP connection."""

    async def read_exactly(count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            if not (more := await asyncio.get_running_loop().sock_recv(connection, count - len(data))):
                raise ConnectionResetError
            data += more
        return bytes(data)

    size = int.from_bytes(await read_exactly(2))
    if size > longest_bytes:
        raise ConnectionAbortedError
    return await read_exactly(size)


async def write_message(connection: socket.socket, message: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(connection, len(message).to_bytes(2) + message)


async def ask_server(server: Endpoint, query: Query, *, over_tcp: bool, around_tunnel: bool) -> bytes:
    """Each query has a socket of its own, so that its port is hard to guess."""
    kind = socket.SOCK_STREAM if over_tcp else socket.SOCK_DGRAM
    with await _connect(server, kind, around_tunnel=around_tunnel) as connection:
        if over_tcp:
            await write_message(connection, query.message)
        else:
            connection.send(query.message)
        while True:
            if over_tcp:
                answer = await read_message(connection, LONGEST_ANSWER_BYTES)
            else:
                answer = await asyncio.get_running_loop().sock_recv(connection, LONGEST_ANSWER_BYTES)
            if answer[:2] == query.message[:2] and is_answer_to(answer, query):
                return answer
            await asyncio.sleep(0)  # A read of waiting data never yields.


class PeerApis:
    """Connections are kept for the next query, since a new one costs a round trip through the tunnel."""

    def __init__(self) -> None:
        self._idle: dict[socket.socket, tuple[Endpoint, h11.Connection, asyncio.TimerHandle]] = {}

    async def ask(self, server: Endpoint, query: Query) -> bytes:
        while self._idle:
            connection, (to, http, timer) = self._idle.popitem()
            timer.cancel()
            if to != server:
                connection.close()
                continue
            try:
                return await self._exchange(server, connection, http, query)
            except ConnectionError:  # The peer has closed it meanwhile.
                continue
        connection = await _connect(server, socket.SOCK_STREAM, around_tunnel=False)
        return await self._exchange(server, connection, h11.Connection(h11.CLIENT), query)

    async def _exchange(self, server: Endpoint, connection: socket.socket, http: h11.Connection, query: Query) -> bytes:
        try:
            status, answer = await _post(server, connection, http, query.message)
        except BaseException:
            connection.close()
            raise
        if http.their_state is h11.DONE:
            http.start_next_cycle()
            timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._close, connection)
            self._idle[connection] = server, http, timer
        else:
            connection.close()
        if status != 200 or not is_answer_to(answer, query):
            raise OSError(f"it answered {status}: {answer[:80].decode(errors='replace').strip()}")
        return answer

    def _close(self, connection: socket.socket) -> None:
        del self._idle[connection]
        connection.close()


async def _post(server: Endpoint, connection: socket.socket, http: h11.Connection, message: bytes) -> tuple[int, bytes]:
    loop = asyncio.get_running_loop()
    headers = [
        ("Host", str(server)),
        ("Content-Type", "application/dns-message"),
        ("Content-Length", str(len(message))),
    ]
    parts = h11.Request(method="POST", target="/dns-query", headers=headers), h11.Data(message), h11.EndOfMessage()
    await loop.sock_sendall(connection, b"".join(http.send(part) or b"" for part in parts))
    status = 0
    body = bytearray()
    try:
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                http.receive_data(await loop.sock_recv(connection, _READ_BYTES))
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data) and len(body) + len(event.data) <= LONGEST_ANSWER_BYTES:
                body += event.data
            else:
                raise ConnectionAbortedError
    except h11.RemoteProtocolError:
        raise ConnectionResetError from None
    return status, bytes(body)
