"""Keeping the kill switch in force, whatever tailscaled is doing."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NoReturn

from containerboot.base import log, sysctls
from containerboot.base.addresses import EXIT_ROUTES, Address
from containerboot.base.converge import TICK_SECONDS, Applier, retry, until_tick
from containerboot.base.errors import Problem, Transient
from containerboot.base.facts import Changes, Fact, until
from containerboot.base.resolver import Lookup, follow_name
from containerboot.base.tasks import Job, Worker
from containerboot.base.troubles import Effect, Lack, Source, Topic
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.features.kill_switch.apply import Circumstances, KillSwitchWriter
from containerboot.features.kill_switch.nat import NatWriter, forget_older_flows, plan_redirects
from containerboot.features.kill_switch.plan import KillSwitchRules
from containerboot.features.kill_switch.wishes import is_lifted_by, routes_within
from containerboot.tailscale.exit_node import Unseen
from containerboot.tailscale.localapi import ExitNode
from containerboot.tailscale.supervised import SupervisedDaemon

AUDIT_SECONDS = 1.5  # With the time to write them, the rules are back within 2 s.
LOOKUP_SECONDS = 30
LOOKUP_RETRY_SECONDS = 2
ROUTES_SECONDS = TICK_SECONDS
HOLD_SOCKET = "\0containerboot-kill-switch"  # native/hold.c starts the app once this abstract socket is bound.
NAT = Source(Topic.KILL_SWITCH, effect=Effect.LOGGED)
_WHY_UNSEEN = {
    Unseen.NOT_CHECKED: "the exit node is not checked yet",
    Unseen.NOT_SET: "no exit node is set, so the kill switch stops the app's traffic. Restart, or set one",
    Unseen.NOT_VISIBLE: "the exit node is not visible. Check that it is in the tailnet, and that the ACLs allow it",
    Unseen.NO_ANSWER: "the exit node cannot be checked, since tailscaled does not answer",
}


class Lifted(Enum):
    LIFTED = auto()


class KillSwitch(Feature):
    def __init__(self, context: Context, writer: KillSwitchWriter, circumstances: Circumstances) -> None:
        assert context.settings.kill_switch
        self.is_closed = Fact(True)  # False while a person has lifted it.
        self._context = context
        self._is_asked_for = context.settings.kill_switch.is_asked_for
        self._writer = writer
        self._worker = Worker("kill switch")
        self._circumstances = Fact(circumstances)
        self._applier = KillSwitchApplier(writer, self._worker, self.is_closed, self._circumstances)
        self.repairs = self._applier.repairs
        self.own_subnets = self._applier.own_subnets
        self._daemon: SupervisedDaemon | None = None

    def container_loops(self) -> Iterator[Job]:
        yield self._context.keep(self._applier, self._context.troubles)
        yield self._keep_nat()
        if name := self._writer.api_server_name:
            lookup = Fact(Lookup())
            yield follow_name(name, lookup, lambda _: LOOKUP_SECONDS, LOOKUP_SECONDS, LOOKUP_RETRY_SECONDS)
            yield self._follow_api_server(lookup)
        elif address := self._writer.api_address:
            yield self._follow_api_server(Fact(Lookup(frozenset({address}))))

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        self._daemon = run.daemon
        yield self._follow_prefs(run)
        yield self._release_apps(run.exit_node)
        if self._context.settings.bypass.ranges:
            yield self._follow_tailnet_routes(run)

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        effect = Effect.UNHEALTHY if self._is_asked_for else Effect.NOT_READY  # /healthz keeps Tailscale's meaning.
        if not self._applier.is_in_place.value:
            yield Lack(Topic.KILL_SWITCH, "the kill switch's rules are being put back", effect)
        elif self._applier.is_behind:
            yield Lack(Topic.KILL_SWITCH, "the kill switch is following a change")
        if self.is_closed.value and (fault := _why_unusable(run.exit_node.value)):
            yield Lack(Topic.ROUTE, fault, effect, since=run.exit_node.changed_at)

    async def after_stop(self) -> None:
        if sysctls.is_hosts_network():  # Whoever stops the container wants the host back.
            await self._worker.run(self._writer.remove)
            log.info("Removed the kill switch from the host's network")

    def _note(self, **changes: Any) -> None:
        self._circumstances.set(self._circumstances.value._replace(**changes))

    async def _follow_prefs(self, run: DaemonRun) -> NoReturn:
        """Follow what a person sets. It begins after the login, so the settings' own flags are in force by then."""
        try:
            while True:
                changes = Changes(run.bus.prefs, run.bus.node)
                prefs = await run.bus.prefs.known()
                self._note(has_exit_node=prefs.has_exit_node and bool(run.bus.node.value))
                if not self._is_asked_for and not prefs.logged_out:
                    if is_lifted_by(prefs):  # The bus may lag behind our own `tailscale set`.
                        prefs = await retry(run.troubles, "read the prefs", self._context.api.prefs)
                    self._note(allows_lan=prefs.allows_lan)
                    self.is_closed.set(not is_lifted_by(prefs))
                await changes.wait()
        finally:
            self._note(has_exit_node=False)

    async def _follow_tailnet_routes(self, run: DaemonRun) -> NoReturn:
        """Keep the tailnet's routes out of the bypass, so that their traffic stays in while the tunnel is down."""
        while True:
            changes = Changes(run.bus.prefs, run.bus.node)
            prefs = await run.bus.prefs.known()
            with suppress(Problem):
                peers = await self._context.api.peers() if prefs.accepts_routes else []
                if run.bus.node.value and (peers or not prefs.accepts_routes):  # A node that is logged out has none.
                    routes = (route for peer in peers for route in peer.routes or ())
                    self._note(tailnet_routes=routes_within(self._context.settings.bypass.ranges, routes))
            await changes.wait(until_tick(ROUTES_SECONDS))

    async def _follow_api_server(self, lookup: Fact[Lookup]) -> NoReturn:
        """Let the API server pass at each address that connections to it go to."""
        before: frozenset[Address] = self._circumstances.value.api_addresses
        while True:
            changes = Changes(lookup)
            if addresses := lookup.value.addresses:
                found = await self._worker.run(self._writer.find_api_servers, addresses)
                self._note(api_addresses=found | before)  # One look may miss one of many.
                before = found
            await changes.wait(until_tick(LOOKUP_SECONDS))

    async def _keep_nat(self) -> NoReturn:
        settings = self._context.settings
        troubles = self._context.troubles
        writer = self._writer
        nat = NatWriter(writer.keeper)
        # Such a proxy sends on all that arrives.
        takes_udp = settings.follows_peers or settings.target_ip or settings.cluster_traffic_ip

        def keep(daemon_pid: int) -> None:
            if switch := writer.in_force:
                nat.keep(
                    switch, plan_redirects(settings.tunnel, daemon_pid) if daemon_pid and not takes_udp else frozenset()
                )

        async def attempt() -> None:
            await self._worker.run(keep, self._daemon.process.pid if self._daemon else 0)

        while True:
            await retry(troubles, "make published UDP ports answer", attempt, 30, NAT)
            if writer.was_open and (switch := writer.in_force):
                writer.was_open = False
                try:
                    await self._worker.run(forget_older_flows, switch)
                except Transient as error:
                    log.warning(f"Flows that are older than the kill switch are stopped, and not moved: {error}.")
            await asyncio.sleep(until_tick(AUDIT_SECONDS) + 0.1)  # Just after the audit has read the firewall.

    async def _release_apps(self, exit_node: Fact[ExitNode | Unseen]) -> NoReturn:
        """Keep HOLD_SOCKET bound while the rules are in and the exit node works, or a person has lifted them."""
        facts = self._applier.is_in_place, self.is_closed, exit_node

        def is_safe() -> bool:
            return self._applier.is_in_place.value and not (self.is_closed.value and _why_unusable(exit_node.value))

        while True:
            await until(is_safe, *facts)
            try:
                with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sign:
                    sign.bind(HOLD_SOCKET)
                    await until(lambda: not is_safe(), *facts)
            except OSError:  # No descriptor is left, or another node on this network has bound it.
                await asyncio.sleep(AUDIT_SECONDS)


class KillSwitchApplier(Applier[KillSwitchRules | Lifted]):
    topic = Topic.KILL_SWITCH
    failure = "The kill switch's rules cannot be written, so the app's traffic may leak"
    audit_seconds = AUDIT_SECONDS
    longest_retry_seconds = 0.5

    def __init__(
        self, writer: KillSwitchWriter, worker: Worker, is_closed: Fact[bool], circumstances: Fact[Circumstances]
    ) -> None:
        self.inputs = is_closed, circumstances
        self.is_in_place = Fact(True)  # Preflight has written them.
        self.repairs = Fact(0)
        self.own_subnets = Fact(writer.in_force.own_subnets if writer.in_force else ())
        self._writer = writer
        self._worker = worker
        self._is_closed = is_closed
        self._circumstances = circumstances
        self._planned_from = self._written_from = Changes(*self.inputs)
        self._done: KillSwitchRules | Lifted | None = writer.in_force

    @property
    def is_behind(self) -> bool:
        """Whether an input has changed since the rules that are in force were planned."""
        return bool(self._written_from)

    async def plan(self) -> KillSwitchRules | Lifted:
        """Plan from the interfaces as they are now, since the container may join another network at any time."""
        self._planned_from = Changes(*self.inputs)
        is_closed = self._is_closed.value
        wanted = await self._worker.run(self._writer.plan, self._circumstances.value) if is_closed else Lifted.LIFTED
        if wanted == self._done:
            self._written_from = self._planned_from
        return wanted

    async def apply(self, wanted: KillSwitchRules | Lifted, done: KillSwitchRules | Lifted | None) -> None:
        is_in_place = False
        try:
            if isinstance(wanted, Lifted):
                await self._worker.run(self._writer.remove)
                log.info("The kill switch is lifted, since there is no exit node now or the node was taken down")
                is_in_place = True
            else:
                self.own_subnets.set(wanted.own_subnets)
                is_in_place = await self._worker.run(self._writer.write, wanted)
        finally:
            self.is_in_place.set(is_in_place)
        if not is_in_place:
            raise Transient("something else removes them at once. Find what flushes the firewall")
        if isinstance(self._done, Lifted) and not isinstance(wanted, Lifted):
            log.info("The kill switch is on again")
        self._done = wanted
        self._written_from = self._planned_from

    async def is_intact(self, done: KillSwitchRules | Lifted) -> bool:
        if isinstance(done, Lifted):
            return True
        self.is_in_place.set(await self._worker.run(self._writer.is_intact))
        if not self.is_in_place.value:
            log.warning("Something else changed the kill switch's rules. Putting them back.")
            self.repairs.set(self.repairs.value + 1)
        return self.is_in_place.value


def _why_unusable(peer: ExitNode | Unseen) -> str:
    if isinstance(peer, Unseen):
        return _WHY_UNSEEN[peer]
    if EXIT_ROUTES[0] not in (peer.routes or ()):
        return f"{peer.name.rstrip('.')} is no exit node now. Have it advertise itself as one, and approve that"
    # The control server says nothing of a WireGuard-only peer.
    return f"the exit node {peer.name.rstrip('.')} is offline. Start it" if peer.online is False else ""
