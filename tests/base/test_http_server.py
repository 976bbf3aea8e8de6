"""What the HTTP server holds for its clients."""

import asyncio
import socket

from containerboot.base import limits
from containerboot.base.addresses import Endpoint
from containerboot.base.http_client import Request, Response, fetch
from containerboot.base.http_server import Server


def test_of_large_answers_that_nobody_reads_only_the_newest_are_kept():
    body = b"x" * (limits.ALL_ANSWERS_BYTES // 2 - limits.KIB)

    async def answer(request, hangup):
        return Response(200, body)

    async def received():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            await Server(answer).start(listener)
            address, streams = listener.getsockname(), []
            for _ in range(3):
                reader, writer = await asyncio.open_connection(*address)
                writer.write(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
                await reader.readuntil(b"\r\n\r\n")
                streams.append((reader, writer))
            whole = [await reader.read() == body for reader, _ in streams]
            for _, writer in streams:
                writer.close()
            return whole, (await fetch(Endpoint(*address), Request("GET", "/"), 20)).body == body

    assert asyncio.run(received()) == ([False, True, True], True)
