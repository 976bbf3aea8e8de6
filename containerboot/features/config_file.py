"""TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR: following and reloading tailscaled's own config file, cap-N.hujson.

The operator advertises Services and hands out auth keys by changing that file.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NoReturn

from containerboot.base import log
from containerboot.base.converge import Applier
from containerboot.base.errors import Fatal, Refused, Transient
from containerboot.base.facts import Fact
from containerboot.base.files import MemoryFile
from containerboot.base.mounted import Loaded, MountedFile
from containerboot.base.tasks import Job
from containerboot.base.troubles import Lack, Source, Topic, Troubles
from containerboot.base.watch import MakeWatcher
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.features.state import ReadState, StateStore
from containerboot.settings.flags import daemon_flag
from containerboot.tailscale.config_model import DaemonConfig
from containerboot.tailscale.flag_prefs import SOME_VALUE, undoing_fields
from containerboot.tailscale.localapi import CANNOT_STORE, LocalApi
from containerboot.tailscale.login import await_logout
from containerboot.tailscale.state import stored_prefs
from containerboot.tailscale.tailnet import Node

Reload = Callable[[DaemonConfig, bytes], Awaitable[None]]


class ConfigFile(Feature):
    def __init__(
        self,
        context: Context,
        file: MountedFile[DaemonConfig],
        loaded: Fact[Loaded[DaemonConfig]],
        withdrawn: Fact[frozenset[str]],
        state: StateStore,
        watch: MakeWatcher,
    ) -> None:
        self._context, self._file, self._loaded, self._state = context, file, loaded, state
        self.accepted: Fact[DaemonConfig | None] = Fact(None)  # The last config that any tailscaled took.
        self._withdrawn = withdrawn
        self._recorded_flags: frozenset[str] | None = None  # Of the last config whose dropped fields were undone.
        self._watcher = watch(file, loaded, context.troubles, Source(Topic.CONFIG, "file"))

    async def for_launch(self) -> DaemonConfig | None:
        """Return the config to start tailscaled with: the last that one took, since it may refuse the file's."""
        await self._watcher.await_settled()
        return self.accepted.value or self._loaded.value.value

    def container_loops(self) -> Iterator[Job]:
        yield self._watcher.follow()

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        context, secret = self._context, self._state.secret
        assert run.daemon and run.daemon.process.config_copy
        read_secret = secret.keys if secret and daemon_flag(context.settings.daemon_args, "state") is None else None
        facts = self._loaded, self._withdrawn, run.bus.node, run.loaded_config, self.accepted
        copy = run.daemon.process.config_copy
        applier = ConfigApplier(context.api, self._file.path, copy, *facts, read_secret, self._undo_dropped_fields)
        yield context.keep(applier, run.troubles, ends_at_stop=True)
        yield context.until_stopping(partial(self._end_at_logout, run))

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        config = self._loaded.value.value
        is_loaded = (config and config.without(self._withdrawn.value)) == run.loaded_config.value
        if not (is_loaded and config and config.flags == self._recorded_flags):
            since = max(run.bus.node.changed_at, self._loaded.changed_at, self._withdrawn.changed_at)
            yield Lack(Topic.CONFIG, "tailscaled has not loaded the newest config file yet", since=since)

    async def replace_auth_key(self, why: str, failed: DaemonConfig | None, troubles: Troubles) -> NoReturn:
        await self._state.replace_auth_key(why, self._file.path, failed.auth_key if failed else "", troubles)

    async def _undo_dropped_fields(self, config: DaemonConfig, reload: Reload) -> None:
        """Put back to its default each pref that an earlier config or flag has set. tailscaled would leave it."""
        recorded = await self._state.read_flags()
        if dropped := {flag for flag in recorded.keys() - config.flags if undoing_fields([flag])}:
            log.info(f"The config file no longer sets {log.some_of(undoing_fields(dropped).keys())}: back to defaults")
            for _ in range(2):  # On a full disk the repeat takes effect, though only until a restart.
                await reload(config, config.undoing(dropped))
            with suppress(Refused):  # A locked config cannot be checked.
                await self._context.api.check_prefs_are_stored()
        # The operator always names the host, so most of its Secrets need no record.
        flags = config.flags - {"hostname"} if self._context.settings.is_operators else config.flags
        await self._state.write_flags(dict.fromkeys(sorted(flags), SOME_VALUE))
        self._recorded_flags = config.flags

    async def _end_at_logout(self, run: DaemonRun) -> NoReturn:
        """End the container when the node loses its login, since tailscaled uses the file's key only at its start."""
        why = await await_logout(self._context.api, run.bus)
        tailnet, config, secret = run.bus.tailnet.value, self._loaded.value.value, self._state.secret
        assert tailnet and config
        # On a cached map the next start would reach Running again, and so never ask for a key.
        if tailnet.login_is_refused or (tailnet.is_deleted and not config.auth_key):
            await self.replace_auth_key(why, run.loaded_config.value, run.troubles)
        asks = ", or asks the operator for one" if secret and secret.writable else ""
        raise Fatal(f"{why}. Put a new AuthKey in {self._file.path}; the next start logs in with it{asks}.")


class ConfigApplier(Applier[DaemonConfig]):
    topic = Topic.CONFIG
    failure = "The config file is not fully in force yet"
    longest_retry_seconds = 10

    def __init__(
        self,
        api: LocalApi,
        path: str,
        copy: MemoryFile,
        file: Fact[Loaded[DaemonConfig]],
        withdrawn: Fact[frozenset[str]],
        node: Fact[Node | None],
        loaded: Fact[DaemonConfig | None],
        accepted: Fact[DaemonConfig | None],
        read_secret: ReadState | None,
        undo_dropped_fields: Callable[[DaemonConfig, Reload], Awaitable[None]],
    ) -> None:
        """tailscaled reads `copy`. `loaded` is this run's receipt, and `accepted` outlives it."""
        self.inputs, self._withdrawn = (file, withdrawn, node), withdrawn
        self._api, self._path, self._copy, self._file, self._node = api, path, copy, file, node
        self._loaded, self._accepted, self._read_secret = loaded, accepted, read_secret
        self._undo_dropped_fields = undo_dropped_fields
        self._is_in_doubt = False

    async def plan(self) -> DaemonConfig | None:
        config = self._file.value.value
        return config.without(self._withdrawn.value) if config and self._node.value else None

    async def apply(self, wanted: DaemonConfig, done: DaemonConfig | None) -> None:
        """Reload until the prefs are stored: tailscaled reports success even if it has dropped them."""
        async with self._api.services_lock:
            if wanted != self._loaded.value:
                await self._reload(wanted)
                log.info("Config file reloaded")
                self._is_in_doubt = True  # It stays so if the check fails.
                self._is_in_doubt = not await self._is_stored(wanted)
            if self._is_in_doubt:
                # While the API server hangs, a reload only blocks tailscaled. On a full disk, a repeat takes effect.
                await (self._read_secret() if self._read_secret else self._reload(wanted))
                await self._reload(wanted)
                if not await self._is_stored(wanted):
                    in_secret = "tailscaled could not store its prefs in the state Secret"
                    raise Transient(in_secret if self._read_secret else CANNOT_STORE)
                self._is_in_doubt = False
            await self._undo_dropped_fields(wanted, self._reload)

    async def _reload(self, config: DaemonConfig, content: bytes = b"") -> None:
        self._copy.write(content or config.plain)
        try:
            is_loaded = await self._api.reload_config()
        except Transient:
            self._loaded.set(None)  # It may have loaded the file all the same.
            raise
        if not is_loaded:
            if last_good := self._accepted.value:
                self._copy.write(last_good.plain)  # Others ask for reloads too.
            cause = "Look for a field that it does not know, or a value of the wrong type"
            raise Refused(f"tailscaled refused {self._path}. {cause}; the last good config stays.")
        self._accepted.set(config)
        self._loaded.set(config)

    async def _is_stored(self, config: DaemonConfig) -> bool:
        """Return whether the prefs are stored. In a Secret, the operator reads the advertised Services from them."""
        if self._read_secret is None:
            try:
                await self._api.check_prefs_are_stored()
            except (Transient, Refused) as error:
                return isinstance(error, Refused)  # A locked config cannot be checked.
            return True
        if (await self._api.prefs()).advertised != config.services:
            return False
        saved = stored_prefs(await self._read_secret() or {})
        return saved is None or saved.advertised in (config.services, (await self._api.prefs()).advertised)
