"""A small HTTP/1.1 server: one request to a connection, within limits, and no client can hold up another."""

import asyncio
import errno
import resource
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

import h11

from containerboot.base import limits, log
from containerboot.base.addresses import Endpoint
from containerboot.base.http_client import Request, Response, end_to_end

Hangup = Callable[[], Coroutine[Any, Any, None]]
Handler = Callable[[Request, Hangup], Awaitable[Response]]
_LINGER_SECONDS = 1
_PAUSE_SECONDS = 0.2
_FEWEST_WAITING = 8
_PHRASES = {200: "OK", 404: "Not Found", 500: "Internal Server Error", 503: "Service Unavailable"}  # They are optional.
_RUN_OUT = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


def text_response(status: int, text: str) -> Response:
    headers = [(b"Content-Type", b"text/plain; charset=utf-8"), (b"X-Content-Type-Options", b"nosniff")]
    return Response(status, text.encode(errors="replace"), headers)


class _Rejected(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.response = text_response(status, f"{reason}\n")


class _Client:
    """One connection. It is a bare socket, since a stream reads hundreds of KiB ahead of whoever asks."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.is_answered = False
        self.body_bytes = 0
        self.answer_bytes = 0

    async def receive(self) -> bytes:
        await asyncio.sleep(0)  # A read that need not wait does not yield, so a fast sender would starve the rest.
        return await asyncio.get_running_loop().sock_recv(self.socket, limits.REQUEST_HEAD_BYTES)

    async def next_event(self, parser: h11.Connection) -> object:
        await asyncio.sleep(0)  # One read may hold thousands of tiny chunks.
        while (event := parser.next_event()) is h11.NEED_DATA:
            parser.receive_data(await self.receive())
        return event

    async def hangup(self) -> None:
        with suppress(OSError):
            while await self.receive():
                continue

    async def answer(self, encoded: bytes) -> None:
        self.is_answered = True
        # The kernel usually takes it all at once, and then nothing is held.
        rest = memoryview(encoded)
        with suppress(BlockingIOError):
            rest = rest[self.socket.send(rest) :]
        if rest:
            _clients.hold_answer(self, len(encoded))
            async with asyncio.timeout(limits.REQUEST_SECONDS + len(rest) / limits.MIB):
                await asyncio.get_running_loop().sock_sendall(self.socket, rest)
            self.answer_bytes = 0
        self.socket.shutdown(socket.SHUT_WR)


class _Clients:
    """The connections of every listener, since descriptors and memory are the whole process's."""

    def __init__(self) -> None:
        self.tasks: dict[_Client, asyncio.Task[None]] = {}
        # Those on which we wait for the client, oldest first. The handler bounds the others.
        self.waiting: dict[_Client, None] = {}

    def admit(self, client: _Client, task: asyncio.Task[None]) -> None:
        """Take a connection. When full, close the oldest and not the newest, which may be the health probe."""
        # Half of the descriptors stay ours, to start tailscaled again. A request in progress takes a second one.
        share = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 - 2 * (len(self.tasks) - len(self.waiting))
        most = max(_FEWEST_WAITING, min(limits.OPEN_CONNECTIONS, share))
        while len(self.waiting) >= most:
            self.turn_out(next(iter(self.waiting)), f"more than {most} connections are open")
        self.tasks[client] = task
        self.waiting[client] = None
        task.add_done_callback(lambda _: self._close(client))

    def turn_out(self, client: _Client, why: str) -> None:
        del self.waiting[client]
        if not client.is_answered:
            with suppress(OSError):
                client.socket.send(_encode(text_response(503, f"{why}\n")))
        self.tasks.pop(client).cancel()

    def hold_body(self, client: _Client, size: int) -> None:
        if size + sum(each.body_bytes for each in self.tasks) > limits.ALL_BODIES_BYTES:
            raise _Rejected(503, f"more than {limits.ALL_BODIES_BYTES} bytes of request bodies are in progress")
        client.body_bytes += size

    def hold_answer(self, client: _Client, size: int) -> None:
        holders = [each for each in self.waiting if each.answer_bytes]
        while holders and size + sum(each.answer_bytes for each in holders) > limits.ALL_ANSWERS_BYTES:
            self.turn_out(holders.pop(0), "")
        client.answer_bytes = size

    def _close(self, client: _Client) -> None:
        self.tasks.pop(client, None)
        self.waiting.pop(client, None)
        client.socket.close()


_clients = _Clients()


class Server:
    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._has_run_out = False

    async def start(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        """Accept one connection in each turn of the loop, so that one that was turned out has closed by the next."""
        try:
            connection, _ = listener.accept()
        except OSError as error:
            if error.errno in _RUN_OUT:
                self._pause(listener, error)
            return
        self._has_run_out = False
        connection.setblocking(False)
        client = _Client(connection)
        _clients.admit(client, asyncio.create_task(self._serve(client), name="HTTP request"))

    def _pause(self, listener: socket.socket, error: OSError) -> None:
        if not self._has_run_out:
            log.warning(f"HTTP requests must wait: {error.strerror}. Raise the container's nofile or memory limit.")
        self._has_run_out = True
        for client in list(_clients.waiting):
            _clients.turn_out(client, str(error.strerror))
        loop = asyncio.get_running_loop()
        loop.remove_reader(listener)
        loop.call_later(_PAUSE_SECONDS, loop.add_reader, listener, self._accept, listener)

    async def _serve(self, client: _Client) -> None:
        with suppress(OSError):  # The client went away, or timed out.
            await client.answer(await self._respond(client))
            # Closing with input unread would reset the connection, and the client might never see the answer.
            async with asyncio.timeout(_LINGER_SECONDS):
                await client.hangup()

    async def _respond(self, client: _Client) -> bytes:
        try:
            request = await _read_request(client)
            del _clients.waiting[client]
            response = await self._handler(request, client.hangup)
            _clients.waiting[client] = None
            return _encode(response, head_only=request.method == "HEAD")
        except _Rejected as rejected:
            return _encode(rejected.response)
        finally:
            client.body_bytes = 0


async def _read_request(client: _Client) -> Request:
    parser = h11.Connection(h11.SERVER, max_incomplete_event_size=limits.REQUEST_HEAD_BYTES)
    try:
        async with asyncio.timeout(limits.REQUEST_SECONDS):
            head = await client.next_event(parser)
            if not isinstance(head, h11.Request):
                raise ConnectionResetError
            head_bytes = len(head.target) + sum(len(name) + len(value) for name, value in head.headers)
            if head_bytes > limits.REQUEST_HEAD_BYTES or len(head.headers) > limits.REQUEST_HEADERS:
                raise _head_too_large()
            _check_body_size(int(dict(head.headers).get(b"content-length", 0)))
            if parser.they_are_waiting_for_100_continue:
                client.socket.send(b"HTTP/1.1 100 Continue\r\n\r\n")
            body = bytearray()
            size = 0
            while isinstance(event := await client.next_event(parser), h11.Data):
                _check_body_size(size := size + len(event.data))
                if head.target.startswith(b"/debug/"):  # No other route reads a body.
                    _clients.hold_body(client, len(event.data))
                    body += event.data
    except TimeoutError:
        raise _Rejected(408, f"the request did not arrive within {limits.REQUEST_SECONDS} s") from None
    except h11.RemoteProtocolError as error:
        if error.error_status_hint == 431:
            raise _head_too_large() from None
        raise _Rejected(400, "this is not an HTTP request") from None
    (source, port, *_) = client.socket.getpeername()
    (local, *_) = client.socket.getsockname()
    ends = Endpoint(source.removeprefix("::ffff:"), port), local.removeprefix("::ffff:")
    return Request(head.method.decode(), head.target.decode("latin-1"), head.headers.raw_items(), bytes(body), *ends)


def _head_too_large() -> _Rejected:
    most = f"{limits.REQUEST_HEAD_BYTES} bytes or {limits.REQUEST_HEADERS} headers"
    return _Rejected(431, f"the request's head is larger than {most}")


def _check_body_size(size: int) -> None:
    if size > limits.REQUEST_BODY_BYTES:
        raise _Rejected(413, f"the request's body is larger than {limits.REQUEST_BODY_BYTES} bytes")


def _encode(response: Response, *, head_only: bool = False) -> bytes:
    headers = [
        *end_to_end(response.headers),
        (b"Content-Length", b"%d" % len(response.body)),
        (b"Connection", b"close"),
    ]
    reason = _PHRASES.get(response.status, "")
    head = h11.Connection(h11.SERVER).send(h11.Response(status_code=response.status, reason=reason, headers=headers))
    return (head or b"") + (b"" if head_only else response.body)
