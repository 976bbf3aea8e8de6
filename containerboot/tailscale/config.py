"""Reloading tailscaled's config file, which is how the operator advertises Services."""

import msgspec

from containerboot.base import log
from containerboot.base.converge import Applier
from containerboot.base.errors import Refused, Transient
from containerboot.base.files import read_file
from containerboot.kube.plan import profile_key
from containerboot.run.snapshot import Snapshot
from containerboot.run.stores import Runtime
from containerboot.tailscale.config_model import DaemonConfig
from containerboot.tailscale.tailnet import Prefs


class ConfigApplier(Applier[DaemonConfig]):
    name = "config"
    failure = "The config file is not fully in force yet"
    longest_retry_seconds = 10

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._is_stored = True

    def plan(self, snapshot: Snapshot) -> DaemonConfig | None:
        return snapshot.daemon_config if snapshot.node else None

    async def apply(self, wanted: DaemonConfig, done: DaemonConfig | None) -> None:
        runtime = self._runtime
        if wanted != runtime.store.snapshot.loaded_config:
            await self._reload(wanted)
            log.info("Config file reloaded")
            self._is_stored = runtime.secret is None
        if not self._is_stored and not await self._prefs_are_stored():
            await self._reload(wanted)
            if not await self._prefs_are_stored():
                raise Transient("tailscaled could not store its prefs in the state Secret")
        self._is_stored = True

    async def _reload(self, config: DaemonConfig) -> None:
        runtime = self._runtime
        copy = runtime.daemon.config_copy if runtime.daemon else None
        if copy:
            copy.write(config.plain)
        try:
            is_loaded = await runtime.api.reload_config()
        except Transient:
            runtime.store.update(loaded_config=None)  # It may have loaded the file all the same.
            raise
        if not is_loaded:
            if not copy and not _still_holds(runtime.prepared.config_path, config):
                raise Transient("the file changed again before tailscaled read it")
            cause = "Look for a field that it does not know, or a value of the wrong type"
            if not (copy or config.daemon_can_read):
                cause = "Save it as UTF-8 with no byte order mark, or restart the container"
            raise Refused(f"tailscaled refused {runtime.prepared.config_path}. {cause}; the last good config stays.")
        runtime.accepted_config = config
        runtime.store.update(loaded_config=config)

    async def _prefs_are_stored(self) -> bool:
        """A reload succeeds even when the API server is away, but the operator reads the stored prefs."""
        assert self._runtime.secret
        stored = await self._runtime.secret.read() or {}
        try:
            saved = msgspec.json.decode(stored.get(profile_key(stored), b"{}"), type=Prefs)
        except msgspec.DecodeError:  # Not a form that we know, so there is nothing to compare.
            return True
        return saved.advertised == (await self._runtime.api.prefs()).advertised


def _still_holds(path: str, config: DaemonConfig) -> bool:
    try:
        return read_file(path) == config.raw
    except Refused:
        return False
