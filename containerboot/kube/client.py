"""The API server. The only importer of `kubernetes`; every call blocks."""

import base64
from collections.abc import Mapping
from typing import Any

import msgspec
import urllib3
from kubernetes.client import Configuration
from kubernetes.client.api_client import ApiClient
from kubernetes.client.exceptions import ApiException
from kubernetes.config import ConfigException
from kubernetes.config.incluster_config import InClusterConfigLoader

from containerboot.base.addresses import Endpoint
from containerboot.base.errors import Fatal, Refused, Transient
from containerboot.base.host import SERVICE_ACCOUNT

CONNECT_SECONDS, READ_SECONDS = 3, 10
# A patch is otherwise answered with the whole Secret, keys and all.
_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"
_NO_ACCOUNT = "Set automountServiceAccountToken to true, or set TS_KUBE_SECRET to an empty value and use TS_STATE_DIR."


class Kube:
    def __init__(self, servers: list[Endpoint]) -> None:
        """`servers` are addresses of one API server. When one does not connect, the next is used."""
        try:
            with open(f"{SERVICE_ACCOUNT}/namespace") as file:
                self.namespace = file.read().strip()
        except OSError as error:
            raise Fatal(f"TS_KUBE_SECRET needs {SERVICE_ACCOUNT}/namespace: {error.strerror}. {_NO_ACCOUNT}") from None
        self._servers = list(servers)
        self._client: ApiClient | None = None

    @property
    def server(self) -> Endpoint:
        return self._servers[0]

    def prefer(self, server: Endpoint) -> None:
        if server != self.server:
            self._servers.sort(key=lambda each: each != server)
            self._disconnect()

    def allowed(self, verb: str, resource: str, name: str = "") -> bool:
        """Raises when the answer is unknown: a failed check is never a no."""
        attributes = {"namespace": self.namespace, "verb": verb, "resource": resource, "name": name}
        review = {
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": attributes},
        }
        _, answer = self._request("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
        status = answer.get("status", {})
        if not status.get("allowed") and status.get("evaluationError") and "not found" not in status["evaluationError"]:
            raise Transient(f"the API server could not check our permissions: {status['evaluationError']}")
        return bool(status.get("allowed"))

    def read_secret(self, name: str) -> dict[str, bytes] | None:
        status, secret = self._request("GET", self._path("secrets", name), accepted=(404,))
        return (
            None if status == 404 else {key: base64.b64decode(text) for key, text in (secret.get("data") or {}).items()}
        )

    def patch_secret(self, name: str, fields: Mapping[str, bytes | None]) -> None:
        """Change these keys alone. Refused if the Secret would be too large."""
        data = {key: None if value is None else base64.b64encode(value).decode() for key, value in fields.items()}
        headers = {"Content-Type": "application/strategic-merge-patch+json", "Accept": _METADATA_ONLY}
        path = f"{self._path('secrets', name)}?fieldManager=tailscale-container"
        status, answer = self._request("PATCH", path, {"data": data}, headers, accepted=(413, 422))
        if status == 413 or (status == 422 and "Too long" in answer.get("message", "")):
            raise Refused(f"Secret {name} would be larger than 1 MiB")
        if status == 422:
            raise Transient(f"the API server refused a change to Secret {name}: {answer.get('message', '')[:300]}")

    def create_event(self, event: dict[str, Any]) -> None:
        """An Event of that name that exists already is left as it is."""
        self._request("POST", self._path("events"), event, accepted=(409,))

    def _path(self, *parts: str) -> str:
        return "/".join(("/api/v1/namespaces", self.namespace, *parts))

    def _connect(self) -> ApiClient:
        configuration = Configuration(retries=False)
        configuration.proxy = None
        environ = {"KUBERNETES_SERVICE_HOST": self.server.host, "KUBERNETES_SERVICE_PORT": str(self.server.port)}
        loader = InClusterConfigLoader(f"{SERVICE_ACCOUNT}/token", f"{SERVICE_ACCOUNT}/ca.crt", environ=environ)
        loader.load_and_set(configuration)
        return ApiClient(configuration)

    def _disconnect(self) -> None:
        if self._client:
            self._client.rest_client.pool_manager.clear()
        self._client = None

    def _request(
        self,
        method: str,
        path: str,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        accepted: tuple[int, ...] = (),
    ) -> tuple[int, dict[str, Any]]:
        server = self.server
        try:
            client = self._client = self._client or self._connect()
            sent = {"Content-Type": "application/json", "Accept": "application/json", **(headers or {})}
            call = client.param_serialize(method, path, header_params=sent, body=body, auth_settings=["BearerToken"])
            response = client.call_api(*call, _request_timeout=(CONNECT_SECONDS, READ_SECONDS))
            content = response.read()
        except ConfigException as error:
            raise Transient(f"the service account in {SERVICE_ACCOUNT} is not usable: {error} {_NO_ACCOUNT}") from None
        except (urllib3.exceptions.HTTPError, ApiException, OSError) as error:
            self._disconnect()
            self._servers.append(self._servers.pop(0))
            raise Transient(f"the API server at {server} cannot be reached: {_root_cause(error)}") from None
        try:
            answer = msgspec.json.decode(content, type=dict[str, Any])
        except msgspec.DecodeError:
            raise Transient(f"the API server answered {response.status}, and not with JSON") from None
        if response.status in (200, 201, *accepted):
            return response.status, answer
        if response.status == 401:
            self._disconnect()  # The token has rotated, and a new client reads it at once.
        raise Transient(f"the API server answered {response.status}: {str(answer.get('message', ''))[:300]}")


def _root_cause(error: BaseException) -> str:
    while deeper := error.__cause__ or error.__context__:
        error = deeper
    return getattr(error, "strerror", None) or " ".join(str(error).split())[:200]
