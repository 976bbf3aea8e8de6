"""Reloading tailscaled's config file, which is how the operator advertises Services."""

import asyncio

from containerboot.base import log
from containerboot.base.converge import Applier
from containerboot.base.errors import Refused, Transient
from containerboot.base.facts import Fact
from containerboot.base.files import MemoryFile, read_file
from containerboot.base.mounted import Loaded
from containerboot.base.troubles import Topic
from containerboot.features.state import ReadState
from containerboot.tailscale.config_model import DaemonConfig
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.state import stored_prefs
from containerboot.tailscale.tailnet import Node


class ConfigApplier(Applier[DaemonConfig]):
    topic = Topic.CONFIG
    failure = "The config file is not fully in force yet"
    longest_retry_seconds = 10

    def __init__(
        self,
        api: LocalApi,
        path: str,
        copy: MemoryFile | None,
        file: Fact[Loaded[DaemonConfig]],
        node: Fact[Node | None],
        loaded: Fact[DaemonConfig | None],
        accepted: Fact[DaemonConfig | None],
        read_secret: ReadState | None,
    ) -> None:
        """tailscaled reads `copy`, if there is one. `loaded` is this life's receipt, and `accepted` outlives it."""
        self.inputs = file, node
        self._api, self._path, self._copy, self._file, self._node = api, path, copy, file, node
        self._loaded, self._accepted, self._read_secret = loaded, accepted, read_secret
        self._is_in_doubt = False

    async def plan(self) -> DaemonConfig | None:
        return self._file.value.value if self._node.value else None

    async def apply(self, wanted: DaemonConfig, done: DaemonConfig | None) -> None:
        """A reload succeeds even when tailscaled cannot store the prefs, and it may then drop them too."""
        if wanted != self._loaded.value:
            await self._reload(wanted)
            log.info("Config file reloaded")
            self._is_in_doubt = True  # It stays so if the check fails.
            self._is_in_doubt = not await self._is_stored(wanted)
        if self._is_in_doubt and self._read_secret:
            await self._read_secret()  # While the API server hangs, a reload would only block tailscaled.
            await self._reload(wanted)
            if not await self._is_stored(wanted):
                await self._check_unchanged(wanted)
                raise Transient("tailscaled could not store its prefs in the state Secret")
            self._is_in_doubt = False

    async def _reload(self, config: DaemonConfig) -> None:
        if self._copy:
            self._copy.write(config.plain)
        try:
            is_loaded = await self._api.reload_config()
        except Transient:
            self._loaded.set(None)  # It may have loaded the file all the same.
            raise
        if not is_loaded:
            await self._check_unchanged(config)
            cause = "Look for a field that it does not know, or a value of the wrong type"
            if not (self._copy or config.daemon_can_read):
                cause = "Save it as UTF-8 with no byte order mark, or restart the container"
            raise Refused(f"tailscaled refused {self._path}. {cause}; the last good config stays.")
        self._accepted.set(config)
        self._loaded.set(config)

    async def _check_unchanged(self, config: DaemonConfig) -> None:
        if not self._copy and not await asyncio.to_thread(_still_holds, self._path, config):
            raise Transient("the file changed again before tailscaled read it")

    async def _is_stored(self, config: DaemonConfig) -> bool:
        """The operator reads the stored prefs. Another writer may have changed the Services since the reload."""
        if self._read_secret is None:
            return True
        if (await self._api.prefs()).advertised != config.services:
            return False
        saved = stored_prefs(await self._read_secret() or {})
        return saved is None or saved.advertised in (config.services, (await self._api.prefs()).advertised)


def _still_holds(path: str, config: DaemonConfig) -> bool:
    try:
        return read_file(path) == config.raw
    except Refused:
        return False
