"""Backends that take a connection, and then do something else than serve a page."""

import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache

from tests.fakes.certificates import self_signed
from tests.lab.traffic import PORT, Backend


class OddBackend(Backend):
    """`manner` is a function of each connection. While it is None, the backend serves its page."""

    def __init__(self, network, address, manner, port=PORT):
        self.manner, self.requests = manner, []
        super().__init__(network, "odd", [address], port)

    def _page(self, connection, client):
        if not self.manner:
            return super()._page(connection, client)
        with connection, suppress(OSError):
            connection.settimeout(20)
            return self.manner(self, connection, client)


def answering(text):
    def manner(backend, connection, client):
        backend.requests.append(connection.recv(9000))
        connection.sendall(text)

    return manner


def never_answering(backend, connection, client):
    while connection.recv(9000):
        pass


def speaking_tls(directory):
    """With a certificate of its own."""
    (path := directory / "own.pem").write_bytes(_pair())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)

    def manner(backend, connection, client):
        with context.wrap_socket(connection, server_side=True) as secured:
            Backend._page(backend, secured, client)

    return manner


@cache
def _pair():
    certificate, key = self_signed("own.example", datetime.now(UTC) + timedelta(days=9))
    return key + certificate
