"""Keeping the routing rules in force while routes are accepted, or naming the route where we may write none."""

import asyncio
import ipaddress
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import NamedTuple, NoReturn

from containerboot.base import sockets, sysctls
from containerboot.base.addresses import EXIT_ROUTES, Address, is_tailnet_address
from containerboot.base.converge import TICK_SECONDS, Applier, until_tick
from containerboot.base.errors import Problem, naming_shortages
from containerboot.base.facts import Fact
from containerboot.base.tasks import Job
from containerboot.base.troubles import Source, Topic
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.features.own_routes.plan import PRIORITIES, Rule
from containerboot.forward.rule_query import count_routing_rules
from containerboot.settings.model import Settings
from containerboot.tailscale.tailnet import Node, Prefs

AUDIT_SECONDS = TICK_SECONDS
TAKEN = Source(Topic.ROUTING, "accepted")


class Written(NamedTuple):
    rules: frozenset[Rule]
    in_kernel: int  # How many there were just after. The kernel may lack a family.


def _apply() -> ModuleType:
    from containerboot.features.own_routes import apply  # With psutil. Most nodes accept no routes.

    return apply


class OwnRoutes(Feature):
    def __init__(self, context: Context, written_at_start: frozenset[Rule]) -> None:
        self._context = context
        count = count_routing_rules(PRIORITIES) if written_at_start else 0
        self._written = Fact(Written(written_at_start, count))

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        if sysctls.is_hosts_network() or sockets.other_tunnels(self._context.settings.tunnel):
            yield self._keep_naming_routes(run)
        else:
            yield self._context.keep(RulesApplier(self._context.settings, run.bus.prefs, self._written), run.troubles)

    async def after_stop(self) -> None:
        """In a network that lasts, our rules would take traffic past the next container's exit node."""
        if self._written.value.rules:
            await asyncio.to_thread(_apply().write_rules, set())

    async def _keep_naming_routes(self, run: DaemonRun) -> NoReturn:
        while True:
            node = run.bus.node.value
            prefs = run.bus.prefs.value
            with suppress(Problem), naming_shortages():
                run.troubles.report(TAKEN, await self._taken(node) if node and prefs and _needs_rules(prefs) else {})
            await asyncio.sleep(until_tick(AUDIT_SECONDS))

    async def _taken(self, node: Node) -> dict[str, str]:
        """Say which accepted routes take this network's own traffic. The kernel is asked, so a person's rules count."""
        around = await asyncio.to_thread(_apply().read_surroundings, self._context.settings)
        neighbours = (Address(str(_beside(own, bit))) for own in around.addresses for bit in (1, 2))
        taken = [
            ipaddress.ip_address(each)
            for each in (*around.servers, *neighbours)
            if not is_tailnet_address(each) and sockets.source_towards(each) in node.addresses
        ]
        return {
            route: f"The accepted route {route}, of {peer.name.rstrip('.')}, takes this network's own traffic, such as"
            f" that for {covered[0]}. Stop advertising it or accepting routes, or give the container its own network."
            for peer in (await self._context.api.peers() if taken else ())
            for route in peer.routes or ()
            if route not in EXIT_ROUTES and (covered := [each for each in taken if each in ipaddress.ip_network(route)])
        }


def _beside(address: Address, bit: int) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    parsed = ipaddress.ip_address(address)
    return type(parsed)(int(parsed) ^ bit)


def _needs_rules(prefs: Prefs) -> bool:
    """An exit node is meant to take everything, and these rules would lead around it."""
    return prefs.accepts_routes and not prefs.has_exit_node


class RulesApplier(Applier[frozenset[Rule]]):
    topic = Topic.ROUTING
    failure = "The routing rules that keep accepted routes from this container's own traffic cannot be changed"

    def __init__(self, settings: Settings, prefs: Fact[Prefs | None], written: Fact[Written]) -> None:
        self.inputs = (prefs,)
        self._settings = settings
        self._prefs = prefs
        self._written = written

    async def plan(self) -> frozenset[Rule] | None:
        """It runs at each audit too, and so sees a network that the container has joined."""
        if (prefs := self._prefs.value) is None:
            return None
        self.audit_seconds = AUDIT_SECONDS if _needs_rules(prefs) else None
        if not _needs_rules(prefs):
            return frozenset()
        return frozenset(await asyncio.to_thread(_apply().wanted_rules, self._settings, prefs.advertise_routes or ()))

    async def apply(self, wanted: frozenset[Rule], done: frozenset[Rule] | None) -> None:
        if self._written.value != (wanted, count_routing_rules(PRIORITIES)):
            await asyncio.to_thread(_apply().write_rules, wanted)
            self._written.set(Written(wanted, count_routing_rules(PRIORITIES)))

    async def is_intact(self, done: frozenset[Rule]) -> bool:
        return count_routing_rules(PRIORITIES) == self._written.value.in_kernel
