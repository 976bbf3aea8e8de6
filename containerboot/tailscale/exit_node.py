"""Setting --exit-node, which the CLI does only for a peer that it can see, and whether that peer carries traffic."""

import asyncio
from typing import NoReturn

from containerboot.base.addresses import EXIT_ROUTES
from containerboot.base.converge import until_tick
from containerboot.base.errors import Problem
from containerboot.base.facts import Changes, Fact
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.tailnet import Prefs
from containerboot.tailscale.watchdog import ANSWER_SECONDS

WATCH_SECONDS = 2


async def watch_exit_node(api: LocalApi, prefs: Fact[Prefs | None], fault: Fact[str]) -> NoReturn:
    """`fault` gets why the exit node carries nothing. It is polled, so that we need not follow every peer."""
    while True:
        changes = Changes(prefs)
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                fault.set(await _why_unusable(api, await prefs.known()))
        except (Problem, TimeoutError):
            fault.set("the exit node cannot be checked, since tailscaled does not answer")
        await changes.wait(until_tick(WATCH_SECONDS))


async def _why_unusable(api: LocalApi, prefs: Prefs) -> str:
    if not prefs.has_exit_node:
        return "no exit node is set, so the kill switch stops the app's traffic. Restart, or set one"
    if not (peer := await api.exit_node(prefs.exit_node_id)):
        return "the exit node is not visible. Check that it is in the tailnet, and that the ACLs allow it"
    if EXIT_ROUTES[0] not in (peer.routes or ()):
        return f"{peer.name.rstrip('.')} is no exit node now. Have it advertise itself as one, and approve that"
    return "" if peer.online else f"the exit node {peer.name.rstrip('.')} is offline. Start it"
