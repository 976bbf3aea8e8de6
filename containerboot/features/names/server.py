"""Taking queries from the resolver's sockets, within limits."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

from containerboot.base.addresses import Endpoint
from containerboot.base.tasks import forever, start_loop, task_group
from containerboot.features.names import wire
from containerboot.features.names.upstream import read_message, write_message

MOST_QUERIES = 384  # In flight over UDP. One more fails at once.
MOST_CONNECTIONS = 64  # One more is closed.
IDLE_SECONDS = 10
SHORTAGE_SECONDS = 1


class Asker(NamedTuple):
    is_ours: bool  # tailscaled, its CLI or the entrypoint.
    over_tcp: bool
    client: Endpoint
    listener: Endpoint


Answer = Callable[[wire.Query, Asker], Awaitable[bytes]]


class Server:
    """Apps and our own programs have one each, so that no flood from an app keeps tailscaled from its login."""

    def __init__(self, listeners: Sequence[socket.socket], answer: Answer, *, is_ours: bool) -> None:
        self._listeners = listeners
        self._answer = answer
        self._is_ours = is_ours
        self._queries = 0
        self._connections = 0

    async def run(self) -> NoReturn:
        async with task_group() as tasks:
            for listener in self._listeners:
                listener.setblocking(False)
                serve = self._serve_udp if listener.type == socket.SOCK_DGRAM else self._serve_tcp
                start_loop(tasks, serve(listener, tasks))
            await forever()
        raise AssertionError("it ends only with an exception")

    async def _serve_udp(self, listener: socket.socket, tasks: asyncio.TaskGroup) -> NoReturn:
        own = Endpoint(*listener.getsockname()[:2])

        def send(answer: bytes, client: Endpoint) -> None:
            with suppress(OSError):
                listener.sendto(answer, client)

        async def answer(query: wire.Query, client: Endpoint) -> None:
            try:
                send(
                    wire.fit_for_udp(await self._answer(query, Asker(self._is_ours, False, client, own)), query), client
                )
            finally:
                self._queries -= 1

        while True:
            await asyncio.sleep(0)  # A read of waiting data never yields, and /healthz must not wait for a flood.
            message, sender = await asyncio.get_running_loop().sock_recvfrom(listener, wire.LONGEST_QUERY_BYTES + 1)
            client = Endpoint(*sender[:2])
            try:
                query = wire.parse_query(message)
            except ValueError:
                if complaint := wire.complaint(message):
                    send(complaint, client)
                continue
            if self._queries >= MOST_QUERIES:
                send(wire.reply(query, wire.Code.FAILED), client)
            else:
                self._queries += 1
                tasks.create_task(answer(query, client))

    async def _serve_tcp(self, listener: socket.socket, tasks: asyncio.TaskGroup) -> NoReturn:
        own = Endpoint(*listener.getsockname()[:2])
        while True:
            await asyncio.sleep(0)
            try:
                connection, sender = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # No descriptor is left.
                await asyncio.sleep(SHORTAGE_SECONDS)
                continue
            if self._connections >= MOST_CONNECTIONS:
                connection.close()
            else:
                self._connections += 1
                tasks.create_task(self._converse(connection, Asker(self._is_ours, True, Endpoint(*sender[:2]), own)))

    async def _converse(self, connection: socket.socket, asker: Asker) -> None:
        try:
            with connection, suppress(OSError, ValueError):  # A timeout, a closed connection, or a malformed query.
                while True:
                    async with asyncio.timeout(IDLE_SECONDS):
                        query = wire.parse_query(await read_message(connection, wire.LONGEST_QUERY_BYTES))
                    answer = await self._answer(query, asker)
                    async with asyncio.timeout(IDLE_SECONDS):
                        await write_message(connection, answer)
                    await asyncio.sleep(0)
        finally:
            self._connections -= 1
