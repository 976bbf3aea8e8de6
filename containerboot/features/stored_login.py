"""Making sure that the login is stored, since tailscaled does not try a failed write again."""

from collections.abc import Iterator
from contextlib import suppress

from containerboot.base import log
from containerboot.base.converge import Applier
from containerboot.base.errors import Refused, Transient
from containerboot.base.tasks import Job
from containerboot.base.troubles import Lack, Topic
from containerboot.features import Feature
from containerboot.features.advertising.feature import Advertising
from containerboot.features.context import Context, DaemonRun
from containerboot.features.state import LoginStore, StateStore, Stored
from containerboot.tailscale.state import MACHINE_KEY, holds_login


class StoredLogin(Feature):
    def __init__(self, context: Context, state: StateStore, advertising: Advertising) -> None:
        self._context = context
        self._state = state
        self._advertising = advertising

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield self._keep_stored(run)

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        node = run.bus.node.value
        if node and run.stored_id.value != node.id:
            yield Lack(Topic.IDENTITY, "the login is not known to be stored yet")

    async def _keep_stored(self, run: DaemonRun) -> None:
        await self._state.await_reset()
        applier = StoredLoginApplier(self._context, run, self._state.login_store(), self._advertising)
        await self._context.keep(applier, run.troubles)


class StoredLoginApplier(Applier[str]):
    """Its plan is the node's ID, and its receipt is `run.stored_id`."""

    topic = Topic.IDENTITY
    longest_retry_seconds = 10
    refusal_retry_seconds = 10

    def __init__(self, context: Context, run: DaemonRun, store: LoginStore, advertising: Advertising) -> None:
        self.inputs = (run.bus.node,)
        self.audit_inputs = (context.readiness_asked_at,)
        self.audit_seconds = store.audit_seconds
        self.failure = f"The login is not known to be stored in {store.name}, so a restart could make a new device"
        self._api = context.api
        self._settings = context.settings
        self._node = run.bus.node
        self._stored_id = run.stored_id
        self._store = store
        self._advertising = advertising
        self._once_stored: str | None = None

    async def plan(self) -> str | None:
        return self._node.value.id if self._node.value else None

    async def apply(self, wanted: str, done: str | None) -> None:
        stored = await self._store.read()
        if not self._holds(stored, wanted) and wanted != self._once_stored and MACHINE_KEY in (stored or {}):
            log.info(f"tailscaled has not stored its login in {self._store.name}. Asking it to do so again.")
            await self._have_it_stored()
            if not self._holds(stored := await self._store.read(), wanted):
                raise Transient(f"tailscaled could not write it. For the cause, read {self._settings.daemon_log}")
        if not self._holds(stored, wanted):
            # People delete state on purpose, to start over, so it is never put back.
            self._stored_id.set(None)
            raise Refused(
                f"The login is gone from {self._store.name}. The node runs on, but a restart will make a new device."
                " Restore the state from a backup, or restart to start over."
            )
        self._once_stored = wanted
        self._stored_id.set(wanted)

    async def is_intact(self, done: str) -> bool:
        return self._node.value is None or self._holds(await self._store.read_for_audit(), done)

    @staticmethod
    def _holds(stored: Stored | None, node_id: str) -> bool:
        return stored is None or holds_login(stored, node_id)

    async def _have_it_stored(self) -> None:
        """Make tailscaled write its whole profile, which it does at a reload and whenever a pref changes."""
        if self._settings.config_dir:
            await self._advertising.reload_config()
            return
        with suppress(Transient):  # The caller reads the store.
            await self._api.check_prefs_are_stored()
