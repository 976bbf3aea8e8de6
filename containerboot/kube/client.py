"""Requests to the API server as this Pod's service account. Every call blocks, and none looks a name up."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kubernetes.client.configuration import Configuration
from kubernetes.client.rest import RESTClientObject

from containerboot import __version__
from containerboot.base.addresses import Address, Endpoint, join_host_port
from containerboot.base.errors import Transient, raise_if_shortage
from containerboot.base.host import SERVICE_ACCOUNT
from containerboot.kube.transport import interrupt, rest_client, send, stream

CONNECT_SECONDS = 3
CALL_SECONDS = 13  # The server itself gives a patch up after 10 s.
_HEADERS = {
    "Content-Type": "application/json",
    "Accept": "application/json",
    "User-Agent": f"containerboot/{__version__}",
}


class Client:
    """One connection to one address of the server. After a failure, make another: the CA may have changed too."""

    def __init__(self, server: Endpoint, address: Address) -> None:
        self._server = server
        self._url = f"https://{join_host_port(address, server.port)}"
        configuration = Configuration(host=self._url)
        configuration.ssl_ca_cert = f"{SERVICE_ACCOUNT}/ca.crt"
        configuration.tls_server_name = server.host
        self._rest: RESTClientObject = rest_client(configuration)

    def request(
        self, method: str, path: str, body: object, headers: dict[str, str]
    ) -> tuple[int, str, dict[str, Any] | None]:
        """Return the status, Retry-After, and the answer if it is JSON. Raises Transient if there is no answer."""
        with self._signed(headers) as (sent, token):
            answer = send(self._rest, method, self._url + path, sent, body, (CONNECT_SECONDS, CALL_SECONDS))
        try:
            document = json.loads(answer.body.replace(token.encode(), b"<hidden>"))
        except ValueError:
            document = None
        return answer.status, answer.retry_after, document if isinstance(document, dict) else None

    def lines(self, path: str, headers: Mapping[str, str], seconds: float) -> Iterator[tuple[int, bytes]]:
        """Yield the status of a watch, first alone and then with each line. The server should end it in `seconds`."""
        with self._signed(headers) as (sent, _):
            yield from stream(self._rest, self._url + path, sent, (CONNECT_SECONDS, seconds + CALL_SECONDS))

    def interrupt(self) -> None:
        """End the watch. This alone does not block, and may be called from another thread."""
        interrupt(self._rest)

    def close(self) -> None:
        self._rest.pool_manager.clear()

    @contextmanager
    def _signed(self, headers: Mapping[str, str]) -> Iterator[tuple[dict[str, str], str]]:
        """Give the headers to send and the token in them, and keep that token out of an error."""
        token = _token()
        try:
            yield {**_HEADERS, **headers, "Host": str(self._server), "Authorization": f"Bearer {token}"}, token
        except Transient as error:
            raise Transient(
                f"the API server at {self._server} cannot be reached: {error}".replace(token, "<hidden>")
            ) from None


def _token() -> str:
    """Read the service account's token. Each request does, since the kubelet rotates it."""
    path = f"{SERVICE_ACCOUNT}/token"
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            token = file.read().strip()
    except OSError as error:
        raise_if_shortage(error)
        raise Transient(f"{path} cannot be read: {error.strerror}. Set automountServiceAccountToken to true") from None
    if not (token and token.isascii() and token.isprintable()):
        raise Transient(f"{path} does not hold a token on one line. Set automountServiceAccountToken to true")
    return token
