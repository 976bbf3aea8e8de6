"""tailscaled's event bus into `Snapshot.tailnet`."""

import asyncio
from contextlib import aclosing

from msgspec.structs import replace

from containerboot import __version__
from containerboot.base import log
from containerboot.base.converge import Backoff
from containerboot.base.errors import Fatal, Refused, Transient
from containerboot.base.tasks import first_to_end
from containerboot.run.stores import Runtime
from containerboot.tailscale.generations import KNOWN_RELEASES, NEWEST, RELEASES, Generation
from containerboot.tailscale.tailnet import Tailnet, fold

PATIENCE_SECONDS = 60


async def follow_bus(runtime: Runtime) -> None:
    dns_is_stale = asyncio.Event()
    try:
        await first_to_end(_read_bus(runtime, dns_is_stale), _refetch_dns(runtime, dns_is_stale))
    finally:
        runtime.troubles.forget("events")


async def _read_bus(runtime: Runtime, dns_is_stale: asyncio.Event) -> None:
    """It awaits nothing but the bus: a reader that falls behind loses messages."""
    backoff = Backoff(0.05, 2, PATIENCE_SECONDS)
    keep_peers = runtime.settings.follows_peers
    generation = None
    while True:
        is_first, reason = True, "it sent nothing"
        try:
            generation = generation or await _ask_generation(runtime)
            async with aclosing(runtime.api.watch(generation, peers=keep_peers)) as messages:
                async for news in messages:
                    known = None if is_first else runtime.store.snapshot.tailnet
                    _publish(runtime, fold(known or Tailnet(), news, keep_peers=keep_peers))
                    if news.outdates_dns:
                        dns_is_stale.set()
                    if is_first:
                        backoff.reset()
                        runtime.troubles.set("events", "")
                    is_first = False
                    del news  # It may hold ten thousand peers, and the next may be hours away.
        except Transient as error:
            reason = str(error)
        except Refused as error:
            raise Fatal(
                f"{generation} refuses to send its events to containerboot {__version__}: {error}. This containerboot"
                f" knows Tailscale {KNOWN_RELEASES}: build the image with one of those, or use a newer containerboot."
            ) from None
        reason = f"tailscaled's events cannot be followed: {reason}."
        if is_first:
            runtime.troubles.set("events", reason)
        log.debug("Watching tailscaled's events again")
        await asyncio.sleep(backoff.delay(reason))


async def _ask_generation(runtime: Runtime) -> Generation:
    generation = await runtime.api.generation()
    if generation.is_newer_than_known and not runtime.daemon_restarts:
        log.warning(
            f"{generation} is newer than any that containerboot {__version__} knows, so it is treated as"
            f" {RELEASES[NEWEST]}. If something fails, look for a newer containerboot."
        )
    runtime.store.update(generation=generation)
    return generation


def _publish(runtime: Runtime, tailnet: Tailnet) -> None:
    before = runtime.store.snapshot.tailnet or Tailnet()
    if tailnet.state is not before.state:
        log.info(f"Node state: {tailnet.state.name}")
    if tailnet.prefs.advertised != before.prefs.advertised:
        log.info(f"Advertised Services: {', '.join(sorted(tailnet.prefs.advertised)) or 'none'}")
    runtime.store.update(tailnet=tailnet)


async def _refetch_dns(runtime: Runtime, is_stale: asyncio.Event) -> None:
    backoff = Backoff()
    while True:
        await is_stale.wait()
        is_stale.clear()
        try:
            dns = await runtime.api.dns()
        except (Transient, Refused) as error:
            log.debug(f"The tailnet's DNS settings cannot be read yet: {error}")
            is_stale.set()
            await asyncio.sleep(backoff.delay(str(error)))
            continue
        backoff.reset()
        if tailnet := runtime.store.snapshot.tailnet:
            runtime.store.update(tailnet=replace(tailnet, dns=dns))
