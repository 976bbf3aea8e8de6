"""Where the node's state is kept, and our records beside it.

This file is for a directory and for memory. state_secret.py extends it for a Kubernetes Secret.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import msgspec

from containerboot.base import files, log
from containerboot.base.errors import Fatal, Refused
from containerboot.base.facts import Fact
from containerboot.base.tasks import Job
from containerboot.base.troubles import Troubles
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.features.record_files import RecordFiles
from containerboot.tailscale.flag_prefs import SOME_VALUE, flags_in_prefs
from containerboot.tailscale.saved_login import KEY_CHECKSUM
from containerboot.tailscale.state import FLAGS_RECORD, holds_login, parse_state_file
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
        self._context = context
        self._files = RecordFiles(context.settings)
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
        stored = await self.login_store().read()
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
            self._flags = dict.fromkeys((*found, KEY_CHECKSUM), SOME_VALUE)
            self._flags_were_lost = True
        return self._flags

    async def write_flags(self, flags: Mapping[str, str]) -> None:
        if flags == self._flags and not self._flags_were_lost:
            return
        self._flags = flags
        self._flags_were_lost = False
        try:
            await self.remember(FLAGS, msgspec.json.encode(flags) if flags else b"")
        except Refused as error:
            log.warning(f"{error}. A flag that is dropped later will stay in force.")

    def login_store(self) -> LoginStore:
        path = self._context.settings.state_file

        async def read() -> Stored | None:
            with suppress(Refused):
                if path:
                    raw = await asyncio.to_thread(files.read_file, path)
                    return parse_state_file(raw or b"")
            return None

        return LoginStore(path or "its state", read, read, AUDIT_SECONDS)
