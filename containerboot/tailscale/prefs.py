"""Prefs that `tailscale set` may refuse for a while. A refusal costs a node neither its start nor its other flags."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import NoReturn

from containerboot.base.addresses import maybe_address
from containerboot.base.converge import Backoff
from containerboot.base.errors import Problem, Refused
from containerboot.base.facts import Changes, Fact
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.tailscale.exit_node import Unseen
from containerboot.tailscale.localapi import ExitNode, LocalApi

REFUSED_FLAGS = Source(Topic.CONFIG, "flags")
RETRY_SECONDS = 30

RunSet = Callable[[Mapping[str, str]], Awaitable[None]]
EXIT_NODE = Source(Topic.ROUTE, "exit node")
LONGEST_RETRY_SECONDS = 20


async def set_each(flags: Mapping[str, str], run_set: RunSet, troubles: Troubles) -> dict[str, str]:
    """Set the flags one at a time, and return those that are still refused."""
    accepted_risk = {name: value for name, value in flags.items() if name == "accept-risk"}
    reasons = {}
    for name in sorted(flags.keys() - accepted_risk.keys()):
        try:
            await run_set({name: flags[name], **accepted_risk})
        except Problem as error:
            reasons[name] = f"--{name} is not in force, since `tailscale set` failed: {error}. Correct its setting."
    troubles.report(REFUSED_FLAGS, reasons)
    return {name: flags[name] for name in reasons} | accepted_risk if reasons else {}


async def keep_trying(flags: Mapping[str, str], run_set: RunSet, troubles: Troubles) -> None:
    """Set the refused flags again now and then, since the tailnet may come to allow them."""
    while flags:
        await asyncio.sleep(RETRY_SECONDS)
        flags = await set_each(flags, run_set, troubles)


async def set_exit_node(
    flags: Mapping[str, str],
    run_set: Callable[[Mapping[str, str]], Awaitable[None]],
    api: LocalApi,
    troubles: Troubles,
    nothing_leaks: asyncio.Event,
    *,
    is_as_before: bool,
) -> None:
    """Set --exit-node until that works. `nothing_leaks` is set once the pref is there, even without the peer."""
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
                EXIT_NODE,
                f"--exit-node={wanted} in TS_EXTRA_ARGS cannot be used yet: {error}. Check that the peer is in the"
                " tailnet, advertises itself as an exit node, and is approved.",
                gist=wanted,
            )
            await asyncio.sleep(backoff.delay(str(error)))
    troubles.set(EXIT_NODE, "")
    nothing_leaks.set()


async def follow_replaced_exit_node(
    flags: Mapping[str, str], run_set: RunSet, seen: Fact[ExitNode | Unseen]
) -> NoReturn:
    """Set --exit-node again while its peer is gone. The prefs hold a device's ID, and a new device has another."""
    wanted = {name: value for name, value in flags.items() if name != "exit-node-allow-lan-access"}
    backoff = Backoff(1, LONGEST_RETRY_SECONDS / 4)
    is_from_settings = True  # A person may choose another.
    while True:
        changes = Changes(seen)
        if isinstance(peer := seen.value, ExitNode):
            is_from_settings = _is_named(peer, flags["exit-node"])
            backoff.reset()
        if peer is Unseen.NOT_VISIBLE and is_from_settings:
            with suppress(Problem):
                await run_set(wanted)
            await changes.wait(backoff.delay(""))
        else:
            await changes.wait()


def _is_named(peer: ExitNode, wanted: str) -> bool:
    name = peer.name.lower().rstrip(".")
    addresses = (prefix.partition("/")[0] for prefix in peer.addresses or ())
    return (maybe_address(wanted) or wanted.lower().rstrip(".")) in (name, name.partition(".")[0], *addresses)
