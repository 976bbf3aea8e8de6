"""A watch of the API server, which takes a thread and a connection of its own."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from containerboot.base.errors import Refused, Transient
from containerboot.base.tasks import Worker
from containerboot.kube.api import ApiServer, as_transient

if TYPE_CHECKING:
    from containerboot.kube.client import Client

WATCH_SECONDS = 600


class Event(Struct):
    type: str  # ADDED, MODIFIED, DELETED or ERROR.
    object: dict[str, Any]


def version_of(found: Mapping[str, Any]) -> str:
    return str(found.get("metadata", {}).get("resourceVersion"))


class Stream:
    def __init__(self, server: ApiServer, resource: str, selector: str, headers: Mapping[str, str] = {}) -> None:
        self._server = server
        self._headers = headers
        self._worker = Worker(f"watch of {resource}")
        # Version 0 begins at what the server's cache holds. An object's own version may have expired, and with none
        # the server waits for its cache to catch up, which on an older etcd fails while nothing changes.
        self._path = f"{server.path(resource)}?watch=true&resourceVersion=0&{selector}&timeoutSeconds={WATCH_SECONDS}"

    async def events(self) -> AsyncGenerator[Event, None]:
        """Yield each object as it is, and then each change, until the watch ends. Refused if it is forbidden."""
        loop = asyncio.get_running_loop()
        arrived = asyncio.Queue[Event | Exception | None]()
        is_wanted = True

        def read(client: "Client") -> None:
            end = None
            try:
                for status, line in client.lines(self._path, self._headers, WATCH_SECONDS):
                    if not is_wanted:  # It was given up before there was a connection to interrupt.
                        break
                    if status != 200:
                        raise (Refused if status == 403 else Transient)(f"the API server answered {status} to a watch")
                    if line.strip():
                        loop.call_soon_threadsafe(arrived.put_nowait, msgspec.json.decode(line, type=Event))
            except Exception as error:  # Whatever goes wrong in a library must not stop the traffic.
                end = error if isinstance(error, Refused) else as_transient(error)
            client.close()
            loop.call_soon_threadsafe(arrived.put_nowait, end)

        try:
            client = await self._server.another_client()
        except Exception as error:
            raise as_transient(error) from None
        reading = self._worker.run(read, client)
        try:
            while item := await arrived.get():
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            is_wanted = False
            reading.cancel()
            client.interrupt()
