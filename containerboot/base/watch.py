"""Following a mounted file: inotify is a hint that it has changed, and a poll is the backstop."""

import asyncio
import errno
import os
import time
from contextlib import suppress
from typing import Generic, NoReturn, Protocol

from containerboot.base.converge import TICK_SECONDS, until_tick
from containerboot.base.facts import Fact
from containerboot.base.imports import without_library_search
from containerboot.base.mounted import Condition, Loaded, MountedFile, T
from containerboot.base.tasks import Worker
from containerboot.base.troubles import Source, Troubles

with without_library_search():
    from asyncinotify import Inotify, Mask, Watch

POLL_SECONDS = 4  # With the time to read and apply it, a change is in force within 5 s.
HINTED_POLL_SECONDS = TICK_SECONDS  # While inotify works.
STALL_SECONDS = 10
_MOST_QUEUED_EVENTS = 16384  # The kernel's default.
# Not MODIFY: a file that is being written in place is read once it is closed.
_EVENTS = Mask.CLOSE_WRITE | Mask.MOVED_TO | Mask.MOVED_FROM | Mask.CREATE | Mask.DELETE | Mask.ATTRIB


class Watcher(Generic[T]):
    """Keeps a Fact equal to a file. The file is read in a thread of its own, since a volume can stall."""

    def __init__(self, file: MountedFile[T], fact: Fact[Loaded[T]], troubles: Troubles, source: Source) -> None:
        self.has_second_source = False  # Then it may be ahead of the files on other volumes.
        self._file = file
        self._fact = fact
        self._troubles = troubles
        self._source = source
        self._worker = Worker(str(source))
        self._watches: set[Watch] = set()
        self._is_hinted = False

    async def follow(self) -> NoReturn:
        try:
            inotify = Inotify(sync_timeout=0)
        except OSError:  # The node's limit on inotify instances is reached.
            inotify = None
        try:
            while True:
                await self._look_and_wait(inotify)
        finally:
            if inotify:  # Closing waits some milliseconds for the kernel, and a look may still be using it.
                self._worker.run(inotify.close)

    async def _look_and_wait(self, inotify: Inotify | None) -> None:
        started = time.monotonic()
        look = self._worker.run(self._look, inotify)
        await asyncio.wait([look], timeout=STALL_SECONDS)
        if not look.done():
            why = f"its volume has not answered for {STALL_SECONDS} s. Check the mount"
            self._publish(Loaded(Condition.BROKEN, self._fact.value.value, why))
        self._publish(await look)
        # A file that never stops changing gets half of a core at most.
        await asyncio.sleep(min(time.monotonic() - started, 1))
        with suppress(TimeoutError):
            async with asyncio.timeout(until_tick(HINTED_POLL_SECONDS) if self._is_hinted else POLL_SECONDS):
                await (inotify.get() if inotify else asyncio.Event().wait())

    async def newest(self, timeout_seconds: float) -> Loaded[T]:
        """Return the file as it is now, or as it was last seen if its volume is slow."""
        with suppress(TimeoutError):
            self._publish(await asyncio.wait_for(self._worker.run(self._file.load), timeout_seconds))
        return self._fact.value

    async def await_settled(self) -> None:
        """Return once the Fact's value is not known to be out of date. A volume alone has nothing to wait for."""

    def _publish(self, loaded: Loaded[T]) -> None:
        self._fact.set(loaded)
        trouble = f"{self._file.problem(loaded.why)} What is in force stays until the file is corrected."
        self._troubles.set(self._source, trouble if loaded.condition is Condition.BROKEN else "")

    def _look(self, inotify: Inotify | None) -> Loaded[T]:
        if inotify:
            self._watch_again(inotify)
            for _ in range(_MOST_QUEUED_EVENTS):  # One read answers all of them.
                if inotify.sync_get() is None:
                    break
        return self._file.load()

    def _watch_again(self, inotify: Inotify) -> None:
        """Watch the nearest directory, for renames and `..data` swaps, and the file itself, for bind mounts."""
        directory = os.path.dirname(os.path.abspath(self._file.path))
        while not os.path.isdir(directory):
            directory = os.path.dirname(directory)
        old = self._watches
        self._watches = set()
        self._is_hinted = True
        for each in (directory, self._file.path):
            try:
                self._watches.add(inotify.add_watch(each, _EVENTS))
            except OSError as error:  # Such as the node's limit on watches.
                self._is_hinted &= each != directory and error.errno == errno.ENOENT
        for gone in old - self._watches:
            with suppress(OSError):
                inotify.rm_watch(gone)


class MakeWatcher(Protocol):
    """`Watcher` itself, or a function that gives one with a faster source than the volume."""

    def __call__(
        self, file: MountedFile[T], fact: Fact[Loaded[T]], troubles: Troubles, source: Source
    ) -> Watcher[T]: ...
