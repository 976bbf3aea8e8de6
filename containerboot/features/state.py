"""Where the node's state is kept, our records beside it, and making sure that the login is stored there.

This file is for a directory and for memory. state_secret.py extends it for a Kubernetes Secret.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import msgspec

from containerboot.base import files, log
from containerboot.base.converge import Applier
from containerboot.base.errors import Fatal, Refused, Transient
from containerboot.base.facts import Fact
from containerboot.base.tasks import Job
from containerboot.base.troubles import Lack, Topic, Troubles
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.features.record_files import RecordFiles
from containerboot.settings.model import Settings
from containerboot.tailscale.flag_prefs import SOME_VALUE, flags_in_prefs
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.saved_login import KEY_CHECKSUM
from containerboot.tailscale.state import FLAGS_RECORD, MACHINE_KEY, holds_login, parse_state_file
from containerboot.tailscale.tailnet import Node

if TYPE_CHECKING:
    from containerboot.kube.secret import StateSecret

AUDIT_SECONDS = 60

Stored = Mapping[str, bytes]
ReadState = Callable[[], Awaitable[Stored | None]]  # None means that the state cannot be judged.


class Record(NamedTuple):
    """A note of what we have set, so that a later start can undo it: a key of the state Secret, or else a file."""

    secret_key: str
    file_name: str


FLAGS = Record(FLAGS_RECORD, "containerboot-flags.json")


class LoginStore(NamedTuple):
    """How to read the place where tailscaled stores its login."""

    name: str
    read: ReadState
    read_for_audit: ReadState
    audit_seconds: float


class StateStore(Feature):
    """Boot calls the methods that only a Secret needs whatever the store is. Here they do nothing."""

    secret: StateSecret | None = None

    def __init__(self, context: Context) -> None:
        self._context, self._files = context, RecordFiles(context.settings)
        self._flags: Mapping[str, str] | None = None  # Once it has been read.
        self._flags_were_lost = False

    def start_reset(self, run: DaemonRun, tasks: asyncio.TaskGroup) -> None:
        """Begin to remove the last run's claims from the Secret."""

    async def await_reset(self) -> Stored:
        """Return the Secret's keys as the reset found them."""
        return {}

    async def write_device_id(self, node: Node, troubles: Troubles) -> None:
        """Write the node's ID to the Secret, so that the operator can delete the device even if its rules fail."""

    async def await_claims(self) -> None:
        """Return once the Secret says that the node is in service."""

    def publishing_loops(self, current: Fact[DaemonRun]) -> Iterable[Job]:
        """Return the loops that show troubles and notices to the cluster."""
        return ()

    def secret_state(self, run: DaemonRun) -> str:
        """Return "current", "behind" or "read-only", or nothing without a Secret."""
        return ""

    async def is_reachable(self) -> bool:
        """Return whether a tailscaled that started now could open the store."""
        return True

    async def holds_login_of(self, node_id: str) -> bool:
        stored = await self._login_store().read()
        return stored is None or holds_login(stored, node_id)

    async def replace_auth_key(self, why: str, path: str, failed_key: str, troubles: Troubles) -> NoReturn:
        """End the container, since the key in the config file at `path` cannot log the node in."""
        raise Fatal(f"{why}. Put a valid AuthKey in {path}.")

    async def recall(self, record: Record) -> bytes | None:
        """Return a record, which is empty if nothing was set. None means that none could be kept."""
        if self._context.settings.state_is_in_memory:
            return b""
        return await asyncio.to_thread(self._files.read, record.file_name)

    async def remember(self, record: Record, content: bytes) -> None:
        """Replace a record, if there is a place for it. Raises Refused if that place has no room."""
        if not self._context.settings.state_is_in_memory:
            await asyncio.to_thread(self._files.write, record.file_name, content)

    async def read_flags(self) -> Mapping[str, str]:
        """Return the flags that the settings last gave. With no record, every pref that is set counts as theirs."""
        if self._flags is None and (raw := await self.recall(FLAGS)) is not None:
            try:
                self._flags = msgspec.json.decode(raw or b"{}", type=dict[str, str])
            except (msgspec.DecodeError, UnicodeDecodeError):
                log.warning("The record of the last start's flags is damaged, so the settings alone decide the prefs.")
        if self._flags is None:
            found = flags_in_prefs(await self._context.api.all_prefs())
            self._flags, self._flags_were_lost = dict.fromkeys((*found, KEY_CHECKSUM), SOME_VALUE), True
        return self._flags

    async def write_flags(self, flags: Mapping[str, str]) -> None:
        if flags == self._flags and not self._flags_were_lost:
            return
        self._flags, self._flags_were_lost = flags, False
        try:
            await self.remember(FLAGS, msgspec.json.encode(flags) if flags else b"")
        except Refused as error:
            log.warning(f"{error}. A flag that is dropped later will stay in force.")

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        async def keep_login_stored(context: Context) -> None:
            await self.await_reset()
            facts = run.bus.node, run.stored_id, self._login_store(), context.readiness_asked_at
            await context.keep(StoredLoginApplier(context.api, *facts, context.settings), run.troubles)

        if not self._context.settings.state_is_in_memory:
            yield keep_login_stored(self._context)

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        node = run.bus.node.value
        if node and not self._context.settings.state_is_in_memory and run.stored_id.value != node.id:
            yield Lack(Topic.IDENTITY, "the login is not known to be stored yet")

    def _login_store(self) -> LoginStore:
        path = self._context.settings.state_file

        async def read() -> Stored | None:
            with suppress(Refused):
                if path:
                    raw = await asyncio.to_thread(files.read_file, path)
                    return parse_state_file(raw or b"")
            return None

        return LoginStore(path or "its state", read, read, AUDIT_SECONDS)


class StoredLoginApplier(Applier[str]):
    """Makes sure that the login is stored, since tailscaled does not try a failed write again."""

    topic = Topic.IDENTITY
    longest_retry_seconds = 10
    refusal_retry_seconds = 10

    def __init__(
        self,
        api: LocalApi,
        node: Fact[Node | None],
        stored_id: Fact[str | None],
        store: LoginStore,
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
    def _holds(stored: Stored | None, node_id: str) -> bool:
        return stored is None or holds_login(stored, node_id)

    async def _have_it_stored(self) -> None:
        """Make tailscaled write its whole profile, which it does at a reload and whenever a pref changes."""
        if self._settings.config_dir:
            await self._api.reload_config()
            return
        with suppress(Transient):  # The caller reads the store.
            await self._api.check_prefs_are_stored()
