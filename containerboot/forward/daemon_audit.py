"""tailscaled's own part of the kernel: its rules, its tunnel's address and its routes. Only a start puts them back.

A restart cuts every connection, so it takes evidence that traffic is broken, and that a restart would mend that.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import NoReturn

from containerboot.base import log, sockets
from containerboot.base.addresses import Address, of_family
from containerboot.base.converge import until_tick
from containerboot.base.errors import Transient
from containerboot.base.facts import Fact
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.forward.daemon_parts import (
    ANY_ADDRESS,
    INPUT_CHAIN,
    ROUTES,
    Part,
    address_part,
    parts_for_forwarding,
    parts_for_input,
    parts_in,
)
from containerboot.forward.routing_rules import has_tailscale_routes
from containerboot.forward.ruleset import Commit
from containerboot.forward.tables import AUDIT_SECONDS, Tables
from containerboot.settings.model import Settings
from containerboot.tailscale.process import DaemonEnded
from containerboot.tailscale.tailnet import Node, Prefs, Tailnet
from containerboot.tailscale.watchdog import tunnel_is_bare

SOURCE = Source(Topic.DAEMON, "rules")
SECOND_LOOK_SECONDS = 1  # tailscaled changes the kernel first, and tells of the new prefs after.
MOST_LOOKS = 25  # Five minutes, between restarts for parts that something else keeps removing.
_ALWAYS_ROUTED = Address("100.100.100.100")


def looks_before_restart(fruitless_restarts: int, *, has_worked: bool) -> int:
    """Return how many audits in a row must miss a part. Restarts that do not help grow rare, but never end.

    `has_worked` means that tailscaled can make that part here, so that something else must have removed it.
    """
    if not fruitless_restarts:
        return 2
    looks: int = 3**fruitless_restarts
    return min(looks, MOST_LOOKS) if has_worked else looks * MOST_LOOKS


class DaemonAudit:
    def __init__(self, settings: Settings, tables: Tables, *, has_wrapper: bool) -> None:
        self._settings = settings
        self._tables = tables
        self._has_wrapper = has_wrapper
        self._fruitless_restarts = 0  # Since the last time that nothing was missing.
        self._seen: set[Part] = set()  # It outlives tailscaled: a flush may come before our first look at the next.
        self._seen_under: object = None

    async def run(
        self,
        tailnet: Fact[Tailnet | None],
        commit: Fact[Commit | None],
        why_restart_must_wait: Callable[[], Awaitable[str]],
        troubles: Troubles,
    ) -> NoReturn:
        """Audit one tailscaled, until DaemonEnded asks for another."""
        looks = 0
        while True:
            try:
                node = tailnet.value.running_node if tailnet.value else None
                has_forwards = bool(commit.value and commit.value.rules.forwards)
                missing = set()
                if node and tailnet.value:
                    missing = await self._missing(node, tailnet.value.prefs, has_forwards=has_forwards)
                looks = looks + 1 if missing and not _is_stopping(self._settings) else 0
                if not missing:
                    troubles.set(SOURCE, "")
                    if node:
                        self._fruitless_restarts = 0
                elif looks > 1:
                    lost = ", ".join(sorted(map(str, missing)))
                    if not (why_not := await self._why_no_restart(missing, looks) or await why_restart_must_wait()):
                        self._fruitless_restarts += 1
                        how = f"has lost part of what it put in the kernel ({lost})"
                        raise DaemonEnded(
                            "has not set up its tunnel" if ANY_ADDRESS in missing else how, is_repair=True
                        )
                    troubles.set(SOURCE, f"The kernel lacks tailscaled's {lost}. {why_not}")
            except Transient as error:
                log.debug(f"tailscaled's rules cannot be read: {error}")
            await asyncio.sleep(SECOND_LOOK_SECONDS if looks == 1 else until_tick(AUDIT_SECONDS))

    async def _missing(self, node: Node, prefs: Prefs, *, has_forwards: bool) -> set[Part]:
        """Return what this node's traffic needs of tailscaled's, and the kernel lacks."""
        settings = self._settings
        if self._seen_under != (under := (node.addresses, prefs.netfilter_mode, prefs.no_snat)):
            self._seen = set()
            self._seen_under = under
        chains = await self._tables.read()
        has_neighbour = bool(sockets.other_tunnels(settings.tunnel))
        addresses = {address_part(address) for address in node.addresses}
        present = parts_in(chains, settings.tunnel) | _tunnel_parts(node)
        self._seen |= present

        forwards = has_forwards or prefs.advertise_routes
        needed = self._seen & (addresses | parts_for_input(chains))
        if forwards:
            needed |= {part for part in self._seen if part.chain != INPUT_CHAIN}
            needed |= parts_for_forwarding(prefs)
        if self._tables.has_unread_rules:  # Rules that we cannot see are not missing.
            needed &= addresses | {ROUTES}
        # Nodes on one network share a routing table. A node that only serves gets its traffic without that.
        needs_routes = forwards or prefs.has_exit_node or not has_neighbour
        if needs_routes and address_part(of_family(node.addresses, 4)) in self._seen:
            needed.add(ROUTES)
        if self._seen.isdisjoint(addresses) and tunnel_is_bare(settings, node):
            needed.add(ANY_ADDRESS)
        return needed - present

    async def _why_no_restart(self, missing: set[Part], looks: int) -> str:
        settings = self._settings
        is_bare = ANY_ADDRESS in missing
        if others := sockets.other_tunnels(settings.tunnel):
            return (
                f"Another tailscaled shares this network, with the tunnel {others[0]}, and each takes these from the"
                " other. Give one of them a network of its own, or TS_USERSPACE=true."
            )
        if missing == {ROUTES} and await asyncio.to_thread(has_tailscale_routes, settings.tunnel):
            return "They are there, but another program's routing rule comes first. Look at `ip rule`."
        if self._has_wrapper and not is_bare:
            return "The script that started containerboot may have removed them. If it has not, restart the container."
        # A bare tunnel comes from a race at tailscaled's start, which the next start may not lose.
        has_worked = is_bare or not missing.isdisjoint(self._seen | {ROUTES})
        if looks < looks_before_restart(self._fruitless_restarts, has_worked=has_worked):
            return (
                "They were missing after its last start too, so the next one waits. Find what flushes them, or read"
                f" {settings.daemon_log}."
            )
        return ""


def _is_stopping(settings: Settings) -> bool:
    """tailscaled removes its socket first, and then what it put in the kernel."""
    return not os.path.exists(settings.socket)


def _tunnel_parts(node: Node) -> set[Part]:
    parts = {address_part(address) for address in node.addresses if sockets.is_local(address)}
    if sockets.source_towards(_ALWAYS_ROUTED) == of_family(node.addresses, 4):
        parts.add(ROUTES)
    return parts
