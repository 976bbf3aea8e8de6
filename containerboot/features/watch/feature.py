"""The watches, the files that they feed, and the record that keeps a restart from going back to an old volume."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import msgspec
from msgspec import Struct

from containerboot.base.converge import retry
from containerboot.base.facts import Changes, Fact, until
from containerboot.base.mounted import Condition, Loaded, MountedFile, T
from containerboot.base.tasks import Job, first_to_end
from containerboot.base.troubles import Effect, Kind, Source, Topic, Troubles
from containerboot.base.watch import Watcher
from containerboot.features import Feature
from containerboot.features.state_secret import SecretStore
from containerboot.features.watch.plan import History
from containerboot.kube.feed import CONFIG_MAPS, SECRETS, Feed, Keys, WatchState
from containerboot.settings.model import Settings

RECORD = "containerboot_watch"
RECORD_SECONDS = 1  # A change waits this long at most for its record.
LAG_SECONDS = 300  # While the API server answers, the kubelet has caught up by then.
GROUP_DIRECTORY = "/etc/proxies"  # Where the operator mounts the group's ConfigMap.
UNRECORDED = Source(Topic.SECRET, "watch", Effect.LOGGED)  # Traffic does not need the record.


class _Histories(Struct, frozen=True):
    pod_uid: str = ""  # Another Pod has a fresh volume.
    changed: float = 0  # Unix time.
    digests: dict[str, tuple[str, ...]] = {}  # By path.


class LiveWatcher(Watcher[T]):
    """Keeps a Fact equal to the newest version of a file, whether a watch or the volume shows it first."""

    def __init__(
        self,
        file: MountedFile[T],
        fact: Fact[Loaded[T]],
        troubles: Troubles,
        source: Source,
        feed: Feed,
        await_record: Callable[[], Awaitable[None]],
    ) -> None:
        super().__init__(file, fact, troubles, source)
        self.path = file.path
        self.feed = feed
        self._await_record = await_record
        self.history = Fact(History())
        self.changed = 0.0
        self._volume = Fact(Loaded[bytes]())
        self._on_volume = Watcher(
            file.unparsed(), self._volume, troubles, Source(source.topic, f"{source.detail} volume")
        )
        self._is_settled = Fact(False)

    def on_keys(self, keys: Keys) -> None:
        before = self.history.value
        self.history.set(before.after_server(keys.get(os.path.basename(self.path), b"")))
        if self.history.value.digests != before.digests:
            self.changed = time.time()

    async def follow(self) -> NoReturn:
        await first_to_end(self._on_volume.follow(), self._weigh_volume(), self._load_newest())
        raise AssertionError("those loops never end")

    async def newest(self, timeout_seconds: float) -> Loaded[T]:
        return self._fact.value

    async def await_settled(self) -> None:
        await self._is_settled.until(bool)

    async def _weigh_volume(self) -> NoReturn:
        link = self.feed.state
        history = self.history
        await link.until(lambda link: link is not WatchState.NEW)
        while True:
            changes = Changes(self._volume, link)
            volume = self._volume.value
            wait_seconds = None
            if volume.condition in (Condition.GOOD, Condition.ABSENT):
                content = volume.value or b""
                if link.value is WatchState.LIVE and not history.value.knows(content):
                    await self.feed.renew()  # Either our watch has died, or this version came while we had none.
                    if link.value is WatchState.LIVE:
                        history.set(history.value.with_missed(content))
                        await self._await_record()
                if link.value is WatchState.DENIED and (wait_seconds := self.changed + LAG_SECONDS - time.time()) <= 0:
                    history.set(History())  # Someone may have put an earlier version back.
                    wait_seconds = None
                history.set(history.value.after_volume(content))
            await changes.wait(wait_seconds)

    async def _load_newest(self) -> NoReturn:
        loaded: bytes | None = None

        def is_new(history: History) -> bool:
            return history.newest not in (None, loaded)

        while True:
            await self.history.until(is_new)
            loaded = self.history.value.newest
            await self._await_record()
            self._publish(await self._worker.run(self._file.take, loaded or None))
            self._is_settled.set(True)


class Watch(Feature):
    def __init__(self, settings: Settings, state: SecretStore, troubles: Troubles) -> None:
        self._settings = settings
        self._state = state
        self._secret = state.secret
        self._troubles = troubles
        group = settings.state_secret.rpartition("-")[0]
        kind = "egress" if settings.egress_dir else "ingress"
        objects = {
            os.path.normpath(settings.config_dir): (SECRETS, f"{settings.state_secret}-config"),
            GROUP_DIRECTORY: (CONFIG_MAPS, f"{group}-{kind}-config"),
        }
        self._feeds = {
            directory: Feed(state.secret.server, *named, partial(self._on_keys, directory))
            for directory, named in objects.items()
        }
        self._files: list[LiveWatcher[Any]] = []
        self._wanted = Fact(_Histories())
        self._recorded = Fact(_Histories())

    def watcher(self, file: MountedFile[T], fact: Fact[Loaded[T]], troubles: Troubles, source: Source) -> Watcher[T]:
        """Return a watcher that a watch feeds too, unless the file is not one of the operator's."""
        if (feed := self._feeds.get(os.path.normpath(os.path.dirname(file.path)))) is None:
            return Watcher(file, fact, troubles, source)
        self._files.append(live := LiveWatcher(file, fact, troubles, source, feed, self._await_record))
        return live

    def container_loops(self) -> Iterator[Job]:
        yield self._follow()

    async def _follow(self) -> None:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            record = msgspec.json.decode(await self._state.read_key(RECORD) or b"{}", type=_Histories)
            if record.pod_uid == self._settings.pod_uid:
                for file in self._files:
                    file.history.set(History(None, record.digests.get(file.path, ())))
                    file.changed = record.changed
        feeds = list({file.feed for file in self._files})
        await first_to_end(*(feed.follow() for feed in feeds), self._keep_record(), self._report(feeds))

    def _on_keys(self, directory: str, keys: Keys) -> None:
        for file in self._files:
            if file.feed is self._feeds[directory]:
                file.on_keys(keys)

    async def _await_record(self) -> None:
        """Have the versions that the volumes may still show recorded, before a newer one is put in force."""
        histories = {file.path: file.history.value.digests for file in self._files}
        if any(len(digests) > 1 for digests in histories.values()):
            changed = max(file.changed for file in self._files)
            self._wanted.set(_Histories(self._settings.pod_uid, changed, histories))
        with suppress(TimeoutError):
            async with asyncio.timeout(RECORD_SECONDS if self._secret.writable else 0):
                await until(lambda: self._recorded.value == self._wanted.value, self._recorded)

    async def _keep_record(self) -> NoReturn:
        async def write() -> None:
            wanted = self._wanted.value
            if self._secret.writable:
                await self._state.write_key(RECORD, msgspec.json.encode(wanted))
            self._recorded.set(wanted)

        while True:
            await until(lambda: self._wanted.value != self._recorded.value, self._wanted)
            await retry(self._troubles, "record the versions of the watched files", write, 10, UNRECORDED)

    async def _report(self, feeds: list[Feed]) -> NoReturn:
        while True:
            changes = Changes(*(feed.why_down for feed in feeds))
            reasons = {
                str(feed): f"CONTAINERBOOT_WATCH cannot watch {feed}: {why}. Until then changes wait for the kubelet."
                for feed in feeds
                if (why := feed.why_down.value)
            }
            self._troubles.notice(Kind.WATCH, reasons)
            await changes.wait()
