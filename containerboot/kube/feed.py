"""Following one Secret or ConfigMap in the best way that the Role allows. It is asked first, so nothing is refused."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from enum import Enum, auto
from typing import Any, NoReturn

import msgspec

from containerboot.base.converge import Backoff, until_tick
from containerboot.base.errors import Refused, Transient
from containerboot.base.facts import Changes, Fact, until
from containerboot.base.tasks import first_to_end
from containerboot.kube.api import ApiServer
from containerboot.kube.stream import Stream, version_of

SECRETS = "secrets"
CONFIG_MAPS = "configmaps"
POLL_SECONDS = 6  # While there is no watch that has shown a sign of life.
REVIEW_SECONDS = 60  # What the Role was found to allow is trusted for this long.
DENIED_SECONDS = 30
WATCH_AFTER_SECONDS = 0.25  # A second connection costs CPU, which a start needs first.
STEADY_SECONDS = 5  # A watch that ends sooner is opened again only after a back-off.
LONGEST_RETRY_SECONDS = 10

Keys = Mapping[str, bytes]


class Access(Enum):
    """How a feed stands with the API server."""

    UNKNOWN = auto()
    READS = auto()
    UNREACHABLE = auto()  # The server does not answer.
    DENIED = auto()  # It answers, but the object may not be read or does not exist.


class Feed:
    def __init__(self, server: ApiServer, resource: str, name: str, on_keys: Callable[[Keys], None]) -> None:
        """`on_keys` gets the versions of the object that are seen, in order. It may get one more than once."""
        self.resource = resource
        self._server = server
        self._name = name
        self._on_keys = on_keys
        self._stream = Stream(server, resource, f"fieldSelector=metadata.name%3D{name}")
        self._reviews: dict[str, tuple[bool, float]] = {}  # By verb, each with its time.
        self._version = ""  # The last that was passed on.
        self._is_watching = Fact(False)
        self._readings_asked = Fact(0)
        self._readings_done = Fact(0)
        self.access = Fact(Access.UNKNOWN)
        self.why_no_watch = Fact("")  # With the fix. A watch that was only cut is opened again, and is no reason.

    def __str__(self) -> str:
        return f"{'Secret' if self.resource == SECRETS else 'ConfigMap'} {self._name}"

    async def follow(self) -> NoReturn:
        after_failure = Backoff(longest_seconds=LONGEST_RETRY_SECONDS)
        after_watch = Backoff(longest_seconds=LONGEST_RETRY_SECONDS)
        while True:
            asked_again = Changes(self._readings_asked)
            try:
                await self._read(is_first=True)
                after_failure.reset()
                await first_to_end(self._watch_once(after_watch), self._read_until_changed())
            except Transient as error:
                fix = "Check the API server, and this Pod's network policy"
                self._fail(Access.UNREACHABLE, f"{str(error).rstrip('.')}. {fix}")
                await asked_again.wait(after_failure.delay(""))
            except Refused as error:
                self._fail(Access.DENIED, str(error))
                await asyncio.sleep(until_tick(DENIED_SECONDS))

    async def read_again(self, timeout_seconds: float) -> bool:
        """Return whether a reading that began after this call was passed on in time. No older version follows it."""
        asked = self._readings_asked.value + 1
        self._readings_asked.set(asked)
        done = self._readings_done
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await until(lambda: done.value >= asked or self.access.value is Access.DENIED, done, self.access)
        return done.value >= asked

    def _fail(self, access: Access, why: str) -> None:
        self._reviews.clear()
        self.access.set(access)
        self.why_no_watch.set(why)

    async def _may(self, verb: str) -> bool:
        if verb not in self._reviews or time.monotonic() - self._reviews[verb][1] >= REVIEW_SECONDS:
            self._reviews[verb] = await self._server.allowed(verb, self.resource, self._name), time.monotonic()
        return self._reviews[verb][0]

    def _denial(self) -> str:
        return f"this Pod's service account may not. Grant it get and watch on {self}"

    async def _read(self, *, is_first: bool) -> bool:
        """Pass the object on, and return True. Beside a watch, another version may be the older, and gives False."""
        if not await self._may("get"):
            raise Refused(self._denial())
        asked = self._readings_asked.value
        path = self._server.path(self.resource, self._name)
        status, found = await self._server.request("GET", path, accepted=(403, 404))
        if status == 403:
            raise Refused(self._denial())
        if status == 404:
            raise Refused(f"it does not exist in namespace {self._server.namespace}. Read the operator's log")
        if not is_first and version_of(found) != self._version:
            return False
        self._version = version_of(found)
        if asked == self._readings_asked.value:  # Otherwise someone has seen what may be newer than this reading.
            self._on_keys(self._keys_of(found))
            self._readings_done.set(asked)
        self.access.set(Access.READS)
        return True

    async def _read_until_changed(self) -> None:
        """Read when someone asks, and by the clock while no watch works. Return at a version that we have missed."""
        while True:
            if self._readings_asked.value == self._readings_done.value:
                changes = Changes(self._readings_asked, self._is_watching)
                await changes.wait(None if self._is_watching.value else until_tick(POLL_SECONDS))
                if changes and self._readings_asked.value == self._readings_done.value:
                    continue
            if not await self._read(is_first=False):
                return

    async def _watch_once(self, backoff: Backoff) -> None:
        """Pass on each version after the one that was read. Return when it is time for another watch."""
        await asyncio.sleep(WATCH_AFTER_SECONDS)
        if not await self._may("watch"):
            self.why_no_watch.set(self._denial())
            await asyncio.sleep(REVIEW_SECONDS)
            return
        self.why_no_watch.set("")
        began = time.monotonic()
        try:
            await self._pass_events_on()
        except Refused:
            self._reviews.clear()
        except Transient:
            pass  # Load balancers cut idle connections. The next reading tells whether the server is away.
        finally:
            self._is_watching.set(False)
        if time.monotonic() - began > STEADY_SECONDS:
            backoff.reset()
        await asyncio.sleep(backoff.delay(""))

    async def _pass_events_on(self) -> None:
        async with aclosing(self._stream.events()) as events:
            async for event in events:
                if event.type not in ("ADDED", "MODIFIED"):
                    return  # An error, such as 410, or a deletion. The next reading tells how things are.
                if event.type == "ADDED" and version_of(event.object) != self._version:
                    return  # The cache may be behind our reading, or ahead of it.
                self._is_watching.set(True)
                if event.type == "MODIFIED":
                    if self._readings_asked.value != self._readings_done.value:
                        return  # It may be older than what the asker has seen.
                    self._version = version_of(event.object)
                    self._on_keys(self._keys_of(event.object))

    def _keys_of(self, found: dict[str, Any]) -> Keys:
        encoded, texts = ("data", None) if self.resource == SECRETS else ("binaryData", found.get("data"))
        keys = msgspec.convert(found.get(encoded) or {}, dict[str, bytes | None])
        return {key: value or b"" for key, value in keys.items()} | {
            key: text.encode() for key, text in (texts or {}).items()
        }
