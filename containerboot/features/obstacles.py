"""Kernel mode: not ready while rules that are not ours drop the traffic that this node was set up for."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NoReturn

from containerboot.base import sockets, sysctls
from containerboot.base.addresses import TAILNET_RANGES, Address, maybe_address
from containerboot.base.converge import until_tick
from containerboot.base.errors import Transient
from containerboot.base.tasks import Job
from containerboot.base.troubles import Source, Topic
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.forward.families import needs_in_force
from containerboot.forward.obstacles import chains_dropping_tailnet_range, forward_policies, overlaps_tailnet
from containerboot.forward.plan import FirewallPlan
from containerboot.forward.tables import AUDIT_SECONDS, Tables
from containerboot.serve.plan import Served

POLICY = Source(Topic.FORWARDING, "policy")
OVERLAP = Source(Topic.FORWARDING, "range")
_FIXES = {
    "ts-forward": "Use addresses outside that range: no setting lifts the rule for forwarded traffic.",
    "ts-input": "Use an address outside it, or give this device the node attribute disable-linux-cgnat-drop-rule in"
    " the tailnet's policy, which v1.94 does not know.",
}
FIRST_LOOK_SECONDS = 2  # By then tailscaled has added its rules, and the first audit of ours reads them all.


class Obstacles(Feature):
    def __init__(self, context: Context, tables: Tables) -> None:
        self._context = context
        self._settings = context.settings
        self._tables = tables

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield self._context.until_stopping(partial(self._keep_looking, run))

    async def _keep_looking(self, run: DaemonRun) -> NoReturn:
        await run.firewall.known()
        await asyncio.sleep(FIRST_LOOK_SECONDS)
        while True:
            plan = run.firewall.value
            prefs = run.bus.prefs.value
            if plan and prefs:
                routes = prefs.advertise_routes or ()
                uplink = bool(routes and sysctls.ipv6_default_routes())
                families = needs_in_force(self._settings, routes, plan.rules, ipv6_uplink=uplink).keys()
                with suppress(Transient):
                    chains = await self._tables.read_both() if families else {}
                    run.troubles.report(POLICY, forward_policies(chains, families, self._settings.tunnel))
                    run.troubles.report(OVERLAP, await self._overlaps(plan, run.served.value, routes))
            await asyncio.sleep(until_tick(AUDIT_SECONDS))

    async def _overlaps(self, plan: FirewallPlan, served: Served | None, routes: tuple[str, ...]) -> dict[str, str]:
        """Say which of the other ends are on the local network, and yet have an address in the tailnet's range."""
        forwards = plan.rules.forwards
        own = ("", *plan.node.addresses)
        ends: dict[str, tuple[str, str]] = {
            rule.to: ("ts-forward", "The backend") for rule in forwards if rule.destination
        }
        ends |= dict.fromkeys(routes, ("ts-forward", "The route"))
        if served:
            for route in served.config.routes():
                if address := maybe_address(route.backend.rpartition("://")[2].partition("/")[0].partition(":")[0]):
                    ends[address] = "ts-input", "The backend"
        found = {}
        for end, what in ends.items():
            address = Address(end.partition("/")[0])
            if overlaps_tailnet(end) and sockets.source_towards(address) not in (*own, address):
                found[end] = what
        # The clients of an egress proxy are its neighbours, so its own address stands for theirs.
        takes_cluster_traffic = plan.rules.targets or self._settings.cluster_traffic_ip
        pod = takes_cluster_traffic and sockets.source_towards(sockets.BY_DEFAULT_ROUTE[4], as_daemon=True)
        if pod and pod not in own and overlaps_tailnet(pod):
            found[pod] = "ts-forward" if plan.rules.targets else "ts-input", "This Pod's address"
        dropping = set(chains_dropping_tailnet_range(await self._tables.read())) if found else ()
        return {
            end: f"{what} {end} is in {TAILNET_RANGES[0]}, and tailscaled drops what comes from that range outside its"
            f" tunnel. {_FIXES[chain]}"
            for end, (chain, what) in found.items()
            if chain in dropping
        }
