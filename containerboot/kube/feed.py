"""Following one Secret or ConfigMap with a watch, which takes a thread and a connection of its own."""

import asyncio
import time
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec
from msgspec import Struct

from containerboot.base.converge import Backoff
from containerboot.base.errors import Refused, Transient
from containerboot.base.facts import Changes, Fact
from containerboot.base.tasks import Worker, first_to_end
from containerboot.kube.api import ApiServer, as_transient

if TYPE_CHECKING:
    from containerboot.kube.client import Client

SECRETS = "secrets"
CONFIG_MAPS = "configmaps"
WATCH_SECONDS = 600
STEADY_SECONDS = 5  # A watch that ends sooner is opened again only after a back-off.
LONGEST_RETRY_SECONDS = 10
DENIED_SECONDS = 30

Keys = Mapping[str, bytes]


class WatchState(Enum):
    """How a feed stands with the API server."""

    NEW = auto()
    LIVE = auto()
    UNREACHABLE = auto()  # The server does not answer.
    DENIED = auto()  # It answers, but the object may not be watched or does not exist.


class _Event(Struct):
    type: str
    object: dict[str, Any]


class Feed:
    def __init__(self, server: ApiServer, resource: str, name: str, on_keys: Callable[[Keys], None]) -> None:
        """`on_keys` gets every version of the object that is seen, in order."""
        self._server = server
        self._resource = resource
        self._name = name
        self._on_keys = on_keys
        self._worker = Worker(f"watch of {name}")
        self._renewals_asked = Fact(0)
        self._renewals_done = Fact(0)
        self.state = Fact(WatchState.NEW)
        self.why_down = Fact("")  # With the fix.
        self.exists = False  # When the server last answered, we could read the object.

    def __str__(self) -> str:
        return f"{'Secret' if self._resource == SECRETS else 'ConfigMap'} {self._name}"

    async def follow(self) -> NoReturn:
        backoff = Backoff(longest_seconds=LONGEST_RETRY_SECONDS)
        while True:
            asked = self._renewals_asked.value
            renewal = Changes(self._renewals_asked)
            began = time.monotonic()
            try:
                version = await self._read()
                self._renewals_done.set(asked)
                await first_to_end(self._watch(version), renewal.wait())
            except Transient as error:
                self._set(
                    WatchState.UNREACHABLE,
                    f"{str(error).rstrip('.')}. Check the API server, and this Pod's network policy",
                )
            except Refused as error:
                self._set(WatchState.DENIED, str(error))
            self._renewals_done.set(asked)
            if time.monotonic() - began > STEADY_SECONDS:
                backoff.reset()
            await renewal.wait(DENIED_SECONDS if self.state.value is WatchState.DENIED else backoff.delay(""))

    async def renew(self) -> None:
        """Return once the object was read again, or the watch is known to be down. A watch can die in silence."""
        self._renewals_asked.set(asked := self._renewals_asked.value + 1)
        await self._renewals_done.until(lambda done: done >= asked)

    def _set(self, state: WatchState, why_down: str = "") -> None:
        self.state.set(state)
        self.why_down.set(why_down)

    async def _read(self) -> str:
        """Pass the newest version on, and return its resourceVersion."""
        path = self._server.path(self._resource, self._name)
        status, found = await self._server.request("GET", path, accepted=(403, 404))
        self.exists = status == 200
        self._check(status)
        self._on_keys(self._keys_of(found))
        return _version_of(found)

    def _check(self, status: int) -> None:
        if status == 403:
            raise Refused(f"this Pod's service account may not. Grant it get and watch on {self}")
        if status == 404:
            raise Refused(f"it does not exist in namespace {self._server.namespace}. Read the operator's log")
        if status != 200:
            raise Transient(f"the API server answered {status} to a watch")

    def _keys_of(self, found: dict[str, Any]) -> Keys:
        encoded, texts = ("data", None) if self._resource == SECRETS else ("binaryData", found.get("data"))
        keys = msgspec.convert(found.get(encoded) or {}, dict[str, bytes | None])
        return {key: value or b"" for key, value in keys.items()} | {
            key: text.encode() for key, text in (texts or {}).items()
        }

    async def _watch(self, version: str) -> None:
        """Pass each version after this one on, until the server ends the watch."""
        loop = asyncio.get_running_loop()
        is_wanted = True
        client = None

        def deliver(keys: Keys | None) -> None:
            if is_wanted:  # A version from a watch that was given up may be older than the next reading.
                self._set(WatchState.LIVE)
                if keys is not None:
                    self._on_keys(keys)

        def read_events(client: "Client") -> None:
            # Version 0 begins at what the server's cache holds. The object's own version may have expired, and with
            # none the server waits for its cache to catch up, which on an older etcd fails while nothing changes.
            query = f"watch=true&resourceVersion=0&fieldSelector=metadata.name%3D{self._name}"
            path = f"{self._server.path(self._resource)}?{query}&timeoutSeconds={WATCH_SECONDS}"
            try:
                for status, line in client.lines(path, WATCH_SECONDS):
                    self._check(status)
                    event = msgspec.json.decode(line, type=_Event) if line.strip() else None
                    if not is_wanted or (event and event.type not in ("ADDED", "MODIFIED")):
                        return  # An error, such as 410, or a deletion. The next reading tells how things are.
                    if event and event.type == "ADDED" and _version_of(event.object) != version:
                        return  # The cache may be behind our reading, or ahead of it.
                    loop.call_soon_threadsafe(deliver, self._keys_of(event.object) if event else None)
            finally:
                client.close()

        try:
            client = await self._server.another_client()
            await self._worker.run(read_events, client)
        except Refused:
            raise
        except Exception as error:  # Whatever goes wrong in a library must not stop the traffic.
            raise as_transient(error) from None
        finally:
            is_wanted = False
            if client:
                client.interrupt()


def _version_of(found: dict[str, Any]) -> str:
    return str(found.get("metadata", {}).get("resourceVersion"))
