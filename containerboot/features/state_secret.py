"""The state Secret: resetting it at a start, keeping our claims in it, and asking the operator for a new auth key."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from containerboot.base import log
from containerboot.base.converge import Applier, retry
from containerboot.base.errors import Fatal, Refused, Transient, shown
from containerboot.base.facts import Fact
from containerboot.base.mounted import Loaded
from containerboot.base.tasks import Job, start_loop
from containerboot.base.troubles import Lack, Source, Topic, Troubles
from containerboot.features.context import Context, DaemonRun
from containerboot.features.state import FLAGS, LoginStore, Record, StateStore, Stored
from containerboot.kube.api import ApiServer
from containerboot.kube.plan import (
    REISSUE_MARKER,
    Claims,
    SecretPlan,
    measure,
    plan_forget_identity,
    plan_reset,
    plan_secret,
    pod_fields,
)
from containerboot.kube.publish import publish_events, publish_summary
from containerboot.kube.secret import StateSecret
from containerboot.settings.flags import daemon_flag
from containerboot.settings.model import Settings
from containerboot.tailscale.config_model import DaemonConfig
from containerboot.tailscale.login_commands import would_use_key_in
from containerboot.tailscale.process import CleanExit
from containerboot.tailscale.state import FLAGS_RECORD
from containerboot.tailscale.tailnet import Node

AUDIT_SECONDS = 600  # Each audit reads the whole Secret, and a cluster may have hundreds of proxies.
FULL_AUDIT_SECONDS = 30  # While the status waits for room.
ROOM = Source(Topic.SERVICES, "status")
REISSUE_SECONDS = 600
NEW_KEY = Source(Topic.AUTH, "key")


class SecretStore(StateStore):
    """Every write of ours waits for the reset, so that no new claim is ever seen beside a stale one."""

    secret: StateSecret

    def __init__(self, context: Context, config: Fact[Loaded[DaemonConfig]], capability: int) -> None:
        super().__init__(context)
        self.secret = StateSecret(ApiServer(context.settings), context.settings.state_secret)
        self._settings = context.settings
        self._config = config
        self._capability = capability
        self._was_reset = Fact(False)
        # The keys as the latest reset found them. It is a fact, since some who await it outlive any one tailscaled.
        self._found_at_reset: Fact[Stored | None] = Fact(None)
        self._flags_record: Fact[bytes | None] = Fact(None)
        self._claimed: Fact[Claims | None] = Fact(None)
        self._unwritten: dict[str, bytes | None] = {}  # The records that wait for the Role to grant `patch`.

    def start_reset(self, run: DaemonRun, tasks: asyncio.TaskGroup) -> None:
        # A tailscaled that was launched early has the address already. Behind an exit node, the cluster's DNS is away.
        if run.live_daemon or self._settings.has_kill_switch:
            self.secret.server.prefer_address()
        self._claimed.set(None)
        self._found_at_reset.set(None)
        attempt = partial(self._try_reset, has_booted=run.has_booted)
        start_loop(tasks, retry(run.troubles, "prepare the state Secret", attempt))

    async def _try_reset(self, *, has_booted: bool) -> None:
        secret = self.secret
        config = self._config
        await secret.server.choose_address()
        try:
            stored, may_patch = await secret.check_access()
        except Fatal as error:
            if has_booted:  # It worked before, so someone is changing the Role.
                raise Transient(str(error)) from None
            raise
        if not may_patch:
            if stored and would_use_key_in(self._settings, stored) and not has_booted:
                raise Fatal(f"{secret.denial(['patch'])} It is needed because the auth key is in that Secret.")
            log.warning(f"{secret.denial(['patch'])} Until then the node runs, but does not report itself there.")
        elif stored is not None:
            auth_key = config.value.value.auth_key if config.value.value else ""
            await secret.patch(plan_reset(self._settings, self._capability, stored, auth_key))
        log.debug("State Secret prepared")
        if not self._was_reset.value:
            self._flags_record.set((stored or {}).get(FLAGS_RECORD))
        self._was_reset.set(True)
        self._found_at_reset.set(stored or {})

    async def await_reset(self) -> Stored:
        return await self._found_at_reset.known()

    async def write_device_id(self, node: Node, troubles: Troubles) -> None:
        stored = self._found_at_reset.value
        device_id = node.id.encode()
        if stored is None or not self.secret.writable:
            return  # A node that runs before the reset had its login already, so its rules need not wait.
        fields = pod_fields(self._settings, self._capability) | {"device_id": device_id}
        if self._settings.login.once and not self._settings.config_dir and "authkey" in stored:
            fields["authkey"] = None
        elif stored.get("device_id") == device_id:
            return
        await retry(troubles, "write device_id to the state Secret", partial(self.secret.patch, fields))

    async def await_claims(self) -> None:
        await self.await_reset()
        if self.secret.writable:
            await self._claimed.until(lambda claims: claims and claims.in_service)

    def publishing_loops(self, current: Fact[DaemonRun]) -> Iterator[Job]:
        settings = self._settings
        troubles = self._context.troubles
        if settings.pod_name:
            yield publish_events(settings, self.secret.server, troubles)
            yield publish_summary(settings, self.secret, self._was_reset, troubles, lambda: current.value.version)

    def secret_state(self, run: DaemonRun) -> str:
        if not self.secret.writable:
            return "read-only" if self.secret.is_checked else "behind"
        return "current" if self._claimed.value == self._claims(run) else "behind"

    async def is_reachable(self) -> bool:
        return await self.secret.keys_for_audit() is not None

    async def replace_auth_key(self, why: str, path: str, failed_key: str, troubles: Troubles) -> NoReturn:
        """Ask the operator for a new key, and exit with 0 once it is in the config file.

        The operator answers by deleting the device, so this is never for an outage or a rate limit.
        """
        await self.await_reset()
        if not self.secret.writable:
            await super().replace_auth_key(why, path, failed_key, troubles)

        async def ask() -> None:
            await self._context.api.disconnect_control()
            await self.secret.patch({REISSUE_MARKER: failed_key.encode()})

        async def forget_identity() -> None:
            await self.secret.patch(plan_forget_identity(await self.secret.keys()))

        troubles.set(NEW_KEY, f"{why}. Waiting for the operator, or a person, to put a new AuthKey in {path}.")
        try:
            async with asyncio.timeout(REISSUE_SECONDS):
                await retry(troubles, "ask for a new auth key", ask)
                await self._config.until(lambda loaded: loaded.value and loaded.value.auth_key not in ("", failed_key))
                await retry(troubles, "remove the old device from the state Secret", forget_identity)
        except TimeoutError:
            raise Fatal(
                f"{why}, and no new key came in {REISSUE_SECONDS // 60} minutes. Put a valid AuthKey in {path}:"
                " the operator does so by itself from v1.102 for ProxyGroups, and from v1.104 for PeerRelays."
            ) from None
        log.info("A new auth key has arrived. Exiting, so that the restarted container logs in with it.")
        raise CleanExit

    async def read_key(self, key: str) -> bytes | None:
        """Return a key of the Secret as the reset found it."""
        return (await self.await_reset()).get(key)

    async def write_key(self, key: str, content: bytes | None) -> None:
        await self.await_reset()
        await self.secret.patch({key: content})

    async def recall(self, record: Record) -> bytes | None:
        content = await self.read_key(record.secret_key)
        return (content or b"") if self.secret.writable else None

    async def remember(self, record: Record, content: bytes) -> None:
        if record is FLAGS:
            self._flags_record.set(content or None)  # It is written with the claims.
        elif self.secret.writable:
            self._unwritten.pop(record.secret_key, None)
            await self.write_key(record.secret_key, content or None)
        else:
            self._unwritten[record.secret_key] = content or None

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield self._keep_claims(run)

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        if self.secret_state(run) == "behind":
            since = max(run.firewall.changed_at, run.served.changed_at)
            yield Lack(Topic.SECRET, "the state Secret is not current yet", since=since)

    async def _keep_claims(self, run: DaemonRun) -> None:
        applier = SecretApplier(
            self._settings,
            self._capability,
            self.secret,
            run.troubles,
            stored=await self.await_reset(),
            claims=partial(self._claims, run),
            claims_read=[
                run.bus.node,
                run.stored_id,
                run.firewall,
                run.served,
                run.serve_bytes,
                run.has_withdrawn,
                self._flags_record,
            ],
            receipt=self._claimed,
            readiness_asked_at=self._context.readiness_asked_at,
        )
        await self.secret.await_patch_permission(self._context.readiness_asked_at)
        if self._unwritten:
            with suppress(Refused):
                await retry(run.troubles, "write our records", partial(self.secret.patch, self._unwritten))
            self._unwritten.clear()
        await self._context.keep(applier, run.troubles)  # Its first patch has all our keys, and so is a reset too.

    def _claims(self, run: DaemonRun) -> Claims:
        """Return what may be said of the node now, judging by receipts alone."""
        node = run.bus.node.value
        firewall = run.firewall.value
        served = run.served.value
        is_stored = node and (self._settings.state_is_in_memory or run.stored_id.value == node.id)
        is_in_service = node and is_stored and firewall and firewall.node.id == node.id and not run.has_withdrawn.value
        return Claims(
            device_id=node.id if node else None,
            in_service=firewall.node if firewall and is_in_service else None,
            ingress=firewall.ingress if firewall else None,
            egress=firewall.egress if firewall else None,
            https_endpoint=served.https_endpoint if served and self._settings.serves else None,
            flags_record=self._flags_record.value,
            serve_bytes=run.serve_bytes.value,
        )

    def login_store(self) -> LoginStore:
        if daemon_flag(self._settings.daemon_args, "state") is not None:
            return super().login_store()
        return LoginStore(f"Secret {self.secret.name}", self.secret.keys, self.secret.keys_for_audit, AUDIT_SECONDS)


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
        stored: Stored,
        claims: Callable[[], Claims],
        claims_read: Sequence[Fact[Any]],
        receipt: Fact[Claims | None],
        readiness_asked_at: Fact[float],
    ) -> None:
        self._usage = Fact(measure(stored))
        self.inputs = (*claims_read, self._usage)
        self.audit_seconds = AUDIT_SECONDS
        self.audit_inputs = (readiness_asked_at,)
        self._settings = settings
        self._capability = capability
        self._secret = secret
        self._troubles = troubles
        self._claims = claims
        self._receipt = receipt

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
        """Compare our keys with the Secret, since someone may have put back an old copy of it."""
        if (stored := await self._secret.keys_for_audit()) is None:
            return True
        self._usage.set(measure(stored))
        return all(stored.get(key) == value for key, value in done.fields.items())


def _no_room(kind: str, names: list[str]) -> str:
    return (
        f"{len(names)} {kind} services, from {shown(names[0])} on, are forwarded but not reported to the"
        " operator: their status does not fit in the Secret's 1 MiB. Move some to another ProxyGroup."
    )
