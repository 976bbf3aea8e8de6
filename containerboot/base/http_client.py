"""A small HTTP/1.1 client: one request to a connection."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

import h11

from containerboot.base import limits
from containerboot.base.addresses import Endpoint
from containerboot.base.errors import Transient, raise_if_shortage

Headers = Sequence[tuple[bytes, bytes]]
_CHUNK_BYTES = 64 * limits.KIB
_PER_CONNECTION = {b"connection", b"content-length", b"expect", b"keep-alive", b"transfer-encoding", b"upgrade"}


class Request(NamedTuple):
    method: str
    target: str
    headers: Headers = ()
    body: bytes = b""
    client: Endpoint | None = None  # Of a request that we have received.
    local_address: str = ""


class Response(NamedTuple):
    status: int
    body: bytes = b""
    headers: Headers = ()

    def header(self, name: str) -> str:
        return next((value.decode("latin-1") for key, value in self.headers if key.decode().lower() == name), "")


def end_to_end(headers: Headers) -> list[tuple[bytes, bytes]]:
    """Return the headers that a relay passes on."""
    return [(name, value) for name, value in headers if name.lower() not in _PER_CONNECTION]


async def next_event(connection: h11.Connection, reader: asyncio.StreamReader) -> object:
    while (event := connection.next_event()) is h11.NEED_DATA:
        connection.receive_data(await reader.read(_CHUNK_BYTES))
    return event


@asynccontextmanager
async def stream(server: str | Endpoint, request: Request) -> AsyncIterator[tuple[Response, AsyncIterator[bytes]]]:
    """Send a request, and give the response's head and its body as it arrives. A text `server` is a Unix socket."""
    connection = h11.Connection(h11.CLIENT)
    headers = [*end_to_end(request.headers), (b"Connection", b"close")]
    if request.body or request.method not in ("GET", "HEAD"):
        headers.append((b"Content-Length", b"%d" % len(request.body)))
    if not any(name.lower() == b"host" for name, _ in headers):
        headers.append((b"Host", str(server).encode()))

    async def body() -> AsyncIterator[bytes]:
        while isinstance(event := await next_event(connection, reader), h11.Data):
            yield event.data

    try:
        if isinstance(server, str):
            reader, writer = await asyncio.open_unix_connection(server)
        else:
            reader, writer = await asyncio.open_connection(server.host, server.port)
        try:
            head = h11.Request(method=request.method, target=request.target, headers=headers)
            for part in (head, h11.Data(request.body), h11.EndOfMessage()):
                writer.write(connection.send(part) or b"")
            while isinstance(event := await next_event(connection, reader), h11.InformationalResponse):
                continue
            if not isinstance(event, h11.Response):
                raise Transient("the connection closed without an answer")
            yield Response(event.status_code, headers=event.headers.raw_items()), body()
        finally:
            writer.transport.abort()
    except OSError as error:
        raise_if_shortage(error)
        raise Transient(os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)) from None
    except h11.RemoteProtocolError:
        raise Transient("the answer broke off or was not HTTP") from None
    except (h11.LocalProtocolError, UnicodeError):
        raise Transient("the address cannot go in an HTTP request") from None


async def fetch(server: str | Endpoint, request: Request, timeout_seconds: float) -> Response:
    try:
        async with asyncio.timeout(timeout_seconds), stream(server, request) as (response, chunks):
            body = bytearray()
            async for chunk in chunks:
                body += chunk
                if len(body) > limits.REPLY_BYTES:
                    raise Transient(f"the answer is larger than {limits.REPLY_BYTES // limits.MIB} MiB")
            return response._replace(body=bytes(body))
    except TimeoutError:
        raise Transient(f"no answer in {timeout_seconds:g} s") from None
