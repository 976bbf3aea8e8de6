"""Real packets: a backend that says who it is, and the clients that ask it."""

import hashlib
import http.client
import itertools
import random
import selectors
import socket
import threading
from contextlib import closing, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple

from tests.support.waiting import eventually

PORT = 8080


@cache
def ten_megabytes():
    return random.Random(0).randbytes(10_000_000)


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()


def ask_on(client, method, path, body, headers):
    try:
        client.request(method, path, body, headers or {})
        response = client.getresponse()
        return Reply(response.status, response.headers, response.read())
    except http.client.HTTPException as error:
        raise ConnectionError(repr(error)) from error


def exchange(connection, method, path, body=None, headers=None):
    with closing(http.client.HTTPConnection("lab")) as client:
        client.sock = connection
        return ask_on(client, method, path, body, headers)


def request(network, address, port, path="/", method="GET", body=None, headers=None, timeout=3):
    return exchange(network.connect(address, port, timeout=timeout), method, path, body, headers)


def tcp_name(network, address, port=PORT, host=None):
    """The name of the backend that answers."""
    return request(network, address, port, headers=host and {"Host": host}, timeout=2).text


def asking_from_new_ports(network, address, port=PORT, host=None):
    """A function that does as `tcp_name`. tailscaled's own TCP stack may ignore a port that it has seen just before."""
    source_ports = itertools.count(20_000)

    def ask_once():
        connection = network.connect(address, port, timeout=5, source_port=next(source_ports))
        return exchange(connection, "GET", "/", None, host and {"Host": host}).text

    return ask_once


def ask(flow):
    flow.send(b"who?")
    return flow.recv(100).decode()


def udp_flow(network, address, port=PORT):
    return network.connect(address, port, kind=socket.SOCK_DGRAM, timeout=0.5)


def udp_name(network, address, port=PORT):
    with udp_flow(network, address, port) as flow:
        return ask(flow)


def assert_reaches(network, address, backend, port=PORT):
    """By TCP and by UDP. The first packets of a new WireGuard session may be lost, so each gets some time."""
    eventually(lambda: tcp_name(network, address, port) == backend.name, 45)
    eventually(lambda: udp_name(network, address, port) == backend.name)


def assert_carries_ten_megabytes(network, address, port=PORT, host=None):
    blob, options = ten_megabytes(), {"headers": host and {"Host": host}, "timeout": 30}
    assert request(network, address, port, "/blob", **options).body == blob
    assert request(network, address, port, "/", "POST", blob, **options).text == hashlib.sha256(blob).hexdigest()


def both_ends(stack, client, dialled, backend, listening):
    """Of one connection that has carried data each way. They close with `stack`."""
    with backend.open_socket(listening[0]) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(listening)
        listener.listen()
        listener.settimeout(10)
        near = stack.enter_context(eventually(lambda: client.connect(*dialled), 45))
        far = stack.enter_context(listener.accept()[0])
    for sender, receiver in ((near, far), (far, near)):
        sender.settimeout(10)
        sender.sendall(b"hello")
        assert receiver.recv(5) == b"hello"
    return near, far


class Page(BaseHTTPRequestHandler):
    timeout = 30

    def do_GET(self):
        self._answer(ten_megabytes() if self.path == "/blob" else self.server.name.encode())

    def do_POST(self):
        self._answer(hashlib.sha256(self.rfile.read(int(self.headers["Content-Length"]))).hexdigest().encode())

    def _answer(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Seen-From", self.client_address[0])
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


class PortServer:
    """Listens on TCP and UDP at each of `addresses`, and calls a subclass's `_accept` and `_take_datagram`."""

    _passing_errors = (OSError,)

    def __init__(self, network, addresses, port):
        self._selector = selectors.DefaultSelector()
        for address in addresses:
            for kind, handle in ((socket.SOCK_STREAM, self._accept), (socket.SOCK_DGRAM, self._take_datagram)):
                server = network.open_socket(address, kind)
                server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                server.bind((address, port))
                if kind == socket.SOCK_STREAM:
                    server.listen(512)
                self._selector.register(server, selectors.EVENT_READ, handle)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self):
        while not self._stop.is_set():
            for key, _ in self._selector.select(0.1):
                with suppress(*self._passing_errors):
                    key.data(key.fileobj)

    def close(self):
        self._stop.set()
        self._thread.join()
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()
        self._selector.close()


class Backend(PortServer):
    """Answers HTTP and UDP with its name, at each of `addresses` in a network."""

    def __init__(self, network, name, addresses, port=PORT):
        self.name = name
        super().__init__(network, addresses, port)

    def _accept(self, server):
        threading.Thread(target=self._page, args=server.accept(), daemon=True).start()

    def _page(self, connection, client):
        with connection, suppress(OSError):
            Page(connection, client, self)

    def _take_datagram(self, server):
        server.sendto(self.name.encode(), server.recvfrom(100)[1])


class Database:
    """A listener on port 3306 that tells whether its program has been given any connection."""

    def __init__(self, host):
        self._listener = host.open_socket(host.ipv4)
        self._listener.bind((host.ipv4, 3306))
        self._listener.listen(512)
        self._listener.setblocking(False)

    def was_seen(self):
        with suppress(BlockingIOError):
            return bool(self._listener.accept())
        return False

    def close(self):
        self._listener.close()


class Repeating:
    """Calls `attempt` in the background, a bounded number of times, and keeps each result or error."""

    def __init__(self, attempt, interval=0.02, most=200_000):
        self.results, self.errors = [], []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(attempt, interval, most), daemon=True)

    def _run(self, attempt, interval, most):
        for _ in range(most):
            try:
                self.results.append(attempt())
            except (OSError, AssertionError) as error:
                self.errors.append(error)
            if self._stop.wait(interval):
                return

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._thread.join()


def raw_request(pod, data):
    """All that our listener answers to these bytes."""
    with pod.connect("127.0.0.1", 9002, timeout=15) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()
