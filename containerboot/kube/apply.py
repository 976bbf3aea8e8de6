"""Our keys in the state Secret."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from containerboot.base.converge import Applier
from containerboot.base.errors import Refused, Transient, shown
from containerboot.base.facts import Fact
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.kube.plan import Claims, SecretPlan, measure, plan_secret
from containerboot.kube.secret import StateSecret
from containerboot.settings.model import Settings

AUDIT_SECONDS = 600  # Each audit reads the whole Secret, and a cluster may have hundreds of proxies.
FULL_AUDIT_SECONDS = 30  # While the status waits for room.
ROOM = Source(Topic.SERVICES, "status")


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
