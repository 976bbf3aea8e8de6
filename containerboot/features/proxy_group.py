"""A ProxyGroup's replica: following its files of services, and the preStop hook of an egress group."""

import asyncio
from collections.abc import Iterator
from urllib.parse import urlsplit

from containerboot.base import log
from containerboot.base.addresses import Address, Endpoint, family, maybe_address
from containerboot.base.errors import Transient
from containerboot.base.facts import Fact
from containerboot.base.http_client import Request, Response, fetch
from containerboot.base.http_server import text_response
from containerboot.base.mounted import Condition, Loaded
from containerboot.base.tasks import Job
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.base.watch import MakeWatcher
from containerboot.features import Feature
from containerboot.forward.service_files import EGRESS_SETTING, egress_file, ingress_file, pings_file
from containerboot.forward.services import EgressService, IngressService, Services
from containerboot.settings.model import Settings

READ_SECONDS = 2
ROUND_SECONDS = 1
SETTLE_SECONDS = 10  # For other nodes' routing to catch up.
PING_SECONDS = 3
PINGS_AT_ONCE = 64


class ProxyGroup(Feature):
    def __init__(self, settings: Settings, troubles: Troubles, watch: MakeWatcher) -> None:
        self.ingress: Fact[Loaded[Services[IngressService]]] = Fact(Loaded())
        self.egress: Fact[Loaded[Services[EgressService]]] = Fact(Loaded())
        self._pod_ips = settings.pod_ips
        self._ingress = self._egress = self._pings = None
        if settings.ingress_path:
            self._ingress = watch(ingress_file(settings), self.ingress, troubles, Source(Topic.INGRESS, "file"))
        if settings.egress_dir:
            self._egress = watch(egress_file(settings), self.egress, troubles, Source(Topic.EGRESS, "file"))
            pings = Fact(Loaded[int]())
            self._pings = watch(pings_file(settings), pings, troubles, Source(Topic.EGRESS, "pings file"))

    def container_loops(self) -> Iterator[Job]:
        return (watcher.follow() for watcher in (self._ingress, self._egress, self._pings) if watcher)

    async def preshutdown(self) -> Response:
        """Answer an egress replica's preStop hook, once the cluster's traffic no longer reaches this Pod.

        With a broken file it waits on the last good services, since those are what the rules forward.
        """
        assert self._egress and self._pings
        loaded, count = await asyncio.gather(self._egress.newest(READ_SECONDS), self._pings.newest(READ_SECONDS))
        if loaded.condition is Condition.ABSENT:
            return text_response(200, "safe to terminate")
        if loaded.value and not (loaded.value.good or loaded.value.bad):
            return Response(200)
        if loaded.value is None or (count.value is None and count.condition is Condition.BROKEN):
            name, why = ("hep-pings", count.why) if loaded.value else ("egress-services", loaded.why)
            return text_response(500, log.clean(f"{EGRESS_SETTING}: {name} cannot be used: {why}") + "\n")
        urls = {service.health_url for service in loaded.value.good.values() if service.health_url}
        log.info(f"Waiting until {len(urls)} egress services no longer send traffic to this Pod")
        await _await_all_moved(urls, count.value or 0, min(self._pod_ips, key=family, default=None))
        return Response(200)


async def _await_all_moved(urls: set[str], pings: int, own: Address | None) -> None:
    places = asyncio.Semaphore(PINGS_AT_ONCE)

    async def await_moved(url: str, own: Address) -> None:
        while True:
            async with places:
                if not await _may_reach(url, pings, own):
                    return
            await asyncio.sleep(ROUND_SECONDS)

    if own:
        await asyncio.gather(*(await_moved(url, own) for url in urls))
    await asyncio.sleep(SETTLE_SECONDS)


async def _may_reach(url: str, pings: int, own: Address) -> bool:
    """Return whether a Service may still send traffic here. A failed request counts as yes: there may be no other."""
    try:
        parts = urlsplit(url)
        server = Endpoint(parts.hostname or "", parts.port or 80)
    except ValueError:
        return False
    if parts.scheme != "http" or not server.host:
        return False
    request = Request("GET", (parts.path or "/") + (f"?{parts.query}" if parts.query else ""))
    for _ in range(pings):
        try:
            response = await fetch(server, request, PING_SECONDS)  # A new connection, so the Service picks anew.
        except Transient:
            return True
        if maybe_address(response.header(f"pod-ipv{family(own)}")) == own:
            return True
    return False
