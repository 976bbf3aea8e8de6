"""The API server as the event loop sees it: which address to use, and when to hold back."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from containerboot.base import log
from containerboot.base.addresses import Endpoint
from containerboot.base.errors import Transient
from containerboot.base.helper import Helper
from containerboot.base.resolver import resolve
from containerboot.base.worker import HelperWorker
from containerboot.kube.start import environ_for, read_namespace
from containerboot.settings.model import Settings

BY_NAME = Endpoint("kubernetes.default.svc", 443)
DNS_SECONDS = 2
LONGEST_HOLD_SECONDS = 300


class ApiServer:
    def __init__(self, settings: Settings, helper: Helper) -> None:
        assert settings.api_server
        self.namespace = read_namespace()
        self._by_address = settings.api_server._replace(host=settings.api_server.host.strip("[]"))
        # Addresses of one server. When the first does not connect, the next takes its place.
        self._servers = [self._by_address] if settings.api_server_from_env else [BY_NAME, self._by_address]
        self._helper = HelperWorker(helper)
        self._in_order = asyncio.Lock()
        self._not_before = 0.0

    @property
    def daemon_environ(self) -> dict[str, str]:
        """Sends tailscaled to the address that has just worked for us."""
        return {} if self._servers[0] == BY_NAME else environ_for(self._by_address)

    def warm_up(self) -> None:
        self._helper.warm_up()

    def prefer_address(self) -> None:
        self._servers.sort(key=lambda server: server == BY_NAME)

    async def choose_address(self) -> None:
        if self._servers[0] == BY_NAME:
            try:
                await resolve(BY_NAME.host, DNS_SECONDS)
            except Transient as error:
                log.info(f"{BY_NAME.host} does not resolve ({error}), so both programs use {self._by_address}")
                self.prefer_address()

    def path(self, *parts: str) -> str:
        return "/".join(("/api/v1/namespaces", self.namespace, *parts))

    async def allowed(self, verb: str, resource: str, name: str = "") -> bool:
        """Raises when the answer is unknown: a failed check is never a no."""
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
                status, retry_after, answer = await self._helper.call(
                    "request", *self._servers[0], method, path, body, dict(headers or {})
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
