"""A login counts only once it is stored: tailscaled does not try a failed write again."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from containerboot.base import files, log
from containerboot.base.converge import Applier
from containerboot.base.errors import Refused, Transient
from containerboot.base.facts import Fact
from containerboot.base.troubles import Topic
from containerboot.settings.model import Settings
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.state import MACHINE_KEY, holds_login, parse_state_file
from containerboot.tailscale.tailnet import Node

ReadState = Callable[[], Awaitable[Mapping[str, bytes] | None]]  # None: it cannot be judged.


async def read_state_file(path: str) -> Mapping[str, bytes] | None:
    try:
        raw = await asyncio.to_thread(files.read_file, path)
    except Refused:
        return None
    return parse_state_file(raw or b"")


class Store(NamedTuple):
    """Where tailscaled keeps its state."""

    name: str
    read: ReadState
    read_for_audit: ReadState
    audit_seconds: float


class StoredLoginApplier(Applier[str]):
    topic = Topic.IDENTITY
    longest_retry_seconds = 10
    refusal_retry_seconds = 10

    def __init__(
        self,
        api: LocalApi,
        node: Fact[Node | None],
        stored_id: Fact[str | None],
        store: Store,
        readiness_asked_at: Fact[float],
        settings: Settings,
    ) -> None:
        """`stored_id` is the receipt: the node whose whole login is in `store`."""
        self.inputs, self.audit_inputs, self.audit_seconds = (node,), (readiness_asked_at,), store.audit_seconds
        self.failure = f"The login is not known to be stored in {store.name}, so a restart could make a new device"
        self._api, self._node, self._stored_id, self._store = api, node, stored_id, store
        self._settings = settings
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
    def _holds(stored: Mapping[str, bytes] | None, node_id: str) -> bool:
        return stored is None or holds_login(stored, node_id)

    async def _have_it_stored(self) -> None:
        """It writes its whole profile at a reload, and whenever a pref changes."""
        if self._settings.config_dir:
            await self._api.reload_config()
            return
        for value in (True, False):
            await self._api.set_prefs(NotepadURLs=value)  # This one does nothing on Linux.
