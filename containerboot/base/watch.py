"""Changes to a file: inotify as a hint, and a poll as the backstop."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import nullcontext, suppress

from asyncinotify import Inotify, Mask, Watch

POLL_SECONDS = 5
# Not MODIFY: a file that is being written in place is read once it is closed.
_EVENTS = Mask.CLOSE_WRITE | Mask.MOVED_TO | Mask.MOVED_FROM | Mask.CREATE | Mask.DELETE | Mask.ATTRIB


async def hints(path: str) -> AsyncIterator[None]:
    """Yield at once, and then whenever the file may have changed."""
    try:
        inotify = Inotify()
    except OSError:  # The node's limit on inotify instances is reached.
        inotify = None
    watches: set[Watch] = set()
    with inotify or nullcontext():
        while True:
            if inotify:
                watches = _watch_again(inotify, path, watches)
            yield
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await (inotify.get() if inotify else asyncio.Event().wait())


def _watch_again(inotify: Inotify, path: str, old: set[Watch]) -> set[Watch]:
    """Watch the nearest directory, for renames and `..data` swaps, and the file itself, for bind mounts."""
    directory = os.path.dirname(os.path.abspath(path))
    while not os.path.isdir(directory):
        directory = os.path.dirname(directory)
    watches = set()
    for each in (directory, path):
        with suppress(OSError):
            watches.add(inotify.add_watch(each, _EVENTS))
    for gone in old - watches:
        with suppress(OSError):
            inotify.rm_watch(gone)
    return watches
