"""Setting --exit-node, which the CLI does only for a peer that it can see, and whether that peer carries traffic."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import NoReturn

from containerboot.base.addresses import EXIT_ROUTES, maybe_address
from containerboot.base.converge import Backoff, until_tick
from containerboot.base.errors import Problem, Refused
from containerboot.base.facts import Changes, Fact
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.tailnet import Prefs
from containerboot.tailscale.watchdog import ANSWER_SECONDS

SOURCE = Source(Topic.ROUTE, "exit node")
LONGEST_RETRY_SECONDS = 20
WATCH_SECONDS = 2


async def set_exit_node(
    flags: Mapping[str, str],
    run_set: Callable[[Mapping[str, str]], Awaitable[None]],
    api: LocalApi,
    troubles: Troubles,
    nothing_leaks: asyncio.Event,
    *,
    is_as_before: bool,
) -> None:
    """Try until it works. `nothing_leaks` is set once the pref is there, since that drops traffic without the peer."""
    wanted = flags["exit-node"]
    backoff = Backoff(1, LONGEST_RETRY_SECONDS)
    while True:
        try:
            try:
                await run_set(flags)
                break
            except Refused:
                if is_as_before and (await api.prefs()).has_exit_node:
                    nothing_leaks.set()
                elif (address := maybe_address(wanted)) and not nothing_leaks.is_set():
                    lan = flags.get("exit-node-allow-lan-access") == "true"
                    await api.set_prefs(ExitNodeIP=address, ExitNodeID="", ExitNodeAllowLANAccess=lan)
                    nothing_leaks.set()
                raise
        except Problem as error:
            troubles.set(
                SOURCE,
                f"--exit-node={wanted} in TS_EXTRA_ARGS cannot be used yet: {error}. Check that the peer is in the"
                " tailnet, advertises itself as an exit node, and is approved.",
                gist=wanted,
            )
            await asyncio.sleep(backoff.delay(str(error)))
    troubles.set(SOURCE, "")
    nothing_leaks.set()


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
