"""The egress ProxyGroup's preStop hook: it answers once cluster traffic no longer reaches this Pod."""

import asyncio
import re
from urllib.parse import urlsplit

from containerboot.base import log
from containerboot.base.addresses import Address, Endpoint, family, maybe_address
from containerboot.base.errors import Refused, Transient
from containerboot.base.files import read_file
from containerboot.base.http_client import Request, Response, fetch
from containerboot.base.http_server import Hangup, text_response
from containerboot.base.tasks import first_to_end
from containerboot.forward.services import parse_egress
from containerboot.settings.model import Settings

ROUND_SECONDS = 1
SETTLE_SECONDS = 10  # For other nodes' routing to catch up.
PING_SECONDS = 3
PINGS_AT_ONCE = 64


async def preshutdown(settings: Settings, request: Request, hangup: Hangup) -> Response:
    try:
        raw = read_file(settings.egress_path)
        if not raw:
            return text_response(200, "safe to terminate")
        services = parse_egress(raw)
        if not (services.good or services.bad):
            return Response(200)
        pings = _ping_count(settings)
    except Refused as error:
        return text_response(500, log.clean(f"TS_EGRESS_PROXIES_CONFIG_PATH cannot be used: {error}") + "\n")
    own = min(settings.pod_ips, key=family, default=None)
    urls = {service.health_url for service in services.good.values() if service.health_url}
    log.info(f"Waiting until {len(urls)} egress services no longer send traffic to this Pod")
    await first_to_end(_await_all_moved(urls, pings, own), hangup())
    return Response(200)


def _ping_count(settings: Settings) -> int:
    text = (read_file(f"{settings.egress_dir}/hep-pings") or b"").decode("utf-8-sig", errors="replace").strip()
    if not re.fullmatch(r"([+-]?[0-9]{1,9})?", text):
        raise Refused("hep-pings is not a number")
    return max(0, int(text or 0))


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
    """A failed request counts as yes: with no other replica, serving on is the best that we can do."""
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
