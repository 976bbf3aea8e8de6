"""Where the node's state is kept, our records beside it, and making sure that the login is stored there.

This file is for a directory and for memory. state_secret.py extends it for a Kubernetes Secret.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import msgspec

from containerboot.base import files, log
from containerboot.base.converge import Applier
from containerboot.base.errors import Fatal, Refused, Transient
from containerboot.base.facts import Fact
from containerboot.base.tasks import Job
from containerboot.base.troubles import Topic, Trouble, Troubles
from containerboot.features import Feature, Lack
from containerboot.features.context import Context, DaemonRun
from containerboot.settings.flags import daemon_flag
from containerboot.settings.model import Settings
from containerboot.tailscale.localapi import LocalApi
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
    path: str  # Empty if there is no place for the file.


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
        self._context, settings = context, context.settings
        in_directory = settings.state_dir and not settings.kube_secret and not settings.state_is_in_memory
        path = os.path.join(settings.state_dir, "containerboot-flags.json") if in_directory else ""
        self._flags = Record(FLAGS_RECORD, path)

    def start_reset(self, run: DaemonRun, tasks: asyncio.TaskGroup) -> None:
        """Begin to remove the last run's claims from the Secret."""

    async def await_reset(self) -> Stored:
        """Return the Secret's keys as the reset found them."""
        return {}

    async def write_device_id(self, node: Node, troubles: Troubles) -> None:
        """Write the node's ID to the Secret, so that the operator can delete the device even if its rules fail."""

    async def await_claims(self) -> None:
        """Return once the Secret says that the node is in service."""

    def publishing_loops(self, current: Fact[DaemonRun], waiting: Callable[[], list[Trouble]]) -> Iterable[Job]:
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

    async def read_record(self, record: Record) -> bytes | None:
        def read() -> bytes | None:
            try:
                return files.read_file(record.path)
            except Refused:
                return b"?" if os.path.exists(record.path) else None  # The caller then names the record as damaged.

        return await asyncio.to_thread(read) if record.path else None

    async def write_record(self, record: Record, content: bytes | None) -> None:
        """Replace a record, or remove it if `content` is None. Raises Refused if there is no room for it."""
        if record.path and (content or await self.read_record(record)):
            await asyncio.to_thread(files.replace_file, record.path, content)

    async def read_flags(self) -> dict[str, str]:
        """Return the CLI flags that the environment gave at the last start."""
        try:
            return msgspec.json.decode(await self.read_record(self._flags) or b"{}", type=dict[str, str])
        except (msgspec.DecodeError, UnicodeDecodeError):
            log.warning("The record of the last start's flags is damaged, so flags dropped since then stay in force.")
            return {}

    async def write_flags(self, flags: Mapping[str, str], recorded: Mapping[str, str]) -> None:
        try:
            if flags != recorded:
                await self.write_record(self._flags, msgspec.json.encode(flags) if flags else None)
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
        settings = self._context.settings
        path = os.path.join(settings.state_dir, "tailscaled.state")
        is_moved = any(daemon_flag(settings.daemon_args, flag) is not None for flag in ("state", "statedir"))
        is_known = not (is_moved or settings.kube_secret)

        async def read() -> Stored | None:
            with suppress(Refused):
                if is_known:
                    raw = await asyncio.to_thread(files.read_file, path)
                    return parse_state_file(raw or b"")
            return None

        return LoginStore(path if is_known else "its state", read, read, AUDIT_SECONDS)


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
