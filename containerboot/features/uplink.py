"""Ending the container once its network is dead, as when the app whose network it joined has restarted.

That app has a new network, and only a restart of this container joins it.
"""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from containerboot.base import sockets, sysctls
from containerboot.base.converge import TICK_SECONDS, until_tick
from containerboot.base.errors import Fatal, Shortage, naming_shortages
from containerboot.base.tasks import Job
from containerboot.base.troubles import Effect, Lack, Source, Topic, Troubles
from containerboot.features import Feature
from containerboot.features.context import DaemonRun
from containerboot.settings.model import Settings

LOOK_SECONDS = TICK_SECONDS
SECOND_LOOK_SECONDS = 5  # A container that is moved to another network has none for a moment.


class Uplink(Feature):
    def __init__(self, settings: Settings, troubles: Troubles) -> None:
        self._tunnel = settings.tunnel
        self._troubles = troubles
        self._loss = ""

    def container_loops(self) -> Iterator[Job]:
        if not sysctls.is_hosts_network():  # A host's links come and go, and a restart would join the same network.
            yield self._keep_looking()

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        if self._loss:
            yield Lack(Topic.NETWORK, self._loss, Effect.UNHEALTHY)

    async def _keep_looking(self) -> NoReturn:
        last_seen: set[str] = set()
        while True:
            with suppress(Shortage), naming_shortages():
                last_seen = sockets.uplinks(self._tunnel) or last_seen
                existing = {link for _, link in socket.if_nameindex()}
                is_gone = bool(last_seen) and last_seen.isdisjoint(existing)  # One that is only down may come up.
                if is_gone and self._loss:
                    raise Fatal(f"{self._loss} The container ends, so that its restart policy joins the new network.")
                self._loss = _why_gone(last_seen) if is_gone else ""
                self._troubles.set(Source(Topic.NETWORK), self._loss)
            await asyncio.sleep(SECOND_LOOK_SECONDS if self._loss else until_tick(LOOK_SECONDS))


def _why_gone(links: set[str]) -> str:
    return (
        f"This container's only way out, {', '.join(sorted(links))}, is gone, as when the container whose network it"
        " joined has restarted."
    )
