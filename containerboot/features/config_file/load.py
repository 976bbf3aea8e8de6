"""Putting a config in force: writing the copy that tailscaled reads, reloading it, and seeing that it is stored."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from containerboot.base import log
from containerboot.base.errors import Refused, Transient
from containerboot.base.facts import Fact
from containerboot.features.context import Context, DaemonRun
from containerboot.features.state import StateStore
from containerboot.settings.flags import daemon_flag
from containerboot.tailscale.config_model import DaemonConfig
from containerboot.tailscale.flag_prefs import SOME_VALUE, undoing_fields
from containerboot.tailscale.localapi import CANNOT_STORE
from containerboot.tailscale.state import stored_prefs


class ConfigReceipts:
    """What is known to be in force, whichever tailscaled runs."""

    def __init__(self) -> None:
        self.accepted: DaemonConfig | None = None  # The last config that any tailscaled took.
        self.recorded_flags: frozenset[str] | None = None  # Of the last config whose dropped fields were undone.


class ConfigLoader:
    """A reload overwrites the advertised Services, so only the Advertiser calls this."""

    def __init__(
        self,
        context: Context,
        run: DaemonRun,
        state: StateStore,
        receipts: ConfigReceipts,
        path: str,
        plan: Callable[[], DaemonConfig | None],
        plan_reads: Sequence[Fact[Any]],
    ) -> None:
        assert run.daemon and run.daemon.process.config_copy
        self.inputs = (*plan_reads, run.bus.node)
        self._api = context.api
        self._settings = context.settings
        self._run = run
        self._state = state
        self._receipts = receipts
        self._path = path
        self._plan = plan
        self._copy = run.daemon.process.config_copy
        has_other_store = daemon_flag(context.settings.daemon_args, "state") is not None
        self._secret = None if has_other_store else state.secret
        self._wanted: DaemonConfig | None = None
        self._is_in_doubt = False

    def wanted(self) -> DaemonConfig | None:
        """Return the config that should be loaded. It does not change while the node is down."""
        if self._run.bus.node.value:
            self._wanted = self._plan() or self._wanted
        return self._wanted

    async def load(self, config: DaemonConfig) -> None:
        """Reload until the prefs are stored: tailscaled reports success even if it has dropped them."""
        if config != self._run.loaded_config.value:
            await self._reload(config)
            log.info("Config file reloaded")
            self._is_in_doubt = True  # It stays so if the check fails.
            self._is_in_doubt = not await self._is_stored(config)
        if self._is_in_doubt:
            await self._store_again(config)
            self._is_in_doubt = False
        await self._undo_dropped_fields(config)

    async def _store_again(self, config: DaemonConfig) -> None:
        if self._secret:
            await self._secret.keys()  # While the API server hangs, a reload would only block tailscaled.
        else:
            await self._reload(config)  # On a full disk, only a repeat takes effect.
        await self._reload(config)
        if not await self._is_stored(config):
            in_secret = "tailscaled could not store its prefs in the state Secret"
            raise Transient(in_secret if self._secret else CANNOT_STORE)

    async def _undo_dropped_fields(self, config: DaemonConfig) -> None:
        """Put back to its default each pref that an earlier config or flag has set. tailscaled would leave it."""
        recorded = await self._state.read_flags()
        if dropped := {flag for flag in recorded.keys() - config.flags if undoing_fields([flag])}:
            log.info(f"The config file no longer sets {log.some_of(undoing_fields(dropped).keys())}: back to defaults")
            for _ in range(2):  # On a full disk the repeat takes effect, though only until a restart.
                await self._reload(config, config.undoing(dropped))
            with suppress(Refused):  # A locked config cannot be checked.
                await self._api.check_prefs_are_stored()
        # The operator always names the host, so most of its Secrets need no record.
        flags = config.flags - {"hostname"} if self._settings.is_operators else config.flags
        await self._state.write_flags(dict.fromkeys(sorted(flags), SOME_VALUE))
        self._receipts.recorded_flags = config.flags

    async def _reload(self, config: DaemonConfig, content: bytes = b"") -> None:
        self._copy.write(content or config.plain)
        try:
            is_loaded = await self._api.reload_config()
        except Transient:
            self._run.loaded_config.set(None)  # It may have loaded the file all the same.
            raise
        if not is_loaded:
            if last_good := self._receipts.accepted:
                self._copy.write(last_good.plain)  # Others ask for reloads too.
            cause = "Look for a field that it does not know, or a value of the wrong type"
            raise Refused(f"tailscaled refused {self._path}. {cause}; the last good config stays.")
        self._receipts.accepted = config
        self._run.loaded_config.set(config)

    async def _is_stored(self, config: DaemonConfig) -> bool:
        """Return whether the prefs are stored. In a Secret, the operator reads the advertised Services from them."""
        if self._secret is None:
            try:
                await self._api.check_prefs_are_stored()
            except (Transient, Refused) as error:
                return isinstance(error, Refused)  # A locked config cannot be checked.
            return True
        if (await self._api.prefs()).advertised != config.services:
            return False
        saved = stored_prefs(await self._secret.keys())
        return saved is None or saved.advertised in (config.services, (await self._api.prefs()).advertised)
