"""The state Secret as the event loop sees it: calls leave in order, from one thread."""

from typing import Any

from containerboot.base import log
from containerboot.base.addresses import Endpoint
from containerboot.base.errors import Fatal, Transient
from containerboot.base.resolver import resolve
from containerboot.base.worker import Worker
from containerboot.kube.client import Kube
from containerboot.run.snapshot import SecretPlan
from containerboot.settings.model import Settings

BY_NAME = Endpoint("kubernetes.default.svc", 443)
DNS_SECONDS = 2


class StateSecret:
    def __init__(self, settings: Settings) -> None:
        assert settings.api_server
        self.name = settings.state_secret
        self.writable = False  # Known once `check_access` has passed.
        self._by_address = settings.api_server
        self._may_use_name = not settings.api_server_from_env
        self._kube = Kube([BY_NAME, self._by_address] if self._may_use_name else [self._by_address])
        self._worker = Worker("kubernetes")

    @property
    def namespace(self) -> str:
        return self._kube.namespace

    @property
    def daemon_environ(self) -> dict[str, str]:
        """Sends tailscaled to the address that has just worked for us."""
        if self._kube.server == BY_NAME:
            return {}
        return {
            "TS_KUBERNETES_READ_API_SERVER_ADDRESS_FROM_ENV": "true",
            "KUBERNETES_SERVICE_HOST": self._by_address.host,
            "KUBERNETES_SERVICE_PORT_HTTPS": str(self._by_address.port),
        }

    async def choose_address(self) -> None:
        if not self._may_use_name:
            return
        try:
            await resolve(BY_NAME.host, DNS_SECONDS)
        except Transient as error:
            if self._kube.server == BY_NAME:
                log.info(f"{BY_NAME.host} does not resolve ({error}), so both programs use {self._by_address}")
            await self._worker.run(self._kube.prefer, self._by_address)

    async def check_access(self) -> dict[str, bytes] | None:
        """The Secret's keys, or None if tailscaled has yet to create it. Fatal if it could not keep its state there."""
        if denied := [verb for verb in ("get", "update") if not await self.allowed(verb)]:
            raise Fatal(self.denial(denied))
        self.writable = await self.allowed("patch")
        stored = await self.read()
        if stored is None and not await self.allowed("create"):
            raise Fatal(f"{self.denial(['create'])} Or create the Secret yourself: it does not exist.")
        return stored

    def denial(self, verbs: list[str]) -> str:
        return (
            f"TS_KUBE_SECRET={self.name}: this Pod's service account may not {' or '.join(verbs)} that Secret in"
            f" namespace {self.namespace}. Add {' and '.join(verbs)} on secrets to its Role."
        )

    async def allowed(self, verb: str, resource: str = "secrets") -> bool:
        # A create request carries no name, so RBAC cannot grant it by name.
        return await self._worker.run(self._kube.allowed, verb, resource, "" if verb == "create" else self.name)

    async def read(self) -> dict[str, bytes] | None:
        return await self._worker.run(self._kube.read_secret, self.name)

    async def patch(self, fields: SecretPlan) -> None:
        await self._worker.run(self._kube.patch_secret, self.name, fields)

    async def create_event(self, event: dict[str, Any]) -> None:
        await self._worker.run(self._kube.create_event, event)
