"""An HTTPS server on the bridge, for the relays."""

import socket
import ssl
import threading
from contextlib import suppress

from tests.lab.world import BRIDGE4


class TlsServer:
    def __init__(self, world, port, certificate, key, handle):
        """`handle` gets each connection and its client's address, in a thread of its own."""
        self._handle = handle
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(certificate, key)
        self._listener = world.open_socket(BRIDGE4)
        self._listener.bind((BRIDGE4, port))
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept(), daemon=True).start()

    def _serve(self, connection, client):
        with suppress(OSError), self._tls.wrap_socket(connection, server_side=True) as secured:
            self._handle(secured, client)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
