"""The objects behind an operator Pod's volumes, and saying how each is followed."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

from containerboot.base import log
from containerboot.base.facts import Changes, Fact
from containerboot.base.mounted import Loaded, MountedFile, T
from containerboot.base.tasks import Job, first_to_end
from containerboot.base.troubles import Kind, Source, Troubles
from containerboot.base.watch import Watcher
from containerboot.features import Feature
from containerboot.features.state_secret import SecretStore
from containerboot.features.watch.file import LiveWatcher
from containerboot.kube.feed import CONFIG_MAPS, POLL_SECONDS, SECRETS, Access, Feed, Keys
from containerboot.settings.model import Settings

GROUP_DIRECTORY = "/etc/proxies"  # Where the operator mounts a group's ConfigMap.
SERVE_DIRECTORY = "/etc/tailscaled"  # Below it, a plain Ingress has its serve config.


def _objects(settings: Settings) -> dict[str, tuple[str, str]]:
    """Return the resource and the name of the object behind each directory that the operator mounts."""
    secret = settings.state_secret
    config_dir = os.path.normpath(settings.config_dir)
    if not settings.is_replica:
        return dict.fromkeys((config_dir, f"{SERVE_DIRECTORY}/{secret}"), (SECRETS, secret))
    kind = "egress" if settings.egress_dir else "ingress"
    return {
        config_dir: (SECRETS, f"{secret}-config"),
        GROUP_DIRECTORY: (CONFIG_MAPS, f"{secret.rpartition('-')[0]}-{kind}-config"),
    }


class Watch(Feature):
    def __init__(self, settings: Settings, state: SecretStore, troubles: Troubles) -> None:
        self._is_asked_for = settings.watch_is_asked_for
        self._state = state
        self._troubles = troubles
        self._objects = _objects(settings)
        self._feeds: dict[tuple[str, str], Feed] = {}
        self._files: list[LiveWatcher[Any]] = []

    def watcher(self, file: MountedFile[T], fact: Fact[Loaded[T]], troubles: Troubles, source: Source) -> Watcher[T]:
        """Return a watcher that the API server feeds too, unless the file is not one of the operator's."""
        named = self._objects.get(os.path.normpath(os.path.dirname(file.path)))
        if named is None:
            return Watcher(file, fact, troubles, source)
        if named not in self._feeds:
            self._feeds[named] = Feed(self._state.secret.server, *named, partial(self._on_keys, named))
        live = LiveWatcher(file, fact, troubles, source, self._feeds[named])
        self._files.append(live)
        return live

    def container_loops(self) -> Iterator[Job]:
        yield self._follow()

    async def _follow(self) -> None:
        await self._state.await_reset()  # It chooses the server's address, and a start waits for it.
        await first_to_end(*(feed.follow() for feed in self._feeds.values()), self._report())

    def _on_keys(self, named: tuple[str, str], keys: Keys) -> None:
        for file in self._files:
            if file.feed is self._feeds[named]:
                file.on_keys(keys)

    async def _report(self) -> NoReturn:
        """Without a watch a Pod is no worse off than under Tailscale's entrypoint, so only a wish makes it a notice."""
        feeds = self._feeds.values()
        logged: dict[str, str] = {}
        while True:
            changes = Changes(*(fact for feed in feeds for fact in (feed.why_no_watch, feed.access)))
            limited = [feed for feed in feeds if feed.why_no_watch.value]
            if self._is_asked_for:
                reasons = {
                    str(feed): f"CONTAINERBOOT_WATCH cannot watch {feed}: {feed.why_no_watch.value}."
                    f" Until then its changes {_how(feed)}."
                    for feed in limited
                }
                self._troubles.notice(Kind.WATCH, reasons)
            else:
                for feed in limited:
                    if feed.access.value is not Access.UNREACHABLE and logged.get(str(feed)) != _how(feed):
                        logged[str(feed)] = _how(feed)
                        log.info(f"Changes to {feed} {_how(feed)}, since this Pod cannot watch it")
            await changes.wait()


def _how(feed: Feed) -> str:
    return f"are read every {POLL_SECONDS} s" if feed.access.value is Access.READS else "wait for the kubelet"
