"""The helper process that has `kubernetes`: one request to the API server at a time."""

import gc
import importlib.util
import json
import sys
from functools import cache
from typing import Any

from containerboot import __version__
from containerboot.base.addresses import join_host_port
from containerboot.base.errors import Transient
from containerboot.base.helper import answer_calls
from containerboot.base.host import SERVICE_ACCOUNT

CONNECT_SECONDS, READ_SECONDS = 3, 10
_AGENT = f"containerboot/{__version__}"

gc.disable()
# The package's own __init__ loads kubeconfig, OAuth, YAML and WebSocket support, which doubles the time to load it.
_spec = importlib.util.find_spec("kubernetes")
assert _spec
sys.modules["kubernetes"] = importlib.util.module_from_spec(_spec)

from kubernetes.client.configuration import Configuration  # noqa: E402
from kubernetes.client.rest import RESTClientObject  # noqa: E402

from containerboot.kube.transport import rest_client, send  # noqa: E402

gc.freeze()
gc.enable()


def request(
    host: str, port: int, method: str, path: str, body: object, headers: dict[str, str]
) -> tuple[int, str, dict[str, Any] | None]:
    """The status, Retry-After, and the answer if it is JSON. Transient if there is no answer."""
    server, token = join_host_port(host, port), _token()
    sent = {"Content-Type": "application/json", "Accept": "application/json", "User-Agent": _AGENT, **headers}
    sent["Authorization"] = f"Bearer {token}"
    try:
        status, retry_after, content = send(
            _client(server), method, f"https://{server}{path}", sent, body, (CONNECT_SECONDS, READ_SECONDS)
        )
    except Transient as error:
        _client.cache_clear()
        cause = str(error).replace(token, "<hidden>")
        raise Transient(f"the API server at {server} cannot be reached: {cause}") from None
    try:
        answer = json.loads(content.replace(token.encode(), b"<hidden>"))
    except ValueError:
        answer = None
    return status, retry_after, answer if isinstance(answer, dict) else None


def _token() -> str:
    """Read for each request, since the kubelet rotates it."""
    path = f"{SERVICE_ACCOUNT}/token"
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            token = file.read().strip()
    except OSError as error:
        raise Transient(f"{path} cannot be read: {error.strerror}. Set automountServiceAccountToken to true") from None
    if not (token and token.isascii() and token.isprintable()):
        raise Transient(f"{path} does not hold a token on one line. Set automountServiceAccountToken to true")
    return token


@cache
def _client(server: str) -> RESTClientObject:
    configuration = Configuration(host=f"https://{server}")
    configuration.ssl_ca_cert = f"{SERVICE_ACCOUNT}/ca.crt"
    return rest_client(configuration)


if __name__ == "__main__":
    answer_calls(request)
