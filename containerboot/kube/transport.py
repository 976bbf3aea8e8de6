"""Requests through the `kubernetes` package's REST client.

They go to its pool, since its own `request` reads bodies and reports errors differently from release to release.
"""

import json
import socket
import ssl
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import urllib3
from kubernetes.client.configuration import Configuration
from kubernetes.client.rest import RESTClientObject

from containerboot.base.errors import Transient

# Level 1 takes RSA keys from 1,024 bits on, as Go does.
_CIPHERS = "ECDHE+AESGCM:ECDHE+CHACHA20:ECDHE+AES:@SECLEVEL=1"
# The connection may rest for ten minutes. The kernel keeps it known to NAT gateways, and finds out if it has died.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
_SOCKET_OPTIONS = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    # Closing drops what is unsent. Otherwise the kernel could still deliver a patch that we gave up, after a later one.
    (socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), value)
        for name, value in _KEEP_ALIVE.items()
        if hasattr(socket, name)
    ),
]


class _BoundedSocket(ssl.SSLSocket):
    """A socket with one deadline for all its reads, so that a server that trickles cannot hold the thread for ever."""

    def read(self, *args: Any) -> Any:
        self._allow_what_is_left()
        return super().read(*args)

    def send(self, *args: Any) -> int:
        self._allow_what_is_left()
        return super().send(*args)

    def _allow_what_is_left(self) -> None:
        assert isinstance(self.context, _Context)
        if (seconds := self.context.deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self.context.in_use = self
        self.settimeout(seconds)


class _Context(ssl.SSLContext):
    sslsocket_class = _BoundedSocket
    deadline = 0.0  # Of the request in progress.
    in_use: socket.socket | None = None


class Answer(NamedTuple):
    status: int
    retry_after: str
    body: bytes


def rest_client(configuration: Configuration) -> RESTClientObject:
    """Return the package's REST client, with no proxy and no retries.

    ApiClient would only add typed models, and pydantic for them, which takes as long to load as all the rest.
    """
    configuration.retries = False
    configuration.proxy = None
    client = RESTClientObject(configuration)
    client.pool_manager.connection_pool_kw["socket_options"] = _SOCKET_OPTIONS
    if configuration.verify_ssl:
        context = client.pool_manager.connection_pool_kw["ssl_context"] = _verify_as_go_does()
        if not configuration.ssl_ca_cert:
            context.load_default_certs()
    return client


def _verify_as_go_does() -> ssl.SSLContext:
    """Make a TLS context that verifies chain and name, but takes a CA with no keyUsage, or an intermediate one."""
    context = _Context(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    context.hostname_checks_common_name = False
    context.set_ciphers(_CIPHERS)
    return context


def send(
    client: RESTClientObject,
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: object,
    timeout_seconds: tuple[float, float],
) -> Answer:
    """Send one request. The timeouts are to connect and for the whole call. Raises Transient if there is no answer."""
    if context := client.pool_manager.connection_pool_kw.get("ssl_context"):
        context.deadline = time.monotonic() + timeout_seconds[1]
    timeout = urllib3.Timeout(connect=timeout_seconds[0], read=timeout_seconds[1])
    content = None if body is None else json.dumps(body).encode()
    try:
        response = client.pool_manager.request(method, url, headers=dict(headers), body=content, timeout=timeout)
    except (urllib3.exceptions.HTTPError, OSError) as error:
        raise Transient(_root_cause(error)) from None
    return Answer(response.status, response.headers.get("Retry-After", ""), response.data)


def stream(
    client: RESTClientObject, url: str, headers: Mapping[str, str], timeout_seconds: tuple[float, float]
) -> Iterator[tuple[int, bytes]]:
    """Send a GET. Yield its status with no bytes at once, and then with each line of the body as that arrives."""
    client.pool_manager.connection_pool_kw["ssl_context"].deadline = time.monotonic() + timeout_seconds[1]
    timeout = urllib3.Timeout(connect=timeout_seconds[0], read=timeout_seconds[1])
    try:
        with client.pool_manager.request(
            "GET", url, headers=dict(headers), timeout=timeout, preload_content=False
        ) as response:
            yield response.status, b""
            yield from ((response.status, line) for line in response)
    except (urllib3.exceptions.HTTPError, OSError) as error:
        raise Transient(_root_cause(error)) from None


def interrupt(client: RESTClientObject) -> None:
    """Make the request that another thread is waiting on fail."""
    context = client.pool_manager.connection_pool_kw["ssl_context"]
    context.deadline = 0
    if context.in_use:
        with suppress(OSError):
            socket.socket.shutdown(context.in_use, socket.SHUT_RDWR)


def _root_cause(error: BaseException) -> str:
    while deeper := error.__cause__ or error.__context__:
        error = deeper
    return getattr(error, "strerror", None) or " ".join(str(error).split())[:200]
