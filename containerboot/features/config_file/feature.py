"""Following the config file, and replacing its auth key when the node has lost its login."""

import time
from collections.abc import Iterator
from functools import partial
from typing import NoReturn

from containerboot.base import log
from containerboot.base.errors import Fatal
from containerboot.base.facts import Fact
from containerboot.base.mounted import Loaded, MountedFile
from containerboot.base.tasks import Job
from containerboot.base.troubles import Lack, Source, Topic, Troubles
from containerboot.base.watch import MakeWatcher
from containerboot.features import Feature
from containerboot.features.advertising.plan import plan_unserved
from containerboot.features.config_file.load import ConfigLoader, ConfigReceipts
from containerboot.features.context import Context, DaemonRun
from containerboot.features.state import StateStore
from containerboot.tailscale.config_model import DaemonConfig
from containerboot.tailscale.login import await_logout
from containerboot.tailscale.process import DaemonEnded

UNSERVED_SECONDS = 300  # Until then the kubelet may yet bring what serves a new Service.


class ConfigFile(Feature):
    def __init__(
        self,
        context: Context,
        file: MountedFile[DaemonConfig],
        loaded: Fact[Loaded[DaemonConfig]],
        left_to_siblings: Fact[frozenset[str]],
        state: StateStore,
        watch: MakeWatcher,
    ) -> None:
        self._context = context
        self._path = file.path
        self._file = loaded
        self._left_to_siblings = left_to_siblings
        self._state = state
        self._receipts = ConfigReceipts()
        self._at_the_start = loaded.value.value
        self._watcher = watch(file, loaded, context.troubles, Source(Topic.CONFIG, "file"))

    async def for_launch(self, run: DaemonRun) -> DaemonConfig | None:
        """Return the config to start tailscaled with: the last that one took, since it may refuse the file's."""
        if not self._receipts.accepted:
            await self._watcher.await_settled()
        return self._receipts.accepted or self._wanted(run)

    def note_accepted(self, run: DaemonRun, config: DaemonConfig | None) -> None:
        """tailscaled has answered, so it has taken the config that it was launched with."""
        self._receipts.accepted = config
        run.loaded_config.set(config)

    def loader_for(self, run: DaemonRun) -> ConfigLoader:
        inputs = self._file, run.served, run.firewall
        return ConfigLoader(
            self._context, run, self._state, self._receipts, self._path, partial(self._wanted, run), inputs
        )

    def _wanted(self, run: DaemonRun) -> DaemonConfig | None:
        config = self._file.value.value
        return config and config.without(self._left_to_siblings.value | self._unserved(run))

    def _unserved(self, run: DaemonRun) -> frozenset[str]:
        """Return the Services that the file has added ahead of the other volume, which says how to serve them."""
        config = self._file.value.value
        before = self._receipts.accepted or self._at_the_start
        if not (config and before and self._watcher.has_second_source):
            return frozenset()
        return plan_unserved(config.services, before.services, run.served_services())

    def container_loops(self) -> Iterator[Job]:
        yield self._watcher.follow()

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield self._context.until_stopping(partial(self._end_at_logout, run))

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        config = self._wanted(run)
        if not (config and config == run.loaded_config.value and config.flags == self._receipts.recorded_flags):
            since = max(run.bus.node.changed_at, self._file.changed_at, self._left_to_siblings.changed_at)
            yield Lack(Topic.CONFIG, "tailscaled has not loaded the newest config file yet", since=since)
        if time.time() - self._file.changed_at > UNSERVED_SECONDS and (unserved := self._unserved(run)):
            reason = f"{log.some_of(unserved)} is not advertised, since nothing serves it. Read the operator's log"
            yield Lack(Topic.ADVERTISE, reason)

    async def check_key_is_newest(self, failed: DaemonConfig | None) -> None:
        """Raise DaemonEnded if tailscaled was launched from a volume that lacks the key which the operator has sent."""
        await self._watcher.await_settled()
        config = self._file.value.value
        if config and failed and config.auth_key not in ("", failed.auth_key):
            self._receipts.accepted = None
            raise DaemonEnded("was started before its config file had the new auth key", is_repair=True)

    async def replace_auth_key(self, why: str, failed: DaemonConfig | None, troubles: Troubles) -> NoReturn:
        await self._state.replace_auth_key(why, self._path, failed.auth_key if failed else "", troubles)

    async def _end_at_logout(self, run: DaemonRun) -> NoReturn:
        """End the container when the node loses its login, since tailscaled uses the file's key only at its start."""
        why = await await_logout(self._context.api, run.bus)
        tailnet = run.bus.tailnet.value
        config = self._file.value.value
        secret = self._state.secret
        assert tailnet and config
        # On a cached map the next start would reach Running again, and so never ask for a key.
        if tailnet.login_is_refused or (tailnet.is_deleted and not config.auth_key):
            await self.replace_auth_key(why, run.loaded_config.value, run.troubles)
        asks = ", or asks the operator for one" if secret and secret.writable else ""
        raise Fatal(f"{why}. Put a new AuthKey in {self._path}; the next start logs in with it{asks}.")
