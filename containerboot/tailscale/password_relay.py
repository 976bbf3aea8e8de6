"""Keeping the password in a login server's URL off the command line. No file can stand in for that flag.

`tailscale up` gets the URL without it, and a private socket. What passes there gains the password on its way to
tailscaled, and loses it on the way back.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import h11
import msgspec

from containerboot.base.errors import Transient
from containerboot.base.http_client import Request, end_to_end, next_event, stream
from containerboot.base.sockets import listen_private
from containerboot.base.tasks import first_to_end
from containerboot.tailscale.saved_login import without_login

_CONTROL_URL = rb'(?<="ControlURL":)\s*"(?:[^"\\]|\\.)*"'


@asynccontextmanager
async def socket_for_up(daemon_socket: str, url: str) -> AsyncIterator[str]:
    """Give the socket on which `up` may name this login server without its password."""
    if without_login(url) == url:
        yield daemon_socket
        return
    path = f"{daemon_socket}.up"
    server = await asyncio.start_unix_server(partial(_serve, daemon_socket, url), sock=listen_private(path))
    try:
        yield path
    finally:
        server.close()
        with suppress(OSError):
            os.unlink(path)


async def _serve(daemon_socket: str, url: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Pass one request on, and its answer back. That may be the event bus, which lasts until the CLI hangs up."""
    parser = h11.Connection(h11.SERVER)

    async def relay(request: Request) -> None:
        async with stream(daemon_socket, request) as (response, chunks):
            headers = [*end_to_end(response.headers), (b"Connection", b"close")]
            writer.write(parser.send(h11.Response(status_code=response.status, headers=headers)))
            if request.target.endswith("/prefs"):
                body = b"".join([chunk async for chunk in chunks])
                writer.write(parser.send(h11.Data(_with_url(body, without_login))))
            async for chunk in chunks:
                writer.write(parser.send(h11.Data(chunk)))
            writer.write(parser.send(h11.EndOfMessage()))

    try:
        with suppress(OSError, Transient, h11.ProtocolError):  # The CLI then says that its call has failed.
            if isinstance(head := await next_event(parser, reader), h11.Request):
                body = bytearray()
                while isinstance(event := await next_event(parser, reader), h11.Data):
                    body += event.data
                whole = _with_url(bytes(body), lambda given: url if given == without_login(url) else given)
                request = Request(head.method.decode(), head.target.decode(), head.headers.raw_items(), whole)
                await first_to_end(relay(request), reader.read(1))
    finally:
        writer.close()


def _with_url(body: bytes, change: Callable[[str], str]) -> bytes:
    return re.sub(_CONTROL_URL, lambda found: msgspec.json.encode(change(msgspec.json.decode(found[0]))), body)
