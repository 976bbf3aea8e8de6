"""Our keys in the state Secret."""

from containerboot.base.converge import Applier
from containerboot.base.errors import Refused, Transient
from containerboot.kube.plan import EGRESS_STATUS, INGRESS_STATUS, plan_secret, status_room_bytes
from containerboot.run.snapshot import SecretPlan, Snapshot
from containerboot.run.stores import Runtime


class SecretApplier(Applier[SecretPlan]):
    name = "secret"
    failure = "The state Secret is behind, though traffic flows"
    longest_retry_seconds = 10
    audit_seconds = 300

    def __init__(self, runtime: Runtime) -> None:
        assert runtime.secret
        self._runtime = runtime
        self._secret = runtime.secret

    def plan(self, snapshot: Snapshot) -> SecretPlan | None:
        # Until the first receipt, boot has written all that there is to say.
        if snapshot.firewall is None and snapshot.serve is None:
            return None
        return plan_secret(self._runtime.settings, self._runtime.prepared.capability, snapshot)

    async def apply(self, wanted: SecretPlan, done: SecretPlan | None) -> None:
        changed = {key: value for key, value in wanted.items() if done is None or done.get(key) != value}
        try:
            if changed:
                await self._secret.patch(changed)
        except Refused as error:
            # Other keys have grown. A smaller status makes a new plan, which is tried at once.
            size = sum(len(wanted[key] or b"") for key in (INGRESS_STATUS, EGRESS_STATUS))
            room = status_room_bytes(await self._secret.read() or {})
            self._runtime.store.update(status_room_bytes=min(room, max(size - 1, 0)))
            raise Transient(str(error)) from None
        self._runtime.store.update(secret=wanted)

    async def is_intact(self, done: SecretPlan) -> bool:
        """Someone may have put back an old copy, and a patch that timed out may have landed late."""
        stored = await self._secret.read() or {}
        return all(stored.get(key) == value for key, value in done.items())
