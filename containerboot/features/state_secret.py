"""Our keys in the state Secret."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from containerboot.base import log
from containerboot.base.converge import Applier, retry
from containerboot.base.errors import Fatal, Refused, Transient, shown
from containerboot.base.facts import Fact
from containerboot.base.mounted import Loaded
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.kube.plan import REISSUE_MARKER, Claims, SecretPlan, measure, plan_forget_identity, plan_secret
from containerboot.kube.secret import StateSecret
from containerboot.settings.model import Settings
from containerboot.tailscale.config_model import DaemonConfig
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.process import CleanExit

AUDIT_SECONDS = 600  # Each audit reads the whole Secret, and a cluster may have hundreds of proxies.
FULL_AUDIT_SECONDS = 30  # While the status waits for room.
ROOM = Source(Topic.SERVICES, "status")
REISSUE_SECONDS = 600
NEW_KEY = Source(Topic.AUTH, "key")


class SecretApplier(Applier[SecretPlan]):
    topic = Topic.SECRET
    failure = "The state Secret is behind, though traffic flows"
    longest_retry_seconds = 10

    def __init__(
        self,
        settings: Settings,
        capability: int,
        secret: StateSecret,
        troubles: Troubles,
        *,
        stored: Mapping[str, bytes],
        claims: Callable[[], Claims],
        claims_read: Sequence[Fact[Any]],
        receipt: Fact[Claims | None],
        readiness_asked_at: Fact[float],
    ) -> None:
        self._usage = Fact(measure(stored))
        self.inputs, self.audit_seconds = (*claims_read, self._usage), AUDIT_SECONDS
        self.audit_inputs = (readiness_asked_at,)
        self._settings, self._capability, self._secret, self._troubles = settings, capability, secret, troubles
        self._claims, self._receipt = claims, receipt

    async def plan(self) -> SecretPlan:
        return plan_secret(self._settings, self._capability, self._claims(), self._usage.value)

    async def apply(self, wanted: SecretPlan, done: SecretPlan | None) -> None:
        changed = {key: value for key, value in wanted.fields.items() if not done or done.fields.get(key) != value}
        try:
            if changed:
                await self._secret.patch(changed)
        except Refused as error:
            # Other keys have grown. Less room makes a new plan, which is tried at once.
            self._usage.set(measure(await self._secret.keys()))
            raise Transient(str(error)) from None
        self.audit_seconds = FULL_AUDIT_SECONDS if wanted.left_out else AUDIT_SECONDS
        self._troubles.report(ROOM, {kind: _no_room(kind, names) for kind, names in wanted.left_out.items()})
        self._receipt.set(wanted.claims)

    async def is_intact(self, done: SecretPlan) -> bool:
        """Someone may have put back an old copy."""
        if (stored := await self._secret.keys_for_audit()) is None:
            return True
        self._usage.set(measure(stored))
        return all(stored.get(key) == value for key, value in done.fields.items())


def _no_room(kind: str, names: list[str]) -> str:
    return (
        f"{len(names)} {kind} services, from {shown(names[0])} on, are forwarded but not reported to the"
        " operator: their status does not fit in the Secret's 1 MiB. Move some to another ProxyGroup."
    )


async def reissue_auth_key(
    api: LocalApi,
    secret: StateSecret,
    troubles: Troubles,
    *,
    why: str,
    failed_key: str,
    path: str,
    file: Fact[Loaded[DaemonConfig]],
) -> NoReturn:
    """Never for an outage or a rate limit: the operator answers by deleting the device."""

    async def ask() -> None:
        await api.disconnect_control()
        await secret.patch({REISSUE_MARKER: failed_key.encode()})

    async def forget_identity() -> None:
        await secret.patch(plan_forget_identity(await secret.keys()))

    troubles.set(NEW_KEY, f"{why}. Waiting for the operator, or a person, to put a new AuthKey in {path}.")
    try:
        async with asyncio.timeout(REISSUE_SECONDS):
            await retry(troubles, "ask for a new auth key", ask)
            await file.until(lambda loaded: loaded.value and loaded.value.auth_key not in ("", failed_key))
            await retry(troubles, "remove the old device from the state Secret", forget_identity)
    except TimeoutError:
        raise Fatal(
            f"{why}, and no new key came in {REISSUE_SECONDS // 60} minutes. Put a valid AuthKey in {path}: the"
            " operator does so by itself from v1.102 for ProxyGroups, and from v1.104 for PeerRelays."
        ) from None
    log.info("A new auth key has arrived. Exiting, so that the restarted container logs in with it.")
    raise CleanExit
