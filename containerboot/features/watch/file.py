"""One file that has two sources: its volume, and the object in the API server that the volume is made from."""

import asyncio
import os
import time
from contextlib import suppress
from typing import NoReturn

from containerboot.base.converge import TICK_SECONDS
from containerboot.base.facts import Changes, Fact, until
from containerboot.base.mounted import Condition, Loaded, MountedFile, T
from containerboot.base.tasks import first_to_end
from containerboot.base.troubles import Source, Troubles
from containerboot.base.watch import Watcher
from containerboot.features.watch.plan import History
from containerboot.kube.feed import SECRETS, Access, Feed, Keys

ANSWER_SECONDS = 2  # A volume that has changed waits this long at most for the API server's word.
CONFIRM_SECONDS = TICK_SECONDS  # While the volume is behind. A watch may have missed a change back.
LAG_SECONDS = 300  # A kubelet that reaches the API server has caught up by then.


class _Volume(Watcher[bytes]):
    def _publish(self, loaded: Loaded[bytes]) -> None:
        self._fact.set(loaded)  # Whether it is a trouble depends on the other source.


class LiveWatcher(Watcher[T]):
    """Keeps a Fact equal to the newest version of a file, whichever source shows it first."""

    def __init__(
        self, file: MountedFile[T], fact: Fact[Loaded[T]], troubles: Troubles, source: Source, feed: Feed
    ) -> None:
        super().__init__(file, fact, troubles, source)
        self.feed = feed
        self._volume = Fact(Loaded[bytes]())
        self._on_volume = _Volume(file.unparsed(), self._volume, troubles, source)
        self._history = Fact(History())
        self._published_for: Fact[tuple[Loaded[bytes], bytes | None] | None] = Fact(None)
        self._heard_at = 0.0  # When the API server last gave us this file.

    def on_keys(self, keys: Keys) -> None:
        content = keys.get(os.path.basename(self._file.path))
        # A ConfigMap lacks a file until its first use. A Secret that lacks one was emptied, or is not its source.
        self.has_second_source = content is not None or self.feed.resource != SECRETS
        if self.has_second_source:
            self._heard_at = time.monotonic()
            self._history.set(self._history.value.after_server(content or b""))

    async def follow(self) -> NoReturn:
        await first_to_end(self._on_volume.follow(), self._keep_newest())
        raise AssertionError("those loops never end")

    async def newest(self, timeout_seconds: float) -> Loaded[T]:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await self._on_volume.newest(timeout_seconds)
                await until(self._is_current, self._published_for)
        return self._fact.value

    async def await_settled(self) -> None:
        await self.feed.read_again(ANSWER_SECONDS)
        await self.newest(ANSWER_SECONDS)

    def _is_current(self) -> bool:
        return self._published_for.value == (self._volume.value, self._history.value.newest)

    async def _keep_newest(self) -> NoReturn:
        await self._volume.until(lambda volume: volume.condition is not Condition.UNKNOWN)
        weighed = None
        moved_at = 0.0
        while True:
            changes = Changes(self._volume)
            volume = self._volume.value
            if volume != weighed:
                weighed = volume
                moved_at = time.monotonic()
                await self._weigh(volume)
            news = Changes(self._volume, self._history)
            await self._load(volume)
            if changes:
                continue
            await news.wait(CONFIRM_SECONDS if self._history.value.is_ahead_of_volume else None)
            if not news:
                await self._confirm(volume, moved_at)

    async def _weigh(self, volume: Loaded[bytes]) -> None:
        content = volume.value or b""
        is_confirmed = content != self._history.value.newest and await self.feed.read_again(ANSWER_SECONDS)
        if volume.condition is not Condition.BROKEN:
            history = self._history.value
            self._history.set(history.after_volume(content, is_confirmed=is_confirmed and self.has_second_source))

    async def _confirm(self, volume: Loaded[bytes], moved_at: float) -> None:
        """Go back to the volume if the server has long been silent though the kubelet is not cut off from it."""
        await self.feed.read_again(ANSWER_SECONDS)
        kubelet_is_served = self.feed.access.value is not Access.UNREACHABLE or moved_at > self._heard_at
        if kubelet_is_served and time.monotonic() - self._heard_at > LAG_SECONDS and volume.value is not None:
            self._history.set(History().after_volume(volume.value, is_confirmed=False))

    async def _load(self, volume: Loaded[bytes]) -> None:
        content = self._history.value.newest
        if self._published_for.value == (volume, content):
            return
        began = time.monotonic()
        if volume.condition is Condition.BROKEN and not self.has_second_source:
            loaded = Loaded(Condition.BROKEN, self._fact.value.value, volume.why)
        else:
            loaded = await asyncio.to_thread(self._file.take, content or None)
            if loaded.condition is volume.condition is Condition.ABSENT:
                loaded = loaded._replace(why=volume.why)
        self._publish(loaded)
        self._published_for.set((volume, content))
        await asyncio.sleep(min(time.monotonic() - began, 1))  # A file that never stops changing gets half of a core.
