"""A listener with a thread for each connection, and HTTP on top of it."""

import json
import socket
import threading
import traceback
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit


class Listener:
    """What goes wrong in `handle` is added to `faults`, since no test would see it in a thread."""

    def __init__(self, server, handle, faults):
        self.address = server.getsockname()
        self._server, self._handle, self._faults = server, handle, faults
        self._connections = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with self._server, suppress(OSError):
            while True:
                connection = self._server.accept()[0]
                self._connections.add(connection)
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection):
        try:
            with connection, suppress(OSError, EOFError):
                self._handle(connection)
        except Exception:
            self._faults.append(traceback.format_exc())
        finally:
            self._connections.discard(connection)

    def close(self):
        for each in (self._server, *self._connections.copy()):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


def listen_unix(path):
    with suppress(FileNotFoundError):
        path.unlink()
    return socket.create_server(str(path), family=socket.AF_UNIX)


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes


class Answer(NamedTuple):
    status: int
    body: object = b""  # Bytes or text as they are, an iterator of lines as a stream, and all else as JSON.
    headers: dict | None = None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def _respond(self):
        target, sent = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        request = Request(self.command, unquote(target.path), dict(parse_qsl(target.query)), self.headers, sent)
        status, body, headers = self.server(request)
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, str(value))
        if isinstance(body, Iterator):
            self.send_header("Connection", "close")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for line in body:
                chunk = json.dumps(line).encode() + b"\n"
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            self.wfile.write(b"0\r\n\r\n")
            return
        body = body if isinstance(body, bytes) else (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _respond

    def log_message(self, *args):
        pass


def speak_http(answer):
    """A Listener's `handle`, from a function of a Request. That hangs up by raising an OSError."""
    return lambda connection: _Handler(connection, "", answer)
