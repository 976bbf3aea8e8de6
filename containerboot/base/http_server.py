"""A small HTTP/1.1 server: one request to a connection, within limits, and no client can hold up another."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Coroutine
from http import HTTPStatus
from typing import Any

import h11

from containerboot.base import limits
from containerboot.base.http_client import Request, Response, end_to_end, next_event

Hangup = Callable[[], Coroutine[Any, Any, None]]
Handler = Callable[[Request, Hangup], Awaitable[Response]]
_LINGER_SECONDS = 1


def text_response(status: int, text: str) -> Response:
    headers = [(b"Content-Type", b"text/plain; charset=utf-8"), (b"X-Content-Type-Options", b"nosniff")]
    return Response(status, text.encode(errors="replace"), headers)


class _Rejected(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.response = text_response(status, f"{reason}\n")


class Server:
    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        # Connections on which we wait for the client, oldest first. The handler bounds the others.
        self._idle: dict[asyncio.StreamWriter, None] = {}

    async def start(self, listener: socket.socket) -> asyncio.Server:
        return await asyncio.start_server(self._serve, sock=listener, backlog=limits.OPEN_CONNECTIONS)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def hangup() -> None:
            try:
                while await reader.read(limits.REQUEST_HEAD_BYTES):
                    continue
            except OSError:
                return

        self._make_room()
        self._idle[writer] = None
        head_only = False
        try:
            try:
                request = await _read_request(reader, writer)
                head_only = request.method == "HEAD"
                self._idle.pop(writer, None)
                response = await self._handler(request, hangup)
                self._idle[writer] = None
            except _Rejected as rejected:
                response = rejected.response
            writer.write(_encode(response, head_only=head_only))
            writer.write_eof()
            async with asyncio.timeout(limits.REQUEST_SECONDS):
                await writer.drain()
            # Closing with input unread would reset the connection, and the client might never see the answer.
            async with asyncio.timeout(_LINGER_SECONDS + writer.transport.get_write_buffer_size() / limits.KIB):
                await hangup()
        except (OSError, RuntimeError):  # The client went away, or was turned out, or timed out.
            return
        finally:
            self._idle.pop(writer, None)
            writer.transport.abort()

    def _make_room(self) -> None:
        """Turn out the oldest, not the newest: that may be the health probe."""
        while len(self._idle) >= limits.OPEN_CONNECTIONS:
            oldest = next(iter(self._idle))
            del self._idle[oldest]
            try:
                oldest.write(_encode(text_response(503, f"more than {limits.OPEN_CONNECTIONS} connections are open\n")))
            except RuntimeError:  # It already has its answer.
                pass
            oldest.transport.abort()


async def _read_request(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Request:
    connection = h11.Connection(h11.SERVER, max_incomplete_event_size=limits.REQUEST_HEAD_BYTES)
    head_too_large = _Rejected(431, f"the request's head is larger than {limits.REQUEST_HEAD_BYTES} bytes")
    body_too_large = _Rejected(413, f"the request's body is larger than {limits.REQUEST_BODY_BYTES} bytes")
    try:
        async with asyncio.timeout(limits.REQUEST_SECONDS):
            head = await next_event(connection, reader)
            if not isinstance(head, h11.Request):
                raise ConnectionResetError
            if (
                len(head.target) + sum(len(name) + len(value) for name, value in head.headers)
                > limits.REQUEST_HEAD_BYTES
            ):
                raise head_too_large
            if int(dict(head.headers).get(b"content-length", 0)) > limits.REQUEST_BODY_BYTES:
                raise body_too_large
            if connection.they_are_waiting_for_100_continue:
                writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            body = bytearray()
            while isinstance(event := await next_event(connection, reader), h11.Data):
                body += event.data
                if len(body) > limits.REQUEST_BODY_BYTES:
                    raise body_too_large
    except TimeoutError:
        raise _Rejected(408, f"the request did not arrive within {limits.REQUEST_SECONDS} s") from None
    except h11.RemoteProtocolError as error:
        raise (
            head_too_large if error.error_status_hint == 431 else _Rejected(400, "this is not an HTTP request")
        ) from None
    return Request(head.method.decode(), head.target.decode("latin-1"), head.headers.raw_items(), bytes(body))


def _encode(response: Response, *, head_only: bool = False) -> bytes:
    headers = [
        *end_to_end(response.headers),
        (b"Content-Length", b"%d" % len(response.body)),
        (b"Connection", b"close"),
    ]
    reason = next((status.phrase for status in HTTPStatus if status == response.status), "")
    head = h11.Connection(h11.SERVER).send(h11.Response(status_code=response.status, reason=reason, headers=headers))
    return (head or b"") + (b"" if head_only else response.body)
