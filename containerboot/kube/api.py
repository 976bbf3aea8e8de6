"""The API server as the event loop sees it: which address to use, and when to hold back."""

import asyncio
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from containerboot.base import log
from containerboot.base.addresses import Address, Endpoint
from containerboot.base.errors import Transient, shortage
from containerboot.base.imports import skip_init
from containerboot.base.resolver import resolve
from containerboot.base.tasks import Worker
from containerboot.kube.service_account import environ_for, read_namespace
from containerboot.settings.model import Settings

if TYPE_CHECKING:
    from containerboot.kube.client import Client

BY_NAME = Endpoint("kubernetes.default.svc", 443)
FIRST_DNS_SECONDS = 2
DNS_SECONDS = 10
LONGEST_HOLD_SECONDS = 300
# A Secret is otherwise sent whole, keys and all.
METADATA_ONLY = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"}


class ApiServer:
    def __init__(self, settings: Settings) -> None:
        assert settings.api_server
        self.namespace = read_namespace()
        self._by_address = settings.api_server._replace(host=settings.api_server.host.strip("[]"))
        # Addresses of one server. When the first does not connect, the next takes its place.
        self._servers = [self._by_address] if settings.api_server_from_env else [BY_NAME, self._by_address]
        self._failed_addresses: set[Address] = set()
        # One thread, so a call that was given up has ended before the next begins. Only it touches the client.
        self._worker = Worker("kubernetes")
        self._client: Client | None = None
        self._client_is_for: tuple[Endpoint, Address] | None = None
        self._in_order = asyncio.Lock()
        self._not_before = 0.0

    @property
    def daemon_environ(self) -> dict[str, str]:
        """The variables that send tailscaled to the address that has just worked for us."""
        return {} if self._servers[0] == BY_NAME else environ_for(self._by_address)

    def prefer_address(self) -> None:
        self._servers.sort(key=lambda server: server == BY_NAME)

    async def choose_address(self) -> None:
        if self._servers[0] == BY_NAME:
            try:
                await resolve(BY_NAME.host, FIRST_DNS_SECONDS)
            except Transient as error:
                log.info(f"{BY_NAME.host} does not resolve ({error}), so both programs use {self._by_address}")
                self.prefer_address()

    def path(self, *parts: str) -> str:
        return "/".join(("/api/v1/namespaces", self.namespace, *parts))

    async def allowed(self, verb: str, resource: str, name: str = "") -> bool:
        """Return whether RBAC allows this. Raises Transient if that is unknown: a failed check is never a no."""
        attributes = {"namespace": self.namespace, "verb": verb, "resource": resource, "name": name}
        review = {
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": attributes},
        }
        _, answer = await self.request("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
        status = answer.get("status", {})
        if not status.get("allowed") and status.get("evaluationError") and "not found" not in status["evaluationError"]:
            raise Transient(f"the API server could not check our permissions: {status['evaluationError']}")
        return bool(status.get("allowed"))

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        accepted: tuple[int, ...] = (),
    ) -> tuple[int, dict[str, Any]]:
        async with self._in_order:
            await asyncio.sleep(self._not_before - time.monotonic())
            try:
                status, retry_after, answer = await self._worker.run(
                    self._send, *await self._where(), method, path, body, dict(headers or {})
                )
            except Transient:
                self._servers.append(self._servers.pop(0))
                raise
            if status >= 429 and retry_after.isascii() and retry_after.isdigit():
                self._not_before = time.monotonic() + min(int(retry_after[:9]), LONGEST_HOLD_SECONDS)
        if answer is None:
            raise Transient(f"the API server answered {status}, and not with JSON")
        if status not in (200, 201, *accepted):
            raise Transient(f"the API server answered {status}: {str(answer.get('message', ''))[:300]}")
        return status, answer

    async def another_client(self) -> "Client":
        """Return a client with a connection of its own, for the address that has last answered."""
        return await self._worker.run(_new_client, *await self._where())

    async def _where(self) -> tuple[Endpoint, Address]:
        """Choose the server and its address. The lookup is done here, since the thread could not give it up."""
        server = self._servers[0]
        known = self._client_is_for
        if known and known[0] == server:
            return known
        try:
            addresses = await resolve(server.host, DNS_SECONDS)
        except Transient as error:
            raise Transient(f"the API server at {server} cannot be reached: {error}") from None
        if addresses <= self._failed_addresses:
            self._failed_addresses -= addresses
        return server, min(addresses - self._failed_addresses)

    def _send(
        self, server: Endpoint, address: Address, method: str, path: str, body: object, headers: dict[str, str]
    ) -> tuple[int, str, dict[str, Any] | None]:
        try:
            if self._client is None or self._client_is_for != (server, address):
                self._drop_client()
                self._client = _new_client(server, address)
                self._client_is_for = (server, address)
            return self._client.request(method, path, body, headers)
        except Exception as error:  # Whatever goes wrong in a library must not stop the traffic.
            self._drop_client()
            self._failed_addresses = self._failed_addresses | {address}
            raise as_transient(error) from None

    def _drop_client(self) -> None:
        if self._client:
            self._client.close()
        self._client = self._client_is_for = None


def as_transient(error: Exception) -> Transient:
    if isinstance(error, Transient):
        return error
    return Transient(f"the Kubernetes client failed: {shortage(error) or repr(error)[:200]}")


def _new_client(server: Endpoint, address: Address) -> "Client":
    # These would load kubeconfig, OAuth, YAML and every typed API, which is over 20 MiB.
    skip_init("kubernetes", "kubernetes.client", "kubernetes.utils")
    skip_init("urllib3.http2")  # It would load importlib.metadata, with zipfile and pathlib, only to turn HTTP/2 on.
    from containerboot.kube.client import Client

    return Client(server, address)
